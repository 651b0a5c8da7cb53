"""CPython's own thread-pool tests, loaded from the interpreter, with our class swapped in."""

import importlib.util
import os
import re

import pytest
from support import child_environment, run, script

# The suite starts interpreters of its own, so the swap is made wherever Python starts.
SWAP = """
import concurrent.futures, fastpool
concurrent.futures.ThreadPoolExecutor = concurrent.futures.Pool = fastpool.Pool
"""

RUNNER = """
import concurrent.futures, importlib, sys, unittest
import fastpool
from test import support
from test.support import script_helper

assert concurrent.futures.ThreadPoolExecutor is fastpool.Pool

def unisolated(*args, run=script_helper.assert_python_ok):
    return run(*args, __isolated=False, PYTHONUTF8="1")

script_helper.assert_python_ok = unisolated
support.use_resources = {"cpu": None, "walltime": None}

def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]

package = importlib.import_module("test.test_concurrent_futures")
parts = ["thread_pool", "shutdown", "init", "wait", "as_completed"]
names = [f"{package.__name__}.test_{part}" for part in parts]
if not hasattr(package, "__path__"):  # one module, in older releases
    names = [package.__name__]
tests = [
    test for test in flatten(unittest.defaultTestLoader.loadTestsFromNames(names))
    if getattr(test, "executor_type", None) is fastpool.Pool
]
result = unittest.TextTestRunner().run(unittest.TestSuite(tests))
sys.exit(not result.wasSuccessful())
"""


@pytest.mark.slow
def test_cpythons_tests_pass(tmp_path):
    if not (
        importlib.util.find_spec("test")
        and importlib.util.find_spec("test.test_concurrent_futures")
    ):
        assert not os.environ.get("FASTPOOL_REQUIRE_CPYTHON_SUITE")
        pytest.skip("this interpreter does not ship test.test_concurrent_futures")
    (tmp_path / "sitecustomize.py").write_text(SWAP)
    done = run(script(RUNNER), env=child_environment(tmp_path), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert int(re.search(r"Ran (\d+) tests", done.stderr)[1]) >= 40
