"""Races fastpool's servers against uvloop's on work that is more than an echo."""

import contextlib
import functools
import mmap
import random
import shutil
import socket
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import blocking
import blocking_server
import chart
import cli
import compare
import echoclient
import harness
import processes
import redis_load

OURS = "fastpool"
THREADS = blocking.THREADS
MAY_BLOCK = ("--may-block", blocking_server.THREADS)


def workload(name: str, *flags: object) -> list[str]:
    return processes.python(compare.HERE / "workload_server.py", name, *processes.ANY_PORT, *flags)


def race_echoes(
    report: harness.Report,
    name: str,
    commands: dict[str, list[str]],
    size: int,
    connections: int,
    tls: bool = False,
) -> harness.Cell:
    def contender(command: list[str]) -> harness.Sample:
        # A server for each run, since some of them burn a CPU even while they have no clients.
        with processes.Child(command) as server:
            return compare.sample(server, size, connections, report.options.duration, tls)

    return report.race(
        name,
        "messages/s",
        {who: functools.partial(contender, line) for who, line in commands.items()},
    )


def check_lines(server: processes.Child) -> None:
    lines = random.Random(0).choices([b"PING", b"other"], k=5000)
    with socket.create_connection(("127.0.0.1", server.port), 10) as sock:
        sock.sendall(b"".join(line + b"\r\n" for line in lines))
        sock.shutdown(socket.SHUT_WR)
        replies = sock.makefile("rb").read()
    expected = b"".join(b"+PONG\r\n" if line == b"PING" else b"-ERR\r\n" for line in lines)
    harness.check(replies == expected, "a line server's replies differ")


def race_lines(report: harness.Report, loop: str) -> None:
    name = "pipelined lines"
    if not report.wants(name):
        return
    if shutil.which("redis-benchmark") is None:
        print("Skipping pipelined lines: redis-benchmark is not installed.")
        return
    commands = {
        f"{loop} streams": workload("streams", "--loop", loop),
        f"{loop} batched by hand": workload("lines", "--loop", loop),
        OURS: workload("lines"),
        THREADS: workload("lines", *MAY_BLOCK),
    }
    with contextlib.ExitStack() as stack:
        servers = {
            who: stack.enter_context(processes.Child(line)) for who, line in commands.items()
        }
        duration = report.options.duration
        cell = report.race(
            name,
            "lines/s",
            {
                who: redis_load.Paced(server.port, "ping_inline", 20, 64, duration)
                for who, server in servers.items()
            },
        )
        for server in servers.values():
            check_lines(server)
    report.expect(cell, OURS, 20)
    report.expect(cell, OURS, 1, f"{loop} batched by hand")
    report.expect(cell, THREADS, 1.25, f"{loop} batched by hand")


def resident_bytes(server: processes.Child) -> int:
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * mmap.PAGESIZE


@contextlib.contextmanager
def idle_clients(server: processes.Child, count: int) -> Iterator[None]:
    """Each has made one request, so the server has made all that it keeps for a connection."""
    with contextlib.ExitStack() as stack:
        for index in range(count):
            sock = stack.enter_context(echoclient.connect(server.address))
            # Resets, or the next run would find the ports waiting out their time.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.sendall(message := b"%8d" % index)
            harness.check(sock.recv(9) == message, "an idle client's echo differs")
        yield


def thread_count(server: processes.Child) -> int:
    server.cpu_seconds()  # so that the thread which answers that has started
    return len(list(Path(f"/proc/{server.process.pid}/task").iterdir()))


def expect_rest(report: harness.Report, server: processes.Child, who: str) -> None:
    before = server.cpu_seconds()
    time.sleep(report.options.duration)
    share = (server.cpu_seconds() - before) / report.options.duration
    report.target(f"CPU of an idle server, in percent, {who}", 100 * share, 0.5, at_most=True)


