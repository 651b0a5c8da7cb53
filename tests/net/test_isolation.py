"""One connection's state and fate do not reach another, and nothing is left open behind it."""

import concurrent.futures as cf
import contextvars
import gc
import socket
import threading
import weakref

import pytest
from marks import RESETS_ARE_SEEN, lose
from support import PATIENCE, Thing, connect, finish, occupied, read, until

import fastpool

LINES = fastpool.Lines()
USER = contextvars.ContextVar("user", default=b"nobody")


def test_each_connection_has_one_context_for_all_its_callbacks(serve, ended, errors):
    def handler(conn, line):
        if line == b"fail":
            raise KeyError
        if line:
            USER.set(line)
        future = cf.Future()
        future.set_result(USER.get() for _ in range(2000))  # drawn over several turns
        return future

    server = serve(
        handler,
        framing=LINES,
        workers=1,
        on_connect=lambda conn: conn.send(USER.get()) and USER.set(b"new") and None,
        on_error=lambda *_: errors(USER.get()),
        on_close=lambda *_: ended(USER.get()) or USER.set(b"closed"),
    )
    with connect(server.address) as first, connect(server.address) as second:
        first.sendall(b"one\n")
        assert read(first, 8007) == b"nobody\n" + b"one\n" * 2000
        assert finish(second, b"\n") == b"nobody\n" + b"new\n" * 2000
        assert ended.next() == b"new"
        assert finish(first, b"\nfail\n") == b"one\n" * 2000
    assert errors.next() == ended.next() == b"one"
    with connect(server.address) as third:
        assert finish(third) == b"nobody\n"


def test_a_tls_callback_runs_in_its_connections_context(serve, server_context, client_context):
    def on_name(*_):
        seen.append(USER.get())
        USER.set(b"named")

    seen, server_context.sni_callback = [], on_name
    server = serve(lambda *_: USER.get(), framing=LINES, ssl=server_context, workers=1)
    for _ in range(2):
        with fastpool.Client(server.address, framing=LINES, ssl=client_context) as client:
            assert client.request(b"") == b"named"
    assert seen == [b"nobody"] * 2


def test_serve_socket_sees_its_callers_context_and_leaves_it_alone():
    def call():
        USER.set(b"caller")
        fastpool.serve_socket(ours, lambda *_: (USER.get(), USER.set(b"peer"))[0])
        return USER.get()

    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(b"x")
        theirs.shutdown(socket.SHUT_WR)
        assert contextvars.Context().run(call) == theirs.recv(9) == b"caller"


@pytest.mark.parametrize("stays", [True, False])
@pytest.mark.parametrize("kind", [cf.Future, fastpool.Future])
def test_the_last_connection_to_leave_cancels_a_shared_future(serve, opened, ended, kind, stays):
    shared = kind()
    servers = [serve(lambda *_: shared, on_connect=opened, on_close=ended) for _ in range(2)]
    peers = []
    for server in (*servers, servers[0]):
        peers.append((connect(server.address), opened.next()))
        peers[-1][0].sendall(b"x")
    until(lambda: sum(server.stats().messages for server in servers) == 3)
    for peer in peers[1:]:
        lose(*peer)
        assert isinstance(ended.next(), ConnectionError) and not shared.cancelled()
    with peers[0][0] as last:
        if stays:
            shared.set_result(b"value")
            assert finish(last) == b"value"
        else:
            lose(*peers[0])
            assert isinstance(ended.next(), ConnectionError) and shared.cancelled()


def test_a_future_that_never_ends_keeps_no_connection_that_left(serve, opened, ended):
    shared = cf.Future()
    shared.set_running_or_notify_cancel()
    server = serve(lambda *_: shared, on_connect=opened, on_close=ended)
    sock, conn = connect(server.address), opened.next()
    conn.state = state = Thing()
    sock.sendall(b"x")
    until(lambda: server.stats().messages)
    lose(sock, conn)
    ended.next()
    reference = weakref.ref(state)
    del conn, state
    until(lambda: gc.collect() >= 0 and reference() is None)
    shared.set_result(None)


class Cursor:
    def __init__(self):
        self.closed = threading.Event()
        self.close = self.closed.set

    def __next__(self):
        return bytes(65536)


@pytest.mark.parametrize("when", ["later", "through a second future", "behind another iterator"])
def test_an_iterator_that_comes_too_late_is_closed(serve, opened, ended, when):
    cursor, futures = Cursor(), [cf.Future() for _ in range(3)]
    for future in futures:
        future.set_running_or_notify_cancel()
    replies = iter(futures)
    server = serve(
        lambda *_: next(replies), framing=LINES, max_in_flight=2, on_connect=opened, on_close=ended
    )
    sock, conn = connect(server.address), opened.next()
    sock.sendall(b"\n\n")
    until(lambda: server.stats().messages == 2)
    if when == "behind another iterator":
        futures[0].set_result(Cursor())
        futures[1].set_result(cursor)
    lose(sock, conn)
    assert isinstance(ended.next(), ConnectionError)
    if when != "behind another iterator":
        futures[0].set_result(cursor if when == "later" else futures[2])
        futures[1].set_result(None)
        futures[2].set_result(cursor)
    assert cursor.closed.wait(PATIENCE)


def test_a_future_that_gives_itself_is_refused(serve, errors):
    future = cf.Future()
    future.set_result(future)
    with connect(serve(lambda *_: future, on_error=errors).address) as sock:
        assert finish(sock, b"x") == b""
    assert "itself" in str(errors.next())


def test_work_for_a_client_that_gave_up_is_cancelled(serve, make_pool, opened, ended):
    pool, futures = make_pool(1), []
    server = serve(
        lambda conn, line: futures.append(pool.submit(bytes, line)) or futures[-1],
        framing=LINES,
        on_connect=opened,
        on_close=ended,
    )
    with occupied(pool), fastpool.Client(server.address, framing=LINES, timeout=PATIENCE) as client:
        conn = opened.next()
        client._timeout = 0.05
        with pytest.raises(TimeoutError):
            client.request(b"x")
        if not RESETS_ARE_SEEN:
            conn.send(b"?")
        assert isinstance(ended.next(), ConnectionError)
        assert all(future.cancelled() for future in futures)
