"""Draws a benchmark's saved results: python chart.py results/echo.json"""

import math
from pathlib import Path

import cli
import harness
import saved

PALETTE = ["#0b6fbf", "#4fb0e8", "#2a9d55", "#8a63c9", "#e08a1e", "#c8452f", "#8c6d4f", "#555555"]


def chosen(path: Path, cells: list[saved.Json], only: list[str] | None) -> list[str]:
    """The contenders that get a bar. A baseline has none, since it is the line at 1."""
    known = dict.fromkeys(who for cell in cells for who in cell["contenders"])
    for who in only or []:
        if who not in known:
            raise cli.Failure(
                f"{path} has no contender {who!r}, only {', '.join(map(repr, known))}"
            )
    return [
        who
        for who in known
        if (only is None or who in only) and any(has_bar(cell, who) for cell in cells)
    ]


def has_bar(cell: saved.Json, who: str) -> bool:
    figures = cell["contenders"].get(who)
    return who != cell["baseline"] and figures is not None and math.isfinite(figures["ratio"])


def draw(path: Path, only: list[str] | None = None) -> None:
    """A bar for each contender in each cell, as a ratio to that cell's baseline."""
    cells = saved.load(path)["cells"]
    if not (names := chosen(path, cells, only)):
        if only:
            raise cli.Failure(f"nothing to draw: in {path}, {only[0]!r} is the baseline")
        print(f"Nothing to draw: {path} has only baselines.")
        return
    if not harness.installed("numpy") or not harness.installed("matplotlib"):
        return
    import matplotlib
    import numpy
    from matplotlib.figure import Figure

    rows = [[who for who in names if has_bar(cell, who)] for cell in cells]
    starts = numpy.cumsum([0] + [len(row) + 1.2 for row in rows])
    figure = Figure(figsize=(9, 1.6 + 0.17 * starts[-1]), layout="constrained")
    axes = figure.subplots()
    ratios = []
    for cell, row, start in zip(cells, rows, starts, strict=False):
        for offset, who in enumerate(row):
            ratios.append(ratio := cell["contenders"][who]["ratio"])
            colour = PALETTE[names.index(who) % len(PALETTE)]
            bars = axes.barh(start + offset, ratio, height=0.9, color=colour)
            axes.bar_label(bars, [f"{ratio:.2f}  {who}"], padding=3, fontsize=7.5, parse_math=False)
    baselines = {cell["baseline"] for cell in cells}
    labels = [
        cell["name"] + (f"\nto {cell['baseline']}" if len(baselines) > 1 else "") for cell in cells
    ]
    axes.set_yticks(
        [start + (len(row) - 1) / 2 for row, start in zip(rows, starts, strict=False)],
        labels,
        fontsize=8,
        parse_math=False,
    )
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    top = max(ratios, default=1)
    if top > 12:
        axes.set_xscale("log")
    axes.set_xlim(right=top * (8 if top > 12 else 1.35))
    axes.margins(y=0.01)
    axes.set_xlabel(
        f"ratio to {baselines.pop() if len(baselines) == 1 else 'the baseline'} (more is better)",
        parse_math=False,
    )
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastpool"}):
        figure.savefig(path.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
    figure.savefig(path.with_suffix(".png"), dpi=110)
    print(f"Drew {path.with_suffix('.svg')} and {path.with_suffix('.png')}")


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("contenders", nargs="*", help="draw only these")
    options = parser.parse_args()
    draw(options.results, options.contenders or None)


if __name__ == "__main__":
    cli.run(main)
