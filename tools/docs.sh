#!/usr/bin/env bash
# Builds the manual in build/docs. A warning is an error: a dead link, or a public name with no docstring.
source tools/common.sh

rm -rf build/docs
"$PYTHON" -m sphinx --quiet --fail-on-warning --builder html docs build/docs "$@"
echo "The manual is at $TOP/build/docs/index.html"
