from fastpool._os cimport fp_atomic, fp_link
from fastpool.pool._call cimport Call
from fastpool.pool._queue cimport Queue, Worker


cdef class Callback
cdef class Watch


cdef class FutureBase(Call):
    # Written under the queue's lock. `outcome` is written once, before `state` says so.
    cdef fp_atomic state
    cdef Queue queue
    cdef object outcome
    cdef fp_link waiters
    cdef Callback callbacks  # newest first
    cdef Watch watch

    cdef int resolve(self, int state, outcome, Worker worker) except -1
    cdef int wait(self, timeout) except -1
    cdef Watch watched(self)


cdef class Callback:
    cdef object fn
    cdef Callback earlier


cdef class Watch:
    cdef object condition
    cdef list waiters


cdef FutureBase make_future(Queue queue)
