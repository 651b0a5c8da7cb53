"""Pool: its arguments, and every method that is not called once per task."""

import datetime
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, ParamSpec, TypeVar

from fastpool import _checks, _lifecycle
from fastpool._native import Native
from fastpool.pool import _core
from fastpool.pool._core import Schedule, Scheduler, Submitter
from fastpool.pool._future import Future
from fastpool.pool._map_by_submit import map_by_submit
from fastpool.pool._standard import StandardAttributes, default_prefix, worker_limit

P = ParamSpec("P")
T = TypeVar("T")


class PoolStats(NamedTuple):
    """A snapshot. Each accepted task or map item is in exactly one of the last five counts."""

    workers: int
    running: int
    pending: int
    completed: int
    failed: int
    cancelled: int


class Pool(Submitter, StandardAttributes):
    """A ``ThreadPoolExecutor`` that is much faster, and does more.

    ``finalizer()`` runs on each worker as it ends. ``max_pending`` bounds the queue, and
    ``when_full`` says whether a submit then blocks or raises ``PoolFull``. A worker ends after
    ``idle_timeout`` seconds without work. ``daemon`` workers do not hold up the program's exit.
    ``copy_context`` runs each task in a copy of its submitter's context. ``on_error(exc)`` gets
    each failure that nobody can read; by default they are logged. With ``adaptive``, only as many
    workers run at once as raise the throughput.
    """

    __module__ = "fastpool"

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        finalizer: Callable[[], object] | None = None,
        max_pending: int | None = None,
        when_full: Literal["block", "raise"] = "block",
        idle_timeout: float | None = None,
        daemon: bool = False,
        copy_context: bool = False,
        on_error: Callable[[BaseException], object] | None = None,
        adaptive: bool = True,
    ) -> None:
        _checks.real_threads()
        _checks.optional_callables(initializer=initializer, finalizer=finalizer, on_error=on_error)
        if when_full not in ("block", "raise"):
            raise ValueError(f"when_full must be 'block' or 'raise', not {when_full!r}")
        self._scheduler = scheduler = Scheduler(
            max_workers=worker_limit(max_workers),
            name_prefix=thread_name_prefix or default_prefix(),
            initializer=initializer,
            initargs=initargs,
            finalizer=finalizer,
            max_pending=(
                sys.maxsize if max_pending is None else _checks.integer("max_pending", max_pending)
            ),
            raise_when_full=when_full == "raise",
            idle_timeout=_checks.optional_seconds("idle_timeout", idle_timeout, zero=True),
            daemon=daemon,
            copy_context=copy_context,
            on_error=on_error,
            adaptive=adaptive,
        )
        scheduler.owner = weakref.ref(self, scheduler.close_after)
        self._use_worker_contexts(initializer, initargs)
        _lifecycle.pools.add(scheduler)

    @_core.shortcut
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queues ``fn(*args, **kwargs)``, first in, first out, and returns its Future."""
        enqueue = partial(_core.submit, self._scheduler, False)
        return _core.route(self, enqueue, fn, args, kwargs, is_submit=True)

    @_core.shortcut
    def submit_first(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Like ``submit``, at the head of the queue."""
        return _core.route(self, partial(_core.submit, self._scheduler, True), fn, args, kwargs)

    @_core.shortcut
    def spawn(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Like ``submit``, with no future. A failure goes to ``on_error``."""
        _core.route(self, partial(_core.spawn, self._scheduler), fn, args, kwargs, unread=True)

    if TYPE_CHECKING:
        # These take more keywords than the standard ones. Only with open signatures does a subclass
        # that overrides them in the standard way still check.

        def map(self, fn: Callable[..., T], *iterables: Any, **options: Any) -> Iterator[T]: ...

        def shutdown(self, wait: bool = True, *args: Any, **options: Any) -> None: ...

    else:

        def map(
            self,
            fn: Callable[..., T],
            *iterables: Iterable[Any],
            timeout: float | None = None,
            chunksize: int = 1,
            buffersize: int | None = None,
        ) -> Generator[T, None, None]:
            """The results of ``fn`` over the iterables, in order.

            All the input is read and queued at once, unless ``buffersize`` limits how far it may
            run ahead of the reader. ``timeout`` counts from this call. ``chunksize`` is ignored.
            """
            return self._start_map(fn, iterables, timeout, buffersize, ordered=True)

        def shutdown(
            self, wait: bool = True, *, cancel_futures: bool = False, timeout: float | None = None
        ) -> None:
            """Refuses new tasks, and cancels schedules and timers that are not yet due.

            With ``wait`` it returns when the workers have ended, or raises ``TimeoutError``.
            """
            self._scheduler.close(cancel_futures)
            if wait and not self._scheduler.join_threads(timeout):
                raise TimeoutError(f"the pool's workers were still busy after {timeout} s")

    def map_unordered(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Generator[T, None, None]:
        """Like ``map``, in order of completion."""
        return self._start_map(fn, iterables, timeout, buffersize, ordered=False)

    def _start_map(
        self,
        fn: Callable[..., T],
        iterables: tuple[Iterable[Any], ...],
        timeout: float | None,
        buffersize: int | None,
        *,
        ordered: bool,
    ) -> Generator[T, None, None]:
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        overridden = type(self).submit is not _SUBMIT or "submit" in vars(self)
        if not overridden and not _core.has_patches(self._scheduler):
            return _core.start_map(self, fn, iterables, timeout, buffersize, ordered)
        return map_by_submit(self, self._scheduler, fn, iterables, timeout, buffersize, ordered)

    def parallel_for(
        self, fn: Callable[[int, int], object] | Native, n: int, *, chunksize: int | None = None
    ) -> None:
        """Calls ``fn(start, stop)`` over ``range(n)``, on the workers and on this thread.

        Returns when all is done. The first failure stops the rest, and is raised.
        """
        n = _checks.integer("n", n, 0)
        if chunksize is None:
            # Enough ranges that the threads finish together, even if some start late.
            chunksize = max(n // (8 * (self._max_workers + 1)), 1)
        _core.parallel_for(self, fn, n, _checks.integer("chunksize", chunksize))

    async def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Awaits ``fn(*args, **kwargs)`` on a worker, in a copy of the current context."""
        call = _core.start_in_loop(self, fn, args, kwargs)
        try:
            return _core.unwrap(await call.future)
        except BaseException:
            call.withdraw()
            raise
        finally:
            del call  # it holds the exception, whose traceback holds this frame

    def submit_later(
        self, delay: float, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Like ``submit``, after ``delay`` seconds, and then ahead of the queue."""
        delay = _checks.seconds("delay", delay, zero=True)
        return _core.route(
            self, partial(_core.submit_later, self._scheduler, delay), fn, args, kwargs
        )

    def submit_at(
        self,
        when: datetime.datetime | float,
        fn: Callable[P, T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[T]:
        """Like ``submit_later``, at a ``datetime`` or a ``time.time()`` value."""
        enqueue = partial(_core.submit_later, self._scheduler, _checks.delay_until(when))
        return _core.route(self, enqueue, fn, args, kwargs)

    def schedule(
        self, interval: float, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Schedule:
        """Calls ``fn`` every ``interval`` seconds, until the handle's ``cancel()`` or shutdown.

        Beats neither drift nor overlap, and missed ones are skipped.
        """
        interval = _checks.seconds("interval", interval)
        enqueue = partial(_core.schedule, self._scheduler, interval, interval)
        return _core.route(self, enqueue, fn, args, kwargs, unread=True)

    def schedule_at(
        self,
        when: datetime.datetime | float,
        interval: float,
        fn: Callable[P, object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Schedule:
        """Like ``schedule``, with the first beat at ``when``."""
        interval = _checks.seconds("interval", interval)
        enqueue = partial(_core.schedule, self._scheduler, _checks.delay_until(when), interval)
        return _core.route(self, enqueue, fn, args, kwargs, unread=True)

    def join(self, timeout: float | None = None) -> bool:
        """Waits until nothing is queued or running, or returns False. The pool stays open."""
        return self._scheduler.join(timeout)

    def cancel_pending(self) -> int:
        """Cancels what is queued, and returns how many that was. The pool stays open."""
        return self._scheduler.cancel_pending()

    def stats(self) -> PoolStats:
        """Counts of workers and tasks, all from one instant."""
        return PoolStats(*self._scheduler.counts())

    def __exit__(  # type: ignore[exit-return]  # as the standard one is declared
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> bool | None:
        if isinstance(exc_val, KeyboardInterrupt):
            self._scheduler.close(True)
        try:
            self.shutdown(wait=True)
        except KeyboardInterrupt:
            self._scheduler.close(True)
            raise
        return False


_SUBMIT = Pool.submit
