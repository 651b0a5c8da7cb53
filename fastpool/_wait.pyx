"""Blocking, for everything in the package.

Every wait has this shape, with a new Waiter each time round::

    waiter = Waiter.__new__(Waiter)     # allocate first: no Python code may run under a C lock
    lock
    if what we want is true: unlock, and return
    waiter.wait(&waiters, &lock, deadline)

Whoever makes it true calls release_waiters under the lock, and wake after unlocking. C locks are
held only while attached to the interpreter, so a fork or an exiting interpreter never strands one.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF, Py_INCREF

from fastpool._os cimport (
    FP_HAS_GIL, FP_MICROSECOND, FP_MILLISECOND, FP_NEVER, FP_SECOND, fp_atomic, fp_bool, fp_earlier,
    fp_list_append, fp_list_empty, fp_list_pop, fp_load, fp_now, fp_park, fp_parker_destroy,
    fp_parker_init, fp_publish, fp_spin_until, fp_unlink, fp_unpark, fp_unparked, fp_yield, py_lock,
    py_unlock,
)

import os
import threading
from _thread import RLock
from sys import is_finalizing
from time import sleep


cdef extern from "Python.h":
    PyObject *PyThreadState_GetDict()

cdef unsigned long main_ident = threading.main_thread().ident
cdef object finalizing = is_finalizing

# A hint: the thread that last woke another has not let go of the GIL yet. It usually does within a
# microsecond, and asking for the GIL any sooner would put the woken thread back to sleep.
cdef fp_atomic waker_has_gil


def _become_main():
    global main_ident
    main_ident = PyThread_get_thread_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_become_main)


@cython.final
cdef class ThisThread:
    """What the package knows about one thread."""

    cdef fp_time wake_by(self, fp_time deadline) noexcept:
        # The main thread waits in slices: a signal that lands on another thread does not wake it.
        if <unsigned long>PyThread_get_thread_ident() != main_ident:
            return deadline
        return fp_earlier(deadline, fp_now() + 50 * FP_MILLISECOND)


cdef ThisThread this_thread():
    cdef PyObject *storage = PyThreadState_GetDict()
    if storage == NULL:
        raise MemoryError
    thread = (<dict>storage).get("fastpool")
    if thread is None:
        thread = (<dict>storage)["fastpool"] = ThisThread.__new__(ThisThread)
    return <ThisThread>thread


cdef fp_time duration(seconds) except -1:
    # For a setting that has been checked.
    return FP_NEVER if seconds is None or seconds >= 1e9 else <fp_time>(seconds * FP_SECOND)


cdef fp_time deadline_after(timeout) except -1:
    if timeout is None:
        return FP_NEVER
    cdef double seconds
    try:
        seconds = timeout
    except TypeError:
        raise TypeError(
            f"timeout must be a number of seconds or None, not {type(timeout).__name__}"
        ) from None
    if seconds != seconds:
        raise ValueError("timeout must be a number of seconds or None, not nan")
    return fp_now() + <fp_time>(min(max(seconds, 0), 1e9) * FP_SECOND)


cdef int unblock_threading() except -1:
    # A signal handler can run while the threading module holds the lock that every thread needs in
    # order to start or end. If that handler is waiting for one, lend the lock out for a moment.
    lock = getattr(threading, "_active_limbo_lock", None)
    if type(lock) is RLock and lock._is_owned():
        state = lock._release_save()
        try:
            sleep(0.001)
        finally:
            lock._acquire_restore(state)
    return 0


cdef fp_bool is_unparked(void *parker) noexcept nogil:
    return fp_unparked(<fp_parker *>parker)


cdef void let_waker_go() noexcept nogil:
    cdef fp_time limit = fp_now() + 4 * FP_MICROSECOND
    while fp_load(&waker_has_gil) and fp_now() < limit:
        fp_yield()


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Waiter:
    """One sleep of one thread. A list that it is in holds a reference to it."""

    def __cinit__(self):
        fp_parker_init(&self.parker)
        self.thread = this_thread()

    def __dealloc__(self):
        fp_parker_destroy(&self.parker)

    cdef int wait(self, fp_link *waiters, fp_mutex *lock, fp_time deadline) except -1:
        # Called with the lock held, and returns without it: 0 at the deadline, or 1 to look again.
        cdef fp_time until = self.thread.wake_by(deadline)
        cdef bint woken = False
        Py_INCREF(self)
        fp_list_append(waiters, &self.link)
        self.listed = True
        py_unlock(lock)

        # Other threads die as they reach for the GIL by now, so nothing would wake us.
        cdef bint hopeless = finalizing() is True
        if not hopeless and (deadline >= FP_NEVER or deadline > fp_now()):
            with nogil:
                fp_publish(&waker_has_gil, False)
                woken = (
                    fp_spin_until(&self.thread.spin, is_unparked, &self.parker)
                    or fp_park(&self.parker, until)
                )
                if woken and FP_HAS_GIL:
                    let_waker_go()
        if not woken:
            py_lock(lock)
            woken = not self.listed
            if self.listed:
                self.listed = False
                fp_unlink(&self.link)
                Py_DECREF(self)
            py_unlock(lock)
        if hopeless and not woken:
            raise RuntimeError("cannot wait while the interpreter is shutting down")
        if not woken:
            unblock_threading()
        PyErr_CheckSignals()
        return woken or fp_now() < deadline

    cdef void release(self, fp_link *woken) noexcept:
        # The lock is held.
        self.listed = False
        fp_unlink(&self.link)
        fp_list_append(woken, &self.link)


cdef Waiter sample = Waiter.__new__(Waiter)
cdef Py_ssize_t LINK_OFFSET = <char *>&sample.link - <char *><PyObject *>sample
sample = None


cdef inline PyObject *waiter_at(fp_link *link) noexcept:
    return <PyObject *>(<char *>link - LINK_OFFSET)


cdef void release_waiters(fp_link *waiters, fp_link *woken, Py_ssize_t limit) noexcept:
    # The lock is held. A negative limit is none.
    while limit and not fp_list_empty(waiters):
        (<Waiter>waiter_at(waiters.next)).release(woken)
        limit -= 1


cdef void wake(fp_link *woken) noexcept:
    cdef PyObject *waiter
    while not fp_list_empty(woken):
        waiter = waiter_at(fp_list_pop(woken))
        fp_publish(&waker_has_gil, True)
        fp_unpark(&(<Waiter>waiter).parker)
        Py_DECREF(<object>waiter)
