#!/usr/bin/env bash
# Line coverage of the Python, the Cython and the C, by the suite with faults built in.
source tools/common.sh
"$PYTHON" -m pip install -q gcovr
enter_copy coverage

# Cython's output names the .pyx lines that it came from, so gcov measures those too.
export FASTPOOL_CFLAGS="-O0 --coverage -fprofile-update=atomic -DFP_FAULTS" FASTPOOL_LINE_NUMBERS=1
LDFLAGS=--coverage "$PYTHON" setup.py -q build_ext --inplace
printf '[run]\nsource_pkgs = fastpool\nparallel = true\npatch = subprocess\ndata_file = %s\n' "$PWD/.coverage" >.coveragerc
"$PYTHON" -m coverage run -m pytest -q --deselect tests/pool/test_process.py::test_coverage_sees_tasks || echo "Some tests failed, so these figures are low."
"$PYTHON" -m coverage combine -q
"$PYTHON" -m coverage report -m --skip-covered
for filter in 'csrc/' '.*\.pyx$'; do
    "$PYTHON" -m gcovr --filter "$filter" --merge-mode-functions=merge-use-line-min --gcov-ignore-parse-errors=all --gcov-ignore-errors=all 2>/dev/null
done
