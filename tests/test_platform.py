"""tests/c/platform.c, on this system's code and on the others' that Linux can run."""

import shutil
import sys

import pytest
from support import ROOT, WINDOWS, run

CSRC = ROOT / "csrc"
OTHERS = ["-DFP_PORTABLE", "-DFP_WORD_LOCK", "-DFP_POLL_LIMIT=8"]


@pytest.mark.slow
@pytest.mark.skipif(WINDOWS, reason="tools/test_windows.sh builds it for Windows")
@pytest.mark.skipif(not CSRC.is_dir() or not shutil.which("cc"), reason="needs sources and cc")
@pytest.mark.parametrize("flags", [[], OTHERS][: 1 + (sys.platform == "linux")], ids=str)
def test_locks_timers_and_pollers(tmp_path, flags):
    sources = [*CSRC.glob("os/*.c"), *CSRC.glob("poller/*.c"), ROOT / "tests/c/platform.c"]
    program = tmp_path / "platform"
    built = run(["cc", "-std=c11", "-pthread", f"-I{CSRC}", *flags, *sources, "-o", program])
    assert built.returncode == 0, built.stderr
    done = run([program])
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["poll passed"]), done.stderr
