# Part of _channel.pyx: which process a client belongs to.
#
# A fork copies the client's buffers and its TLS session, and only one copy can go on. So a client
# has a count of its calls in memory that forked processes share, and a count of its own. A call
# raises both. A process whose own count is behind has missed a call, and is refused from then on.

import mmap
import os

cdef enum:
    CELLS = 64  # to a page

cdef list free_cells = []
cdef fp_atomic forks  # that this process has been through, on either side
cdef fp_atomic generation  # those that it was the child of


def _after_fork_in_parent():
    fp_add(&forks, 1)


def _after_fork_in_child():
    fp_add(&forks, 1)
    fp_add(&generation, 1)
    free_cells.clear()  # they are the parent's to give out


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)


cdef object new_cell():
    # A view of 8 bytes of zeros. A cell is used once, and its page goes with the last of them.
    while True:
        try:
            return free_cells.pop()
        except IndexError:
            size = CELLS * sizeof(fp_atomic64)
            page = memoryview(mmap.mmap(-1, size) if hasattr(os, "fork") else bytearray(size))
            free_cells.extend([page[at:at + 8] for at in range(0, size, 8)])


@cython.final
cdef class Ownership:
    cdef object cell
    cdef fp_atomic64 *shared_calls
    cdef int64_t calls
    cdef int forks, generation  # as of the last call

    def __cinit__(self):
        self.forks, self.generation = fp_load(&forks), fp_load(&generation)
        self.cell = new_cell()
        self.shared_calls = <fp_atomic64 *>PyMemoryView_GET_BUFFER(self.cell).buf

    cdef bint claim(self) noexcept:
        if not fp_replace64(self.shared_calls, self.calls, self.calls + 1):
            return False
        self.calls += 1
        self.forks, self.generation = fp_load(&forks), fp_load(&generation)
        return True

    cdef inline bint is_lost(self) noexcept:
        return fp_load64(self.shared_calls) != self.calls

    cdef inline bint is_inherited(self) noexcept:
        return self.generation != fp_load(&generation)

    cdef inline bint is_shared(self) noexcept:
        # Whether another process might yet claim it.
        return self.forks != fp_load(&forks)
