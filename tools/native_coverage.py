"""Reports line coverage of the C and the Cython, from the gcov data under build/.

Cython marks its output with the .pyx line that each piece came from, and such a line counts as run
if any of its C did.
"""

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

MARKER = re.compile(r'\s*/\* "(.+)":(\d+)$')
Place = tuple[str, int]


def origins(generated: str) -> Iterator[Place | None]:
    """Where each line came from. A function's entry and exit code belongs to no line."""
    place = None
    for line in Path(generated).read_text().splitlines():
        if marker := MARKER.match(line):
            place = (marker[1], int(marker[2]))
        elif line == "}" or "function exit code" in line:
            place = None
        yield place


def measure() -> dict[str, dict[int, bool]]:
    ran: dict[str, dict[int, bool]] = defaultdict(dict)
    for data in Path("build").rglob("*.gcno"):
        output = subprocess.run(["gcov", "-jt", data], capture_output=True, check=True).stdout
        for file in json.loads(output)["files"]:
            places = list(origins(file["file"])) if file["file"].startswith("build/") else None
            for line in file["lines"]:
                number = line["line_number"]
                if place := places[number - 1] if places else (file["file"], number):
                    ran[place[0]][place[1]] = ran[place[0]].get(place[1]) or line["count"] > 0
    return ran


def main() -> None:
    ran = measure()
    for language, folder in [("C", "csrc/"), ("Cython", "fastpool/")]:
        files = {name: lines for name, lines in sorted(ran.items()) if name.startswith(folder)}
        for name, lines in files.items():
            if missed := sorted(number for number in lines if not lines[number]):
                print(f"  {name}:", *missed)
        every = [hit for lines in files.values() for hit in lines.values()]
        print(f"{language}: {sum(every)} of {len(every)} lines, {sum(every) / len(every):.0%}")


if __name__ == "__main__":
    main()
