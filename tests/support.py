"""Helpers for tests and for the programs that they start. Every wait in them is bounded."""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import fastpool

PATIENCE = 30
ROOT = Path(__file__).parent.parent
WINDOWS = sys.platform == "win32"
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
LOCAL = ("127.0.0.1", 0)


def repeats(count):
    """Fewer in a sampled run, and on Windows: Wine makes a round trip for each system call."""
    return count // 10 if WINDOWS or os.environ.get("FASTPOOL_SAMPLE") else count


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never came true"
        time.sleep(0.002)
    return value


def child_environment(*paths):
    """Children import the same fastpool as we do, and these helpers."""
    paths = [Path(fastpool.__file__).parent.parent, ROOT / "tests", *paths]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}


def script(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def run(command, timeout=100, **options):
    options.setdefault("env", child_environment())
    return subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        **options,
    )


def output_of(source, *arguments):
    """What a program prints. It must exit with 0, and with nothing on stderr."""
    done = run(script(source, *arguments))
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=child_environment(),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def occupied(pool, workers=1):
    """Holds that many workers in a task, so that what is submitted meanwhile stays queued."""
    arrived, gate = threading.Semaphore(0), threading.Event()

    def hold():
        arrived.release()
        gate.wait(PATIENCE)

    try:
        for _ in range(workers):
            pool.submit(hold)
            assert arrived.acquire(timeout=PATIENCE)
        yield gate
    finally:
        gate.set()


class Outcome(Future):
    """A failure that nobody reads is raised as it is dropped, which fails the test."""

    unread = None

    def result(self, timeout=None):
        self.exception(timeout)
        return super().result()

    def exception(self, timeout=None):
        error = super().exception(timeout)
        self.unread = None
        return error

    def __del__(self):
        if self.unread is not None:
            raise AssertionError("a background thread failed") from self.unread


@contextlib.contextmanager
def in_background(function, *args):
    """Runs it on a thread, and yields its future."""
    future = Outcome()
    box = [future]  # emptied, so that a traceback does not keep the future

    def body():
        try:
            result = function(*args)
        except BaseException as error:
            box[0].unread = error
            box.pop().set_exception(error)
        else:
            box.pop().set_result(result)

    thread = threading.Thread(target=body, daemon=True)
    thread.start()
    yield future
    thread.join(PATIENCE)
    assert not thread.is_alive()


class Thing:
    """Can be weakly referenced."""


def fail(error):
    raise error


def connect(address, receive_buffer=None):
    family = (
        socket.AF_UNIX
        if isinstance(address, str)
        else socket.AF_INET6
        if ":" in address[0]
        else socket.AF_INET
    )
    sock = socket.socket(family)
    try:
        if receive_buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        sock.settimeout(PATIENCE)
        sock.connect(address)
        if not isinstance(address, str):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except BaseException:
        sock.close()
        raise
    return sock


def read(sock, size):
    data = bytearray()
    while len(data) < size:
        more = sock.recv(min(size - len(data), 1 << 20))
        assert more, f"the stream ended after {len(data)} of {size} bytes"
        data += more
    return bytes(data)


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def finish(sock, data=b""):
    """Sends, half-closes, and returns all that comes back."""
    if data:
        sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)
    return read_to_end(sock)


def echoes(sock, data=b"ping"):
    sock.sendall(data)
    return read(sock, len(data)) == data


def reset(sock):
    sock.setsockopt(
        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH" if WINDOWS else "ii", 1, 0)
    )
    sock.close()


def is_ended(sock):
    """Reads until the end or a reset. A timeout is an error."""
    with contextlib.suppress(ConnectionError):
        read_to_end(sock)
    return True


def flood(sock, limit, block=b"x" * 65536, patience=0.3):
    """Sends until the server stops reading, and returns how much that was."""
    sent = 0
    sock.settimeout(patience)
    with contextlib.suppress(TimeoutError):
        while sent < limit:
            sent += sock.send(block[sent % len(block) :])
    sock.settimeout(PATIENCE)
    return sent


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def status(field, pid="self"):
    """A figure from /proc: bytes for the Vm fields, or a count."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith(field + ":"):
            return int(line.split()[1]) * (1024 if line.endswith("kB") else 1)
    raise KeyError(field)
