"""No reply is cut short or held back, no loss is called clean, and no rubbish is sent."""

import array
import asyncio
import concurrent.futures as cf
import contextlib
import ctypes
import io
import socket
import ssl
import threading
import traceback

import pytest
from support import LOCAL, PATIENCE, connect, finish, in_background, read, read_to_end, until

import fastpool

LINES = fastpool.Lines()


def test_sends_behind_a_large_reply_have_all_of_max_write_buffer(serve, contexts, opened, ended):
    reply = bytes(30 << 20)
    server = serve(
        lambda *_: reply, ssl=contexts[0], max_write_buffer=1000, on_connect=opened, on_close=ended
    )
    for extra in (False, True):
        sock = connect(server.address)
        with (
            contexts[1].wrap_socket(sock, server_hostname="localhost")
            if contexts[1]
            else sock as sock
        ):
            sock.sendall(b"x")
            conn = opened.next()
            until(lambda conn=conn: conn.buffered)
            assert conn.send(b"a" * 400) and conn.send(b"b" * 400)
            if extra:
                assert not all(conn.send(bytes(400)) for _ in range(100_000))
                assert isinstance(ended.next(), fastpool.WriteBufferFull)
            else:
                conn.close()
                assert read_to_end(sock) == reply + b"a" * 400 + b"b" * 400
        assert extra or ended.next() is None


@contextlib.contextmanager
def event_loop():
    async def call(function):
        return function()

    with contextlib.closing(asyncio.new_event_loop()) as loop, in_background(loop.run_forever):
        try:
            yield lambda function: asyncio.run_coroutine_threadsafe(call(function), loop)
        finally:
            loop.call_soon_threadsafe(loop.stop)


@pytest.mark.parametrize("runner", [fastpool.Pool, cf.ThreadPoolExecutor, event_loop])
def test_close_in_a_returned_task_does_not_wait_for_itself(runner):
    def handler(conn, data):
        future = submit(lambda: server.close(2 * PATIENCE) or b"bye")
        until(lambda: "closed" in repr(server))  # it is in close() before we return it
        return future

    with runner() as tasks, fastpool.Server(handler, LOCAL) as server:
        submit = getattr(tasks, "submit", tasks)
        with connect(server.address) as sock:
            assert finish(sock, b"x") == b"bye"


@pytest.mark.parametrize("runner", [fastpool.Pool, cf.ThreadPoolExecutor])
@pytest.mark.parametrize("kind", [fastpool.Future, cf.Future])
def test_close_in_any_other_task_waits(runner, kind, ended):
    reply = kind()
    reply.set_running_or_notify_cancel()
    server = fastpool.Server(lambda *_: reply, LOCAL, on_close=ended)
    with runner() as tasks, server, connect(server.address) as sock:
        sock.sendall(b"x")
        until(lambda: server.stats().messages)
        closing = tasks.submit(server.close, PATIENCE)
        assert not cf.wait([closing], 0.1).done
        reply.set_result(b"late")
        assert finish(sock) == b"late"
        assert (closing.result(PATIENCE), ended.get_nowait()) == (None, None)


@pytest.mark.parametrize(
    ("framing", "whole", "rest"),
    [(LINES, b"a\n", b"last:1|c"), (fastpool.LengthPrefixed(1), b"\1a", b"\5ab")],
)
def test_what_was_left_of_a_message_is_in_the_error(serve, echo, ended, framing, whole, rest):
    with connect(serve(echo, framing=framing, buffer_size=3, on_close=ended).address) as sock:
        assert finish(sock, whole + rest) == whole
    assert ended.next().partial == rest
    assert fastpool.IncompleteMessage().partial == b""


