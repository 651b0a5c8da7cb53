"""Failures injected where csrc meets the system. They need a build that defines FP_FAULTS.

Each must give an error or end one connection, and nothing may crash, leak or be corrupted.
"""

import contextlib
import ctypes
import errno
import gc
import itertools
import os
import random
import socket
import ssl
import sys
import time

import pytest
import trustme
from kernel import HAS_RING
from support import LOCAL, PATIENCE, connect, descriptors, finish, read_to_end, until

import fastpool
from fastpool.net._engine import pollers

ALLOCATE, RECEIVE, SEND, ACCEPT, POLL, WATCH, RING = range(7)
SHORT, ALWAYS = -1, 2**30
LINES = fastpool.Lines()
STREAM = b"".join(
    random.Random(n).randbytes(n * 37).replace(b"\n", b"").replace(b"\r", b"") + b"\n"
    for n in range(12)
)

# Each extension has its own copy of csrc, and so its own faults.
LIBRARIES = {
    name.rpartition(".")[2]: library
    for name, module in sorted(sys.modules.items())
    if name.startswith("fastpool")
    and (module.__file__ or "").endswith(".so")
    and hasattr(library := ctypes.CDLL(module.__file__), "fp_fault_arm")
}
assert LIBRARIES or "FP_FAULTS" not in os.environ.get("FASTPOOL_CFLAGS", "")
pytestmark = pytest.mark.skipif(not LIBRARIES, reason="needs the build that `make sanitize` makes")


@pytest.fixture(autouse=True, params=pollers() + ["io_uring"] * HAS_RING)
def nothing_leaks(request, monkeypatch):
    def held():
        gc.collect()
        return sum(library.fp_fault_allocations(0) for library in LIBRARIES.values()), descriptors()

    ring = request.param == "io_uring"
    monkeypatch.setenv("FASTPOOL_POLLER", pollers()[0] if ring else request.param)
    monkeypatch.setenv("FASTPOOL_IO_URING", "always" if ring else "0")
    before = held()
    yield
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), "freeing all")


@contextlib.contextmanager
def injecting(name, site, code, skip=0, period=1, times=1):
    """Yields a list, which gets the number of failures that were injected."""
    library, hits = LIBRARIES[name], []
    library.fp_fault_arm(site, code, skip, period, times)
    try:
        yield hits
    finally:
        hits.append(library.fp_fault_hits(site))
        library.fp_fault_arm(site, 0, 0, 1, 0)


def mixed_handler():
    """An echo of lines that uses each way to reply in turn."""
    kept, turn = [], itertools.count()

    def handler(conn, view):
        kept.append(view)
        future = fastpool.Future()
        future.set_result(view)
        kind = next(turn) % 4
        return conn.send(view) and None if kind == 3 else [view, iter([view]), future][kind]

    return handler


def make_server(native, **options):
    handler = fastpool.handlers.echo if native else mixed_handler()
    return fastpool.Server(
        handler,
        LOCAL,
        framing=LINES,
        workers=1,
        buffer_size=100,
        zero_copy=True,
        on_error=lambda *_: None,
        **options,
    )


@pytest.mark.parametrize("name", ["_engine", "_channel", "_tls"])
def test_each_allocation_fails_in_turn(name):
    authority, lines = trustme.CA(), STREAM.splitlines()
    contexts = [ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)]
    authority.issue_cert("127.0.0.1").configure_cert(contexts[0])
    authority.configure_trust(contexts[1])
    server_context, client_context = contexts if name == "_tls" else (None, None)

    def converse(server):
        with fastpool.Client(
            server.address, framing=LINES, ssl=client_context, timeout=PATIENCE
        ) as client:
            assert client.request_many(lines) == lines

    for skip in itertools.count():
        with contextlib.ExitStack() as stack:
            server = None
            with (
                injecting(name, ALLOCATE, errno.ENOMEM, skip) as hits,
                contextlib.suppress(MemoryError, ConnectionError),
            ):
                server = stack.enter_context(make_server(False, ssl=server_context))
                converse(server)
            if server is not None:
                converse(server)
        if hits == [0]:
            break
    assert skip > 0


def test_the_pool_and_serve_socket_without_memory():
    for skip in itertools.count():
        with (
            injecting("_core", ALLOCATE, errno.ENOMEM, skip) as hits,
            contextlib.suppress(MemoryError),
            fastpool.Pool(2) as pool,
        ):
            assert list(pool.map(abs, range(3000))) == list(range(3000))
            assert pool.submit_later(0.001, abs, -1).result(PATIENCE) == 1
        if hits == [0]:
            break
    assert skip > 0
    for skip in itertools.count():
        ours, theirs = socket.socketpair()
        theirs.close()
        with (
            injecting("_engine", ALLOCATE, errno.ENOMEM, skip) as hits,
            contextlib.suppress(MemoryError),
        ):
            fastpool.serve_socket(ours, fastpool.handlers.echo)
        assert ours.fileno() == -1
        if hits == [0]:
            break


