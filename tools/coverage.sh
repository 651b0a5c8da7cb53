#!/usr/bin/env bash
# Line coverage of the Python, the Cython and the C, by the suite with faults built in.
source tools/common.sh
enter_copy coverage

export FASTPOOL_CFLAGS="-O0 --coverage -fprofile-update=atomic -DFP_FAULTS"
LDFLAGS=--coverage "$PYTHON" setup.py -q build_ext --inplace
printf '[run]\nsource_pkgs = fastpool\nparallel = true\npatch = subprocess\ndata_file = %s\n' "$PWD/.coverage" >.coveragerc
"$PYTHON" -m coverage run -m pytest -q --deselect tests/pool/test_process.py::test_coverage_sees_tasks
"$PYTHON" -m coverage combine -q
"$PYTHON" -m coverage report -m --skip-covered
"$PYTHON" tools/native_coverage.py
