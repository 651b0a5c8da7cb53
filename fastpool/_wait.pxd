cimport cython

from fastpool._os cimport fp_link, fp_mutex, fp_parker, fp_spin, fp_time


@cython.final
cdef class ThisThread:
    cdef fp_spin spin
    cdef bint serves_sockets
    cdef object worker  # the pool worker that this thread is, or None
    cdef object mailbox  # a weak reference to its event loop's, or None

    cdef fp_time wake_by(self, fp_time deadline) noexcept


@cython.final
@cython.no_gc
cdef class Waiter:
    cdef fp_link link
    cdef fp_parker parker
    cdef bint listed  # guarded by the lock of the list that it waits in
    cdef ThisThread thread

    cdef int wait(self, fp_link *waiters, fp_mutex *lock, fp_time deadline) except -1
    cdef void release(self, fp_link *woken) noexcept


cdef ThisThread this_thread()
cdef int unblock_threading() except -1
cdef fp_time duration(seconds) except -1
cdef fp_time deadline_after(timeout) except -1
cdef void release_waiters(fp_link *waiters, fp_link *woken, Py_ssize_t limit) noexcept
cdef void wake(fp_link *woken) noexcept
