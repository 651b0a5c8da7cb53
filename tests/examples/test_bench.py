"""The benchmark scripts work, and their client cannot be fooled. Nothing here judges a speed."""

import contextlib
import importlib.util
import json
import re
import shutil
import socket
import sys

import pytest
from marks import needs_unix
from support import LOCAL, ROOT, WINDOWS, connect, echoes, in_background, run, running

BENCH = ROOT / "examples" / "bench"
LOOP = "winloop" if WINDOWS else "uvloop"
FIGURES = r"(\d+) messages in .* messages/s, .* MB/s, latency p50 [\d,]+ us, p99 [\d,]+ us"


def bench(name, *arguments, **options):
    return run([sys.executable, BENCH / f"{name}.py", *arguments], **options)


@contextlib.contextmanager
def echo_server(*flags, address="127.0.0.1:0"):
    with running([sys.executable, BENCH / "echoserver.py", "--addr", address, *flags]) as process:
        line = process.stdout.readline()
        assert line.startswith("Serving on "), process.stderr.read()
        yield process, line.split()[2]


def messages_counted(done):
    assert done.returncode == 0, done.stderr
    return [int(count) for count in re.findall(FIGURES, done.stdout)]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--handler python --threads 1 --bufsize 100",
        "--ssl",
        "--pool",
        "--pool --plain",
        *(
            f"--{loop} {style}"
            for loop in ("asyncio", LOOP)
            for style in ("", "--streams", "--proto", "--proto --buffered")
        ),
        "--asyncio --proto --ssl",
    ],
)
def test_every_server_passes_the_client(flags):
    if LOOP in flags:
        pytest.importorskip(LOOP)
    with echo_server(*flags.split()) as (_, address):
        arguments = "--workers 2 --connections 5 --num 40 --mpr 4 --msize 20000" + " --ssl" * (
            "--ssl" in flags
        )
        assert messages_counted(bench("echoclient", "--addr", address, *arguments.split())) == [80]


def test_the_clients_other_flags_and_print():
    with echo_server("--print") as (server, address):
        for flags, counts in [("--num 10 --times 2", [30, 30]), ("--num 5 --disconnect", [15])]:
            assert (
                messages_counted(bench("echoclient", "--addr", address, *flags.split())) == counts
            )
        assert messages_counted(bench("echoclient", "--addr", address, "--duration", 0.1))[0] > 0
        assert server.stdout.readline().startswith("Connection from ('127.0.0.1'")


@needs_unix
@pytest.mark.parametrize("flags", ["", "--pool", "--asyncio --proto"])
def test_a_unix_path_and_a_clean_end(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with echo_server(*flags.split(), address="file:s") as (server, address):
        assert messages_counted(bench("echoclient", "--addr", address, "--num", 5)) == [15]
        server.terminate()
        assert (server.communicate(timeout=30), server.returncode) == (("", ""), 0)
    assert not (tmp_path / "s").exists()


def test_pool_mode_says_when_a_connection_has_to_wait():
    with echo_server("--pool", "--threads", "1") as (server, address):
        address = ("127.0.0.1", int(address.rpartition(":")[2]))
        with connect(address) as first, connect(address) as second:
            assert "has to wait" in server.stderr.readline()
            first.close()
            assert echoes(second)


def whole_buffer(sock):
    """The famous one: it ignores the received length."""
    buffer = bytearray(4096)
    while sock.recv_into(buffer):
        sock.sendall(buffer)


def one_wrong_byte(sock):
    while data := bytearray(sock.recv(4096)):
        data[len(data) // 2] ^= 1
        sock.sendall(data)


def stale(sock):
    first = sock.recv(4096)
    while sock.send(first) and sock.recv(4096):
        pass


def surplus_at_the_end(sock):
    while data := sock.recv(4096):
        sock.sendall(data)
    sock.sendall(b"!")


@pytest.mark.parametrize(
    ("cheat", "complaint"),
    [
        (whole_buffer, "more bytes"),
        (one_wrong_byte, "different bytes"),
        (stale, "different bytes"),
        (surplus_at_the_end, "more bytes"),
        (lambda sock: sock.recv(4096), "closed the connection"),
    ],
)
def test_the_client_rejects_a_server_that_cheats(cheat, complaint):
    def serve(listener):
        with listener.accept()[0] as sock, contextlib.suppress(ConnectionError):
            cheat(sock)

    with socket.create_server(LOCAL) as listener, in_background(serve, listener):
        done = bench(
            "echoclient",
            "--addr",
            "{}:{}".format(*listener.getsockname()),
            "--workers",
            1,
            "--num",
            5,
        )
    assert (done.returncode, done.stdout) == (1, "")
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("echoserver --addr nonsense", "HOST:PORT"),
        ("echoserver --bufsize 0", "--bufsize"),
        ("echoserver --plain", "--pool"),
        ("echoserver --addr BUSY", "cannot listen"),
        ("echoserver --asyncio --addr BUSY", "cannot listen"),
        ("echoclient --msize 0", "--msize"),
        ("echoclient --addr UNUSED", "cannot connect"),
        ("compare --duration nan", "--duration"),
    ],
)
def test_a_mistake_gets_one_line(command, cause):
    with socket.create_server(LOCAL) as busy, socket.socket() as unused:
        unused.bind(LOCAL)
        for name, sock in [("BUSY", busy), ("UNUSED", unused)]:
            command = command.replace(name, "{}:{}".format(*sock.getsockname()))
        done = bench(*command.split())
    assert done.returncode != 0
    assert cause in done.stderr and done.stderr.count("\n") == 1


def test_compare_skips_a_missing_peer_with_one_line(tmp_path):
    program = f"""if True:
        import runpy, sys
        sys.modules[{LOOP!r}] = sys.modules["matplotlib"] = None
        sys.path[0] = {str(BENCH)!r}
        runpy.run_module("compare", run_name="__main__")
    """
    done = run(
        [sys.executable, "-c", program, "--only", "4 KiB, 1 c", "--rounds", 1, "--duration", 0.02],
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(LOOP) == 1 and "asyncio protocol" in done.stdout


def needs(*names):
    missing = [
        name
        for name in names
        if not (shutil.which(name) or importlib.util.find_spec(name.replace("-", "_")))
    ]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "command",
    [
        "compare --duration 0.02",
        "pool --quick",
        "programs --quick",
        "workloads --duration 0.05 --idle 200",
        "calls --quick",
        "fanout --quick",
        pytest.param(
            "storage --duration 0.01 --only 64", marks=needs("redis-server", "redis-benchmark")
        ),
        pytest.param("http_sql --duration 1", marks=needs("wrk", "psycopg", "httptools")),
    ],
)
def test_each_benchmark_runs_and_saves_its_results(command, tmp_path):
    done = bench(*command.split(), "--rounds", 1, "--output", tmp_path, timeout=280)
    assert done.returncode == 0, done.stderr
    (saved,) = tmp_path.glob("*.json")
    results = json.loads(saved.read_text())
    assert (
        results["format"],
        bool(results["hardware"]["cpu"] and results["versions"]["python"]),
    ) == (1, True)
    assert all(
        figures["median"] > 0
        for cell in results["cells"]
        for figures in cell["contenders"].values()
    )
    assert saved.with_suffix(".svg").exists() == bool(importlib.util.find_spec("matplotlib"))
