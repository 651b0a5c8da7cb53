"""What a handler may return, what happens when it fails, and zero_copy."""

import array
import asyncio
import concurrent.futures as cf
import itertools
import queue
import socket
import threading
import time

import pytest
from marks import lose
from support import (
    PATIENCE,
    connect,
    echoes,
    fail,
    finish,
    occupied,
    read,
    read_to_end,
    reset,
    until,
)

import fastpool

LINES = fastpool.Lines()


def resolved(value):
    future = cf.Future()
    future.set_result(value)
    return future


@pytest.mark.parametrize(
    ("make", "wire"),
    [
        (lambda: None, b""),
        (lambda: b"", b"\n"),
        (lambda: bytearray(b"ab"), b"ab\n"),
        (lambda: memoryview(b"abcd")[::2], b"ac\n"),
        (lambda: array.array("H", [0x6161]), b"aa\n"),
        (lambda: iter([b"a", None, bytearray(b"b")]), b"a\nb\n"),
        (lambda: iter([b"a"] * 5000), b"a\n" * 5000),
        (lambda: resolved(resolved(iter([b"a", b"b"]))), b"a\nb\n"),
    ],
    ids=["None", "empty", "bytearray", "strided", "array", "iterator", "long iterator", "futures"],
)
def test_kinds_of_reply_keep_their_order(serve, make, wire):
    server = serve(lambda conn, line: line or make(), framing=LINES)
    with connect(server.address) as sock:
        assert finish(sock, b"1\n\n2\n\n") == b"1\n" + wire + b"2\n" + wire


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (str, "encode"),
        (lambda: iter(["text"]), "encode"),
        (list, "iter("),
        (coroutine, "run_coroutine_threadsafe"),
    ],
)
def test_a_wrong_reply_says_what_to_do(serve, errors, make, advice):
    with connect(serve(lambda conn, _: make(), on_error=errors).address) as sock:
        assert finish(sock, b"x") == b""
    error = errors.next()
    assert isinstance(error, TypeError)
    assert advice in str(error)


def test_an_async_handler_is_refused_with_advice(serve):
    with pytest.raises(TypeError, match="run_coroutine_threadsafe"):
        serve(coroutine)


@pytest.mark.parametrize("size", [10, 100_000])
@pytest.mark.parametrize("how", ["send", "return"])
def test_the_wire_has_the_bytes_as_they_were(serve, size, how):
    shared = bytearray(size)

    def handler(conn, record):
        shared[:] = record * size
        return shared if how == "return" else conn.send(shared) and None

    with connect(serve(handler, framing=fastpool.Fixed(1)).address) as sock:
        assert finish(sock, b"abc") == b"a" * size + b"b" * size + b"c" * size


def test_large_replies_and_sends_in_one_turn_keep_their_order(serve):
    def handler(conn, record):
        if record == b"c":
            conn.send_raw(b"!")
        return record * 5000

    with connect(serve(handler, framing=fastpool.Fixed(1)).address) as sock:
        assert finish(sock, b"abc") == b"a" * 5000 + b"b" * 5000 + b"!" + b"c" * 5000


@pytest.mark.parametrize("error", [KeyError(), SystemExit(), StopIteration()], ids=repr)
def test_a_failure_closes_the_connection_after_the_replies_before_it(serve, ended, error):
    def on_error(conn, caught):
        conn.send(b"sorry" if caught is error else b"?")

    server = serve(
        lambda conn, line: line or fail(error),
        framing=LINES,
        workers=1,
        on_error=on_error,
        on_close=ended,
    )
    with connect(server.address) as sock, connect(server.address) as other:
        sock.sendall(b"1\n2\n\n3\n")
        assert read_to_end(sock) == b"1\n2\nsorry\n"
        assert ended.next() is error
        assert echoes(other, b"fine\n")


def test_failures_are_logged_by_default_and_when_callbacks_fail(serve, caplog):
    for options in ({}, {"on_error": lambda *_: 1 / 0}, {"on_close": lambda *_: [][0]}):
        server = serve(lambda *_: fail(KeyError()), **options)
        with connect(server.address) as sock:
            finish(sock, b"x")
        server.close()
    assert [record.exc_info[0] for record in caplog.records] == [
        KeyError,
        ZeroDivisionError,
        KeyError,
        IndexError,
    ]


def test_an_iterator_is_drawn_only_as_the_peer_reads_and_closed_when_it_leaves(
    serve, opened, errors
):
    drawn = itertools.count()

    def stream(conn, _):
        try:
            while next(drawn) < 1 << 14:
                yield bytes(65536)
        finally:
            raise KeyError("closed")

    with connect(serve(stream, on_connect=opened, on_error=errors).address) as sock:
        sock.sendall(b"x")
        conn = opened.next()
        until(lambda: conn.buffered > 262144)
        assert conn.buffered <= 262144 + 65536
        reset(sock)
    assert errors.next().args == ("closed",)
    assert next(drawn) < 1000


def test_an_iterator_that_fails_keeps_what_it_yielded(serve, errors):
    def stream(conn, _):
        yield b"partial"
        raise KeyError

    with connect(serve(stream, on_error=errors).address) as sock:
        assert finish(sock, b"x") == b"partial"
    assert isinstance(errors.next(), KeyError)


