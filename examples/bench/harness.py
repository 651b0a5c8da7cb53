"""Races contenders against each other, and prints and saves the results.

Every round runs each contender of a cell once, starting from a different one, so that a noisy spell
falls on all of them. A figure is the median over the rounds; its spread is the interquartile range.
"""

import argparse
import contextlib
import datetime
import importlib.metadata
import importlib.util
import json
import os
import platform
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cli

import fastpool

FORMAT = 1  # of the saved JSON
PACKAGES = [
    "uvloop",
    "winloop",
    "rloop",
    "aiofastnet",
    "fastthreadpool",
    "betapool",
    "requests",
    "pillow",
    "numpy",
    "asyncpg",
    "psycopg",
]


class Sample(NamedTuple):
    value: float
    cpu: float | None = None  # the server's, in microseconds for each message


Contender = Callable[[], Sample | float]


@dataclass
class Cell:
    name: str
    unit: str
    baseline: str
    samples: dict[str, list[Sample]]

    def median(self, who: str) -> float:
        return statistics.median(sample.value for sample in self.samples[who])

    def spread(self, who: str) -> float:
        values = [sample.value for sample in self.samples[who]]
        if len(values) < 2 or not self.median(who):
            return 0.0
        low, _, high = statistics.quantiles(values, method="inclusive")
        return (high - low) / self.median(who)

    def cpu(self, who: str) -> float | None:
        times = [sample.cpu for sample in self.samples[who] if sample.cpu is not None]
        return statistics.median(times) if times else None

    def ratio(self, who: str, to: str | None = None) -> float:
        """Above 1 is better: units that end in /s are rates, and the rest are costs."""
        ours, theirs = self.median(who), self.median(to or self.baseline)
        high, low = (ours, theirs) if self.unit.endswith("/s") else (theirs, ours)
        return high / low if low else float("inf")

    def has(self, *names: str) -> bool:
        return all(name in self.samples for name in names)


def installed(module: str) -> bool:
    if importlib.util.find_spec(module) is None:
        print(f"Skipping {module}, which is not installed.", flush=True)
        return False
    return True


def gil_enabled() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def parser(description: str | None, duration: float | None = None) -> cli.Parser:
    result = cli.Parser(description)
    result.add_argument("--rounds", type=cli.positive, default=5, help="(%(default)s)")
    result.add_argument("--output", type=Path, default="results", help="a folder (%(default)s)")
    result.add_argument("--only", default="", help="run only the cells whose names hold this text")
    if duration is None:
        result.add_argument(
            "--quick", action="store_true", help="tiny sizes: only shows that it runs"
        )
    else:
        result.add_argument(
            "--duration", type=cli.seconds, default=duration, help="of each run (%(default)s s)"
        )
    return result


class Report:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name = name
        self.options = options
        self.cells: list[Cell] = []
        self.targets: list[dict[str, Any]] = []
        options.output.mkdir(parents=True, exist_ok=True)  # fail now, and not after the work

    def wants(self, name: str) -> bool:
        return self.options.only in name

    def race(self, name: str, unit: str, contenders: Mapping[str, Contender]) -> Cell:
        """The first contender is the baseline. A cell that --only leaves out comes back empty."""
        names = list(contenders)
        if not self.wants(name):
            return Cell(name, unit, names[0], {})
        cell = Cell(name, unit, names[0], {who: [] for who in names})
        for number in range(self.options.rounds):
            if sys.stderr.isatty():
                print(f"\r{name}: round {number + 1}\033[K", end="", file=sys.stderr, flush=True)
            first = number % len(names)
            for who in names[first:] + names[:first]:
                sample = contenders[who]()
                cell.samples[who].append(sample if isinstance(sample, Sample) else Sample(sample))
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        self.cells.append(cell)
        print_cell(cell)
        return cell

    def target(self, name: str, measured: float, goal: float, *, at_most: bool = False) -> None:
        met = measured <= goal if at_most else measured >= goal
        self.targets.append(
            {"name": name, "measured": measured, "goal": goal, "at_most": at_most, "met": met}
        )

    def expect(self, cell: Cell, who: str, goal: float, to: str | None = None) -> None:
        """A target for a ratio within one cell, if both sides ran."""
        if cell.has(who, to := to or cell.baseline):
            self.target(f"{cell.name}: {who} / {to}", cell.ratio(who, to), goal)

    def finish(self) -> Path:
        if not self.cells:
            raise cli.Failure(f"no cell's name holds {self.options.only!r}")
        print("\nTargets" if self.targets else "")
        for target in self.targets:
            print(
                f"  {'met ' if target['met'] else 'MISS'} {target['measured']:9.2f}"
                f" {'<=' if target['at_most'] else '>='} {target['goal']:<6g} {target['name']}"
            )
        path: Path = self.options.output / f"{self.name}.json"
        path.write_text(json.dumps(self.as_json(), indent=1) + "\n", encoding="utf-8")
        print(f"Saved {path}")
        return path

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "benchmark": self.name,
            "date": datetime.date.today().isoformat(),
            "hardware": {"cpu": cpu_name(), "cores": os.cpu_count(), "system": platform.platform()},
            "versions": versions(),
            "options": {key: value for key, value in vars(self.options).items() if key != "output"},
            "cells": [
                {
                    "name": cell.name,
                    "unit": cell.unit,
                    "baseline": cell.baseline,
                    "contenders": {
                        who: {
                            "median": cell.median(who),
                            "ratio": cell.ratio(who),
                            "spread": cell.spread(who),
                            "cpu_us": cell.cpu(who),
                            "samples": [sample.value for sample in samples],
                        }
                        for who, samples in cell.samples.items()
                    },
                }
                for cell in self.cells
            ],
            "targets": self.targets,
        }


def print_cell(cell: Cell) -> None:
    with_cpu = any(cell.cpu(who) is not None for who in cell.samples)
    print(f"\n{cell.name:<46}{cell.unit:>12}   ratio  spread" + "  CPU us/msg" * with_cpu)
    for who in cell.samples:
        value, cpu = cell.median(who), cell.cpu(who)
        print(
            f"  {who:<44}{value:>12,.{0 if value >= 100 else 3}f} {cell.ratio(who):7.2f}"
            f" {cell.spread(who):7.0%}" + ("" if cpu is None else f" {cpu:11.1f}"),
            flush=True,
        )


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def versions() -> dict[str, str]:
    found = {
        "python": platform.python_version() + ("" if gil_enabled() else " free-threaded"),
        "fastpool": fastpool.__version__,
    }
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def check(condition: object, what: str) -> None:
    if not condition:
        raise cli.Failure(f"wrong result: {what}")
