cimport cython

from fastpool._os cimport fp_time
from fastpool.pool._queue cimport Queue, Task, Worker


# How a task enters the queue.
cdef enum:
    AT_TAIL
    AT_HEAD
    OR_LOBBY  # at the tail, or into the lobby if there is no room


@cython.final
cdef class Crew:
    cdef Queue queue
    cdef readonly set threads
    cdef public object name_prefix
    cdef readonly object on_error
    cdef readonly object idle_timeout
    cdef readonly bint daemon
    cdef readonly bint copy_context
    cdef readonly bint broken
    cdef public object timers  # the timer thread's object
    cdef public object owner  # a weak reference to the pool
    cdef object initializer, initargs, finalizer
    cdef object numbers
    cdef bint raise_when_full
    cdef bint exiting
    cdef object __weakref__

    cdef int push(self, Task task, int how) except -1
    cdef Py_ssize_t lock_with_room(self, bint lobby) except -1
    cdef int refuse(self) except -1
    cdef int staff(self, Task task) except -1
    cdef int launch(self, Worker worker) except -1
    cdef int take_over(self, bint all_launches) except -1
    cdef int fail_all(self, error) except -1
    cdef bint is_own_thread(self) except -1
    cdef bint wait_until_quiet(self, bint for_threads, fp_time deadline) except -1
