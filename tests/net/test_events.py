"""Timers, half-closes, on_drain, on_shutdown, and a connection's own settings."""

import contextlib
import contextvars
import queue
import socket
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import Future

import pytest
from marks import needs_unix
from support import (
    PATIENCE,
    Thing,
    connect,
    echoes,
    fail,
    finish,
    in_background,
    read,
    read_to_end,
    until,
)

import fastpool
from fastpool import Lines

pytestmark = pytest.mark.timeout(120)
BIG = bytes(range(256)) * 2**16


def test_timers_run_in_order_in_the_connection_s_context_and_never_early(serve):
    name = contextvars.ContextVar("name")

    def on_connect(conn):
        def ring(text, due):
            conn.send(name.get() + text if time.monotonic() >= due - 0.02 else b"early")

        name.set(b"/")
        for delay, text in [(0.15, b"c"), (0, b"a"), (0.06, b"x"), (0.1, b"b"), (1e99, b"y")]:
            timer = conn.call_later(delay, ring, text, time.monotonic() + delay)
            if text == b"x":
                assert timer.cancel() and not timer.cancel()
        conn.call_later(0.15, conn.close)

    with connect(serve(on_connect=on_connect).address) as sock:
        assert read_to_end(sock) == b"/a/b/c"


def test_a_chain_of_timers_leaves_turns_for_messages(serve):
    def again(conn):
        conn.call_later(0, again, conn)

    with connect(serve(on_connect=again).address) as sock:
        assert all(echoes(sock) for _ in range(20))


def test_timers_are_dropped_with_their_connection(serve, opened, ended):
    with connect(serve(on_connect=opened, on_close=ended).address):
        conn, thing = opened.next(), Thing()
        timer, ref = conn.call_later(1000, print, thing), weakref.ref(thing)
        del thing
    assert ended.next() is None
    until(lambda: ref() is None)
    assert not timer.cancel() and not conn.call_later(0, print).cancel()


def test_cancelled_timers_take_no_memory(serve, opened):
    with connect(serve(on_connect=opened).address):
        conn = opened.next()
        conn.call_later(1000, print)
        tracemalloc.start()
        for _ in range(5000):
            conn.call_later(2000, print).cancel()
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert used < 50_000


def test_a_timer_is_no_progress_and_its_failure_is_a_handler_s(serve, opened, ended, errors):
    def tick(conn):
        conn.call_later(0.005, tick, conn)

    with connect(serve(on_connect=tick, idle_timeout=0.05, on_close=ended).address):
        assert "idle_timeout" in str(ended.next())

    async def coroutine():
        pass

    server = serve(on_connect=opened, on_close=ended, on_error=errors)
    for call, kind in [((fail, KeyError()), KeyError), ((coroutine,), TypeError)]:
        with connect(server.address) as sock:
            (conn := opened.next()).call_later(0, *call)
            assert read_to_end(sock) == b""
        assert type(error := errors.next()) is kind and ended.next() is error
    for delay, fn, words in [(-1, print, "delay"), (float("nan"), print, "delay"), (1, 1, "fn")]:
        with pytest.raises((TypeError, ValueError), match=words):
            conn.call_later(delay, fn)


def test_idle_timeout_can_be_set_and_lifted_for_one_connection(serve, opened, ended):
    server = serve(on_connect=opened, on_close=ended)
    with connect(server.address) as patient:
        assert opened.next().idle_timeout is None
        with connect(server.address):
            conn = opened.next()
            conn.idle_timeout = 0.03
            assert "idle_timeout" in str(ended.next()) and conn.idle_timeout == 0.03
        assert echoes(patient)
    assert ended.next() is None
    with pytest.raises(ValueError, match="idle_timeout"):
        conn.idle_timeout = 0

    def lift(conn):
        conn.idle_timeout = None
        conn.call_later(0.3, conn.send, b"alive")

    with connect(serve(on_connect=lift, idle_timeout=0.1).address) as sock:
        assert read(sock, 5) == b"alive"


def test_local_and_setsockopt_act_on_the_socket_while_there_is_one(serve, opened, ended):
    server = serve(on_connect=opened, on_close=ended)
    with connect(server.address) as sock:
        conn = opened.next()
        assert conn.local == sock.getpeername()
        conn.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        conn.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, bytes(4))
        with pytest.raises(OSError):
            conn.setsockopt(socket.SOL_SOCKET, 9999, 1)
        with pytest.raises(TypeError, match="bytes-like"):
            conn.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, "1")
    assert ended.next() is None and conn.local == server.address
    with pytest.raises(OSError, match="has ended"):
        conn.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


