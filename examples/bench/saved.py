"""Reads the results that a benchmark saved. Every format that a release has written must open."""

import json
from pathlib import Path
from typing import Any

import cli

FORMAT = 1  # Readers ignore the keys that they do not know, so a new key needs no new format.
Json = dict[str, Any]


def load(path: Path) -> Json:
    try:
        results: Json = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise cli.Failure(f"{path} is not the JSON that a benchmark saves: {error}") from None
    if fault := first_fault(results):
        raise cli.Failure(f"{path} is not a saved benchmark: {fault}")
    return results


def first_fault(results: object) -> str | None:
    if not isinstance(results, dict) or "format" not in results:
        return "it has no format number"
    if results["format"] != FORMAT:
        return f"its format is {results['format']!r:.20}, and this release reads {FORMAT}"
    if not isinstance(cells := results.get("cells"), list) or not cells:
        return "it has no cells"
    for number, cell in enumerate(cells, 1):
        for key, kind in [("name", str), ("baseline", str), ("contenders", dict)]:
            if not isinstance(cell, dict) or not isinstance(cell.get(key), kind):
                return f"cell {number} has no {key}"
        for who, figures in cell["contenders"].items():
            ratio = figures.get("ratio") if isinstance(figures, dict) else None
            if not isinstance(ratio, int | float) or not ratio >= 0:
                return f"cell {number} has no ratio for {who!r:.60}"
    return None
