"""memcached's get, set and delete, with no expiry and no eviction: memcached.py [ADDRESS]"""

import sys

import fastpool

MAX_VALUE = 2**20

items: dict[bytes, tuple[bytes, bytes]] = {}  # flags and value


def store(conn: fastpool.Connection, block: bytes) -> bytes | None:
    (key, flags, quiet), conn.state = conn.state, None
    if not block.endswith(b"\r\n"):
        conn.close()
        return b"CLIENT_ERROR bad data chunk"
    items[key] = flags, block[:-2]
    return None if quiet else b"STORED"


def on_message(conn: fastpool.Connection, message: bytes) -> bytes | None:
    if conn.state is not None:
        return store(conn, message)
    match message.split():
        case [b"get", *keys] if keys:
            for key in keys:
                if item := items.get(key):
                    flags, value = item
                    # Raw, since a value may hold a newline.
                    conn.send_raw(b"VALUE %b %b %d\r\n%b\r\n" % (key, flags, len(value), value))
            return b"END"
        case [b"set", key, flags, _, size, *options] if flags.isdigit() and size.isdigit():
            if len(size) > 9 or int(size) > MAX_VALUE:
                conn.close()
                return b"SERVER_ERROR object too large for cache"
            conn.state = key, flags, options == [b"noreply"]
            conn.read_next(int(size) + 2)
            return None
        case [b"delete", key, *options]:
            found = items.pop(key, None)
            return None if options == [b"noreply"] else b"DELETED" if found else b"NOT_FOUND"
        case [b"quit"]:
            conn.close()
            return None
    return b"ERROR"


if __name__ == "__main__":
    fastpool.serve(
        on_message,
        sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:11211",
        framing=fastpool.Lines(b"\r\n", max_size=2**16),
        workers=1,
    )
