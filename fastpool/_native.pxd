cimport cython


@cython.final
cdef class Native:
    cdef void *function
    cdef void *user_data
    cdef object role
    cdef object keep_alive

    cdef int expect(self, str role) except -1


cdef Native wrap_handler(void *function)
