"""The manual's charts, as plain SVG: the same results always give the same bytes."""

import itertools
import math
import statistics
import textwrap
from collections.abc import Callable
from html import escape

import figures

WIDTH, LEFT, RIGHT = 760, 210, 545  # the bars lie between the last two
BAR, GAP = 15, 11
LETTERS = 28  # that fit to the left of the bars
OURS, RIVAL, INK = ["#0b62b0", "#58aee6", "#123a66"], "#b4b9c0", "#1f2328"
WIDEST_LINEAR = 15


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def scale(ratios: list[float]) -> tuple[Callable[[float], float], bool]:
    """From a ratio to its place, and whether that is logarithmic."""
    top = max(*ratios, 1)
    if top <= WIDEST_LINEAR:
        return lambda ratio: LEFT + (RIGHT - LEFT) * ratio / top, False
    bottom = min(*ratios, 1) / 2
    return lambda ratio: LEFT + (RIGHT - LEFT) * math.log(ratio / bottom, top / bottom), True


def draw(cells: list[figures.Cell]) -> str:
    """A group of bars for each cell, ours first. Its baseline is the line at 1."""
    groups = [
        [
            who
            for who in cell.ours + cell.rivals
            if who != cell.baseline and 0 < cell.ratio(who) < math.inf
        ]
        for cell in cells
    ]
    ratios = [cell.ratio(who) for cell, group in zip(cells, groups, strict=True) for who in group]
    place, logarithmic = scale([1.0, *ratios])
    usual = statistics.mode(cell.baseline for cell in cells)
    colours = dict(zip(dict.fromkeys(who for c in cells for who in c.ours), itertools.cycle(OURS)))
    shapes, labels, y = [], [], 40.0
    for cell, group in zip(cells, groups, strict=True):
        name = textwrap.wrap(cell.label, LETTERS)
        if cell.baseline != usual:
            name += textwrap.wrap(f"(against {cell.baseline})", LETTERS)
        height = BAR * max(len(group), len(name))
        for row, line in enumerate(name):
            top = y + (height - BAR * len(name)) / 2 + BAR * row
            labels.append(text(LEFT - 8, top + 11, line, ' text-anchor="end"'))
        for row, who in enumerate(group):
            top, end = y + (height - BAR * len(group)) / 2 + BAR * row, place(cell.ratio(who))
            shapes.append(
                f'<rect x="{LEFT}" y="{top:.0f}" width="{end - LEFT:.0f}" height="{BAR - 2}" '
                f'fill="{colours.get(who, RIVAL)}"/>'
            )
            label = f"{figures.times(cell.ratio(who))}{'?' * cell.is_noisy(who)} {who}"
            weight = ' font-weight="bold"' * (who in cell.ours)
            labels.append(text(max(end, place(1)) + 5, top + 11, label, f' font-size="11"{weight}'))
        y += height + GAP
    title = f"Longer is better. The line is {usual}." + " The scale is logarithmic." * logarithmic
    if any(cell.is_noisy(who) for cell, group in zip(cells, groups, strict=True) for who in group):
        title += " A ? marks a noisy ratio."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y:.0f}" '
            f'viewBox="0 0 {WIDTH} {y:.0f}" font-family="Helvetica, Arial, sans-serif" '
            f'font-size="12" fill="{INK}">',
            '<rect width="100%" height="100%" fill="white"/>',
            text(WIDTH / 2, 20, title, ' font-style="italic" text-anchor="middle"'),
            *shapes,
            f'<path d="M{place(1):.0f} 32V{y - 5:.0f}" stroke="{INK}" stroke-dasharray="3 2"/>',
            *labels,
            "</svg>\n",
        ]
    )