@pytest.mark.skipif(not hasattr(socket, "TCP_CORK"), reason="needs an option that a peer can see")
def test_an_option_takes_effect(serve):
    def cork(conn):
        conn.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)

    with connect(serve(on_connect=cork).address) as sock:
        began = time.monotonic()
        assert echoes(sock) and time.monotonic() - began > 0.15


@needs_unix
def test_local_on_a_unix_socket_is_its_path(serve, opened, path):
    with connect(serve(address=path, on_connect=opened).address):
        assert opened.next().local == str(path)


def wrap(sock, context):
    return sock if context is None else context.wrap_socket(sock, server_hostname="localhost")


def test_write_eof_follows_the_reply_and_input_goes_on(serve, ended, contexts):
    lines, reply = [], Future()

    def handler(conn, line):
        lines.append(line)
        if line == b"first":
            conn.send_raw(BIG)
            conn.write_eof()
            assert not conn.send(b"late")
            return reply

    server = serve(handler, framing=Lines(), on_close=ended, ssl=contexts[0], max_in_flight=2)
    with wrap(connect(server.address), contexts[1]) as sock:
        sock.sendall(b"first\n")
        assert read(sock, len(BIG)) == BIG
        reply.set_result(b"reply")
        assert read_to_end(sock) == b"reply\n"
        sock.sendall(b"second\n")
        until(lambda: lines == [b"first", b"second"])
        assert ended.empty()
    assert ended.next() is None


def test_a_reply_after_write_eof_is_an_error(serve, echo, ended, errors):
    server = serve(echo, on_connect=lambda conn: conn.write_eof(), on_close=ended, on_error=errors)
    with connect(server.address) as sock:
        assert read_to_end(sock) == b""
        sock.sendall(b"x" * 5000)
    assert "after write_eof()" in str(error := ended.next()) and errors.next() is error


@pytest.mark.parametrize("end", ["close", "write_eof", "stop"])
def test_on_eof_can_keep_a_connection_open_for_send(serve, echo, opened, ended, end):
    server = serve(echo, on_eof=lambda conn: opened(conn) or True, on_close=ended)
    with connect(server.address) as sock:
        sock.sendall(b"echo ")
        sock.shutdown(socket.SHUT_WR)
        conn = opened.next()
        assert conn.send(b"later")
        conn.drain(PATIENCE)
        assert read(sock, 10) == b"echo later" and ended.empty()
        server.close(PATIENCE) if end == "stop" else getattr(conn, end)()
        assert read_to_end(sock) == b"" and ended.next() is None and opened.empty()


def test_otherwise_it_closes_after_what_on_eof_sent(serve, ended, errors):
    def on_eof(conn):
        conn.send(b"bye")

    server = serve(framing=Lines(), on_eof=on_eof, on_close=ended)
    with connect(server.address) as sock:
        assert finish(sock, b"a\n") == b"a\nbye\n" and ended.next() is None
    with connect(server.address) as sock:
        assert finish(sock, b"a\nb") == b"a\n" and ended.next().partial == b"b"
    with connect(serve(on_eof=lambda _: fail(KeyError()), on_error=errors).address) as sock:
        assert finish(sock) == b"" and type(errors.next()) is KeyError


def test_on_drain_paces_a_sender_in_bounded_memory(serve, contexts):
    def pump(conn):
        assert conn.buffered <= 100_000
        conn.state = conn.state or 0
        while conn.buffered <= 100_000 and conn.state < len(BIG):
            conn.send(BIG[conn.state : conn.state + 30_000])
            conn.state += 30_000
        if conn.state >= len(BIG):
            conn.close()

    options = {"write_high_water": 100_000, "max_write_buffer": 140_000, "ssl": contexts[0]}
    server = serve(on_connect=pump, on_drain=pump, **options)
    with wrap(connect(server.address), contexts[1]) as sock:
        assert read_to_end(sock) == BIG


@pytest.mark.one_kind
def test_on_drain_is_not_called_for_output_that_is_high_again(serve):
    levels, refilled = [], threading.Event()

    def on_connect(conn):
        conn.send(bytes(2000))
        conn.drain(PATIENCE)
        conn.send(BIG)
        refilled.set()

    server = serve(
        threads=2,
        write_high_water=1000,
        on_connect=on_connect,
        on_drain=lambda conn: levels.append(conn.buffered),
    )
    with connect(server.address) as sock:
        assert refilled.wait(PATIENCE)
        assert read(sock, 2000 + len(BIG)) == bytes(2000) + BIG
        assert max(until(lambda: levels)) <= 1000


