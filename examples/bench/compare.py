"""Races fastpool's echo server against uvloop's, over buffers, messages and connections."""

import contextlib
import functools
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import chart
import cli
import echoclient
import harness
import peers
import processes

HERE = Path(__file__).parent
BUFFERS_KIB = [4, 8, 16, 64, 128]  # and the default, 256
MESSAGES = {"1000 B": 1000, "4 KiB": 4096, "64 KiB": 65536}
CONNECTIONS = [1, 5, 100]
NATIVE, PYTHON, PLAIN_C = "fastpool native", "fastpool Python", "plain C"


def echo_server(*flags: object) -> list[str]:
    return processes.python(HERE / "echoserver.py", *processes.ANY_PORT, *flags)


def sample(
    server: processes.Child, size: int, connections: int, duration: float, tls: bool = False
) -> harness.Sample:
    plan = echoclient.Plan(server.address, size, 1, 5, connections, duration=duration, tls=tls)
    before = server.cpu_seconds()
    outcome = echoclient.measure(plan)
    return harness.Sample(outcome.rate, (server.cpu_seconds() - before) / outcome.requests * 1e6)


def baseline_loop() -> str:
    return peers.USUAL_LOOP if harness.installed(peers.USUAL_LOOP) else "asyncio"


def build_plain_c(folder: str) -> dict[str, list[str]]:
    compiler = shutil.which("cc")
    if not sys.platform.startswith("linux") or compiler is None:
        print("Skipping the plain C server, which needs Linux and a C compiler.")
        return {}
    program = f"{folder}/plain_echo"
    subprocess.run([compiler, "-O2", "-pthread", HERE / "plain_echo.c", "-o", program], check=True)
    return {PLAIN_C: [program]}


def everything_else(loop: str) -> dict[str, list[object]]:
    flags: dict[str, list[object]] = {
        "fastpool --pool": ["--pool"],
        "fastpool --pool --plain": ["--pool", "--plain"],
    }
    for name in dict.fromkeys([loop, "asyncio"]):
        flags[f"{name} protocol"] = [f"--{name}", "--proto"]
        flags[f"{name} buffered"] = [f"--{name}", "--proto", "--buffered"]
        flags[f"{name} streams"] = [f"--{name}", "--streams"]
        flags[f"{name} sockets"] = [f"--{name}"]
    for name in ("aiofastnet", "rloop"):
        if harness.installed(name):
            flags[f"{name} protocol"] = [f"--{name}", "--proto"]
    return flags


def judge(report: harness.Report, loop: str) -> None:
    cells = report.cells
    for who, goal in [(NATIVE, 1.3), (PYTHON, 1.2)]:
        ratios = [cell.ratio(who) for cell in cells]
        report.target(
            f"{who} / {loop} protocol, geometric mean", statistics.geometric_mean(ratios), goal
        )
        report.target(f"{who} / {loop} protocol, worst cell", min(ratios), 0.95)
    if cells[0].has(PLAIN_C):
        ratios = [cell.ratio(NATIVE, PLAIN_C) for cell in cells]
        report.target(
            f"{NATIVE} / {PLAIN_C}, geometric mean", statistics.geometric_mean(ratios), 0.95
        )
    for cell in cells:
        if cell.name == "1000 B, 5 connections":
            report.expect(cell, NATIVE, 1.4)
            report.expect(cell, NATIVE, 1.8, f"{loop} streams")


def main() -> None:
    parser = harness.parser(__doc__, duration=0.5)
    parser.add_argument("--full", action="store_true", help="every peer and buffer in every cell")
    parser.add_argument("--ssl", action="store_true", help="over TLS")
    options = parser.parse_args()
    report = harness.Report("echo" + "-full" * options.full + "-tls" * options.ssl, options)
    loop = baseline_loop()

    usual: dict[str, list[object]] = {
        f"{loop} protocol": [f"--{loop}", "--proto"],
        NATIVE: [],
        PYTHON: ["--handler", "python"],
    }
    # These run only with 5 connections, unless --full.
    extra: dict[str, list[object]] = {
        f"{loop} streams": [f"--{loop}", "--streams"],
        **{f"{NATIVE}, {size} KiB buffer": ["--bufsize", size << 10] for size in BUFFERS_KIB},
    }
    if options.full and not options.ssl:
        usual |= everything_else(loop)
    with contextlib.ExitStack() as stack:
        commands = {
            who: echo_server(*flags, *["--ssl"] * options.ssl)
            for who, flags in (usual | extra).items()
        }
        if not options.ssl:
            commands |= build_plain_c(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {
            who: stack.enter_context(processes.Child(line)) for who, line in commands.items()
        }
        print(
            f"{len(MESSAGES) * len(CONNECTIONS)} cells; fastpool's buffer is 256 KiB unless stated."
        )
        for label, size in MESSAGES.items():
            for connections in CONNECTIONS:
                report.race(
                    f"{label}, {connections} connection{'s' * (connections > 1)}",
                    "messages/s",
                    {
                        who: functools.partial(
                            sample, server, size, connections, options.duration, options.ssl
                        )
                        for who, server in servers.items()
                        if who not in extra or options.full or connections == 5
                    },
                )
    if report.cells and not options.ssl:
        judge(report, loop)
    chart.draw(report.finish())


if __name__ == "__main__":
    cli.run(main)
