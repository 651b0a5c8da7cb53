# shellcheck shell=bash
# Sourced by the other scripts here, which run from the top of the checkout.
set -euo pipefail

TOP=$PWD
PYTHON=$TOP/.venv/bin/python
# Cython leaves the newest fields of CPython's type objects at zero.
WARNINGS="-Wall -Wextra -Werror -Wno-missing-field-initializers"
CSRC_FLAGS=(-std=c11 -Icsrc -Ifastpool/include)

# need_debian PACKAGE...: installs what is missing, or says what to install.
need_debian() {
    local missing=() package
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} = 0 ] && return
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "This needs Debian's ${missing[*]}, or your system's equivalents. Trying anyway." >&2
        return
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_env FOLDER ARGUMENT...
conda_env() {
    [ -d "$1/conda-meta" ] && return
    command -v micromamba >/dev/null || { echo "This needs micromamba." >&2; exit 1; }
    micromamba create -y -q -p "$1" -c conda-forge "${@:2}" >/dev/null
}

# extra NAME: prints the requirements of one of the package's extras.
extra() {
    "$PYTHON" -c 'import sys, tomllib
with open(sys.argv[1], "rb") as file:
    print(*tomllib.load(file)["project"]["optional-dependencies"][sys.argv[2]], sep="\n")' "$TOP/pyproject.toml" "$1"
}

# keep_translations PYTHON: dates Cython's own declarations back. Freshly installed, they are newer
# than the C of an earlier build, and Cython would make all of it again.
keep_translations() {
    "$1" -c 'import importlib.util, os, pathlib
if spec := importlib.util.find_spec("Cython"):
    for path in pathlib.Path(spec.origin).with_name("Includes").rglob("*.px[di]"):
        os.utime(path, (10**9, 10**9))'
}

# enter_copy NAME: moves to a fresh copy of the sources, so that a special build stays out of the checkout.
enter_copy() {
    local folder=$TOP/build/variants/$1
    rm -rf "$folder"
    mkdir -p "$folder"
    tar -C "$TOP" -c --format=posix --exclude='*.so' --exclude='*.pyd' --exclude=__pycache__ \
        setup.py pyproject.toml MANIFEST.in LICENSE README.rst csrc docs examples fastpool tests tools | tar -x -C "$folder"
    # Cython's C suits every build. With its times kept, only what is out of date is made again.
    if [ -d "$TOP/build/cython" ]; then
        mkdir "$folder/build"
        cp -a "$TOP/build/cython" "$folder/build"
        keep_translations "$PYTHON"
    fi
    cd "$folder"
}
