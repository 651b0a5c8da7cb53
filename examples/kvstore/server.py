"""An in-memory store that redis-cli, redis-benchmark and redis-py can use.

It has PING, GET, SET, DEL and INCR, and is binary-safe. A command may be up to 1 MiB, and the store
holds --max-memory, counting 64 bytes more for each key. Anything else gets an error reply.
"""

import argparse
import ctypes
import os
import secrets
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from store import Session, Store

import fastpool

HERE = Path(__file__).parent


def python_handler(max_bytes: int) -> Callable[[fastpool.Connection, bytes], Any]:
    store = Store(max_bytes)

    def handle(conn: fastpool.Connection, data: bytes) -> bytes | Iterator[bytes]:
        session: Session | None = conn.state
        if session is None:
            session = conn.state = Session(store)
        replies = session.feed(data)
        return (
            replies if not (session.has_more or session.broken) else go_on(conn, session, replies)
        )

    def go_on(conn: fastpool.Connection, session: Session, replies: bytes) -> Iterator[bytes]:
        # The server draws on this only as fast as the client reads.
        yield replies
        while session.has_more and not session.broken:
            yield session.feed()
        if session.broken:
            conn.close()

    return handle


def native_handler(max_bytes: int) -> Any:
    """Compiles store.c against fastpool's header, unless that has been done."""
    source, built = HERE / "store.c", HERE / "store-native.so"
    if not built.exists() or built.stat().st_mtime < source.stat().st_mtime:
        partial = built.with_suffix(f".{os.getpid()}.so")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-O2", "-shared", "-fPIC", "-pthread", "-I", fastpool.get_include()]
        try:
            subprocess.run([*compiler, *flags, source, "-o", partial], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise OSError(f"cannot compile {source}, so try --handler python: {error}") from None
        partial.replace(built)
    library = ctypes.CDLL(str(built))
    library.store_create.argtypes = [ctypes.c_int64, ctypes.c_uint64]
    library.store_create.restype = ctypes.c_void_p
    store = library.store_create(max_bytes, secrets.randbits(64))
    if store is None:
        raise MemoryError
    return fastpool.native(library.store_handle, store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--addr", default="127.0.0.1:6380", help="(%(default)s)")
    parser.add_argument("--handler", choices=["python", "native"], default="python")
    parser.add_argument("--max-memory", type=int, default=256, help="in MiB (%(default)s)")
    options = parser.parse_args()
    if not 0 < options.max_memory < 2**40:
        parser.error("--max-memory must be a number of MiB above 0")
    try:
        if options.handler == "native":  # it never blocks and needs no GIL, so it gets every core
            fastpool.serve(native_handler(options.max_memory << 20), options.addr)
        else:
            fastpool.serve(python_handler(options.max_memory << 20), options.addr, threads=32)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
