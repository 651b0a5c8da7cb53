"""What comes before messages: STARTTLS, and the PROXY header."""

import contextlib
import socket
import ssl
import struct
from concurrent.futures import Future

import pytest
from support import PATIENCE, connect, finish, is_ended, read, read_to_end, until

import fastpool
from fastpool import Lines

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def upgrading(serve, server_context, opened, ended):
    """Starts a server whose answer to STARTTLS is `reply`. It lists the lines that it handles."""

    def start(reply=b"go", **options):
        def handler(conn, line):
            seen.append(line)
            if line != b"STARTTLS":
                return line + (b" tls" if conn.ssl_object else b" plain")
            conn.start_tls(server_context)
            with pytest.raises(RuntimeError, match="TLS already"):
                conn.start_tls(server_context)
            return reply

        seen = []
        return serve(handler, framing=Lines(), on_connect=opened, on_close=ended, **options), seen

    return start


def secure(context, sock):
    return context.wrap_socket(sock, server_hostname="localhost")


def test_starttls_replies_in_the_clear_and_then_encrypts(upgrading, client_context, opened, ended):
    with connect(upgrading()[0].address) as plain:
        plain.sendall(b"a\nSTARTTLS\n")
        assert read(plain, 11) == b"a plain\ngo\n"
        with secure(client_context, plain) as sock:
            sock.sendall(b"b\n")
            assert read(sock, 6) == b"b tls\n"
            sock.unwrap()
    assert ended.next() is None
    assert opened.next().ssl_object.version and opened.empty()


@pytest.mark.parametrize("smuggled", [b"evil\n", b"e"])
@pytest.mark.parametrize("buffer_size", [9, 2**18], ids=["in a later read", "in the same read"])
def test_plain_text_behind_starttls_is_never_handled(
    upgrading, client_context, ended, smuggled, buffer_size
):
    server, seen = upgrading(buffer_size=buffer_size)
    with connect(server.address) as plain, pytest.raises((OSError, AssertionError)):
        plain.sendall(b"STARTTLS\n" + smuggled)
        read(plain, 3)
        with secure(client_context, plain) as sock:
            sock.sendall(b"vil\n")
            read(sock, 1)
    error = ended.next()
    assert isinstance(error, ssl.SSLError) if buffer_size == 9 else "plain text" in str(error)
    assert seen == [b"STARTTLS"]


def test_nor_is_any_that_comes_while_its_reply_is_pending(upgrading, ended):
    server, seen = upgrading(reply := Future(), max_in_flight=5)
    with connect(server.address) as sock:
        sock.sendall(b"STARTTLS\n")
        until(lambda: seen)
        sock.sendall(b"evil\nevil\n")
        reply.set_result(b"go")
        assert is_ended(sock)
    assert isinstance(ended.next(), ssl.SSLError) and seen == [b"STARTTLS"]


@pytest.mark.parametrize("end", ["close", "write_eof"])
def test_what_is_sent_during_the_handshake_waits_and_is_encrypted(
    upgrading, client_context, opened, end, tmp_path
):
    (tmp_path / "f").write_bytes(b"file")
    with connect(upgrading()[0].address) as plain, open(tmp_path / "f", "rb") as file:
        plain.sendall(b"STARTTLS\n")
        assert read(plain, 3) == b"go\n"
        conn, turn = opened.next(), Future()
        conn.call_later(0, turn.set_result, None)
        turn.result(PATIENCE)
        assert conn.send(b"secret") and conn.sendfile(file)
        getattr(conn, end)()
        with secure(client_context, plain) as sock:
            assert read_to_end(sock) == b"secret\nfile"


def test_a_handshake_that_never_comes_or_is_cut_is_named(upgrading, ended):
    with connect(upgrading(handshake_timeout=0.05)[0].address) as sock:
        sock.sendall(b"STARTTLS\n")
        assert read_to_end(sock) == b"go\n" and "TLS handshake" in str(ended.next())
    with connect(upgrading()[0].address) as sock:
        assert finish(sock, b"STARTTLS\n") == b"go\n" and "left during" in str(ended.next())


def binary(command=0x21, family=0x11, body=b""):
    return b"\r\n\r\n\0\r\nQUIT\n" + struct.pack(">BBH", command, family, len(body)) + body


