# The native interface, for `from fastpool cimport fp_call`. See fastpool.h for the rules, and put
# fastpool.get_include() on the C compiler's include path.

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint32_t


cdef extern from "fastpool.h" nogil:
    enum: FP_CALL_VERSION

    ctypedef struct fp_call:
        uint32_t version
        void *user_data
        void *state
        int (*reply)(fp_call *call, const char *data, size_t size) noexcept nogil
        void (*close)(fp_call *call) noexcept nogil

    ctypedef ptrdiff_t (*fp_handler)(fp_call *call, const char *data, size_t size) noexcept nogil
    ctypedef int (*fp_range)(size_t start, size_t stop, void *user_data) noexcept nogil
