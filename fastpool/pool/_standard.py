"""The standard pool's defaults and private attributes, which programs rely on all the same."""

import math
import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastpool import _checks
from fastpool.pool._core import BROKEN, Scheduler


def worker_limit(max_workers: int | None) -> int:
    if max_workers is None:
        cpus = _checks.usable_cpus() if sys.version_info >= (3, 13) else os.cpu_count() or 1
        return min(32, cpus + 4)
    if isinstance(max_workers, float) and not math.isnan(max_workers):
        max_workers = math.ceil(min(max_workers, sys.maxsize))  # the standard pool takes these
    return _checks.integer("max_workers", max_workers)


def default_prefix() -> str:
    return f"ThreadPoolExecutor-{ThreadPoolExecutor._counter()}"  # type: ignore[attr-defined]


class QueueView:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def qsize(self) -> int:
        return self._scheduler.counts()[2]

    def empty(self) -> bool:
        return not self.qsize()


class StandardAttributes(ThreadPoolExecutor):
    _scheduler: Scheduler

    @property
    def _max_workers(self) -> int:
        return self._scheduler.max_workers

    @_max_workers.setter
    def _max_workers(self, value: int) -> None:
        self._scheduler.set_limits(max_workers=worker_limit(value))

    @property
    def _shutdown(self) -> bool:
        return self._scheduler.closed

    @_shutdown.setter
    def _shutdown(self, value: bool) -> None:
        if value:
            self._scheduler.close()

    @property
    def _thread_name_prefix(self) -> str | None:
        return self._scheduler.name_prefix

    @_thread_name_prefix.setter
    def _thread_name_prefix(self, value: str | None) -> None:
        self._scheduler.name_prefix = value or default_prefix()

    @property
    def _work_queue(self) -> Any:
        return QueueView(self._scheduler)

    @_work_queue.setter
    def _work_queue(self, replacement: Any) -> None:
        # The usual way to bound the standard pool.
        if type(replacement) is not queue.Queue:
            raise TypeError("the queue cannot be replaced; see max_pending and submit_first")
        self._scheduler.set_limits(max_pending=max(replacement.maxsize, 0) or sys.maxsize)

    @property
    def _threads(self) -> set[threading.Thread]:  # type: ignore[override]
        return self._scheduler.threads

    @property
    def _broken(self) -> str | bool:  # type: ignore[override]
        return self._scheduler.broken and BROKEN