V4 = bytes([192, 0, 2, 1, 192, 0, 2, 2]) + struct.pack(">HH", 1234, 80)
V6 = socket.inet_pton(socket.AF_INET6, "2001:db8::1") * 2 + struct.pack(">HH", 65535, 80)
LONGEST = ":".join(["ffff"] * 8)
HEADERS = [
    (b"PROXY TCP4 192.0.2.1 192.0.2.2 1234 80\r\n", ("192.0.2.1", 1234)),
    (b"PROXY TCP6 2001:DB8::1 :: 0 80\r\n", ("2001:db8::1", 0, 0, 0)),
    (b"PROXY TCP6 ::ffff:192.0.2.1 1:: 7 80\r\n", ("::ffff:192.0.2.1", 7, 0, 0)),
    (f"PROXY TCP6 {LONGEST} {LONGEST} 65535 65535\r\n".encode(), (LONGEST, 65535, 0, 0)),
    (f"PROXY UNKNOWN {LONGEST} {LONGEST} 65535 65535\r\n".encode(), None),
    (b"PROXY UNKNOWN\r\n", None),
    (binary(body=V4), ("192.0.2.1", 1234)),
    (binary(family=0x21, body=V6 + b"\4\0\2ab"), ("2001:db8::1", 65535, 0, 0)),
    (binary(body=V4.ljust(4080, b"\0")), ("192.0.2.1", 1234)),
    (binary(0x20, 0), None),
    (binary(0x20, body=V4), None),
    (binary(family=0x31, body=bytes(216)), None),
]


@pytest.mark.parametrize("buffer_size", [1, 2**18])
def test_the_proxy_header_names_the_peer_before_on_connect(serve, opened, buffer_size):
    server = serve(
        proxy_protocol=True, on_connect=lambda conn: opened(conn.peer), buffer_size=buffer_size
    )
    for header, peer in HEADERS:
        with connect(server.address) as sock:
            assert finish(sock, header + b"PROXY data") == b"PROXY data"
            assert opened.next() == (peer or sock.getsockname())


def test_the_proxy_header_comes_before_tls(serve, server_context, client_context):
    server = serve(lambda conn, _: conn.peer[0].encode(), proxy_protocol=True, ssl=server_context)
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = client_context.wrap_bio(incoming, outgoing, server_hostname="localhost")
    outgoing.write(binary(body=V4))  # so that one read holds both it and the hello

    def pump(step):
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                return step()
            sock.sendall(outgoing.read())
            assert incoming.write(sock.recv(65536))

    with connect(server.address) as sock:
        pump(tls.do_handshake)
        tls.write(b"?")
        assert pump(tls.read) == b"192.0.2.1"


def test_a_bad_proxy_header_ends_its_connection_with_a_named_error(serve, opened, ended):
    server = serve(proxy_protocol=True, on_connect=opened, on_close=ended)
    lines = [
        "TCP4 192.0.2.1 192.0.2.2 1 80 ",
        "TCP4 192.0.2.1 192.0.2.2 1",
        "TCP4 192.0.2.1 192.0.2.2 65536 80",
        "TCP4 192.0.2.1 192.0.2.2 +1 80",
        "TCP4 192.0.2.256 192.0.2.2 1 80",
        "TCP4 192.0.2.01 192.0.2.2 1 80",
        "TCP4 ::1 ::1 1 80",
        "TCP6 192.0.2.1 ::1 1 80",
        "TCP6 1::2::3 ::1 1 80",
        "TCP6 1:2:3:4:5:6:7 ::1 1 80",
        "TCP6 1:2:3:4:5:6:7:8:: ::1 1 80",
        "TCP6 ::1: ::1 1 80",
        "UDP4 192.0.2.1 192.0.2.2 1 80",
        "UNKNOWNS",
    ]
    malformed = [f"PROXY {line}\r\n".encode() for line in lines]
    malformed += [b"G", b"\x16\3\1", b"PROXY UNKNOWN\n", b"PROXY \n"]
    malformed += [binary(0x11, body=V4), binary(0x22, body=V4), binary(body=V4[:-1])]
    malformed += [binary(family=0x41, body=V4), binary(family=0x21, body=V4)]
    oversized = [b"PROXY UNKNOWN " + b"x" * 92 + b"\r\n", binary(body=bytes(4081))[:16]]
    for headers, kind, words in [
        (malformed, ConnectionError, "malformed"),
        (oversized, fastpool.MessageTooLarge, "larger"),
        ([b"", b"PROXY TCP4", binary(body=V4)[:-1]], ConnectionResetError, "left before"),
    ]:
        for header in headers:
            with connect(server.address) as sock:
                assert finish(sock, header) == b""
            error = ended.next()
            assert type(error) is kind and words in str(error) and "PROXY" in str(error), header
    assert opened.empty() and server.stats().messages == 0


def test_bytes_do_not_extend_the_time_for_a_proxy_header(serve, ended):
    server = serve(proxy_protocol=True, handshake_timeout=0.1, on_close=ended)
    header = iter(binary(body=bytes(4080))[:-1])

    def trickle():
        with contextlib.suppress(ConnectionError):
            sock.send(bytes([next(header)]))
        return not ended.empty()

    with connect(server.address) as sock:
        until(trickle)
    error = ended.next()
    assert isinstance(error, TimeoutError) and "PROXY" in str(error)
