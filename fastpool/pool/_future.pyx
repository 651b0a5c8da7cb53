"""The future, which is also the queue's node and holds the call: a task costs one object.

The standard ``wait`` and ``as_completed`` read ``_state`` and append to ``_waiters`` while holding
``_condition``. The first use of either installs a Watch, and from then on the future ends only
while holding that condition, so they can neither miss the change nor see it twice.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_REFCNT

from fastpool._os cimport (
    FP_HAS_GIL, fp_link_init, fp_list_empty, fp_load, fp_publish, fp_time, py_lock, py_unlock,
)
from fastpool._wait cimport Waiter, deadline_after, release_waiters
from fastpool.pool._call cimport Failure, fate_of, make_failure
from fastpool.pool._queue cimport CANCELLED

import concurrent.futures
import threading
from concurrent.futures import CancelledError, InvalidStateError, _base

from fastpool._errors import report


cdef extern from "Python.h":
    bint PyObject_IS_GC(object)
    bint PyObject_GC_IsTracked(object)
    void PyObject_GC_Track(void *)
    void PyObject_GC_UnTrack(void *)
    ctypedef object (*newfunc)(PyTypeObject *, object, PyObject *)

cdef enum:
    IS_PENDING
    IS_RUNNING
    IS_CANCELLED
    IS_FINISHED

cdef tuple STATE_NAMES = (
    _base.PENDING, _base.RUNNING, _base.CANCELLED_AND_NOTIFIED, _base.FINISHED
)
cdef Queue no_pool = Queue()  # lends its lock to futures that were made by hand


@cython.final
@cython.trashcan(True)
cdef class Callback:
    pass


@cython.final
cdef class Watch:
    pass


cdef class FutureBase(Call):
    def __cinit__(self):
        fp_link_init(&self.waiters)
        self.queue = no_pool

    def __init__(self):
        pass

    def result(self, timeout=None):
        """Waits, and returns what the call returned or raises what it raised."""
        if fp_load(&self.state) != IS_FINISHED:
            self.wait(timeout)
        if type(self.outcome) is Failure:
            raise (<Failure>self.outcome).take()
        return self.outcome

    def exception(self, timeout=None):
        """Waits, and returns what the call raised, or None."""
        self.wait(timeout)
        return self._exception

    def cancel(self):
        """Removes the call from the queue. Returns False if it has started."""
        self.resolve(IS_CANCELLED, None, None)
        return fp_load(&self.state) == IS_CANCELLED

    def cancelled(self):
        """Whether it was cancelled."""
        return fp_load(&self.state) == IS_CANCELLED

    def running(self):
        """Whether the call has started and not ended."""
        return fp_load(&self.state) == IS_RUNNING

    def done(self):
        """Whether it has finished or was cancelled."""
        return fp_load(&self.state) >= IS_CANCELLED

    def add_done_callback(self, fn):
        """Calls ``fn(future)`` when it is done, or now if it is."""
        cdef Callback callback = Callback.__new__(Callback)
        callback.fn = fn
        py_lock(&self.queue.lock)
        cdef bint done = fp_load(&self.state) >= IS_CANCELLED
        if not done:
            callback.earlier = self.callbacks
            self.callbacks = callback
        py_unlock(&self.queue.lock)
        if done:
            run_callback(self, fn)
        else:
            track(self)

    def set_result(self, result):
        """For executors and tests. A call that is still queued never runs."""
        if not self.resolve(IS_FINISHED, result, None):
            raise InvalidStateError(f"{self._state}: {self!r}")

    def set_exception(self, exception):
        """For executors and tests. A call that is still queued never runs."""
        outcome = None if exception is None else make_failure(exception, None, True)
        FutureBase.set_result(self, outcome)

    def set_running_or_notify_cancel(self):
        """For executors and tests. Returns False if it was cancelled."""
        py_lock(&self.queue.lock)
        cdef int state = fp_load(&self.state)
        if state == IS_PENDING:
            fp_publish(&self.state, IS_RUNNING)
        py_unlock(&self.queue.lock)
        if state == IS_RUNNING or state == IS_FINISHED:
            raise RuntimeError("Future in unexpected state")
        return state == IS_PENDING

    def __repr__(self):
        cdef int state = fp_load(&self.state)
        text = ("pending", "running", "cancelled", "finished")[state]
        if state == IS_FINISHED and type(self.outcome) is Failure:
            text += f" raised {type((<Failure>self.outcome).error).__name__}"
        elif state == IS_FINISHED:
            text += f" returned {type(self.outcome).__name__}"
        return f"<{type(self).__name__} at {id(self):#x} state={text}>"

    # What the standard library, and programs that know it well, read.

    @property
    def _state(self):
        return STATE_NAMES[fp_load(&self.state)]

    @property
    def _result(self):
        if fp_load(&self.state) == IS_FINISHED and type(self.outcome) is not Failure:
            return self.outcome

    @property
    def _exception(self):
        if fp_load(&self.state) == IS_FINISHED and type(self.outcome) is Failure:
            return (<Failure>self.outcome).take()

    @property
    def _condition(self):
        return self.watched().condition

    @property
    def _waiters(self):
        return self.watched().waiters

    def _get_snapshot(self):
        cdef int state = fp_load(&self.state)
        if state != IS_FINISHED:
            return state == IS_CANCELLED, state == IS_CANCELLED, None, None
        return True, False, self._result, self._exception

    cdef Watch watched(self):
        py_lock(&self.queue.lock)
        cdef Watch watch = self.watch
        py_unlock(&self.queue.lock)
        if watch is not None:
            return watch
        watch = Watch.__new__(Watch)
        watch.condition = threading.Condition()
        watch.waiters = []
        track(self)
        py_lock(&self.queue.lock)
        if self.watch is None:
            self.watch = watch
        py_unlock(&self.queue.lock)
        return self.watch

    cdef int wait(self, timeout) except -1:
        cdef Waiter waiter
        cdef fp_time deadline
        if fp_load(&self.state) < IS_CANCELLED:
            deadline = deadline_after(timeout)
            while fp_load(&self.state) < IS_CANCELLED:
                waiter = Waiter.__new__(Waiter)
                py_lock(&self.queue.lock)
                if fp_load(&self.state) >= IS_CANCELLED:
                    py_unlock(&self.queue.lock)
                elif not self.queue.wait_for(waiter, self, &self.waiters, deadline):
                    raise TimeoutError
        if fp_load(&self.state) == IS_CANCELLED:
            raise CancelledError
        return 0

    cdef int resolve(self, int state, outcome, Worker worker) except -1:
        # Ends the future, and returns whether this call did. `worker` ran it, or is None.
        cdef Queue queue = self.queue
        cdef Callback callbacks = None
        cdef bint was_waiting = False
        cdef fp_link woken
        fp_link_init(&woken)
        if PyObject_IS_GC(outcome):
            track(self)

        py_lock(&queue.lock)
        cdef Watch watch = self.watch
        if watch is not None:
            py_unlock(&queue.lock)
            watch.condition.acquire()
            py_lock(&queue.lock)
        cdef int before = fp_load(&self.state)
        cdef bint changed = before == IS_PENDING or (before == IS_RUNNING and state == IS_FINISHED)
        if changed:
            self.outcome = outcome
            callbacks = self.callbacks
            self.callbacks = None
            if worker is None:
                was_waiting = queue.withdraw(self, CANCELLED, &woken)
            fp_publish(&self.state, state)
            if not fp_list_empty(&self.waiters):
                release_waiters(&self.waiters, &woken, -1)
        if worker is not None:
            # If the worker holds the last reference, dropping it may run the user's finalizers.
            queue.finish(
                worker,
                fate_of(outcome),
                callbacks is None and watch is None and Py_REFCNT(self) > 1,
                &woken,
            )
        queue.unlock(&woken)

        if watch is not None:
            notify(self, watch, changed)
        if was_waiting:
            self.forget()
        if callbacks is not None:
            run_callbacks(self, callbacks)
        return changed

    cdef Py_ssize_t claim(self) noexcept:
        fp_publish(&self.state, IS_RUNNING)
        return 0

    cdef int execute(self, Worker worker, Py_ssize_t index) except -1:
        try:
            self.resolve(IS_FINISHED, self.invoke(worker.on_error), worker)
        except BaseException as error:  # a callback raised SystemExit or its like
            report(worker.on_error, error)
        return 0

    cdef int discard(self, error) except -1:
        self.forget()
        if error is None:
            return self.resolve(IS_CANCELLED, None, None)
        return self.resolve(IS_FINISHED, make_failure(error, None, True), None)

    cdef int orphan(self, error) except -1:
        # The callbacks and the waiting threads are the parent's too.
        self.callbacks = self.watch = None
        fp_link_init(&self.waiters)
        return self.resolve(IS_FINISHED, make_failure(error, None, True), None)


class Future(FutureBase, concurrent.futures.Future):
    """The outcome of a task. A ``concurrent.futures.Future``."""

    __module__ = "fastpool"

    @cython.binding(True)
    def __setattr__(self, name, value):
        track(self)
        object.__setattr__(self, name, value)


cdef object future_type = Future


cdef FutureBase make_future(Queue queue):
    cdef FutureBase future = <FutureBase>(<newfunc>(<PyTypeObject *>FutureBase).tp_new)(
        <PyTypeObject *>future_type, (), NULL
    )
    future.queue = queue
    # The collector is the largest cost of a kept future. A queued one is alive whatever it finds,
    # and a finished one can be part of a cycle only once it holds a container: see track().
    if FP_HAS_GIL:
        PyObject_GC_UnTrack(<void *>future)
    return future


cdef inline void track(FutureBase future) noexcept:
    if FP_HAS_GIL and not PyObject_GC_IsTracked(future):
        PyObject_GC_Track(<void *>future)


cdef int notify(FutureBase future, Watch watch, bint changed) except -1:
    # Holds the condition, and releases it.
    try:
        if not changed:
            return 0
        for waiter in watch.waiters:
            if fp_load(&future.state) == IS_CANCELLED:
                waiter.add_cancelled(future)
            elif type(future.outcome) is Failure:
                waiter.add_exception(future)
            else:
                waiter.add_result(future)
        watch.condition.notify_all()
    finally:
        watch.condition.release()
    return 0


cdef int run_callback(FutureBase future, fn) except -1:
    try:
        fn(future)
    except Exception:
        _base.LOGGER.exception("exception calling callback for %r", future)
    return 0


cdef int run_callbacks(FutureBase future, Callback callback) except -1:
    if callback.earlier is None:
        return run_callback(future, callback.fn)
    cdef list newest_first = []
    while callback is not None:
        newest_first.append(callback.fn)
        callback = callback.earlier
    for fn in reversed(newest_first):
        run_callback(future, fn)
    return 0
