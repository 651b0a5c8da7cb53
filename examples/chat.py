"""A chat server. Run it, and connect a few times with: nc 127.0.0.1 7000"""

import sys

import fastpool

members: set[fastpool.Connection] = set()  # there is one worker, so this needs no lock


def broadcast(line: bytes) -> None:
    for member in members:
        member.send(line)  # never blocks; one who stops reading is dropped at max_write_buffer


def on_connect(conn: fastpool.Connection) -> None:
    conn.send(b"What is your name?")


def on_line(conn: fastpool.Connection, line: bytes) -> bytes | None:
    if conn.state is None:
        conn.state = line or b"anonymous"
        members.add(conn)
        broadcast(b"* " + conn.state + b" joined")
    elif line == b"/quit":
        conn.close()
        return b"Goodbye"
    else:
        broadcast(conn.state + b": " + line)
    return None


def on_close(conn: fastpool.Connection, error: BaseException | None) -> None:
    if conn in members:
        members.remove(conn)
        broadcast(b"* " + conn.state + b" left")


if __name__ == "__main__":
    fastpool.serve(
        on_line,
        sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:7000",
        framing=fastpool.Lines(max_size=4096),
        workers=1,
        on_connect=on_connect,
        on_close=on_close,
        max_write_buffer=2**20,
    )
