"""A client is exact or closed, whatever interrupts it and whichever process holds it."""

import contextlib
import gc
import itertools
import random
import signal
import socket
import sys
import threading

import pytest
from marks import needs_fork
from servers import program
from support import LOCAL, PATIENCE, in_background, output_of, read, until

import fastpool

PREFIXED = fastpool.LengthPrefixed()
needs_alarm = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no alarms")


class Interrupt(BaseException):
    pass


@contextlib.contextmanager
def at_a_call(count):
    """Raises as that many more functions have been entered or, if compiled, have returned.

    Those are the places where Python raises an interrupt, and they include the ssl module's.
    """

    def profile(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(
            ("fastpool.net", "ssl", "socket")
        ):
            count -= 1
            if count < 0:
                raise Interrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def on_alarm(seconds, handler):
    earlier = signal.signal(signal.SIGVTALRM, handler)  # pytest-timeout has SIGALRM
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGVTALRM])
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, earlier)


@contextlib.contextmanager
def by_a_signal(count):
    """Raises from a real signal, which can also land in our waits."""

    def handler(_, frame):
        if frame.f_globals["__name__"].startswith(("fastpool.net", "ssl", "socket")):
            raise Interrupt

    with on_alarm(count * 20e-6, handler):
        yield


@pytest.fixture(params=[at_a_call, pytest.param(by_a_signal, marks=needs_alarm)])
def interrupted(request):
    return request.param


@pytest.fixture
def echoing(contexts):
    """Makes clients, and the list of all that their server was sent."""
    heard = []
    server = fastpool.Server(
        lambda conn, message: heard.append(message) or message,
        LOCAL,
        framing=PREFIXED,
        ssl=contexts[0],
        workers=1,
        write_high_water=1 << 30,
    )

    def dial():
        return fastpool.Client(server.address, framing=PREFIXED, ssl=contexts[1], timeout=PATIENCE)

    dial.heard, dial.server = heard, server
    with server:
        yield dial


class Trials:
    """Gives lists of messages that all differ, until enough interrupts have hit."""

    def __init__(self, seed, interrupted):
        self.rng, self.serial, self.interrupted = (
            random.Random(seed),
            itertools.count(),
            interrupted,
        )
        self.hits, self.sent = 0, set()

    def __iter__(self):
        for number in itertools.count():
            if number >= 40 and self.hits >= 5:
                return
            assert number < 2000, "no interrupt lands in a call"
            sizes = [self.rng.choice([0, 100, 100, 20_000, 300_000]) for _ in range(6)]
            messages = [b"%d:" % next(self.serial) + self.rng.randbytes(size) for size in sizes]
            self.sent.update(messages)
            yield messages

    @contextlib.contextmanager
    def interrupt(self, within):
        try:
            with self.interrupted(self.rng.randrange(within)):
                yield
        except Interrupt:
            self.hits += 1


def test_an_interrupted_request_never_gives_its_reply_to_the_next(echoing, interrupted):
    for messages in (trials := Trials(1, interrupted)):
        with echoing() as client:
            with trials.interrupt(60):
                for _ in range(10):
                    assert client.request(messages[0]) == messages[0]
                    assert client.request_many(messages[1:4]) == messages[1:4]
            try:
                assert client.request_many(messages[4:]) == messages[4:]
            except ConnectionError as error:
                assert "client is closed" in str(error)
    assert trials.sent.issuperset(echoing.heard)


def test_an_interrupted_receive_loses_no_message(echoing, contexts, interrupted):
    for messages in (trials := Trials(2, interrupted)):
        with echoing() as client:
            for message in messages:
                client.send(message)
            received = []
            with trials.interrupt(30):
                while len(received) < len(messages):
                    received.append(client.receive())
            try:
                while len(received) < len(messages):
                    received.append(client.receive())
            except ConnectionError as error:  # only an interrupt in the ssl module closes it
                assert "client is closed" in str(error) and contexts[1] is not None
            assert received == messages[: len(received)]


def test_an_interrupted_send_sends_all_of_its_message_or_none(echoing, interrupted):
    for messages in (trials := Trials(3, interrupted)):
        with echoing() as client:
            done, burst = 0, messages[:-1] * 4
            with trials.interrupt(30):
                for message in burst:
                    client.send(message)
                    done += 1
            try:
                client.send(messages[-1])
                received = list(iter(client.receive, messages[-1]))
            except ConnectionError as error:
                assert "client is closed" in str(error)
            else:
                assert received in (burst[:done], burst[: done + 1])
    assert trials.sent.issuperset(echoing.heard)


def test_an_interrupt_in_connecting_or_closing_leaves_no_connection(echoing, interrupted):
    for messages in (trials := Trials(4, interrupted)):
        client = None
        with trials.interrupt(60):
            client = echoing()
            client.send(messages[0])
            client.close()
        if client is not None:
            client.close()
            with pytest.raises(ConnectionError, match="closed"):
                client.send(b"")
    until(lambda: gc.collect() >= 0 and not echoing.server.stats().connections)


