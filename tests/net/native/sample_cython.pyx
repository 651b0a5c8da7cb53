from libc.stdint cimport int64_t


cdef ptrdiff_t twice(fp_call *call, const char *data, size_t size) noexcept nogil:
    if data != NULL:
        call.reply(call, data, size)
        call.reply(call, data, size)
    return size


cdef int squares(size_t start, size_t stop, void *user_data) noexcept nogil:
    cdef size_t index
    for index in range(start, stop):
        (<int64_t *>user_data)[index] = index * index
    return 0
