"""map for a pool whose ``submit`` is overridden or patched, which must then see every item."""

import functools
import itertools
from _queue import Empty, SimpleQueue  # gevent replaces queue.SimpleQueue with one for greenlets
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from fastpool.pool._core import Scheduler, now, report_to

T = TypeVar("T")


def map_by_submit(
    pool: Executor | None,
    scheduler: Scheduler,
    fn: Callable[..., T],
    iterables: tuple[Iterable[Any], ...],
    timeout: float | None,
    buffersize: int | None,
    ordered: bool,
) -> Generator[T, None, None]:
    deadline = None if timeout is None else now() + timeout
    source = zip(*iterables, strict=False)
    summarize = functools.partial(report_to, scheduler.on_error_for("items of a map"))
    unread: OrderedDict[Future[T], None] = OrderedDict()
    completed: SimpleQueue[Future[T]] = SimpleQueue()

    def feed(count: int | None) -> None:
        nonlocal pool
        if pool is None:
            return
        before = len(unread)
        for args in itertools.islice(source, count):
            future = pool.submit(fn, *args)
            unread[future] = None
            future.add_done_callback(summarize)
            if not ordered:
                future.add_done_callback(completed.put)
        if len(unread) - before != count:  # the input is used up, so the pool may go
            pool = None

    def take() -> T:
        left = None if deadline is None else max(deadline - now(), 0)
        try:
            future = next(iter(unread)) if ordered else completed.get(timeout=left)
        except Empty:
            raise TimeoutError from None
        try:
            return future.result(left)
        finally:
            if future.done():
                del unread[future]
            del future  # it holds the exception, whose traceback holds this frame

    def results() -> Generator[T, None, None]:
        try:
            while unread:
                if buffersize:
                    feed(1)
                yield take()
        finally:
            while unread:
                unread.popitem()[0].cancel()

    feed(buffersize)
    return results()
