"""An engine with listeners, and the pool whose threads run it."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable

from fastpool._errors import logger
from fastpool.net import _tasks
from fastpool.net._address import Listener
from fastpool.net._dialer import Dialer
from fastpool.net._engine import Engine, on_socket_worker
from fastpool.net._settings import Settings
from fastpool.pool._future import Future
from fastpool.pool._pool import Pool

SHUTDOWN_TIMEOUT = 5.0
# After the deadline, how long `close` waits for workers to abort connections and run on_close.
GRACE = 0.25
# How often a task that is closing the server looks whether it has become a reply.
LOOK_INTERVAL = 0.02


class Runtime(Engine):
    def __init__(self, settings: Settings, poller: str, listeners: list[Listener]) -> None:
        # Daemon threads, so that a stuck handler cannot hold up the exit. The exit hook closes the
        # server in good order first.
        self._pool = Pool(settings.thread_count + 1, "fastpool-server", daemon=True, adaptive=False)
        self._pool._fastpool.private = True
        self._starting = threading.RLock()
        self._deadline = math.inf
        self._acceptor: Future[None] | None = None
        self._waiting: set[threading.Thread] = set()  # in serve_forever
        self.dialer = Dialer()
        self.listeners = listeners
        self.address = listeners[0].address
        super().__init__(settings, poller, [listener.socket.fileno() for listener in listeners])
        for listener in listeners:
            listener.socket.detach()

    def start(self) -> None:
        if self.stopping:
            raise RuntimeError("the server is closed")
        with self._starting:
            if self._acceptor is None:
                self._launch()

    def _launch(self) -> None:
        # No thread enters the engine until all of them exist.
        gate = threading.Event()
        try:
            for index in range(self.settings.thread_count):
                self._pool.spawn(self._enter, gate, functools.partial(self.run_worker, index))
            self._acceptor = self._pool.submit(self._enter, gate, self.run_acceptor)
            if self._pool.stats().workers <= self.settings.thread_count:
                raise RuntimeError("can't start new thread for each of the server's workers")
            self.begin()
        except BaseException:
            self.begin_close(0)
            raise
        finally:
            gate.set()
        if self.started:  # so that a native handler serves even if the caller now keeps the GIL
            self.await_threads()

    def _enter(self, gate: threading.Event, body: Callable[[], None]) -> None:
        gate.wait()
        if self.started:
            body()

    def wait_until_closing(self) -> None:
        thread = threading.current_thread()
        try:
            self._waiting.add(thread)
            if self._acceptor is not None:
                self._acceptor.result()
        finally:
            self._waiting.discard(thread)

    def begin_close(self, timeout: float | None) -> None:
        if self.forked:
            return
        self._deadline = min(
            self._deadline, time.monotonic() + (math.inf if timeout is None else timeout)
        )
        for listener in self.listeners:
            listener.remove_path()  # first: while the socket is open, its inode cannot be reused
        self.stop(timeout)
        self.dialer.close()
        self._pool.shutdown(wait=False)

    def close(self, timeout: float | None) -> None:
        """Does not wait if a reply depends on this thread, since that would be for itself."""
        self.begin_close(timeout)
        depends_on_us = None if self.forked or on_socket_worker() else _tasks.dependence_test()
        # A task may get here before its handler has returned its future, so look more than once.
        while depends_on_us is not None and time.monotonic() < self._deadline:
            if any(map(depends_on_us, self.awaited_futures())):
                return
            with contextlib.suppress(TimeoutError):
                self._pool.shutdown(timeout=LOOK_INTERVAL)
                break
        self.finish_close()

    def finish_close(self) -> None:
        if self.forked or on_socket_worker():
            return
        try:
            self._pool.shutdown(timeout=self._deadline + GRACE - time.monotonic())
        except TimeoutError:
            logger.warning("the server at %r closed with a handler still running", self.address)

    def begin_exit(self) -> None:
        if not self.stopping and not all(thread.daemon for thread in self._waiting.copy()):
            logger.warning(
                "the server at %r is closing because the main thread has ended, although another "
                "is in serve_forever(). To go on serving, join that thread, or call "
                "serve_forever() on the main one.",
                self.address,
            )
        self.begin_close(SHUTDOWN_TIMEOUT)

    def finish_exit(self) -> None:
        self.finish_close()
