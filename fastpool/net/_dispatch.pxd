cimport cython
from cpython.pystate cimport PyThreadState

from fastpool.net._core cimport fp_framing, fp_hooks


@cython.final
cdef class Dispatcher:
    cdef object engine
    cdef const fp_framing *framing
    cdef object handler, on_connect, on_close, on_error, ssl
    cdef bint zero_copy
    cdef list lent  # replies that C is sending from, until the next batch
    cdef Py_ssize_t lent_bytes
    cdef size_t lent_in  # the worker's count of flushes at the time


# What a worker's `host` points at.
ctypedef struct Host:
    PyThreadState *thread
    void *dispatcher


cdef void install_hooks(fp_hooks *hooks) noexcept
