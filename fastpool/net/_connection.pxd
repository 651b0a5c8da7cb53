cimport cython

from fastpool.net._core cimport fp_conn, fp_framing
from fastpool.net._tls cimport Tls


@cython.final
cdef class Connection:
    cdef fp_conn *conn
    cdef object engine  # keeps `framing`, and all that `conn` points to, alive
    cdef const fp_framing *framing
    cdef object user_state
    cdef Tls tls
    cdef object __weakref__

    # The worker's.
    cdef object error  # what a hook failed with
    cdef object iterator  # being drawn from
    cdef set unresolved  # one Promise for each future in flight
    cdef object resolved  # a deque of those that are done; any thread appends

    cdef bint post(self, data, bint framed) except -1
