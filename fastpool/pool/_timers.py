"""Delayed and periodic tasks.

A timer is a future that the queue holds aside, so that cancelling, shutdown and fork treat it as
any other. One thread releases each when it is due.
"""

import concurrent.futures
import contextvars
import datetime
import heapq
import itertools
import math
import numbers
import threading
import time
from _queue import Empty, SimpleQueue  # gevent replaces queue.SimpleQueue with one for greenlets
from collections.abc import Callable
from typing import Any

from fastpool._errors import report
from fastpool.pool._crew import Crew, make_thread
from fastpool.pool._future import Future

Entry = tuple[float, int, Future[Any]]


def delay_until(when: datetime.datetime | float) -> float:
    """The wall clock is read once, here. A later change to it does not move the timer."""
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    elif not isinstance(when, numbers.Real):
        raise TypeError(
            f"when must be a datetime or a time.time() value, not {type(when).__name__}"
        )
    if not math.isfinite(when):
        raise ValueError(f"when must be finite, not {when}")
    return float(when) - time.time()


class Timers:
    """A pool's timer thread, which starts with the first timer."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._order = itertools.count()
        self.after_fork()

    def after_fork(self) -> None:
        # Both are reentrant, as a finalizer or a signal handler needs.
        self._inbox: SimpleQueue[Entry | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._owner: object | None = None  # stands for the one thread that may read the inbox
        self.thread: threading.Thread | None = None
        self.schedules: set[Schedule] = set()  # these need the thread between their timers too

    def _is_needed(self) -> bool:
        return bool(self._crew.timers_waiting or self.schedules)

    def add(
        self, delay: float, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[Any]:
        future = self._crew.hold(delay, fn, args, kwargs)
        try:
            self.release_after(delay, future)
        except BaseException:
            future.cancel()
            raise
        return future

    def release_after(self, delay: float, future: Future[Any]) -> None:
        if delay <= 0:
            self._crew.release(future)
            return
        with self._lock:
            self._inbox.put((time.monotonic() + delay, next(self._order), future))
            if self._owner is None:
                self._start()

    def nudge(self) -> None:
        self._inbox.put(None)

    def _start(self) -> None:
        try:
            self._owner = owner = object()
            name = f"{self._crew.name_prefix}_timer"
            thread = make_thread(self._run, name, self._crew.daemon, owner)
            thread.start()
        except BaseException:
            self._owner = None
            raise
        self.thread = thread

    def _run(self, owner: object) -> None:
        with self._lock:
            if self._owner is not owner:  # its start was interrupted
                return
        crew = self._crew
        heap: list[Entry] = []
        while not crew.closed:
            if self._receive(heap):
                # Cancelled timers stay in the heap, until they are half of it.
                if len(heap) > 2 * crew.timers_waiting + 64:
                    heap = [entry for entry in heap if not entry[2].done()]
                    heapq.heapify(heap)
            elif crew.idle_timeout is not None:
                with self._lock:
                    if self._inbox.empty() and not self._is_needed():
                        self._owner = None
                        return
            self._release_due(heap)

    def _receive(self, heap: list[Entry]) -> bool:
        """Waits for a new timer, and returns False if something else ends the wait."""
        wait = heap[0][0] - time.monotonic() if heap else 3600
        if (idle := self._crew.idle_timeout) is not None:
            # Nobody tells this thread when its last timer is cancelled.
            wait = min(wait, max(idle, 1) if self._is_needed() else idle)
        try:
            entry = self._inbox.get(timeout=min(max(wait, 0), 3600))
            while entry is not None:
                heapq.heappush(heap, entry)
                entry = None if self._inbox.empty() else self._inbox.get()
        except Empty:
            return False
        return True

    def _release_due(self, heap: list[Entry]) -> None:
        now = time.monotonic()
        while heap and heap[0][0] <= now:
            self._crew.release(heapq.heappop(heap)[2])


class Schedule:
    """A repeating task. Each beat sets the timer for the next, so beats never overlap."""

    def __init__(
        self,
        crew: Crew,
        delay: float,
        interval: float,
        fn: Callable[..., object],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._crew = crew
        self._call = (fn, args, kwargs)
        self._interval = interval
        self._due = time.monotonic() + delay
        self._context = contextvars.copy_context() if crew.copy_context else contextvars.Context()
        self._cancelled = False
        self._arm()

    def cancel(self) -> None:
        """No beat starts after this. One that is running finishes."""
        self._cancelled = True
        self._crew.timers.schedules.discard(self)
        self._beat.cancel()

    def _arm(self) -> None:
        delay = self._due - time.monotonic()
        self._beat = beat = self._context.copy().run(self._crew.hold, delay, *self._call)
        try:
            self._crew.timers.schedules.add(self)
            beat.add_done_callback(self._after_beat)
            if self._cancelled:
                self.cancel()
            self._crew.timers.release_after(delay, beat)
        except BaseException:
            self.cancel()
            raise

    def _after_beat(self, beat: concurrent.futures.Future[Any]) -> None:
        if not beat.cancelled() and (error := beat.exception()) is not None:
            report(self._crew.on_error, error)
        if self._cancelled:
            return
        missed = max((time.monotonic() - self._due) // self._interval, 0)
        self._due += (missed + 1) * self._interval
        try:
            self._arm()
        except RuntimeError:
            self.cancel()
            if not self._crew.closed:
                raise
