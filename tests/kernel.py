"""What Linux says about io_uring, and a filter that makes it refuse."""

import ctypes
import os
import struct
import sys

SETUP, ENTER = 425, 426
KILL, FAIL, ALLOW = 0x80000000, 0x00050000, 0x7FFF0000  # an errno value is added to FAIL


def _has_ring():
    if sys.platform != "linux" or os.environ.get("FASTPOOL_PORTABLE"):
        return False
    submit_all = ctypes.create_string_buffer(struct.pack("3I", 0, 0, 1 << 7), 120)
    descriptor = ctypes.CDLL(None).syscall(SETUP, 1, submit_all)
    if descriptor >= 0:
        os.close(descriptor)
    return descriptor >= 0


HAS_RING = _has_ring()


def filter_call(number, answer):
    """As a container does. It lasts, for this thread and for those that it starts."""
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, answer), (0x06, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, prctl = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None).prctl
    no_new_privileges, set_seccomp, zero = 38, 22, ctypes.c_ulong(0)
    assert prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(2), program, zero, zero) == 0