def test_with_on_drain_sends_do_not_hold_back_input_but_replies_do(serve, opened):
    drains, lines = [], []

    def handler(conn, line):
        lines.append(line)
        return BIG.replace(b"\n", b" ") if line == b"big" else None

    server = serve(handler, framing=Lines(), on_connect=opened, on_drain=drains.append)
    with connect(server.address) as sock:
        conn = opened.next()
        conn.send_raw(BIG)
        sock.sendall(b"a\nbig\nb\n")
        until(lambda: conn.buffered > len(BIG))
        assert lines == [b"a", b"big"] and not drains
        read(sock, 2 * len(BIG) + 1)
        until(lambda: drains and len(lines) == 3)
        assert finish(sock) == b""
    assert drains == [conn]


def test_with_on_shutdown_a_connection_is_served_until_it_closes(serve, opened, ended):
    def handler(conn, line):
        if line == b"quit":
            conn.close()
        return line

    server = serve(
        handler,
        framing=Lines(),
        on_connect=opened,
        on_shutdown=lambda conn: conn.send(b"closing"),
        on_close=ended,
    )
    with connect(server.address) as sock, connect(server.address) as stubborn:
        opened.next(), opened.next()
        with in_background(server.close, PATIENCE):
            assert read(sock, 8) == read(stubborn, 8) == b"closing\n"
            assert all(echoes(sock, b"more\n") for _ in range(3))
            assert finish(sock, b"quit\n") == b"quit\n" and ended.next() is None
            assert echoes(stubborn, b"more\n")
            server.close(0)
            assert "server closed" in str(ended.next())


def test_on_shutdown_follows_the_messages_that_had_come(server_kind):
    server = fastpool.Server(
        fastpool.handlers.echo,
        ("127.0.0.1", 0),
        on_shutdown=lambda conn: (conn.send(b" bye"), conn.close()),
        **server_kind,
    )
    with connect(server.address) as sock:
        sock.sendall(b"asked")
        server.start().close(PATIENCE)
        assert read_to_end(sock) == b"asked bye"


@pytest.mark.one_kind
@pytest.mark.parametrize("where", ["measure", "timer", "on_drain", "on_eof", "on_shutdown"])
def test_with_threads_each_of_these_may_block(serve, opened, where):
    def block(conn):
        if not inside.is_set():
            inside.set()
            assert gate.wait(PATIENCE)

    def measure(view):
        return (where == "measure" and block(None)) or 1

    inside, gate = threading.Event(), threading.Event()
    options = {where: block} if where.startswith("on_") else {}
    server = serve(
        threads=2,
        framing=fastpool.Measured(measure),
        on_connect=opened,
        write_high_water=1,
        **options,
    )
    with connect(server.address) as sock, contextlib.ExitStack() as stack:
        conn = opened.next()
        other = stack.enter_context(connect(server.address))
        stack.callback(gate.set)
        opened.next()
        {
            "measure": lambda: sock.sendall(b"x"),
            "timer": lambda: conn.call_later(0, block, conn),
            "on_drain": lambda: conn.send(b"xx"),
            "on_eof": lambda: sock.shutdown(socket.SHUT_WR),
            "on_shutdown": lambda: server._runtime.begin_close(PATIENCE),
        }[where]()
        assert inside.wait(PATIENCE)
        other.settimeout(PATIENCE / 3)
        assert echoes(other, b"a")


@pytest.mark.one_kind
def test_changes_wait_for_the_reply_of_a_handler_that_blocks_and_its_file_does_not(serve, tmp_path):
    def handler(conn, message):
        if message != b"first":
            messages.put(message)
            return None
        conn.framing = fastpool.Fixed(2)
        conn.read_next(1)
        with open(tmp_path / "f", "rb") as file:
            conn.sendfile(file)
        conn.drain(PATIENCE)
        conn.send(b"sent")
        conn.write_eof()
        assert gate.wait(PATIENCE)
        return b"reply"

    (tmp_path / "f").write_bytes(BIG)
    gate, messages = threading.Event(), queue.SimpleQueue()
    with connect(serve(handler, framing=Lines(), threads=1).address) as sock:
        sock.sendall(b"first\nabc")
        assert read(sock, len(BIG) + 5) == BIG + b"sent\n"
        gate.set()
        assert read_to_end(sock) == b"reply\n"
        assert [messages.get(timeout=PATIENCE) for _ in range(2)] == [b"a", b"bc"]


@pytest.mark.parametrize("name", ["on_eof", "on_drain", "on_shutdown", "proxy_protocol"])
def test_a_bad_argument_is_named(name):
    with pytest.raises(TypeError, match=name):
        fastpool.Server(print, ("127.0.0.1", 0), **{name: "v2"})
