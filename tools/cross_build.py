"""Builds in place with MinGW, from setup.py's own lists: cross_build.py WINDOWS_PYTHON"""

import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize

SETUP = runpy.run_path("setup.py")
TOOLS = "x86_64-w64-mingw32-"
BUILD = Path("build/windows")
SAMPLES = Path("tests/net/native")


def gcc(*arguments: object) -> None:
    flags = [
        *SETUP["GCC_FLAGS"],
        *(f"-I{folder}" for folder in SETUP["INCLUDE_DIRS"]),
        *(f"-D{name}={value}" for name, value in SETUP["WINDOWS_MACROS"]),
        *["-DMS_WIN64", "-Wall", "-Werror", "-static-libgcc"],
    ]
    subprocess.run([f"{TOOLS}gcc", *flags, *map(str, arguments)], check=True)


def compile_c(source: str) -> Path:
    target = BUILD / Path(source.replace("/", "_")).with_suffix(".o")
    gcc("-c", source, "-o", target)
    return target


def main(python: Path) -> None:
    BUILD.mkdir(parents=True, exist_ok=True)
    core = BUILD / "core.a"
    libraries = [
        core,
        *python.glob("python3??.dll"),
        *(f"-l{name}" for name in SETUP["WINDOWS_LIBRARIES"]),
    ]

    def link(source: str, target: Path) -> None:
        gcc("-shared", "-isystem", python / "include", source, "-o", target, *libraries)

    extensions = SETUP["translate"](str(BUILD))
    (sample,) = cythonize(str(SAMPLES / "sample_cython.pyx"), build_dir=str(BUILD), quiet=True)  # type: ignore[no-untyped-call]
    jobs = {ext.sources[0]: Path(ext.name.replace(".", "/") + ".pyd") for ext in extensions}
    jobs[sample.sources[0]] = SAMPLES / "sample_cython.pyd"
    jobs[str(SAMPLES / "sample.c")] = SAMPLES / "sample.dll"
    with ThreadPoolExecutor(4) as threads:
        subprocess.run(
            [f"{TOOLS}ar", "rcs", core, *threads.map(compile_c, SETUP["C_SOURCES"])], check=True
        )
        list(threads.map(link, jobs, jobs.values()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
