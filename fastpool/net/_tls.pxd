cimport cython

from fastpool.net._core cimport fp_buffer


@cython.final
cdef class Tls:
    cdef object ssl_object, incoming, outgoing
    cdef bint established
    cdef bint at_eof  # the peer sent close_notify

    cdef int handshake(self) except -1
    cdef int decrypt(self, const char *data, size_t size, fp_buffer *plaintext) except -1
    cdef bytes encrypt(self, const char *data, size_t size, bint last)
