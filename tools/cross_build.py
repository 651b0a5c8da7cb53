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
        *SETUP["flags_for"]("mingw32"),
        *(f"-I{folder}" for folder in SETUP["INCLUDE_DIRS"]),
        *(f"-D{name}={value}" for name, value in SETUP["WINDOWS_MACROS"]),
        *["-DMS_WIN64", "-Wall", "-Werror", "-static-libgcc"],
    ]
    subprocess.run([f"{TOOLS}gcc", *flags, *map(str, arguments)], check=True)


def compile_c(source: str) -> Path:
    target = BUILD / Path(source.replace("/", "_")).with_suffix(".o")
    gcc("-c", source, "-o", target)
    return target


def samples(build: Path, extension: str, library: str) -> dict[str, Path]:
    """The C of the tests' native handlers, and the file that each is to become."""
    (sample,) = cythonize(str(SAMPLES / "sample_cython.pyx"), build_dir=str(build), quiet=True)  # type: ignore[no-untyped-call]
    return {
        sample.sources[0]: SAMPLES / f"sample_cython.{extension}",
        str(SAMPLES / "sample.c"): SAMPLES / f"sample.{library}",
    }


def main(python: Path) -> None:
    BUILD.mkdir(parents=True, exist_ok=True)
    core = BUILD / "core.a"
    system = [f"-l{name}" for name in SETUP["WINDOWS_LIBRARIES"]]
    libraries = [core, *python.glob("python3??.dll"), *system]

    def link(source: str, target: Path) -> None:
        gcc("-shared", "-isystem", python / "include", source, "-o", target, *libraries)

    extensions = SETUP["translate"]("build/cython")
    jobs = {ext.sources[0]: Path(ext.name.replace(".", "/") + ".pyd") for ext in extensions}
    jobs |= samples(BUILD, "pyd", "dll")
    with ThreadPoolExecutor(4) as threads:
        subprocess.run(
            [f"{TOOLS}ar", "rcs", core, *threads.map(compile_c, SETUP["C_SOURCES"])], check=True
        )
        list(threads.map(link, jobs, jobs.values()))
    gcc("tests/c/platform.c", "-static", "-pthread", "-o", BUILD / "platform.exe", core, *system)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
