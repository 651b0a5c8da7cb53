from fastpool.net._core cimport fp_stream


cdef int measure(fp_stream *stream, const char *data, size_t size, size_t *length) except 1
