cimport cython

from fastpool.pool._queue cimport COMPLETED, FAILED, Task


@cython.final
cdef class Failure:
    cdef object error
    cdef object on_error
    cdef bint read

    cdef object take(self)


cdef class Call(Task):
    cdef object fn
    cdef object args  # a tuple, or with `single` the one argument
    cdef object kwargs  # or None
    cdef object context  # or None
    cdef bint single

    cdef int prepare(self, fn, tuple args, dict kwargs, bint copy_context) except -1
    cdef object invoke(self, on_error)
    cdef void forget(self) noexcept


cdef Failure make_failure(error, on_error, bint read)
cdef object attempt(fn, args, bint single, kwargs, context, on_error)


cdef inline int fate_of(outcome) noexcept:
    return FAILED if type(outcome) is Failure else COMPLETED
