"""What some tests need of the platform."""

import os
import socket
import sys
from pathlib import Path

import pytest
from support import FREE_THREADED, LOCAL, WINDOWS, connect, reset


def _resets_are_seen():
    with socket.create_server(LOCAL) as listener, connect(listener.getsockname()) as sock:
        reset(listener.accept()[0])
        try:
            return sock.recv(1) != b""
        except ConnectionResetError:
            return True


# Wine sends an orderly end before each reset, even for plain sockets, so only a write finds out.
RESETS_ARE_SEEN = _resets_are_seen()

# These say how much of what the kernel has taken has yet to reach the peer.
KNOWS_UNDELIVERED = sys.platform.startswith(
    ("linux", "darwin", "freebsd", "netbsd")
) and not os.environ.get("FASTPOOL_PORTABLE")
needs_undelivered = pytest.mark.skipif(
    not KNOWS_UNDELIVERED, reason="this system does not say what a peer has read"
)


def lose(sock, conn):
    """Resets the client's end, so that the server's `conn` is lost."""
    reset(sock)
    if not RESETS_ARE_SEEN:
        conn.send(b"?")


def _has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not _has_ipv6(), reason="there is no IPv6 loopback")
needs_unix = pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="Windows has no Unix paths")
needs_gil = pytest.mark.skipif(FREE_THREADED, reason="without a GIL, objects are freed later")
needs_proc = pytest.mark.skipif(not Path("/proc/self/fd").is_dir() or WINDOWS, reason="reads /proc")

_ASAN = "asan" in os.environ.get("LD_PRELOAD", "")
measures_memory = pytest.mark.skipif(_ASAN, reason="AddressSanitizer holds on to freed memory")
# The threads of a pool or a server allocate without the GIL, so they may be doing it at a fork.
# Unlike the C library's allocator, the sanitizer's then leaves its lock held in the child.
needs_fork = pytest.mark.skipif(
    _ASAN or not hasattr(os, "fork"),
    reason="AddressSanitizer is not safe to fork" if _ASAN else "Windows has no fork",
)
switches_stacks = pytest.mark.skipif(
    _ASAN, reason="greenlet copies AddressSanitizer's stack guards"
)


def allow_descriptors(count):
    if not WINDOWS:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= hard < count:
            pytest.skip(f"needs {count} descriptors, and the hard limit is {hard}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))
