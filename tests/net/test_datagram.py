"""DatagramServer."""

import array
import concurrent.futures as cf
import contextlib
import contextvars
import errno
import gc
import random
import socket
import threading
import time

import pytest
from marks import needs_fork, needs_ipv6, needs_proc
from servers import program
from support import LOCAL, PATIENCE, descriptors, fail, in_background, output_of, until

import fastpool
from fastpool import DatagramServer

IMPORT = "from fastpool import DatagramServer\n"


def echo(peer, data):
    return data


@pytest.fixture
def make(poller):
    with contextlib.ExitStack() as stack:

        def make(handler=echo, address=LOCAL, **options):
            server = DatagramServer(handler, address, **options)
            stack.callback(server.close, 0)
            assert server.poller == poller
            return server

        yield make


@pytest.fixture
def dial():
    """A connected socket, which hears only what comes from that very address."""
    with contextlib.ExitStack() as stack:

        def dial(address):
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            sock = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            sock.settimeout(PATIENCE)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**19)
            sock.connect(address)
            return sock

        yield dial


def ask(sock, data=b"ping"):
    sock.send(data)
    return sock.recv(65536)


def numbered(count):
    return [b"%d" % number for number in range(count)]


def send_all(sock, messages):
    for message in messages:
        sock.send(message)


def test_every_size_comes_back_whole_and_is_counted(make, dial):
    server = make().start()
    sock, sizes = dial(server.address), [0, 1, 1472, 9000, 65507]
    for size in sizes:
        data = random.Random(size).randbytes(size)
        assert ask(sock, data) == data
    assert server.stats() == (0, 0, len(sizes), sum(sizes), sum(sizes), 0)


def test_a_backlog_of_several_batches_keeps_its_order(make, dial):
    server = make()
    sock = dial(server.address)
    send_all(sock, numbered(150))
    server.start()
    assert [sock.recv(9) for _ in range(150)] == numbered(150)


@pytest.mark.parametrize("workers", [1, 3])
def test_each_peer_is_named_and_gets_its_own_reply(make, dial, workers):
    server = make(lambda peer, data: repr(peer).encode() + data, workers=workers).start()
    socks = [dial(server.address) for _ in range(100)]
    for data in (b"first", b"again"):
        for sock in socks:
            sock.send(data)
        for sock in socks:
            assert sock.recv(99) == repr(sock.getsockname()).encode() + data


def test_a_reply_leaves_from_the_address_that_was_asked(make, dial, make_pool):
    pool = make_pool(1)

    def handler(peer, data):
        server.sendto(b"also", peer)
        return pool.submit(bytes, data) if data == b"later" else data

    server = make(handler, [LOCAL, LOCAL])
    socks = [dial(address) for address in server.addresses]
    for sock in socks:
        send_all(sock, [b"now", b"later"])
    server.start()
    for sock in socks:
        assert [sock.recv(9) for _ in range(4)] == [b"also", b"now", b"also", b"later"]


@needs_ipv6
def test_both_families(make, dial):
    server = make(lambda peer, data: repr(peer).encode(), [LOCAL, ("::1", 0)]).start()
    for sock in map(dial, server.addresses):
        assert ask(sock) == repr(sock.getsockname()).encode()
        assert server.sendto(b"x", sock.getsockname()) and sock.recv(9) == b"x"


def test_a_buffer_is_copied_as_it_is_returned(make, dial):
    shared = array.array("B", [0])

    def handler(peer, data):
        shared[0] = data[0]
        return shared

    server = make(handler)
    sock = dial(server.address)
    send_all(sock, [b"a", b"b"])
    server.start()
    assert (sock.recv(9), sock.recv(9)) == (b"a", b"b")


def test_one_datagram_does_not_see_the_context_of_another(make, dial):
    user = contextvars.ContextVar("user", default=b"nobody")
    sock = dial(make(lambda peer, data: (user.get(), user.set(data))[0]).start().address)
    assert ask(sock, b"one") == ask(sock, b"two") == b"nobody"


def test_a_datagram_cut_short_is_reported_and_never_handled(make, dial):
    seen = []
    server = make(buffer_size=4, on_error=lambda peer, error: seen.append((peer, error)))
    sock = dial(server.address)
    send_all(sock, [b"1234", b"12345", b"123"])
    server.start()
    assert (sock.recv(9), sock.recv(9)) == (b"1234", b"123")
    ((peer, error),) = seen
    assert peer == sock.getsockname()
    assert isinstance(error, fastpool.MessageTooLarge) and "buffer_size of 4" in str(error)
    assert (server.stats().messages, server.stats().errors) == (2, 1)


def test_a_peer_cannot_fill_the_log(make, dial, caplog):
    server = make(buffer_size=4).start()
    sock = dial(server.address)
    send_all(sock, [b"too long"] * 20)
    assert ask(sock) == b"ping"
    assert (server.stats().errors, len(caplog.records)) == (20, 1)