@pytest.mark.parametrize("native", [False, True], ids=["python", "native"])
@pytest.mark.parametrize(
    ("site", "code"),
    [
        *itertools.product([RECEIVE, SEND], [SHORT, errno.EINTR, errno.EAGAIN]),
        *[
            (ACCEPT, code)
            for code in (
                errno.EINTR,
                errno.ECONNABORTED,
                errno.ENOTCONN,
                errno.EMFILE,
                errno.ENOBUFS,
            )
        ],
        (POLL, errno.ENOMEM),
        (SEND, errno.ENOBUFS),
    ],
)
def test_passing_faults_lose_nothing(native, site, code):
    period = 1 if code == SHORT else 2
    with (
        injecting("_engine", site, code, period=period, times=ALWAYS) as hits,
        make_server(native) as server,
        connect(server.address) as sock,
    ):
        assert finish(sock, STREAM) == STREAM
    assert hits[0] > 0


@pytest.mark.parametrize(
    ("site", "code"),
    [
        *itertools.product([RECEIVE, SEND], [SHORT, errno.EINTR, errno.EAGAIN]),
        (SEND, errno.ENOBUFS),
    ],
)
def test_passing_faults_lose_nothing_in_the_client(site, code):
    with (
        make_server(True) as server,
        fastpool.Client(server.address, framing=LINES, timeout=PATIENCE) as client,
        injecting("_channel", site, code, period=1 if code == SHORT else 2, times=ALWAYS) as hits,
    ):
        assert client.request_many(STREAM.splitlines()) == STREAM.splitlines()
    assert hits[0] > 0


@pytest.mark.skipif(not HAS_RING, reason="there is no io_uring")
@pytest.mark.parametrize("period", [1, 2])
@pytest.mark.parametrize("skip", [0, 1], ids=["at first", "later"])
def test_a_ring_that_fails_loses_nothing(monkeypatch, skip, period):
    monkeypatch.setenv("FASTPOOL_IO_URING", "always")
    with (
        injecting("_engine", RING, errno.EAGAIN, skip, period, ALWAYS) as hits,
        make_server(True) as server,
        connect(server.address) as sock,
    ):
        assert server.io_uring == bool(skip)
        assert finish(sock, STREAM) == STREAM
    assert hits[0] > skip


@pytest.mark.parametrize("site", [RECEIVE, SEND, WATCH])
def test_a_lasting_fault_ends_only_its_connection(site):
    endings = []
    with (
        make_server(True, on_close=lambda conn, error: endings.append(error)) as server,
        connect(server.address) as other,
    ):
        other.sendall(b"x\n")
        assert other.recv(2) == b"x\n"
        with (
            injecting("_engine", site, errno.EIO),
            pytest.raises(OSError),
            connect(server.address) as sock,
        ):
            sock.sendall(STREAM)
            read_to_end(sock)
            sock.getpeername()
        assert until(lambda: endings)[0].errno == errno.EIO
        assert finish(other, STREAM) == STREAM


@pytest.mark.parametrize(
    ("site", "code", "logged"),
    [
        (POLL, errno.EINVAL, ["cannot wait for sockets"]),
        (ACCEPT, errno.EPERM, ["cannot accept connections"]),
        (SEND, errno.ENOBUFS, []),
    ],
    ids=["poll", "accept", "send"],
)
def test_a_fault_that_lasts_a_while_costs_little_and_loses_nothing(caplog, site, code, logged):
    with contextlib.ExitStack() as stack:
        with injecting("_engine", site, code, times=ALWAYS) as hits:
            began = time.monotonic()
            sock = stack.enter_context(connect(stack.enter_context(make_server(True)).address))
            sock.sendall(STREAM)
            until(lambda: len(caplog.records) == len(logged) and time.monotonic() > began + 0.3)
        # A pause follows each failure, or each run of 256 clients that seem to give up.
        assert 1 < hits[0] < (time.monotonic() - began) * (6000 if site == ACCEPT else 150)
        assert finish(sock) == STREAM
    assert [record.getMessage().partition(",")[0] for record in caplog.records] == logged
    assert all(os.strerror(code) in record.getMessage() for record in caplog.records)
