import contextlib
import socket
import subprocess
import sys

import pytest
from support import LOCAL, PATIENCE, ROOT, running, until


@pytest.fixture
def free_address():
    def find():
        with socket.create_server(LOCAL) as probe:
            return probe.getsockname()

    return find


@pytest.fixture
def launch():
    """Starts a program, and returns once `address` accepts. It is stopped gracefully."""

    def stop(process):
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE)

    def is_up(process, address):
        assert process.poll() is None, process.communicate()
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    def start(address, program, *arguments, **options):
        command = (
            [sys.executable, ROOT / "examples" / program] if program.endswith(".py") else [program]
        )
        process = stack.enter_context(running([*command, *arguments], **options))
        stack.callback(stop, process)
        until(lambda: is_up(process, address))
        return process

    with contextlib.ExitStack() as stack:
        yield start