def race_idle(report: harness.Report, loop: str) -> None:
    count: int = report.options.idle
    duration: float = report.options.duration
    if not report.wants(f"{count:,} idle connections"):
        return
    if not sys.platform.startswith("linux"):
        print("Skipping idle connections, whose memory is read from /proc.")
        return
    processes.allow_descriptors(count + 1024)

    def memory(*flags: str) -> float:
        with processes.Child(compare.echo_server(*flags)) as server:
            compare.sample(server, 1000, 5, 0.05)
            before = resident_bytes(server)
            with idle_clients(server, count):
                return max(resident_bytes(server) - before, 1) / count

    cell = report.race(
        f"{count:,} idle connections, memory",
        "bytes each",
        {
            f"{loop} protocol": lambda: memory(f"--{loop}", "--proto"),
            compare.NATIVE: memory,
            compare.PYTHON: lambda: memory("--handler", "python"),
        },
    )
    for who in (compare.NATIVE, compare.PYTHON):
        report.target(
            f"bytes for each idle connection, {who}", cell.median(who), 1024, at_most=True
        )

    with (
        processes.Child(compare.echo_server()) as alone,
        processes.Child(compare.echo_server()) as crowded,
        idle_clients(crowded, count),
    ):
        cell = report.race(
            f"100 active beside {count:,} idle connections",
            "messages/s",
            {
                "without them": lambda: compare.sample(alone, 1000, 100, duration),
                "with them": lambda: compare.sample(crowded, 1000, 100, duration),
            },
        )
        report.expect(cell, "with them", 0.9)
        expect_rest(report, crowded, OURS)

    with processes.Child(workload("python", *MAY_BLOCK)) as server:
        before = thread_count(server)
        with idle_clients(server, count):
            name = f"threads that {count:,} idle connections add, {THREADS}"
            report.target(name, thread_count(server) - before, 0, at_most=True, noise=0)
            expect_rest(report, server, THREADS)


def main() -> None:
    parser = harness.parser(__doc__, duration=1.0)
    parser.add_argument(
        "--idle", type=cli.positive, default=10_000, help="idle connections (%(default)s)"
    )
    report = harness.Report(
        "workloads" if harness.gil_enabled() else "workloads-free-threaded", parser.parse_args()
    )
    loop = compare.baseline_loop()

    blocking.race(report, loop)
    race_lines(report, loop)
    for name, kind, size, connections, goal in [
        ("echo beside a busy Python thread", "busy", 1000, 5, 8),
        ("zlib over 64 KiB", "zlib", 65536, 4, 1.6),
        ("work handed to a pool", "offload", 1000, 100, 3),
    ]:
        commands = {loop: workload(kind, "--loop", loop), OURS: workload(kind)}
        if kind == "zlib":
            commands[THREADS] = workload(kind, *MAY_BLOCK)
        cell = race_echoes(report, name, commands, size, connections)
        report.expect(cell, OURS, goal)
        report.expect(cell, THREADS, 1.7)
    if harness.installed("trustme"):
        commands = {
            loop: compare.echo_server(f"--{loop}", "--proto", "--ssl"),
            OURS: compare.echo_server("--ssl"),
            compare.PYTHON: compare.echo_server("--ssl", "--handler", "python"),
        }
        for label in ("1000 B", "64 KiB"):
            cell = race_echoes(
                report, f"TLS echo, {label}", commands, compare.MESSAGES[label], 5, True
            )
            report.expect(cell, OURS, 1)
    commands = {
        "1 worker": workload("python", "--threads", 1),
        "2 workers": workload("python", "--threads", 2),
        THREADS: workload("python", *MAY_BLOCK),
    }
    cell = race_echoes(report, "a CPU-heavy Python handler", commands, 1000, 4)
    if not harness.gil_enabled():
        report.expect(cell, "2 workers", 1.6)
        report.expect(cell, THREADS, 1.7)
    race_idle(report, loop)
    chart.draw(report.finish())


if __name__ == "__main__":
    cli.run(main)
