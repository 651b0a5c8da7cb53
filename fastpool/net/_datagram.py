"""DatagramServer."""

import contextlib
import inspect
import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from fastpool import _checks, _lifecycle
from fastpool._errors import logger
from fastpool.net import _address, _tasks
from fastpool.net._datagram_engine import DatagramEngine
from fastpool.net._engine import on_socket_worker
from fastpool.net._runtime import GRACE, LOOK_INTERVAL, SHUTDOWN_TIMEOUT
from fastpool.net._server import ServerStats
from fastpool.net._settings import with_poller
from fastpool.pool._pool import Pool

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

DatagramHandler: TypeAlias = "Callable[[Any, bytes], ReadableBuffer | Future[Any] | None]"

# What does not fit in the kernel's buffer is lost, and its default holds a few hundred datagrams.
RECEIVE_BUFFER = 4 * 2**20


class _Runtime(DatagramEngine):
    """The engine, and the pool whose threads run it."""

    def __init__(self, listeners: list[_address.Listener], *arguments: Any) -> None:
        self.addresses = [listener.address for listener in listeners]
        self.families = [listener.socket.family for listener in listeners]
        self.waiting: set[threading.Thread] = set()  # in serve_forever
        self._starting = threading.RLock()
        self._deadline = math.inf
        super().__init__([listener.socket for listener in listeners], *arguments)
        # Daemon threads, so that a stuck handler cannot hold up the exit.
        self._pool = Pool(self.workers, "fastpool-udp", daemon=True, adaptive=False)
        self._pool._fastpool.private = True

    def start(self) -> None:
        if self.stopping:
            raise RuntimeError("the server is closed")
        with self._starting:
            if self.started:
                return
            gate = threading.Event()  # no thread enters the engine until all of them exist
            try:
                for index in range(self.workers):
                    self._pool.spawn(self._work, gate, index)
                if self._pool.stats().workers < self.workers:
                    raise RuntimeError("can't start new thread for each of the server's workers")
                self.begin()
            except BaseException:
                self.begin_close(0)
                raise
            finally:
                gate.set()

    def _work(self, gate: threading.Event, index: int) -> None:
        gate.wait()
        if self.started:
            self.run_worker(index)

    def wait_until_closing(self) -> None:
        """A stuck handler keeps its worker past the close, so this looks now and then."""
        while not self.stopping:
            self._pool.join(GRACE)

    def begin_close(self, timeout: float | None) -> None:
        if not self.forked:
            due = math.inf if timeout is None else time.monotonic() + timeout
            self._deadline = min(self._deadline, due)
            self.stop(timeout)
            self._pool.shutdown(wait=False)

    def finish_close(self) -> None:
        """Does not wait if a reply depends on this thread, since that would be for itself."""
        if self.forked or on_socket_worker():
            return
        depends_on_us = _tasks.dependence_test()
        while (left := self._deadline + GRACE - time.monotonic()) > 0:
            # A task may get here before its handler has returned its future.
            if depends_on_us is not None and any(map(depends_on_us, self.awaited_futures())):
                return
            with contextlib.suppress(TimeoutError):
                return self._pool.shutdown(timeout=min(left, LOOK_INTERVAL))
        if self._pool.stats().running:
            logger.warning(
                "the server at %r closed with a handler still running", self.addresses[0]
            )

    def begin_exit(self) -> None:
        if not self.stopping and any(not thread.daemon for thread in self.waiting.copy()):
            logger.warning(
                "the server at %r is closing because the main thread has ended. To go on serving, "
                "join the thread that is in serve_forever(), or call that on the main one.",
                self.addresses[0],
            )
        self.begin_close(SHUTDOWN_TIMEOUT)

    def finish_exit(self) -> None:
        self.finish_close()


class DatagramServer:
    """Calls ``handler(peer, data)`` for each UDP datagram, and sends back what it returns.

    The constructor binds; ``start``, ``with`` or ``serve_forever`` begins serving. A handler must
    not block. It returns bytes, None, or a ``concurrent.futures.Future`` of either.
    """

    __module__ = "fastpool"

    def __init__(
        self,
        handler: DatagramHandler,
        address: _address.Addresses,
        *,
        workers: int = 1,
        buffer_size: int = 65536,
        on_error: Callable[[Any, BaseException], object] | None = None,
        reuse_port: bool = False,
        max_in_flight: int = 1024,
        poller: str | None = None,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"handler must be a Python callable, not {type(handler).__name__}")
        _checks.optional_callables(on_error=on_error)
        for name, function in (("handler", handler), ("on_error", on_error)):
            if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                raise TypeError(
                    f"{name} cannot be async def; from a plain function, "
                    "call asyncio.run_coroutine_threadsafe(coroutine, loop)"
                )
        limits = (
            _checks.integer("workers", workers, 1, 4096),
            _checks.integer("buffer_size", buffer_size, 1, 2**30),
            _checks.integer("max_in_flight", max_in_flight),
        )
        listeners = _address.listen_on(address, None, reuse_port, socket.SOCK_DGRAM)
        try:
            for listener in listeners:
                if not listener.inherited:
                    _enlarge(listener.socket)
            self._runtime = with_poller(
                poller, lambda name: _Runtime(listeners, name, handler, on_error, *limits)
            )
        finally:
            for listener in listeners:
                listener.close()  # of no effect once the engine has its socket
        _lifecycle.servers.add(self._runtime)

    @property
    def address(self) -> Any:
        """The first ``(host, port)`` that it is bound to."""
        return self._runtime.addresses[0]

    @property
    def addresses(self) -> list[Any]:
        """All of them."""
        return list(self._runtime.addresses)

    @property
    def poller(self) -> str:
        """``"epoll"``, ``"kqueue"``, ``"afd"`` or ``"poll"``."""
        return self._runtime.poller

    def start(self) -> Self:
        """Begins serving, on threads of its own, unless it has already."""
        self._runtime.start()
        return self

    def serve_forever(self) -> None:
        """Starts, and returns once the server is closed. An interrupt closes it too."""
        runtime, thread = self._runtime, threading.current_thread()
        try:
            runtime.waiting.add(thread)
            if not runtime.started:
                runtime.start()
            runtime.wait_until_closing()
        finally:
            runtime.waiting.discard(thread)
            if not runtime.stopping:  # or it would cut short the timeout that close() was given
                runtime.begin_close(SHUTDOWN_TIMEOUT)
            runtime.finish_close()

    def sendto(self, data: "ReadableBuffer", peer: _address.Address) -> bool:
        """Sends one datagram, from any thread. Returns False if the server is closed.

        It raises ``OSError`` if the system refuses it. A host name is looked up, which blocks.
        """
        return self._runtime.send(data, *_address.destination(peer, self._runtime.families))

    def close(self, timeout: float | None = SHUTDOWN_TIMEOUT) -> None:
        """Answers what has arrived, and cancels the futures that are left at ``timeout``.

        Called from a handler, or from a task that a handler returned, it does not wait.
        """
        self._runtime.begin_close(_checks.optional_seconds("timeout", timeout, zero=True))
        self._runtime.finish_close()

    def stats(self) -> ServerStats:
        """``messages`` were handled, and ``errors`` were reported. There are no connections."""
        return ServerStats(*self._runtime.counts())

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = " closed" if self._runtime.stopping else ""
        return f"<DatagramServer address={self.address!r}{closed}>"


def _enlarge(sock: socket.socket) -> None:
    """Linux cuts the size down to its limit, and the others refuse one that is past theirs."""
    size = RECEIVE_BUFFER
    while size > sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF):
        with contextlib.suppress(OSError):
            return sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)
        size //= 2
