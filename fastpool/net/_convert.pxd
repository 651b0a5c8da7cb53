from fastpool.net._core cimport fp_framing, fp_peer, fp_stream


cdef int load_framing(fp_framing *target, framing) except -1
cdef object exception_for(int code, const fp_framing *framing)
cdef object exception_of(fp_stream *stream)
cdef int check(int code, const fp_framing *framing) except -1
cdef int view_bytes(data, Py_buffer *view, str what) except -1
cdef object address_of(const fp_peer *peer)
