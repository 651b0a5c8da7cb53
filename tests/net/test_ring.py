"""When io_uring is used, and what only a batch of sends can get wrong.

The rest of the network suite runs on it too: see conftest.py.
"""

import contextlib
import errno
import os
import random
import threading
from pathlib import Path

import pytest
from kernel import ALLOW, ENTER, FAIL, HAS_RING, KILL, SETUP
from marks import needs_fork
from servers import program
from support import LOCAL, PATIENCE, connect, echoes, output_of, read, reset, status, until

import fastpool

needs_ring = pytest.mark.skipif(not HAS_RING, reason="there is no io_uring")
KINDS = pytest.mark.parametrize(
    "kind", [{"workers": 1}, {"threads": 8}], ids=["workers", "threads"]
)


@pytest.fixture(autouse=True)
def default_setting(monkeypatch):
    monkeypatch.delenv("FASTPOOL_IO_URING", raising=False)


def rings():
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "io_uring" in os.readlink(path):
                found.append(path.name)
    return found


def submitted(ring):
    lines = Path(f"/proc/self/fdinfo/{ring}").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("SqHead:")), None)


@pytest.mark.parametrize(
    ("argument", "environment", "wanted"),
    [
        (None, "0", False),
        (None, "0 ", False),
        (None, "1", True),
        (False, "1", False),
        (True, "0", True),
    ],
)
def test_the_argument_comes_before_the_environment(monkeypatch, argument, environment, wanted):
    monkeypatch.setenv("FASTPOOL_IO_URING", environment)
    server = fastpool.Server(fastpool.handlers.echo, LOCAL, io_uring=argument)
    assert not server.io_uring
    with server, connect(server.address) as sock:
        assert server.io_uring == (wanted and HAS_RING)
        assert echoes(sock)


def test_a_bad_setting_is_refused_by_name(monkeypatch):
    with pytest.raises(TypeError, match="io_uring must be True, False or None, not 'no'"):
        fastpool.Server(print, LOCAL, io_uring="no")
    monkeypatch.setenv("FASTPOOL_IO_URING", "off")
    with pytest.raises(ValueError, match="FASTPOOL_IO_URING must be 0 or 1, not 'off'"):
        fastpool.Server(print, LOCAL)


@needs_ring
@pytest.mark.parametrize(("kind", "count"), [({"workers": 3}, 3), ({"threads": 8}, 1)])
def test_each_loop_has_a_ring_until_the_close(kind, count):
    if status("Seccomp"):
        kind = {**kind, "io_uring": True}
    with fastpool.Server(fastpool.handlers.echo, LOCAL, **kind) as server:
        assert server.io_uring and len(rings()) == count
    assert not rings() and "io_uring" not in Path("/proc/self/maps").read_text()


@needs_ring
@pytest.mark.parametrize(
    ("call", "answer", "setting", "used"),
    [
        (SETUP, FAIL + errno.EPERM, True, False),
        (SETUP, FAIL + errno.ENOSYS, True, False),
        (ENTER, FAIL + errno.EPERM, True, False),
        (SETUP, KILL, None, False),
        (SETUP, ALLOW, True, True),
    ],
    ids=["forbidden", "missing", "half allowed", "fatal", "allowed"],
)
def test_under_a_containers_filter_it_serves_in_silence(call, answer, setting, used):
    source = program(f"""
        import kernel, logging
        logging.basicConfig(level=logging.DEBUG)
        kernel.filter_call({call}, {answer})
        with fastpool.Server(echo, LOCAL, io_uring={setting}) as server:
            with connect(server.address) as sock:
                print(echoes(sock), server.io_uring)
        """)
    assert output_of(source) == f"True {used}"


@needs_ring
@needs_fork
def test_a_forked_child_has_no_part_of_the_ring():
    source = program("""
        def parts():
            links = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
            with open("/proc/self/maps") as maps:
                return sum("io_uring" in text for text in [*links, *maps])

        with fastpool.Server(echo, LOCAL, workers=1, io_uring=True) as server:
            if os.fork() == 0:
                server.close()
                os._exit(parts())
            print(parts(), os.wait()[1])
        """)
    assert output_of(source) == "3 0"


@KINDS
@pytest.mark.parametrize("io_uring", [False, pytest.param(True, marks=needs_ring)])
@pytest.mark.parametrize("seed", range(3))
def test_in_one_batch_each_peer_gets_its_own_result(kind, io_uring, seed):
    """Some of the peers are gone, and some have no room for all of their reply."""
    rng, holding, release = random.Random(seed), threading.Event(), threading.Event()
    replies = [rng.randbytes(rng.choice([1, 100, 3000, 3000, 300_000])) for _ in range(100)]
    gone = set(rng.sample(range(100), 10))

    def handler(conn, message):
        if message == b"hold":
            holding.set()
            release.wait(PATIENCE)
            return None
        return replies[message[0]]

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(fastpool.Server(handler, LOCAL, io_uring=io_uring, **kind))
        socks = [stack.enter_context(connect(server.address, 4096)) for _ in replies]
        until(lambda: server.stats().connections == len(socks))
        for _ in range(kind.get("threads", 1)):
            stack.enter_context(connect(server.address)).sendall(b"hold")
            assert holding.wait(PATIENCE)
            holding.clear()
        for number, sock in enumerate(socks):
            sock.sendall(bytes([number]))
            if number in gone:
                reset(sock)
        release.set()
        for number in set(range(100)) - gone:
            assert read(socks[number], len(replies[number])) == replies[number]
        if io_uring and "workers" in kind:
            assert submitted(*rings()) != 0
