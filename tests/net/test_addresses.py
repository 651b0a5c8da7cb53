"""What a server's ``address`` may be, and which sockets each form opens."""

import contextlib
import errno
import socket

import pytest
from marks import needs_ipv6, needs_unix
from support import LOCAL, PATIENCE, connect, finish, read_to_end

import fastpool
from fastpool.net import _address


@pytest.fixture
def listen():
    made = []

    def listen(address, *rest):
        listeners = _address.listen_on(address, None, False, *rest)
        made.extend(listeners)
        return listeners

    yield listen
    for listener in made:
        listener.close()


@pytest.fixture
def binds(monkeypatch):
    """Records each socket that is bound. ``failures`` are the errors that a family's binds get."""

    class Recording(socket.socket):
        def bind(self, name):
            Recording.sockets.append(self)
            if codes := Recording.failures.get(self.family):
                raise OSError(codes.pop(), "as the test asked")
            super().bind(name)

    Recording.sockets, Recording.failures = [], {}
    monkeypatch.setattr(socket, "socket", Recording)
    return Recording


def still_open(binds):
    return [sock for sock in binds.sockets if sock.fileno() >= 0]


def hosts(listeners):
    return [listener.address[0] for listener in listeners]


@pytest.mark.parametrize(
    "address",
    [
        LOCAL,
        ["127.0.0.1", 0],
        ["127.0.0.1", "0"],
        ("127.0.0.1", " 0\n"),
        ["127.0.0.1", 0, 0, 0],
        ("localhost", 0),
        "127.0.0.1:0",
        ["127.0.0.1:0"],
        [LOCAL],
    ],
)
def test_forms_of_one_address(listen, address):
    (listener,) = listen(address)
    assert listener.address[0] == "127.0.0.1"
    connect(listener.address).close()


def test_a_port_of_digits_is_that_port():
    assert _address.parse(("localhost", "8080")) == ("localhost", 8080)


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("one", [LOCAL, list(LOCAL), "127.0.0.1:0"])
@pytest.mark.parametrize("container", [list, tuple])
def test_each_of_a_list_listens(listen, container, one, count):
    addresses = {listener.address for listener in listen(container([one] * count))}
    assert len(addresses) == count
    for address in addresses:
        connect(address).close()


@needs_unix
def test_a_list_may_mix_forms_and_keeps_its_order(listen, path):
    with socket.create_server(LOCAL) as sock:
        first, second, third = listen([path, sock, "127.0.0.1:0"])
        assert (first.address, second.address) == (str(path), sock.getsockname())
        assert third.address[0] == "127.0.0.1"


@needs_ipv6
@pytest.mark.parametrize("address", [(None, 0), [None, "0"], [(None, 0)]])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_no_host_is_both_families_on_one_port(listen, address, kind):
    four, six = listen(address, kind)
    port = four.address[1]
    assert (four.address, six.address) == (("0.0.0.0", port), ("::", port))
    assert four.socket.type == six.socket.type == kind


def test_an_empty_host_is_ipv4_alone(listen):
    assert hosts(listen(("", 0))) == ["0.0.0.0"]


@needs_ipv6
def test_a_free_port_that_is_taken_in_ipv6_is_given_back(listen, binds):
    binds.failures[socket.AF_INET6] = [errno.EADDRINUSE] * 3
    four, six = listen((None, 0))
    assert four.address[1] == six.address[1]
    assert still_open(binds) == [four.socket, six.socket]


@needs_ipv6
def test_the_search_for_a_port_ends(listen, binds):
    binds.failures[socket.AF_INET6] = [errno.EADDRINUSE] * 1000
    with pytest.raises(OSError, match=r"cannot listen on \('::'"):
        listen((None, 0))
    assert not still_open(binds)


@needs_ipv6
@pytest.mark.parametrize(
    ("missing", "left"), [(socket.AF_INET6, "0.0.0.0"), (socket.AF_INET, "::")]
)
def test_a_system_with_one_family_gets_that_one(listen, binds, missing, left):
    binds.failures[missing] = [errno.EADDRNOTAVAIL]
    assert hosts(listen((None, 0))) == [left]


@needs_unix
def test_when_one_fails_the_others_are_closed(listen, binds, path):
    with socket.create_server(LOCAL) as busy, pytest.raises(OSError) as caught:
        taken = busy.getsockname()
        listen([LOCAL, path, (None, 0), taken])
    assert caught.value.errno == errno.EADDRINUSE
    assert repr(taken) in str(caught.value)
    assert not still_open(binds)
    assert not path.exists()


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [
        ([], ValueError, "list of addresses is empty"),
        (("localhost", "http"), TypeError, "port must be an integer or its digits, not 'http'"),
        (("localhost", "65536"), ValueError, "port must be at most 65535"),
        ((None, None), TypeError, "port must be an integer"),
        ([LOCAL, 80], TypeError, "address must be .* not 80"),
        ([LOCAL, "localhost"], ValueError, "address must be .* not 'localhost'"),
        (["localhost", LOCAL], ValueError, "address must be .* not 'localhost'"),
    ],
)
def test_mistakes_are_named(listen, binds, address, error, message):
    with pytest.raises(error, match=message):
        listen(address)
    assert not still_open(binds)


@needs_unix
def test_looking_whether_a_path_is_stale_needs_no_place_in_the_backlog(listen, path):
    (live,) = listen(path)
    with pytest.raises(OSError) as caught:
        listen(path)
    assert caught.value.errno == errno.EADDRINUSE
    with pytest.raises(BlockingIOError):
        live.socket.accept()


def test_a_busy_udp_port_is_refused(listen):
    (first,) = listen(LOCAL, socket.SOCK_DGRAM)
    with pytest.raises(OSError) as caught:
        listen(first.address, socket.SOCK_DGRAM)
    assert caught.value.errno == errno.EADDRINUSE


@needs_unix
def test_a_server_serves_every_address_and_closes_them_all(serve, path):
    server = serve(address=[LOCAL, path, "127.0.0.1:0"])
    assert len(set(server.addresses)) == 3
    assert server.address == server.addresses[0]
    for address in server.addresses:
        with connect(address) as sock:
            assert finish(sock, b"hello") == b"hello"
    server.close()
    assert not path.exists()
    for address in server.addresses[::2]:
        with pytest.raises(ConnectionRefusedError):
            connect(address)


@needs_ipv6
def test_a_server_with_no_host_answers_in_both_families(serve):
    port = serve(address=(None, 0)).address[1]
    for host in ("127.0.0.1", "::1"):
        with socket.create_connection((host, port), PATIENCE) as sock:
            assert finish(sock, b"hello") == b"hello"


def test_a_busy_address_does_not_keep_the_others_from_the_last_place(serve, opened):
    server = serve(address=[LOCAL, LOCAL], max_connections=1, on_connect=opened)
    busy, quiet = server.addresses
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(connect(busy)) for _ in range(10)]
        opened.next()
        stack.enter_context(connect(quiet))
        for sock in crowd[:4]:
            sock.close()
            if opened.next().local == quiet:
                return
    pytest.fail("the second address was passed over")


def test_a_closing_server_answers_the_backlog_of_every_address(poller):
    server = fastpool.Server(fastpool.handlers.echo, [LOCAL, LOCAL])
    with connect(server.addresses[0]) as one, connect(server.addresses[1]) as other:
        for sock in (one, other):
            sock.sendall(b"hello")
        server.start().close()
        assert read_to_end(one) == read_to_end(other) == b"hello"
