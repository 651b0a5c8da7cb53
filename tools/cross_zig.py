"""Builds for another system with Zig's clang: cross_zig.py TARGET [OPTION...]

It compiles csrc/. With --python it also compiles and links each extension, from the C that Cython
made for an earlier build if that is up to date.
"""

import argparse
import importlib.resources
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cross_build import SETUP, samples

WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]
STRICT = ["-Wconversion", "-Wshadow", "-Wvla"]


def main(target: str, headers: list[str], level: str, in_place: bool) -> None:
    folder = Path("build/cross", target)
    folder.mkdir(parents=True, exist_ok=True)
    zig = [str(importlib.resources.files("ziglang") / "zig"), "cc", "-target", target]
    flags = [*SETUP["GCC_FLAGS"], *WARNINGS, f"-O{level}", "-g0", "-fPIC", "-fno-sanitize=all"]
    flags += [f"-I{Path(name).resolve()}" for name in SETUP["INCLUDE_DIRS"]]
    macos = "macos" in target

    def compile_c(source: str, more: list[str] = STRICT) -> Path:
        result = folder / Path(source.replace("/", "_")).with_suffix(".o")
        subprocess.run([*zig, *flags, *more, "-c", source, "-o", result], check=True)
        return result

    def link(result: Path, *parts: str | Path) -> None:
        # Zig would first spend many seconds on its run-time library, which macOS does not need.
        runtime = ["-rtlib=none"] if macos else []
        subprocess.run([*zig, *runtime, "-fno-sanitize=all", *parts, "-o", result], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        core = list(threads.map(compile_c, SETUP["C_SOURCES"]))
        if not headers:
            return
        # An extension may leave names undefined. A program shows that the system has all of ours.
        link(folder / "platform", compile_c("tests/c/platform.c", []), *core)
        extensions = SETUP["translate"]("build/cython")
        jobs = {each.sources[0]: Path(each.name.replace(".", "/") + ".so") for each in extensions}
        if in_place:
            jobs |= samples(folder, "so", "so")
        python = ["-fwrapv", "-DNDEBUG", *(f"-isystem{name}" for name in headers)]
        python.append("-fvisibility=default")  # the tests look up their handlers by name
        shared = ["-shared", *["-Wl,-undefined,dynamic_lookup"] * macos]
        objects = threads.map(lambda source: compile_c(source, python), jobs)
        for made, name in zip(objects, jobs.values(), strict=True):
            link(name if in_place else folder / name.name, *shared, made, *core)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--python", nargs="+", default=[], help="the folders of Python's headers")
    parser.add_argument("-O", default="0", help="the level of optimization (0)")
    parser.add_argument("--in-place", action="store_true", help="and the tests' native handlers")
    options = parser.parse_args()
    main(options.target, options.python, options.O, options.in_place)
