"""map for a pool whose ``submit`` is overridden or patched, which must then see every item."""

import functools
import itertools
from _queue import Empty, SimpleQueue  # gevent replaces queue.SimpleQueue with one for greenlets
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import Any

from fastpool.pool._core import Scheduler, now, report_to


def map_by_submit(
    pool: Executor | None,
    scheduler: Scheduler,
    fn: Callable[..., object],
    iterables: tuple[Iterable[Any], ...],
    timeout: float | None,
    buffersize: int | None,
    ordered: bool,
    return_exceptions: bool,
    with_input: bool,
) -> Generator[Any, None, None]:
    deadline = None if timeout is None else now() + timeout
    source = zip(*iterables, strict=False)
    summarize = functools.partial(report_to, scheduler.on_error_for("items of a map"))
    unread: OrderedDict[Future[Any], object] = OrderedDict()  # each with its input, if wanted
    completed: SimpleQueue[Future[Any]] = SimpleQueue()

    def feed(count: int | None) -> None:
        nonlocal pool
        if pool is None:
            return
        before = len(unread)
        for args in itertools.islice(source, count):
            future = pool.submit(fn, *args)
            unread[future] = (args[0] if len(args) == 1 else args) if with_input else None
            future.add_done_callback(summarize)
            if not ordered:
                future.add_done_callback(completed.put)
        if len(unread) - before != count:  # the input is used up, so the pool may go
            pool = None

    def take() -> object:
        left = None if deadline is None else max(deadline - now(), 0)
        try:
            future = next(iter(unread)) if ordered else completed.get(timeout=left)
        except Empty:
            raise TimeoutError from None
        try:
            value = future.exception(left) if return_exceptions else None
            value = future.result(left) if value is None else value
            return (unread[future], value) if with_input else value
        finally:
            if future.done():
                del unread[future]
            del future  # it holds the exception, whose traceback holds this frame

    def results() -> Generator[object, None, None]:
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
