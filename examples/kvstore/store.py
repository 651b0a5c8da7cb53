"""The store in Python, and enough of Redis's protocol to reach it. It knows no sockets."""

import re
import threading

MAX_REQUEST = 2**20  # bytes in one command
MAX_ARGUMENTS = 1024
ENTRY_OVERHEAD = 64  # what an entry counts for, beyond its key and value
REPLY_BATCH = 2**18  # a pipeline's replies are handed over in pieces of about this size

INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,18}")
HELLO = b"$6\r\nserver\r\n$7\r\nkvstore\r\n$7\r\nversion\r\n$5\r\n1.0.0\r\n$5\r\nproto\r\n:%b\r\n"
UNKNOWN = b"-ERR unknown command, or wrong number of arguments\r\n"
FULL = b"-OOM the store is full\r\n"
NOT_A_NUMBER = b"-ERR value is not an integer or out of range\r\n"
BAD_REQUEST = b"-ERR Protocol error: malformed, or larger than 1 MiB\r\n"


class Store:
    def __init__(self, max_bytes: int) -> None:
        self.values: dict[bytes, bytes] = {}
        self.room = max_bytes
        self.lock = threading.Lock()  # for every change

    def put(self, key: bytes, value: bytes) -> bool:
        old = self.values.get(key)
        growth = len(value) + (len(key) + ENTRY_OVERHEAD if old is None else -len(old))
        if growth > self.room:
            return False
        self.room -= growth
        self.values[key] = value
        return True

    def remove(self, key: bytes) -> bool:
        old = self.values.pop(key, None)
        if old is not None:
            self.room += len(key) + len(old) + ENTRY_OVERHEAD
        return old is not None

    def add(self, key: bytes, amount: bytes) -> bytes:
        old = self.values.get(key, b"0")
        if not all(INTEGER.fullmatch(n) and -(2**63) <= int(n) < 2**63 for n in (old, amount)):
            return NOT_A_NUMBER
        total = int(old) + int(amount)
        if not -(2**63) <= total < 2**63:
            return NOT_A_NUMBER
        return b":%d\r\n" % total if self.put(key, b"%d" % total) else FULL


def parse(data: bytes, start: int) -> tuple[list[bytes], int] | None:
    """The command at ``start`` and where it ends, or None if it is not all here yet."""
    limit = start + MAX_REQUEST
    end = data.find(b"\n", start, limit)
    if end < 0:
        return None
    if data[start] != 42:  # not "*": a command as a person types it
        words = data[start:end].split()
        if len(words) > MAX_ARGUMENTS:
            raise ValueError
        return words, end + 1
    count = data[start + 1 : end - 1]
    if not count.isdigit() or data[end - 1] != 13 or int(count) > MAX_ARGUMENTS:
        raise ValueError
    words = []
    for _ in range(int(count)):
        start = end + 1
        end = data.find(b"\n", start, limit)
        if end < 0:
            return None
        size = data[start + 1 : end - 1]
        if data[start] != 36 or data[end - 1] != 13 or not size.isdigit():
            raise ValueError
        start = end + 1
        end = start + int(size) + 1
        if end >= limit:
            raise ValueError
        if end >= len(data):
            return None
        if data[end] != 10 or data[end - 1] != 13:
            raise ValueError
        words.append(data[start : end - 1])
    return words, end + 1


class Session:
    """One client."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.unparsed = b""
        self.null = b"$-1\r\n"
        self.has_more = False  # feed() stopped early: call it again, with no data
        self.broken = False  # close the connection after this reply

    def feed(self, data: bytes = b"") -> bytes:
        data = self.unparsed + data
        replies, start, size = [], 0, 0
        try:
            while start < len(data) and size < REPLY_BATCH:
                if (command := parse(data, start)) is None:
                    if len(data) - start >= MAX_REQUEST:
                        raise ValueError
                    break
                words, start = command
                if words:
                    replies.append(reply := self.execute(words))
                    size += len(reply)
        except ValueError:
            replies.append(BAD_REQUEST)
            self.broken = True
        self.unparsed = data[start:]
        self.has_more = size >= REPLY_BATCH
        return b"".join(replies)

    def execute(self, words: list[bytes]) -> bytes:
        name, count, store = words[0].upper(), len(words), self.store
        if name == b"GET" and count == 2:
            value = store.values.get(words[1])
            return self.null if value is None else b"$%d\r\n%b\r\n" % (len(value), value)
        if name == b"SET" and count == 3:
            with store.lock:
                return b"+OK\r\n" if store.put(words[1], words[2]) else FULL
        if (name, count) in ((b"INCR", 2), (b"INCRBY", 3)):  # redis-py's incr() sends INCRBY
            with store.lock:
                return store.add(words[1], words[2] if count == 3 else b"1")
        if name == b"DEL" and count > 1:
            with store.lock:
                return b":%d\r\n" % sum(map(store.remove, words[1:]))
        if name == b"PING" and count <= 2:
            return b"+PONG\r\n" if count == 1 else b"$%d\r\n%b\r\n" % (len(words[1]), words[1])
        if name == b"HELLO" and words[1:] in ([b"2"], [b"3"]):
            self.null = b"_\r\n" if words[1] == b"3" else b"$-1\r\n"
            return (b"%3\r\n" if words[1] == b"3" else b"*6\r\n") + HELLO % words[1]
        return UNKNOWN
