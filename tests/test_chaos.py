import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from marks import needs_fork
from support import run

# For each action. `make soak` raises it, to make 500 processes in all.
PROCESSES = int(os.environ.get("FASTPOOL_CHAOS", "10"))


@pytest.mark.timeout(60 + 3 * PROCESSES)
@pytest.mark.parametrize("action", ["exit", "interrupt", pytest.param("fork", marks=needs_fork)])
def test_a_busy_process_ends_cleanly(action):
    def attempt(seed):
        done = run(
            [sys.executable, Path(__file__).with_name("chaos_child.py"), action, seed], timeout=50
        )
        assert (seed, done.returncode, done.stdout.strip(), done.stderr) == (seed, 0, "done", "")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(attempt, range(PROCESSES)))