class Deferring:
    """A handler that returns futures for the test to resolve. It answers b"ping" at once."""

    def __init__(self):
        self.futures = queue.SimpleQueue()

    def __call__(self, conn, line):
        if line == b"ping":
            return line
        self.futures.put(future := cf.Future())
        return future

    def next(self):
        return self.futures.get(timeout=PATIENCE)


def test_a_future_holds_back_its_own_connection_only_and_outlives_a_half_close(serve):
    server = serve(handler := Deferring(), framing=LINES, workers=1, idle_timeout=0.5)
    with connect(server.address) as sock:
        sock.sendall(b"\n\nping\n")
        sock.shutdown(socket.SHUT_WR)
        first = handler.next()
        time.sleep(0.7)  # past idle_timeout, which is paused
        with connect(server.address) as other:
            assert echoes(other, b"ping\n")
        assert handler.futures.empty()
        first.set_result(b"1")
        handler.next().set_result(b"2")
        assert read_to_end(sock) == b"1\n2\nping\n"


def test_several_in_flight_reply_in_order_of_completion(serve):
    with connect(serve(handler := Deferring(), framing=LINES, max_in_flight=3).address) as sock:
        sock.sendall(b"\n" * 4)
        futures = [handler.next() for _ in range(3)]
        futures[2].set_result(b"c")
        assert read(sock, 2) == b"c\n"
        handler.next().set_result(iter([b"d"] * 3000))
        futures[0].set_result(b"a")
        futures[1].set_result(None)
        assert finish(sock) == b"d\n" * 3000 + b"a\n"


@pytest.mark.parametrize("kind", [KeyError, cf.CancelledError])
def test_a_failed_or_cancelled_future_is_the_handlers_failure(serve, errors, kind):
    with connect(
        serve(handler := Deferring(), framing=LINES, max_in_flight=2, on_error=errors).address
    ) as sock:
        sock.sendall(b"\n\n")
        earlier, later = handler.next(), handler.next()
        later.cancel() if kind is cf.CancelledError else later.set_exception(kind())
        assert isinstance(errors.next(), kind)
        earlier.set_result(b"still owed")
        assert read_to_end(sock) == b"still owed\n"


@pytest.mark.parametrize("more_input", [b"", b"\n"])
def test_losing_the_connection_cancels_its_futures(serve, opened, ended, more_input):
    with connect(
        serve(handler := Deferring(), framing=LINES, on_connect=opened, on_close=ended).address
    ) as sock:
        sock.sendall(b"\n")
        future = handler.next()
        sock.sendall(more_input)
        time.sleep(0.02)
        lose(sock, opened.next())
    assert isinstance(ended.next(), ConnectionError)
    assert future.cancelled()


def test_work_on_a_pool_and_on_an_event_loop(serve, make_pool):
    async def shout(line):
        return line.upper()

    pool, loop = make_pool(2), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server = serve(
        lambda conn, line: (
            pool.submit(bytes.title, line)
            if line[0] % 2
            else asyncio.run_coroutine_threadsafe(shout(line), loop)
        ),
        framing=LINES,
    )
    with connect(server.address) as sock:
        replies = finish(sock, b"aa\nbb\n" * 300)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert replies == b"Aa\nBB\n" * 300


@pytest.mark.one_kind
def test_a_full_pool_never_blocks_a_socket_worker(serve, make_pool, errors):
    pool = make_pool(1, max_pending=1)
    with (
        occupied(pool),
        connect(serve(lambda conn, _: pool.submit(bytes), on_error=errors).address) as sock,
    ):
        pool.submit(int)
        sock.sendall(b"x")
        assert isinstance(errors.next(), fastpool.PoolFull)


@pytest.mark.parametrize("keep", ["view", "slice", "obj", "array"])
def test_a_kept_view_never_changes(serve, keep):
    take = {"view": lambda v: v, "slice": lambda v: v[:], "obj": lambda v: v.obj}.get(keep)
    take = take or pytest.importorskip("numpy").frombuffer
    kept = []

    def handler(conn, view):
        assert isinstance(view, memoryview) and view.readonly
        kept.append(take(view))
        return view

    server = serve(handler, zero_copy=True, framing=fastpool.Fixed(64))
    with connect(server.address) as sock:
        assert all(echoes(sock, bytes([n]) * 64) for n in range(50))
    server.close()
    assert [bytes(view) for view in kept] == [bytes([n]) * 64 for n in range(50)]


def test_zero_copy_reuses_its_buffer_and_keeps_it_read_only(serve, server_kind):
    numpy, addresses = pytest.importorskip("numpy"), set()

    def handler(conn, view):
        assert not numpy.frombuffer(view.obj, "u1").flags.writeable
        addresses.add(numpy.frombuffer(view, "u1").__array_interface__["data"][0])
        return view

    with connect(serve(handler, zero_copy=True).address) as sock:
        assert all(echoes(sock) for _ in range(20))
    # A thread that is slow enough to lose the loop trades its own buffer for the loop's.
    assert len(addresses) <= (server_kind["threads"] + 2 if "threads" in server_kind else 1)
    assert addresses.pop() % 4096 == 0