@needs_alarm
@pytest.mark.parametrize("call", ["request", "receive"])
def test_a_call_from_a_signal_handler_during_the_same_call_raises(call):
    arguments, caught = [b"x"] * (call == "request"), []

    def handler(*_):
        try:
            getattr(client, call)(*arguments)
        except RuntimeError as error:
            caught.append(error)
        if call == "receive":
            client.send(b"a heartbeat is no re-entry")
        peer.sendall(b"reply\n")

    with (
        socket.create_server(LOCAL) as listener,
        fastpool.Client(listener.getsockname(), framing=fastpool.Lines()) as client,
        listener.accept()[0] as peer,
    ):
        main, turn = threading.get_ident(), client._sending if arguments else client._receiving
        earlier = signal.signal(signal.SIGVTALRM, handler)
        try:
            with in_background(
                lambda: (
                    until(lambda: not turn.value) and signal.pthread_kill(main, signal.SIGVTALRM)
                )
            ):
                assert getattr(client, call)(*arguments) == b"reply"
        finally:
            signal.signal(signal.SIGVTALRM, earlier)
        assert read(peer, 1) == (b"x" if arguments else b"a")
    assert "inside a call" in str(caught[0])


def test_a_call_from_inside_the_ssl_module_raises(server_context, client_context):
    caught = []

    def profile(frame, event, _):
        if event == "call" and frame.f_globals["__name__"] == "ssl":
            with pytest.raises(RuntimeError, match="inside a call") as error:
                client.send(b"from a finalizer")
            caught.append(error)

    with (
        fastpool.Server(fastpool.handlers.echo, LOCAL, ssl=server_context) as server,
        fastpool.Client(server.address, framing=PREFIXED, ssl=client_context) as client,
    ):
        client.send(b"first")
        sys.setprofile(profile)
        try:
            assert client.receive(PATIENCE) == b"first"
        finally:
            sys.setprofile(None)
    assert caught


FORKING = """
    import contextlib, ssl, trustme
    ours = theirs = None
    if sys.argv[1] == "tls":
        ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl._create_unverified_context()
        trustme.CA().issue_cert("localhost").configure_cert(ours)
    lines = fastpool.Lines()
    server = fastpool.Server(echo, LOCAL, framing=lines, ssl=ours).start()

    def dial():
        return fastpool.Client(server.address, framing=lines, ssl=theirs, timeout=PATIENCE)

    def works(client):
        try:
            return client.request(mine := b"%d" % os.getpid()) == mine or os._exit(9)
        except ConnectionError as error:
            assert "another process" in str(error), error
            return False

    def child(act):
        # Returns a function that lets it act, and says whether that gave true.
        gate = socket.socketpair()
        if not (pid := os.fork()):
            gate[1].recv(1)
            os._exit(0 if act() else 1)
        return lambda: gate[0].send(b"x") and {0: True, 256: False}[os.waitpid(pid, 0)[1]]

    # The first to use it owns it, and the other's close() disturbs nothing.
    assert works(client := dial())
    late = child(lambda: works(client) or client.close())
    assert works(client) and not late() and works(client)
    heir = child(lambda: works(client) and works(client))
    stale = child(lambda: works(client))
    assert heir() and not works(client) and not stale()

    # Closing is not a use, on either side.
    client = dial()
    assert not child(client.close)() and works(client)
    heir = child(lambda: works(client))
    client.close()
    assert heir()

    # Clients made after a fork are each their maker's.
    other = child(lambda: works(dial()))
    assert works(client := dial()) and other() and works(client)

    # One that gives up resets, although a child still has the socket.
    with socket.create_server(LOCAL) as listener:
        client = fastpool.Client(listener.getsockname(), framing=lines, timeout=0.01)
        holder, peer = child(int), listener.accept()[0]
        peer.settimeout(PATIENCE)
        with contextlib.suppress(TimeoutError):
            client.request(b"")
        if sys.platform == "linux" and not os.environ.get("FASTPOOL_PORTABLE"):
            assert is_ended(peer)
        holder()

    # A call that is in progress at the fork goes on in the parent.
    client = dial()
    with in_background(client.receive) as receiving:
        until(lambda: not client._receiving.value)

        def refused():
            try:
                client.receive()
            except ConnectionError:
                return not client.close()

        assert child(refused)()
        client.send(b"still ours")
    print(receiving.result().decode())
    """


@needs_fork
@pytest.mark.parametrize("kind", ["plain", "tls"])
def test_after_a_fork_the_first_process_to_use_a_client_owns_it(kind):
    assert output_of(program(FORKING), kind) == "still ours"
