"""parallel_for. The queue holds one ticket for each helper; ranges are claimed from a counter."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from fastpool cimport fp_range
from fastpool._native cimport Native
from fastpool._os cimport (
    FP_NEVER, fp_add64, fp_atomic, fp_atomic64, fp_exchange, fp_link, fp_link_init, fp_load, fp_now,
    fp_store, fp_time, py_lock, py_unlock,
)
from fastpool._wait cimport Waiter, release_waiters, this_thread
from fastpool.pool._call cimport Failure, attempt, make_failure
from fastpool.pool._crew cimport Crew
from fastpool.pool._queue cimport UNCOUNTED, Queue, Task, Worker

from contextvars import copy_context

from fastpool._errors import NativeError
from fastpool._signatures import RANGE


@cython.final
cdef class Loop(Task):
    cdef Queue queue
    cdef object fn, on_error
    cdef object context  # for helpers to copy, or None
    cdef int64_t size, step, ranges
    cdef fp_atomic64 next_range
    cdef fp_atomic stopped
    cdef Failure failure  # written by whoever sets `stopped` first

    # Guarded by the queue's lock.
    cdef Py_ssize_t helpers
    cdef fp_link caller

    cdef inline bint next(self, int64_t *start, int64_t *stop) noexcept nogil:
        if fp_load(&self.stopped):
            return False
        cdef int64_t index = fp_add64(&self.next_range, 1)
        if index >= self.ranges:
            return False
        start[0] = index * self.step
        stop[0] = start[0] + min(self.step, self.size - start[0])
        return True

    cdef int run_native(self) except -1:
        cdef fp_range function = <fp_range>(<Native>self.fn).function
        cdef void *user_data = (<Native>self.fn).user_data
        cdef int64_t start = 0, stop = 0
        cdef fp_time until
        cdef int code = 0
        cdef bint more = True, first = False
        while more:
            until = this_thread().wake_by(FP_NEVER)  # the main thread surfaces for signals
            with nogil:
                while code >= 0 and (until == FP_NEVER or fp_now() < until):
                    more = self.next(&start, &stop)
                    if not more:
                        break
                    code = function(<size_t>start, <size_t>stop, user_data)
                if code < 0:
                    first = not fp_exchange(&self.stopped, True)
            if code < 0:
                failure = make_failure(NativeError(code), self.on_error, False)
                if first:
                    self.failure = failure
                return 0
            PyErr_CheckSignals()
        return 0

    cdef int take_part(self, Worker worker) except -1:
        cdef int64_t start = 0, stop = 0
        if type(self.fn) is Native:
            return self.run_native()
        context = None if worker is None or self.context is None else self.context.copy()
        while self.next(&start, &stop):
            outcome = attempt(self.fn, (start, stop), False, None, context, self.on_error)
            if type(outcome) is Failure and not fp_exchange(&self.stopped, True):
                self.failure = outcome
            if worker is None:
                PyErr_CheckSignals()
            else:
                worker.be_fair()
        return 0

    cdef Py_ssize_t claim(self) noexcept:
        self.helpers += 1
        return 0

    cdef int execute(self, Worker worker, Py_ssize_t index) except -1:
        cdef fp_link woken
        fp_link_init(&woken)
        try:
            self.take_part(worker)
        finally:
            py_lock(&self.queue.lock)
            self.helpers -= 1
            release_waiters(&self.caller, &woken, -1)
            self.queue.finish(worker, UNCOUNTED, False, &woken)
            self.queue.unlock(&woken)
        return 0

    cdef int orphan(self, error) except -1:
        fp_link_init(&self.caller)
        if self.helpers:
            self.helpers = 0
            self.failure = make_failure(error, None, True)
            fp_store(&self.stopped, True)
        return 0

    cdef int wait_for_helpers(self) except -1:
        cdef Waiter waiter
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&self.queue.lock)
        self.queue.withdraw(self, UNCOUNTED, &woken)
        self.queue.unlock(&woken)
        while True:
            waiter = Waiter.__new__(Waiter)
            py_lock(&self.queue.lock)
            if self.helpers <= 0:
                py_unlock(&self.queue.lock)
                return 0
            self.queue.wait_for(waiter, None, &self.caller, FP_NEVER)


def parallel_for(Crew crew, fn, int64_t size, int64_t step):
    cdef Queue queue = crew.queue
    cdef Loop loop = Loop.__new__(Loop)
    cdef fp_link woken
    fp_link_init(&woken)
    fp_link_init(&loop.caller)
    if type(fn) is Native:
        (<Native>fn).expect(RANGE)
    elif not callable(fn):
        raise TypeError(f"fn must be a callable or fastpool.native(...), not {type(fn).__name__}")
    loop.queue = queue
    loop.fn = fn
    loop.on_error = crew.on_error
    loop.context = copy_context() if crew.copy_context else None
    loop.size = size
    loop.step = step
    loop.ranges = size // step + (size % step != 0)
    loop.uncounted = True

    # The caller never waits for room: it can do all the work itself.
    py_lock(&queue.lock)
    if queue.closed:
        py_unlock(&queue.lock)
        crew.refuse()
    cdef int64_t tickets = min(
        loop.ranges - 1, queue.max_workers, queue.max_pending - queue.pending, 1024
    )
    if tickets > 0:
        queue.add(loop, <int>tickets, False, &woken)
    queue.unlock(&woken)
    try:
        crew.staff(None)
        loop.take_part(None)
        loop.wait_for_helpers()
    except BaseException:
        # Ranges in progress may be using the caller's memory. A second Ctrl-C ends this wait too.
        fp_store(&loop.stopped, True)
        loop.wait_for_helpers()
        raise
    if loop.failure is not None:
        raise loop.failure.take()
