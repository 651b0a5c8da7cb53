from libc.stddef cimport ptrdiff_t

from fastpool cimport fp_call


cdef ptrdiff_t twice(fp_call *call, const char *data, size_t size) noexcept nogil
cdef int squares(size_t start, size_t stop, void *user_data) noexcept nogil
