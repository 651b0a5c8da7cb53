"""An MQTT 3.1.1 broker with QoS 0, wildcards and keep-alive: mqtt.py [ADDRESS]"""

import sys
import time
from dataclasses import dataclass, field

import fastpool

CONNECT, PUBLISH, SUBSCRIBE, UNSUBSCRIBE, PING = 1, 3, 8, 10, 12


@dataclass
class Session:
    heard_at: float = 0.0
    filters: set[bytes] = field(default_factory=set)


sessions: dict[fastpool.Connection, Session] = {}  # there is one worker, so this needs no lock


def read_header(packet: bytes | memoryview) -> tuple[int, int] | None:
    """Where the body starts and ends. Its length follows the first byte, seven bits at a time."""
    length = 0
    for index, byte in enumerate(packet[1:5]):
        length |= (byte & 127) << 7 * index
        if byte < 128:
            return index + 2, index + 2 + length
    if len(packet) >= 5:
        raise ValueError("a packet's length has more than four bytes")
    return None


def measure(view: memoryview) -> int | None:
    header = read_header(view)
    return header[1] if header else None


def read_string(data: bytes) -> tuple[bytes, bytes]:
    end = 2 + int.from_bytes(data[:2])
    return data[2:end], data[end:]


def matches(pattern: bytes, topic: bytes) -> bool:
    wanted, levels = pattern.split(b"/"), topic.split(b"/")
    if wanted[-1] == b"#":
        wanted, levels = wanted[:-1], levels[: len(wanted) - 1]
    pairs = zip(wanted, levels, strict=True)
    return len(wanted) == len(levels) and all(one in (b"+", level) for one, level in pairs)


def watch(conn: fastpool.Connection, patience: float) -> None:
    """idle_timeout would not do: what we publish to a dead client would keep it alive."""
    left = sessions[conn].heard_at + patience - time.monotonic()
    if left > 0:
        conn.call_later(left, watch, conn, patience)
    else:
        conn.abort()


def on_packet(conn: fastpool.Connection, packet: bytes) -> bytes | None:
    header = read_header(packet)
    assert header
    kind, body = packet[0] >> 4, packet[header[0] :]
    if (kind == CONNECT) == (conn in sessions):
        conn.abort()  # CONNECT comes first, and once
        return None
    session = sessions.setdefault(conn, Session())
    session.heard_at = time.monotonic()
    if kind == CONNECT:
        if body[:7] != b"\0\4MQTT\4":
            conn.close()
            return b"\x20\2\0\1"  # not our version
        conn.idle_timeout = None
        if keep_alive := int.from_bytes(body[8:10]):
            watch(conn, 1.5 * keep_alive)
        return b"\x20\2\0\0"
    if kind == PUBLISH and not packet[0] & 6:
        topic, _ = read_string(body)
        for other, theirs in sessions.items():
            if any(matches(pattern, topic) for pattern in theirs.filters):
                other.send(b"\x30" + packet[1:])
        return None
    if kind in (SUBSCRIBE, UNSUBSCRIBE):
        rest, patterns = body[2:], []
        while rest:
            pattern, rest = read_string(rest)
            patterns.append(pattern)
            rest = rest[kind == SUBSCRIBE :]  # the QoS that it would like
        if kind == UNSUBSCRIBE:
            session.filters.difference_update(patterns)
            return b"\xb0\2" + body[:2]
        if len(patterns) <= 125:  # so that the answer's length is one byte
            session.filters.update(patterns)
            return bytes([0x90, 2 + len(patterns)]) + body[:2] + bytes(len(patterns))
    if kind == PING:
        return b"\xd0\0"
    conn.close()  # DISCONNECT, or something that this broker does not do
    return None


if __name__ == "__main__":
    fastpool.serve(
        on_packet,
        sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:1883",
        framing=fastpool.Measured(measure, max_size=2**20),
        workers=1,
        idle_timeout=10,  # until CONNECT
        on_close=lambda conn, error: sessions.pop(conn, None),
    )