def records(sock, context, *messages):
    """Shakes hands, and returns the record of each message, unsent."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = context.wrap_bio(incoming, outgoing, server_hostname="localhost")
    while True:
        with contextlib.suppress(ssl.SSLWantReadError):
            session.do_handshake()
            sock.sendall(outgoing.read())
            return [session.write(message) and outgoing.read() for message in messages]
        sock.sendall(outgoing.read())
        incoming.write(sock.recv(65536))


@pytest.mark.parametrize("kept", [0, 1, 5, -1], ids="{} bytes".format)
@pytest.mark.parametrize("framing", [None, LINES])
def test_tls_that_ends_inside_a_record_is_not_clean(
    serve, server_context, client_context, ended, framing, kept
):
    seen = []
    server = serve(lambda _, m: seen.append(m), ssl=server_context, framing=framing, on_close=ended)
    with connect(server.address) as sock:
        whole, cut = records(sock, client_context, b"first\n", b"x" * 5000 + b"\n")
        finish(sock, whole + cut[:kept])
    assert isinstance(ended.next(), fastpool.IncompleteMessage if kept else type(None))
    assert [message.strip() for message in seen] == [b"first"]


def test_a_bad_record_loses_no_earlier_message_and_its_error_keeps_no_view_of_ours(
    serve, server_context, client_context, ended
):
    seen = []
    server = serve(lambda _, m: seen.append(m), ssl=server_context, on_close=ended)
    with connect(server.address) as sock:
        good, bad = records(sock, client_context, b"good", b"bad")
        sock.sendall(good + bad[:-1] + bytes([bad[-1] ^ 1]))
        error = ended.next()
    assert isinstance(error, ssl.SSLError) and seen == [b"good"]
    (view,) = (
        value
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == ssl.__file__
        for value in frame.f_locals.values()
        if isinstance(value, memoryview)
    )
    with pytest.raises(ValueError, match="released"):
        bytes(view)


def rubbish():
    numpy = pytest.importorskip("numpy")
    return [
        numpy.str_("ab"),
        numpy.array(["ab"]),
        numpy.array([b"a", b"b"], dtype=object),
        numpy.array([b"a", b"b", b"c"], dtype=object)[::2],
        memoryview(numpy.zeros(1, [("n", "u1"), ("thing", "O")])),
        (ctypes.c_char_p * 1)(b"a"),
        (ctypes.py_object * 1)(b"a"),
        *[numpy.array(["ab"], "T") for _ in range(hasattr(numpy.dtypes, "StringDType"))],
    ]


def test_text_and_addresses_are_not_bytes(serve, opened, errors):
    for value in rubbish():
        server = serve(
            lambda conn, line, value=value: iter([value]) if line else value,
            framing=LINES,
            workers=1,
            on_connect=opened,
            on_error=errors,
        )
        for request in (b"", b"iterator"):
            with fastpool.Client(server.address, framing=LINES, timeout=PATIENCE) as client:
                for send in (client.request, opened.next().send):
                    with pytest.raises(TypeError, match="bytes-like"):
                        send(value)
                with pytest.raises(ConnectionError):
                    client.request(request)
            assert isinstance(errors.next(), TypeError)


def test_numbers_in_any_layout_are_still_bytes(serve):
    numpy, framing = pytest.importorskip("numpy"), fastpool.LengthPrefixed()
    values = [
        numpy.arange(6).reshape(2, 3).T,
        numpy.array([1j]),
        numpy.array([1], "datetime64[s]"),
        numpy.ones(2, [("Owl", "u1"), ("zoo", "f4")]),
        numpy.bytes_(b"ab"),
        array.array("d", [1]),
    ]
    with fastpool.Client(serve(framing=framing).address, framing=framing) as client:
        replies = client.request_many(values)
    assert replies == [b"ab" if isinstance(v, bytes) else v.tobytes() for v in values]


@pytest.mark.parametrize(
    ("framing", "wire"), [(None, b"a\nb"), (fastpool.Delimited(b";"), b"a\n;b;")]
)
def test_a_file_is_sent_by_lines_only_with_a_framing(serve, framing, wire):
    with connect(serve(lambda *_: io.BytesIO(b"a\nb"), framing=framing).address) as sock:
        assert finish(sock, b";") == wire


@pytest.mark.parametrize(
    ("how", "size"), [("sends", 1), ("yields", 1), ("yields", 5_000_000), ("returned", 1)]
)
def test_under_serve_socket_output_goes_before_the_handler_blocks(poller, how, size):
    first, gate = b"x" * size, threading.Event()

    def wait():
        return b"second" if gate.wait(2 * PATIENCE) else b"never"

    def yields(conn, line):
        yield first
        yield wait()

    handler = {
        "sends": lambda conn, line: conn.send(first) and wait(),
        "yields": yields,
        "returned": lambda conn, line: wait() if line else first,
    }[how]
    ours, theirs = socket.socketpair()
    with theirs, in_background(lambda: fastpool.serve_socket(ours, handler, framing=LINES)):
        theirs.settimeout(PATIENCE)
        theirs.sendall(b"\nnext\n" if how == "returned" else b"\n")
        assert read(theirs, size + 1) == first + b"\n"
        gate.set()
        assert finish(theirs) == b"second\n"


def test_under_serve_socket_a_send_gives_up_waiting_for_a_peer_that_is_not_reading(poller):
    sent = threading.Event()

    def handler(conn, data):
        assert conn.send(bytes(20 << 20)) and conn.send(b"end")
        sent.set()

    ours, theirs = socket.socketpair()
    with theirs, in_background(fastpool.serve_socket, ours, handler):
        theirs.settimeout(PATIENCE)
        theirs.sendall(b"x")
        theirs.shutdown(socket.SHUT_WR)
        assert sent.wait(PATIENCE)
        assert read_to_end(theirs) == bytes(20 << 20) + b"end"
