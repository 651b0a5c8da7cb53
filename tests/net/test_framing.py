"""The framings, against a model written from their description."""

import socket
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import connect, echoes, finish, is_ended, read_to_end

import fastpool
from fastpool import Delimited, Fixed, IncompleteMessage, LengthPrefixed, Lines, MessageTooLarge


def cut(framing, stream):
    """The messages in a whole stream, and the error that it ends with."""
    messages = []
    while stream:
        if isinstance(framing, Fixed):
            message, whole, stream = (
                stream[: framing.size],
                len(stream) >= framing.size,
                stream[framing.size :],
            )
            size = 0
        elif isinstance(framing, LengthPrefixed):
            prefix, rest = stream[: framing.size], stream[framing.size :]
            size = int.from_bytes(prefix.ljust(framing.size, b"\0"), framing.byteorder)
            message, whole, stream = (
                rest[:size],
                len(prefix) == framing.size and len(rest) >= size,
                rest[size:],
            )
        else:
            delimiter = b"\n" if isinstance(framing, Lines) else framing.delimiter
            message, whole, stream = stream.partition(delimiter)
            if isinstance(framing, Lines):
                message = message.removesuffix(b"\r")
            size = len(message)
            if not whole:  # its end may be the start of a delimiter
                size = min(n for n in range(size + 1) if delimiter.startswith(message[n:]))
        if size > getattr(framing, "max_size", 0):
            return messages, MessageTooLarge
        if not whole:
            return messages, IncompleteMessage
        messages.append(message)
    return messages, None


def texts(**sizes):
    return st.lists(st.sampled_from(b"\0\0\1\3ab\r\n"), **sizes).map(bytes)


limits = st.integers(1, 20)
framings = st.one_of(
    st.builds(Lines, max_size=limits),
    st.builds(Delimited, texts(min_size=1, max_size=3), limits),
    st.builds(
        LengthPrefixed, st.sampled_from([1, 2, 4, 8]), st.sampled_from(["big", "little"]), limits
    ),
    st.builds(Fixed, limits),
)


@settings(max_examples=400)
@given(framings, texts(max_size=80), st.integers(1, 12), st.booleans())
def test_however_a_stream_is_split_the_same_messages_come_out(
    framing, stream, read_size, zero_copy
):
    messages, error = [], None
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(stream)
        theirs.shutdown(socket.SHUT_WR)
        try:
            fastpool.serve_socket(
                ours,
                lambda conn, message: messages.append(message),
                framing=framing,
                buffer_size=read_size,
                zero_copy=zero_copy,
            )
        except fastpool.Error as caught:
            error = type(caught)
    assert (messages, error) == cut(framing, stream)


@pytest.mark.parametrize(
    ("framing", "sent", "received"),
    [
        (Lines(), b"a\r\n\nb\n", b"a\n\nb\n"),
        (Lines(b"\r\n"), b"a\n", b"a\r\n"),
        (Delimited(bytearray(b"<>")), b"a<<><>", b"a<<><>"),
        (LengthPrefixed(), b"\0\0\0\2ab\0\0\0\0", b"\0\0\0\2ab\0\0\0\0"),
        (LengthPrefixed(2, "little"), b"\1\0a", b"\1\0a"),
        (Fixed(2), b"abcd", b"abcd"),
    ],
    ids=repr,
)
def test_replies_are_framed(serve, echo, framing, sent, received):
    with connect(serve(echo, framing=framing).address) as sock:
        assert finish(sock, sent) == received


def test_a_batch_is_all_the_whole_records(serve):
    with connect(
        serve(lambda conn, data: b"[" + data + b"]", framing=Fixed(2, batch=True)).address
    ) as sock:
        sock.sendall(b"abcde")
        assert sock.recv(100) == b"[abcd]"
        assert finish(sock, b"f") == b"[ef]"


@pytest.mark.parametrize(
    ("framing", "request_", "reply"),
    [
        (Lines(), b"\n", b"a\nb"),
        (Delimited(b"--"), b"--", b"a--b"),
        (Delimited(b"--"), b"--", b"a-"),
        (LengthPrefixed(1), b"\0", bytes(256)),
    ],
)
def test_a_reply_that_cannot_be_framed_is_refused_whole(
    serve, opened, errors, framing, request_, reply
):
    server = serve(lambda conn, _: reply, framing=framing, on_connect=opened, on_error=errors)
    with connect(server.address) as sock:
        with pytest.raises(ValueError):
            opened.next().send(reply)
        assert finish(sock, request_) == b""
    assert isinstance(errors.next(), ValueError)


@pytest.mark.parametrize(
    ("framing", "good", "bad"),
    [
        (Lines(max_size=4), b"abcd\n", b"abcde"),
        (Delimited(b"--", 4), b"abcd--", b"abcde"),
        (LengthPrefixed(8, max_size=4), bytes(7) + b"\4abcd", b"\xff" * 8),
    ],
)
def test_a_message_past_its_limit_is_refused_as_soon_as_known(
    serve, echo, ended, framing, good, bad
):
    server = serve(echo, framing=framing, workers=1, on_close=ended)
    with connect(server.address) as sock, connect(server.address) as other:
        sock.sendall(good + bad)
        assert read_to_end(sock) == good
        error = ended.next()
        assert echoes(other, good)
    assert isinstance(error, MessageTooLarge)
    assert "4 bytes" in str(error)


def test_a_message_may_be_larger_than_the_buffer(serve, echo):
    message = (5 << 20).to_bytes(4) + bytes(range(256)) * (5 << 12)
    with connect(serve(echo, framing=LengthPrefixed(), buffer_size=4096).address) as sock:
        assert finish(sock, message) == message


@pytest.mark.slow
@pytest.mark.parametrize(
    "framing", [Lines(max_size=2**30), Delimited(b"ba", 2**30)], ids=["lines", "delimited"]
)
def test_the_search_for_a_delimiter_is_linear(framing):
    # 32,768 reads. Searching from the start after each would go through 2 TB.
    ours, theirs = socket.socketpair()
    sizes, size = [], 128 << 20
    ending = getattr(framing, "delimiter", b"\n")
    sender = threading.Thread(target=finish, args=(theirs, b"a" * size + ending))
    began = time.thread_time()
    with theirs:
        sender.start()
        fastpool.serve_socket(
            ours, lambda conn, m: sizes.append(len(m)), framing=framing, buffer_size=4096
        )
        sender.join()
    assert sizes == [size]
    assert time.thread_time() - began < 30


def test_the_end_of_the_stream_inside_a_message(serve, echo, ended):
    with connect(serve(echo, framing=Lines(), on_close=ended).address) as sock:
        assert finish(sock, b"whole\npart") == b"whole\n"
        assert is_ended(sock)
    assert isinstance(ended.next(), IncompleteMessage)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Lines("\n"), "newline"),
        (lambda: Lines(b";"), "newline"),
        (lambda: Lines(max_size=0), "max_size"),
        (lambda: Delimited(b""), "delimiter"),
        (lambda: LengthPrefixed(3), "size"),
        (lambda: LengthPrefixed(4, "middle"), "byteorder"),
        (lambda: Fixed(0), "size"),
    ],
)
def test_a_bad_framing_argument_is_named(make, name):
    with pytest.raises((TypeError, ValueError), match=name):
        make()
