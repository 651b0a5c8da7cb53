import threading
from collections.abc import Callable, Iterable
from typing import Any, final

from fastpool.pool._future import Future
from fastpool.pool._timers import Timers

BROKEN: str

def make_thread(
    target: Callable[..., object], name: str, daemon: bool, *args: object
) -> threading.Thread: ...

@final
class Crew:
    threads: set[threading.Thread]
    name_prefix: str
    on_error: Callable[[BaseException], object] | None
    idle_timeout: float | None
    daemon: bool
    copy_context: bool
    broken: bool
    closed: bool
    max_workers: int
    timers_waiting: int
    timers: Timers
    owner: Callable[[], object]
    def __init__(
        self,
        max_workers: int,
        name_prefix: str,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        finalizer: Callable[[], object] | None,
        max_pending: int,
        raise_when_full: bool,
        idle_timeout: float | None,
        daemon: bool,
        copy_context: bool,
        on_error: Callable[[BaseException], object] | None,
    ) -> None: ...
    def set_limits(
        self, max_workers: int | None = None, max_pending: int | None = None
    ) -> None: ...
    def counts(self) -> tuple[int, int, int, int, int, int]: ...
    def hold(
        self, delay: float, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[Any]: ...
    def release(self, task: Future[Any]) -> None: ...
    def cancel_pending(self) -> int: ...
    def close(self, cancel: bool = False) -> None: ...
    def join(self, timeout: float | None) -> bool: ...
    def join_threads(self, timeout: float | None) -> bool: ...
    def begin_exit(self) -> None: ...
    def finish_exit(self) -> None: ...
    def after_fork(self) -> None: ...
