"""Adds up statsd counters, and prints them every second.

Run it, and try: echo 'visits:1|c' | nc -u -w0 127.0.0.1 8125
"""

import collections
import contextlib
import math
import sys
import threading
import time

import fastpool

MAX_NAMES = 10_000

totals: dict[str, float] = collections.defaultdict(float)
lock = threading.Lock()


def add(line: str) -> None:
    """``name:value|c``, perhaps with a sample rate, ``|@0.1``. Other metrics are passed over."""
    name, _, rest = line.partition(":")
    value, kind, *extras = rest.split("|")
    if kind != "c":
        return
    rate = next((float(extra[1:]) for extra in extras if extra.startswith("@")), 1.0)
    if not 0 < rate <= 1 or not math.isfinite(amount := float(value) / rate):
        raise ValueError("the value must be finite, and the rate above 0 and at most 1")
    with lock:
        if name not in totals and len(totals) >= MAX_NAMES:
            raise ValueError(f"there are {MAX_NAMES} names already")
        totals[name] += amount


def count(peer: tuple[str, int], data: bytes) -> None:
    for line in filter(None, data.splitlines()):
        try:
            add(line.decode())
        except ValueError as error:
            print(f"{peer[0]} sent {line[:80]!r}: {error}", file=sys.stderr)


if __name__ == "__main__":
    address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8125"
    with contextlib.suppress(KeyboardInterrupt), fastpool.DatagramServer(count, address) as server:
        print("Counting on {}:{}".format(*server.address), flush=True)
        while True:
            time.sleep(1)
            with lock:
                counted = dict(totals)
                totals.clear()
            if counted:
                print(counted, flush=True)