def failed_future():
    future = cf.Future()
    future.set_exception(KeyError("later"))
    return future


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (lambda: fail(SystemExit("now")), SystemExit, "now"),
        (failed_future, KeyError, "later"),
        (lambda: "text", TypeError, ".encode()"),
        (lambda: [b"a"], TypeError, "sendto()"),
        (lambda: bytes(65535), OSError, "cannot send 65535 bytes to ('127.0.0.1'"),
        (lambda: bytes(2**20), OSError, "cannot send 1048576 bytes"),
    ],
)
def test_a_failure_is_reported_and_spares_its_batch(make, dial, errors, reply, kind, words):
    server = make(lambda peer, data: data or reply(), on_error=errors)
    sock = dial(server.address)
    send_all(sock, [b"before", b"", b"after"])
    server.start()
    assert (sock.recv(9), sock.recv(9)) == (b"before", b"after")
    error = errors.next()
    assert isinstance(error, kind) and words in str(error)
    assert server.stats() == (0, 0, 3, 11, 11, 1)


@pytest.mark.parametrize("on_error", [None, lambda peer, error: 1 / 0])
def test_a_failure_that_nobody_takes_is_logged(make, dial, caplog, on_error):
    server = make(lambda peer, data: data or fail(KeyError("mine")), on_error=on_error).start()
    sock = dial(server.address)
    sock.send(b"")
    assert ask(sock) == b"ping"
    assert "KeyError" in caplog.text


def test_a_peer_that_has_gone_disturbs_nobody(make, dial):
    server = make()
    for _ in range(3):
        with dial(server.address) as gone:
            gone.send(b"x")
    server.start()
    until(lambda: server.stats().bytes_sent == 3)
    assert ask(dial(server.address)) == b"ping"
    assert server.stats().errors == 0


def test_futures_reply_as_they_finish(make, dial):
    futures = [cf.Future() for _ in range(4)]
    server = make(lambda peer, data: futures[int(data)]).start()
    sock = dial(server.address)
    send_all(sock, [b"0", b"1", b"2", b"2"])
    until(lambda: server.stats().messages == 4)
    futures[2].set_result(b"shared")
    assert (sock.recv(9), sock.recv(9)) == (b"shared", b"shared")
    futures[1].set_result(None)
    futures[0].set_result(futures[3])
    futures[3].set_result(b"chained")
    assert sock.recv(9) == b"chained"


def test_reading_stops_at_max_in_flight_without_spinning(make, dial):
    futures = []
    server = make(lambda peer, data: futures.append(cf.Future()) or futures[-1], max_in_flight=3)
    sock = dial(server.address)
    send_all(sock, numbered(10))
    server.start()
    until(lambda: len(futures) >= 3)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.1
    for number, data in enumerate(numbered(10)):
        until(lambda done=number: len(futures) >= min(done + 3, 10))
        assert len(futures) <= number + 3
        futures[number].set_result(data)
        assert sock.recv(9) == data


def test_sendto_from_many_threads_until_the_close(make, dial):
    server = make()
    sock = dial(server.address)
    port = sock.getsockname()[1]
    for peer in (("127.0.0.1", port), f"127.0.0.1:{port}", ("localhost", str(port))):
        assert server.sendto(memoryview(b"early"), peer) and sock.recv(9) == b"early"
    server.start()

    def send_until_closed():
        sent = 0
        while sent < 100_000 and server.sendto(b"x", ("127.0.0.1", port)):
            sent += 1
        return sent

    with in_background(send_until_closed) as one, in_background(send_until_closed) as two:
        until(lambda: server.stats().bytes_sent > 200)
        server.close()
    assert server.stats().bytes_sent == 15 + one.result() + two.result()
    assert server.sendto(b"x", ("127.0.0.1", port)) is False


@pytest.mark.parametrize(
    ("data", "peer", "kind", "words"),
    [
        ("text", None, TypeError, "data must be bytes-like"),
        (b"x", 53, TypeError, "address must be"),
        (b"x", ("::1", 53), ValueError, "no IPv6 address"),
        (bytes(70000), None, OSError, "cannot send 70000 bytes"),
    ],
    ids=range(4),
)
def test_sendto_names_a_mistake(make, data, peer, kind, words):
    server = make()
    with pytest.raises(kind, match=words):
        server.sendto(data, peer or server.address)


def test_close_answers_what_has_arrived_and_frees_the_port(make, dial, make_pool):
    pool, entered, gate = make_pool(1), threading.Event(), threading.Event()

    def handler(peer, data):
        entered.set()
        gate.wait(PATIENCE)
        return pool.submit(bytes, data)

    server = make(handler, max_in_flight=7).start()
    sock = dial(server.address)
    sock.send(b"first")
    assert entered.wait(PATIENCE)
    send_all(sock, numbered(100))
    with in_background(server.close, None):
        until(lambda: "closed" in repr(server))
        gate.set()
    assert [sock.recv(9) for _ in range(101)] == [b"first", *numbered(100)]
    assert make(address=server.address).address == server.address
    with pytest.raises(RuntimeError, match="closed"):
        server.start()


