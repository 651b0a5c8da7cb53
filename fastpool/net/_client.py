"""A blocking client that threads may share."""

import time
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Self

from fastpool import _checks
from fastpool._semaphore import Semaphore
from fastpool.net import _address, _tls
from fastpool.net._channel import Channel
from fastpool.net._framing import Framing

if TYPE_CHECKING:
    from ssl import SSLContext

    from _typeshed import ReadableBuffer

REQUESTS, STREAM = "request() and request_many()", "send() and receive()"


class Client:
    """A connection to a server, driven by the calling thread.

    Use ``request`` and ``request_many`` where each request has one reply, or else ``send`` and
    ``receive``. ``timeout`` bounds connecting and each call.
    """

    __module__ = "fastpool"

    def __init__(
        self,
        address: _address.Address,
        *,
        framing: Framing | None,
        ssl: "SSLContext | None" = None,
        timeout: float | None = None,
    ) -> None:
        target = _address.parse(address)
        self._timeout = _checks.optional_seconds("timeout", timeout)
        self._channel = Channel(framing)
        self._framed = framing is not None
        self._style: dict[None, str] = {}  # a dict, for its atomic setdefault
        self._sending, self._receiving = Semaphore(), Semaphore()
        tls = None
        if ssl is not None:
            _tls.check_context(ssl, False)
            tls = _tls.Tls(ssl, False, target[0] if isinstance(target, tuple) else None)
        self._channel.open(_address.connect(target, self._timeout), tls, self._timeout)

    def request(self, message: "ReadableBuffer") -> bytes:
        """Sends a message and returns its reply. A timeout or an interrupt closes the client."""
        return self.request_many([message])[0]

    def request_many(self, messages: "Iterable[ReadableBuffer]") -> list[bytes]:
        """Like ``request``, pipelined. It sends and receives together, so it cannot deadlock."""
        if not self._framed:
            raise ValueError("a request needs a framing, to know where its reply ends")
        messages = list(messages)
        timeout = self._take_turn(REQUESTS, self._sending, self._timeout)
        try:
            return self._channel.exchange(messages, timeout)
        finally:
            self._sending.release()

    def send(self, message: "ReadableBuffer") -> None:
        """Returns once the kernel has the whole message. A timeout closes the client."""
        timeout = self._take_turn(STREAM, self._sending, self._timeout)
        try:
            self._channel.send(message, timeout)
        finally:
            self._sending.release()

    def receive(self, timeout: float | None = None) -> bytes:
        """The next message. ``timeout`` defaults to the client's, and leaves it open."""
        timeout = self._take_turn(
            STREAM, self._receiving, self._timeout if timeout is None else timeout
        )
        try:
            return self._channel.receive(timeout)
        finally:
            self._receiving.release()

    def _take_turn(self, style: str, turn: Semaphore, timeout: float | None) -> float | None:
        """Returns what is left of the timeout."""
        if (chosen := self._style.setdefault(None, style)) is not style:
            raise RuntimeError(f"this client uses {chosen}, which cannot be mixed with {style}")
        if turn.acquire(False):
            return timeout
        start = time.monotonic()
        if not turn.acquire(timeout=timeout):
            raise TimeoutError("other threads kept the client busy")
        return None if timeout is None else timeout - (time.monotonic() - start)

    def close(self) -> None:
        """Closes the connection. Calls in progress on other threads raise ``ConnectionError``."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self.close()
