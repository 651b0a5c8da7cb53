"""An engine with listeners, and the crew that runs it."""

import functools

from fastpool.net._address import Listener
from fastpool.net._crew import Crew
from fastpool.net._dialer import Dialer
from fastpool.net._engine import Engine
from fastpool.net._settings import Settings


class Runtime(Engine):
    def __init__(self, settings: Settings, poller: str, listeners: list[Listener]) -> None:
        self.dialer = Dialer()
        self.listeners = listeners
        self.address = listeners[0].address
        self.crew = Crew(settings.thread_count + 1, "fastpool-server", self.address)
        super().__init__(settings, poller, [listener.socket.fileno() for listener in listeners])
        for listener in listeners:
            listener.socket.detach()

    def start(self) -> None:
        workers = [functools.partial(self.run_worker, n) for n in range(self.settings.thread_count)]
        self.crew.start(self, [*workers, self.run_acceptor])
        if self.started:  # so that a native handler serves even if the caller now keeps the GIL
            self.await_threads()

    def wait_until_closing(self) -> None:
        with self.crew.serving_forever():
            if (acceptor := self.crew.last) is not None:
                acceptor.result()

    def begin_close(self, timeout: float | None) -> None:
        if self.forked:
            return
        for listener in self.listeners:
            listener.remove_path()  # first: while the socket is open, its inode cannot be reused
        self.crew.set_deadline(timeout)
        self.stop(timeout)
        self.dialer.close()
        self.crew.pool.shutdown(wait=False)

    def finish_close(self) -> None:
        self.crew.wait(self)

    def begin_exit(self) -> None:
        self.crew.begin_exit(self)

    def finish_exit(self) -> None:
        self.finish_close()