def test_a_flood_cannot_keep_it_open(make):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(LOCAL)
        server = make(address=sock).start()
        server.sendto(bytes(1000), server.address)  # it now answers itself without end
        until(lambda: server.stats().messages > 10)
        with in_background(server.close, None) as closing:
            assert closing.result(PATIENCE) is None


def test_futures_left_at_the_deadline_are_cancelled(make, dial, errors):
    future = cf.Future()
    server = make(lambda peer, data: future, on_error=errors).start()
    dial(server.address).send(b"x")
    until(lambda: server.stats().messages)
    server.close(0.02)
    assert isinstance(errors.next(), TimeoutError) and future.cancelled()


def test_close_does_not_wait_for_a_stuck_handler(make, dial, caplog):
    gate = threading.Event()
    server = make(lambda peer, data: gate.wait(PATIENCE) and None)
    send_all(dial(server.address), numbered(5))
    with in_background(server.serve_forever) as serving:
        until(lambda: server.stats().messages)
        server.close(0)
        serving.result(PATIENCE)
    assert "still running" in caplog.text
    gate.set()


@pytest.mark.parametrize("where", ["handler", "task"])
def test_a_reply_may_close_the_server(make, dial, make_pool, where):
    def goodbye():
        server.close(None)
        return b"bye"

    pool = make_pool(1)
    server = make(lambda peer, data: pool.submit(goodbye) if where == "task" else goodbye())
    with in_background(server.serve_forever):
        assert ask(dial(server.address)) == b"bye"


def test_a_socket_stays_its_owners(make, dial):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        with pytest.raises(ValueError, match="not bound"):
            make(address=sock)
        sock.bind(LOCAL)
        for _ in range(2):
            with make(address=sock):
                assert ask(dial(sock.getsockname())) == b"ping"
    with socket.create_server(LOCAL) as stream, pytest.raises(ValueError, match="UDP socket"):
        make(address=stream)


def test_a_busy_port_is_shared_only_on_request(make):
    with pytest.raises(OSError) as caught:
        make(address=make().address)
    assert caught.value.errno == errno.EADDRINUSE
    if hasattr(socket, "SO_REUSEPORT"):
        first = make(reuse_port=True)
        assert make(address=first.address, reuse_port=True).address == first.address


async def coroutine(peer, data):
    pass


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("handler", fastpool.handlers.echo),
        ("handler", coroutine),
        ("address", "nonsense"),
        ("workers", 0),
        ("buffer_size", 0),
        ("on_error", 5),
        ("max_in_flight", 0),
        ("poller", "select"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        DatagramServer(**{"handler": echo, "address": LOCAL, name: value})


@needs_proc
def test_no_descriptor_is_left(poller):
    gc.collect()
    before = descriptors()
    DatagramServer(echo, [LOCAL, LOCAL], workers=2)
    gc.collect()
    with DatagramServer(echo, LOCAL, workers=2) as kept:
        assert descriptors() > before
    assert descriptors() == before, kept


def test_the_exit_waits_for_a_reply(poller):
    source = """
        client = socket.socket(type=socket.SOCK_DGRAM)
        client.settimeout(PATIENCE)
        pool, closing = fastpool.Pool(1), lambda: "closed" in repr(server)
        server = DatagramServer(lambda *_: pool.submit(lambda: until(closing) and b"late"), LOCAL)
        client.sendto(b"x", server.start().address)
        threading.Thread(target=lambda: print(client.recv(9))).start()
    """
    assert output_of(IMPORT + program(source)) == "b'late'"


def test_an_interrupt_closes_it(poller):
    source = """
        server = DatagramServer(lambda *_: signal.raise_signal(signal.SIGINT), LOCAL)
        server.sendto(b"x", server.address)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            print("closed" in repr(server))
    """
    assert output_of(IMPORT + program(source)) == "True"


@needs_fork
@pytest.mark.parametrize("where", ["main", "handler"])
def test_a_forked_child_neither_serves_nor_keeps_the_port(poller, where):
    source = f"""
        (release, hold), (ready, tell) = os.pipe(), os.pipe()
        def fork():
            if not os.fork():
                os.close(hold)
                closed = not server.sendto(b"child", client.getsockname())
                server.close()
                os.write(tell, b"%d" % closed)
                os.read(release, 1)
                os._exit(0)
        def handler(peer, data):
            if data == b"handler":
                fork()
            return data
        server = DatagramServer(handler, LOCAL).start()
        client = socket.socket(type=socket.SOCK_DGRAM)
        client.connect(server.address)
        if {where == "main"}:
            fork()
        client.send(b"{where}")
        print(os.read(ready, 1).decode(), client.recv(9).decode())
        server.close()
        DatagramServer(handler, server.address).close()
        os.close(hold)
        os.wait()
    """
    assert output_of(IMPORT + program(source)) == f"1 {where}"
