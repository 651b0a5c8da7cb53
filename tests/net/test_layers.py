"""The check of the layers that `make lint` runs."""

import shutil
import sys

import pytest
from support import ROOT, run

TOOL = ROOT / "tools" / "check_layers.py"


@pytest.mark.skipif(not TOOL.exists(), reason="needs the sources")
def test_each_kind_of_wrong_include_is_named(tmp_path):
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc", copy_function=shutil.copyfile)
    assert run([sys.executable, TOOL, tmp_path]).returncode == 0
    planted = [
        ("csrc/loop/loop.c", '#include "stream/stream.h"', "loop.c may not include stream/"),
        ("csrc/stream/input.c", '#include "../loop/timer.h"', "input.c may not include loop/"),
        ("csrc/stream/output.c", "#include <os/socket.h>", "output.c may not include os/socket"),
        ("csrc/net/conn.h", '#include "net/worker.h"', "in a circle"),
        ("csrc/other/new.c", "", "in no layer"),
        ("fastpool/new.pxi", 'cdef extern from "net/conn.h":', "but not net/conn.h"),
    ]
    for name, line, _ in planted:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a") as source:
            print(line, file=source)
    done = run([sys.executable, TOOL, tmp_path])
    assert done.returncode == 1
    assert [complaint for _, _, complaint in planted if complaint not in done.stderr] == []
