#!/usr/bin/env bash
# Installs from a wheel, the sdist and a git URL, outside the checkout, and serves an echo from each.
source tools/common.sh
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export FASTPOOL_CFLAGS=-O0

enter_copy install
"$PYTHON" -m pip install -q build
"$PYTHON" -m build --outdir "$scratch" . >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
cd "$scratch"
for source in *.whl *.tar.gz "git+file://$TOP"; do
    "$PYTHON" -m venv --clear venv
    venv/bin/python -m pip install -q --no-cache-dir "$source"
    venv/bin/python -I - <<'PY'
import pathlib, sys, fastpool

home = pathlib.Path(fastpool.__file__).parent
assert home.is_relative_to(sys.prefix)
assert all((home / name).exists() for name in ["py.typed", "__init__.pxd", "pool/_core.pyi"])
assert pathlib.Path(fastpool.get_include(), "fastpool.h").exists()
with fastpool.Server(fastpool.handlers.echo, "127.0.0.1:0") as server:
    with fastpool.Client(server.address, framing=fastpool.Lines(), timeout=30) as client:
        assert client.request(b"hello") == b"hello"
PY
    echo "Served an echo from $source"
done

# The last of them again: users' C and Cython must build against what is installed.
extra test >requirements.txt
venv/bin/python -m pip install -q -r requirements.txt
cp -r "$TOP/tests" "$TOP/pyproject.toml" .
venv/bin/python -m pytest -q tests/net/test_native.py
