"""map for a pool whose ``submit`` is overridden, which must then see every item."""

import itertools
import time
import weakref
from _queue import Empty, SimpleQueue  # gevent replaces queue.SimpleQueue with one for greenlets
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")


def map_by_submit(
    pool: Executor,
    fn: Callable[..., T],
    iterables: tuple[Iterable[Any], ...],
    timeout: float | None,
    buffersize: int | None,
    ordered: bool,
) -> Generator[T, None, None]:
    deadline = None if timeout is None else time.monotonic() + timeout
    source = zip(*iterables, strict=False)
    pool_ref = weakref.ref(pool)
    unread: OrderedDict[Future[T], None] = OrderedDict()
    completed: SimpleQueue[Future[T]] = SimpleQueue()

    def feed(count: int | None) -> None:
        if (owner := pool_ref()) is not None:
            for args in itertools.islice(source, count):
                future = owner.submit(fn, *args)
                unread[future] = None
                if not ordered:
                    future.add_done_callback(completed.put)

    def take() -> T:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        try:
            future = next(iter(unread)) if ordered else completed.get(timeout=left)
        except Empty:
            raise TimeoutError from None
        result = future.result(left)
        del unread[future]
        return result

    def results() -> Generator[T, None, None]:
        try:
            while unread:
                if buffersize:
                    feed(1)
                yield take()
        finally:
            for future in unread:
                future.cancel()

    feed(buffersize)
    return results()
