import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import WINDOWS, connect, finish, in_background, read, read_to_end, run

no_compiler = pytest.mark.skipif(
    WINDOWS or not shutil.which("cc"), reason="this example's C needs cc and pthreads"
)


@pytest.fixture
def start(launch, free_address):
    def start(handler):
        address = free_address()
        launch(
            address,
            "kvstore/server.py",
            "--addr",
            "{}:{}".format(*address),
            "--handler",
            handler,
            "--max-memory",
            2,
        )
        return address

    return start


@pytest.fixture(params=["python", pytest.param("native", marks=no_compiler)])
def address(request, start):
    return start(request.param)


def command(*words):
    return b"*%d\r\n" % len(words) + b"".join(
        b"$%d\r\n%b\r\n" % (len(word), word) for word in words
    )


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_py(address, protocol):
    redis = pytest.importorskip("redis")
    binary = bytes(range(256)) + b"\r\n"
    with redis.Redis(*address, protocol=protocol, socket_timeout=30) as client:
        assert client.ping() and client.set(binary, binary)
        assert (client.get(binary), client.get("missing")) == (binary, None)
        assert (client.incr("n"), client.incr("n", -5), client.delete("n", binary, "x")) == (
            1,
            -4,
            2,
        )
        with pytest.raises(redis.ResponseError, match="unknown command"):
            client.lpush("list", 1)


@pytest.mark.skipif(WINDOWS or not shutil.which("redis-cli"), reason="needs redis-tools")
def test_redis_cli_and_benchmark(address):
    where = ["-h", address[0], "-p", address[1]]
    assert (
        run(
            ["redis-benchmark", *where, "-q", "-n", 4000, "-P", 8, "-t", "ping,set,get,incr"]
        ).returncode
        == 0
    )
    assert run(["redis-cli", *where, "get", "counter:__rand_int__"]).stdout == "4000\n"


def test_increments_from_many_clients_are_all_counted(address):
    def count(_):
        with connect(address) as sock:
            return finish(sock, b"INCR n\r\n" * 2000).split()

    with ThreadPoolExecutor(4) as threads:
        replies = [reply for part in threads.map(count, range(4)) for reply in part]
    assert sorted(int(reply[1:]) for reply in replies) == list(range(1, 8001))


def test_limits(address):
    value = bytes(900_000)
    with connect(address) as sock:
        for request, reply in [
            (command(b"SET", b"a", value) + command(b"SET", b"b", value), b"+OK\r\n" * 2),
            (command(b"SET", b"c", value), b"-OOM the store is full\r\n"),
            (command(b"DEL", b"a") + command(b"SET", b"c", value), b":1\r\n+OK\r\n"),
            (b"GET b\n" * 30, b"$900000\r\n%b\r\n" % value * 30),
        ]:
            sock.sendall(request)
            assert read(sock, len(reply)) == reply
    for bad in (
        b"*1\r\n$2000000\r\n",
        b"*x\r\n",
        b"*1\r\n$1\r\nabc",
        b"*9999\r\n",
        b"x" * (1 << 20),
    ):
        with connect(address) as sock:
            sock.sendall(b"PING\r\n" + bad)
            assert read_to_end(sock).startswith(b"+PONG\r\n-ERR Protocol error")


@no_compiler
def test_both_handlers_give_the_same_replies_however_the_stream_is_split(start):
    rng = random.Random(0)
    names = [b"get", b"SET", b"SET", b"Del", b"INCR", b"INCRBY", b"PING", b"HELLO", b"nope"]
    words = [
        b"",
        b"a",
        b"2",
        b"3",
        b"-1",
        b"007",
        b"-0",
        b"1\0",
        b"9223372036854775807",
        b"9223372036854775808",
        b"\r\n",
    ]
    stream = b"".join(
        command(rng.choice(names), *rng.choices(words, k=rng.randint(0, 3))) for _ in range(3000)
    )
    stream += b"\r\n*0\r\n  ping   x \n"

    def trickle(sock):
        for start in range(0, len(stream), 37):
            sock.sendall(stream[start : start + 37])
        sock.shutdown(1)

    def replies(handler):
        with connect(start(handler)) as sock, in_background(trickle, sock):
            return read_to_end(sock)

    expected = replies("python")
    assert expected.endswith(b"$1\r\nx\r\n")
    assert replies("native") == expected
