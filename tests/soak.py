"""Checked traffic mixed with abuse, and millions of tasks, against one process on loopback.

Usage: soak.py [SECONDS [TASKS]]. It fails on a wrong byte, a lost task, or growth in the process's
memory, descriptors or threads. It reads those from /proc.
"""

import contextlib
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import support

import fastpool

LIMIT = 1 << 20
FRAMING = fastpool.LengthPrefixed(max_size=LIMIT)
BATCH = 10_000


def run_tasks(pool, count, seconds):
    began, ran = time.monotonic(), []
    for done in range(0, count, BATCH):
        part = range(done, done + BATCH // 4)
        futures = [pool.submit(abs, n) for n in part]
        for n in part:
            pool.spawn(ran.append, n)
        assert list(pool.map(abs, part)) == sorted(pool.map_unordered(abs, part)) == list(part)
        assert [future.result() for future in futures] == list(part)
        assert pool.join(60) and sorted(ran) == list(part)
        ran.clear()
        time.sleep(max(began + 0.9 * seconds * done / count - time.monotonic(), 0))
    assert pool.stats()[1:] == (0, 0, count, 0, 0)


def be_the_server(seconds, tasks):
    def handler(conn, message):
        if message[0] == ord("!"):
            raise KeyError
        return [message, iter([message]), None][message[0] % 3] or replies.submit(bytes, message)

    replies = fastpool.Pool(2)
    options = {"framing": FRAMING, "on_error": lambda *_: None, "idle_timeout": 20}
    with (
        fastpool.Server(handler, support.LOCAL, zero_copy=True, **options) as python,
        fastpool.Server(fastpool.handlers.echo, support.LOCAL, poller="poll", **options) as native,
        fastpool.Pool(4) as pool,
    ):
        print(python.address[1], native.address[1], flush=True)
        run_tasks(pool, tasks, seconds)
        print("tasks done", flush=True)
        sys.stdin.read()
        assert python.stats().connections == native.stats().connections == 0


def frames(rng):
    sizes = rng.choices([1, 100, 5000, 70_000, LIMIT], [20, 20, 10, 3, 0.3], k=rng.randint(1, 20))
    return b"".join(
        size.to_bytes(4) + rng.choice([b"a", b"b", b"c"]) + rng.randbytes(size - 1)
        for size in sizes
    )


def visit(address, kind, rng):
    data = frames(rng)
    ending = {"oversized": (LIMIT + 1).to_bytes(4) + b"more", "raising": b"\0\0\0\1!"}.get(
        kind, b""
    )

    def send():
        sock.sendall(data + ending)
        if not ending:
            sock.shutdown(socket.SHUT_WR)

    with support.connect(address) as sock:
        if kind == "reset":
            sock.send(data[: rng.randint(1, 30_000)])
            support.reset(sock)
            return 0
        with support.in_background(send) as sending:
            head = b""
            while kind == "slow" and len(head) < min(len(data), 20_000):
                head += sock.recv(2000)
                time.sleep(0.005)
            assert head + support.read_to_end(sock) == data, f"wrong bytes for a {kind} client"
        sending.result()
    return len(data)


def traffic(ports, seed, seconds):
    rng, counts, deadline = random.Random(seed), Counter(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        kind = rng.choice(["half-close"] * 4 + ["reset", "slow", "oversized", "raising"])
        port = ports[0] if kind == "raising" else rng.choice(ports)
        counts.update({kind: 1, "bytes": visit(("127.0.0.1", port), kind, rng)})
        time.sleep(0.01)  # so that closed connections do not use up the ports
    return counts


def main(seconds=600, tasks=50_000_000):
    command = [sys.executable, __file__, "server", str(seconds), str(tasks)]
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as server,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(server.kill)
        ports, samples, counts = (
            [int(port) for port in server.stdout.readline().split()],
            [],
            Counter(),
        )
        for period in range(10):
            with ThreadPoolExecutor(6) as threads:
                for more in threads.map(
                    traffic, [ports] * 6, range(6 * period, 6 * period + 6), [seconds / 10] * 6
                ):
                    counts += more
            time.sleep(0.3)
            samples.append(
                (
                    support.status("VmRSS", server.pid) >> 20,
                    support.descriptors(server.pid),
                    support.status("Threads", server.pid),
                )
            )
            print(
                "{} MiB, {} descriptors, {} threads".format(*samples[-1]), dict(counts), flush=True
            )
        assert (
            server.communicate(timeout=seconds + 60)[0] == "tasks done\n" and server.returncode == 0
        )
    early, late = (list(map(max, zip(*part, strict=True))) for part in (samples[:4], samples[4:]))
    assert late[0] <= early[0] + 16 and late[1] <= early[1] and late[2] <= early[2], "it grew"
    print(f"No wrong byte in {counts['bytes']:,}, and no lost task in {tasks:,}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["server"]:
        be_the_server(*map(int, sys.argv[2:]))
    else:
        main(*map(int, sys.argv[1:]))
