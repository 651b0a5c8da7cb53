"""The races of workloads.py for one handler that may block, on each kind of server."""

import contextlib
import functools

import blocking_server
import compare
import echoclient
import harness
import processes

THREADS = f"fastpool, threads={blocking_server.THREADS}"
POOL = f"fastpool, a handler with Pool({blocking_server.THREADS})"
WORKERS = {f"fastpool, workers={count}": count for count in (1, 2, 32)}


def sample(
    server: processes.Child, connections: int, duration: float, asleep: float
) -> harness.Sample:
    """The slowest calls are taken to be the share that slept, and are left out of the latencies."""
    plan = echoclient.Plan(server.address, 1000, 1, 5, connections, duration=duration, steady=True)
    outcome = echoclient.measure(plan, server.cpu_seconds)
    p50, p99 = (outcome.percentile(fraction * (1 - asleep)) for fraction in (0.5, 0.99))
    return harness.Sample(outcome.rate, outcome.server_cpu / outcome.requests * 1e6, p50, p99)


def race_work(
    report: harness.Report, title: str, work: str, kinds: dict[str, list[object]], crowds: list[int]
) -> list[harness.Cell]:
    names = {f"{title}, {count} connections": count for count in crowds}
    if not any(map(report.wants, names)):
        return []
    kinds = {**kinds, THREADS: ["threads"], "socketserver": ["socketserver"]}
    if harness.installed("gevent"):
        kinds["gevent"] = ["gevent"]
    asleep = 1 / blocking_server.ONE_IN if work == "seldom" else 0
    script = compare.HERE / "blocking_server.py"
    with contextlib.ExitStack() as stack:
        servers = {
            who: stack.enter_context(
                processes.Child(processes.python(script, work, *flags, *processes.ANY_PORT))
            )
            for who, flags in kinds.items()
        }
        return [
            report.race(
                name,
                "messages/s",
                {
                    who: functools.partial(sample, server, count, report.options.duration, asleep)
                    for who, server in servers.items()
                },
            )
            for name, count in names.items()
            if report.wants(name)
        ]


def race(report: harness.Report, loop: str) -> None:
    kinds: dict[str, list[object]] = {loop: ["loop", "--loop", loop]}
    kinds |= {who: ["workers", "--workers", count] for who, count in WORKERS.items()}
    for cell in race_work(report, "parses JSON", "parse", kinds, [2, 5, 32, 200]):
        report.expect(cell, THREADS, 1.1)
        report.expect(cell, THREADS, 0.95, max(WORKERS, key=cell.median))

    peer = f"{loop}, run_in_executor"
    kinds = {peer: ["executor", "--loop", loop], POOL: ["pool"]}
    for cell in race_work(report, "1 call in 50 sleeps 5 ms", "seldom", kinds, [32, 200]):
        report.expect(cell, THREADS, 3)
        report.expect(cell, THREADS, 1, POOL)
        ours, theirs = (cell.extra(who, "p99") or 1 for who in (THREADS, peer))
        name = f"{cell.name}: the other calls' 99th percentile, {THREADS} / {peer}"
        report.target(name, ours / theirs, 1, at_most=True, noise=cell.noise(THREADS))

    for cell in race_work(report, "sleeps 2 ms", "sleep", kinds, [32, 200]):
        report.expect(cell, THREADS, 0.95, POOL)
