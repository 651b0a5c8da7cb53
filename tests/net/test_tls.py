import random
import shutil
import socket
import ssl
import subprocess

import pytest
import trustme
from support import PATIENCE, WINDOWS, connect, echoes, in_background, is_ended, read, read_to_end

import fastpool

LINES = fastpool.Lines()


@pytest.fixture
def dial(client_context):
    def dial(server, name="localhost"):
        return client_context.wrap_socket(
            connect(server.address), server_hostname=name, suppress_ragged_eofs=False
        )

    return dial


@pytest.mark.parametrize(
    "version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"]
)
@pytest.mark.parametrize("buffer_size", [50, 262144])
def test_echo_and_a_clean_shutdown(serve, echo, server_context, dial, ended, version, buffer_size):
    server_context.maximum_version = version
    with dial(serve(echo, ssl=server_context, buffer_size=buffer_size, on_close=ended)) as sock:
        assert all(
            echoes(sock, random.Random(size).randbytes(size)) for size in (1, 16384, 16385, 60_000)
        )
        sock.unwrap()
    assert ended.next() is None


def test_replies_of_every_kind_outlive_a_half_close(serve, server_context, dial, make_pool):
    pool, big = make_pool(1), b"x" * 3_000_000

    def handler(conn, line):
        return (
            iter([line] * 2)
            if line == b"i"
            else pool.submit_later(0.02, lambda: conn.send(b"sent") and big)
        )

    with dial(serve(handler, ssl=server_context, framing=LINES)) as sock:
        sock.sendall(b"i\nf\n")
        socket.socket.shutdown(sock, socket.SHUT_WR)
        assert read_to_end(sock) == b"i\ni\nsent\n" + big + b"\n"  # and then close_notify


def test_client_certificates_alpn_and_sni(
    serve, authority, server_context, client_context, dial, ended
):
    other = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("other.example").configure_cert(other)
    for context in (server_context, other):
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
        context.set_alpn_protocols(["chat"])
    server_context.sni_callback = lambda session, name, _: setattr(session, "context", other)
    client_context.set_alpn_protocols(["h2", "chat"])

    def greet(conn):
        session = conn.ssl_object
        name = session.getpeercert()["subjectAltName"][0][1]
        conn.send(f"{name} {session.selected_alpn_protocol()}".encode())

    server = serve(ssl=server_context, on_connect=greet, on_close=ended)
    with pytest.raises(OSError), dial(server, "other.example") as sock:
        sock.recv(1)
    assert isinstance(ended.next(), ssl.SSLError)
    authority.issue_cert("client.example").configure_cert(client_context)
    with dial(server, "other.example") as sock:
        assert read(sock, 19) == b"client.example chat"


@pytest.mark.parametrize(
    ("sent", "error"),
    [
        (b"", TimeoutError),
        (b"\x16\x03\x01", TimeoutError),
        (b"GET / HTTP/1.1\r\n\r\n", ssl.SSLError),
        (None, ConnectionError),
    ],
    ids=["silent", "stalled", "plain text", "leaves"],
)
def test_a_bad_handshake_drops_only_that_client(
    serve, server_context, dial, opened, ended, sent, error
):
    server = serve(
        ssl=server_context, workers=1, handshake_timeout=0.5, on_connect=opened, on_close=ended
    )
    with dial(server) as good, connect(server.address) as bad:
        bad.shutdown(socket.SHUT_WR) if sent is None else bad.sendall(sent)
        assert echoes(good)
        assert is_ended(bad) and isinstance(ended.next(), error)
        assert echoes(good)
    assert opened.qsize() == 1


def test_a_corrupt_record_ends_the_connection(serve, server_context, dial, ended):
    with dial(serve(ssl=server_context, on_close=ended)) as sock:
        assert echoes(sock)
        socket.socket.sendall(sock, b"\x17\x03\x03\x00\x20" + bytes(32))
        assert isinstance(ended.next(), ssl.SSLError)


@pytest.mark.skipif(WINDOWS or not shutil.which("openssl"), reason="needs the openssl program")
def test_openssl_s_client(serve, authority, server_context):
    server = serve(
        lambda conn, line: conn.close() or line.upper(), ssl=server_context, framing=LINES
    )
    with authority.cert_pem.tempfile() as trusted:
        done = subprocess.run(
            [
                "openssl",
                "s_client",
                "-quiet",
                "-verify_return_error",
                "-CAfile",
                trusted,
                "-connect",
                "{}:{}".format(*server.address),
            ],
            input=b"hello\n",
            capture_output=True,
            timeout=PATIENCE,
        )
    assert (done.returncode, done.stdout) == (0, b"HELLO\n")


def test_our_client(serve, server_context, client_context, ended):
    server = serve(ssl=server_context, framing=fastpool.LengthPrefixed(), on_close=ended)
    messages = [random.Random(n).randbytes(n * 20_000) for n in range(40)]
    options = {"framing": fastpool.LengthPrefixed(), "ssl": client_context, "timeout": PATIENCE}
    with fastpool.Client(server.address, **options) as client:
        assert client.request_many(messages) == messages
    assert ended.next() is None
    with (
        fastpool.Client(server.address, **options) as client,
        in_background(lambda: list(map(client.send, messages))),
    ):
        assert [client.receive() for _ in messages] == messages
    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trustme.CA().configure_trust(stranger)
    with pytest.raises(ssl.SSLCertVerificationError):
        fastpool.Client(server.address, framing=None, ssl=stranger)
    with pytest.raises(ValueError, match="server's context"):
        fastpool.Client(server.address, framing=None, ssl=server_context)


def test_what_our_client_sent_last_survives_its_close(serve, server_context, client_context, ended):
    sizes = []
    server = serve(lambda conn, data: sizes.append(len(data)), ssl=server_context, on_close=ended)
    with fastpool.Client(server.address, framing=None, ssl=client_context) as client:
        client.send(bytes(5_000_000))
    assert (ended.next(), sum(sizes)) == (None, 5_000_000)
