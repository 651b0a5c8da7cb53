"""An engine with a listener, and the pool whose threads run it."""

import functools
import math
import threading
import time
from collections.abc import Callable

from fastpool._errors import logger
from fastpool.net._address import Listener
from fastpool.net._engine import Engine, on_socket_worker
from fastpool.net._settings import Settings
from fastpool.pool._future import Future
from fastpool.pool._pool import Pool

CLOSE_TIMEOUT = 5.0
# After the deadline, how long `close` waits for workers to abort connections and run on_close.
GRACE = 0.25


class Runtime(Engine):
    def __init__(self, settings: Settings, poller: str, listener: Listener) -> None:
        # Daemon threads, so that a stuck handler cannot hold up the exit. The exit hook closes the
        # server in good order first.
        self._pool = Pool(settings.workers + 1, "fastpool-server", daemon=True)
        self._starting = threading.RLock()
        self._deadline = math.inf
        self._acceptor: Future[None] | None = None
        self.listener = listener
        super().__init__(settings, poller, listener.socket.fileno())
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
            for index in range(self.settings.workers):
                self._pool.spawn(self._enter, gate, functools.partial(self.run_worker, index))
            self._acceptor = self._pool.submit(self._enter, gate, self.run_acceptor)
            if self._pool.stats().workers <= self.settings.workers:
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
        if self._acceptor is not None:
            self._acceptor.result()

    def begin_close(self, timeout: float | None) -> None:
        if self.forked:
            return
        self._deadline = min(
            self._deadline, time.monotonic() + (math.inf if timeout is None else timeout)
        )
        self.listener.remove_path()  # first: while the socket is open, its inode cannot be reused
        self.stop(timeout)
        self._pool.shutdown(wait=False)

    def finish_close(self) -> None:
        if self.forked or on_socket_worker():
            return
        try:
            self._pool.shutdown(timeout=self._deadline + GRACE - time.monotonic())
        except TimeoutError:
            logger.warning(
                "the server at %r closed with a handler still running", self.listener.address
            )

    def begin_exit(self) -> None:
        self.begin_close(CLOSE_TIMEOUT)

    def finish_exit(self) -> None:
        self.finish_close()
