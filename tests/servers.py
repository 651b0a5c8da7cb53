"""Servers in processes of their own, for tests."""

import contextlib
import textwrap
import time

from support import running, script

PRELUDE = """
import os, signal, socket, sys, threading, time, warnings
import fastpool
from fastpool.handlers import echo
from support import *
warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
LIGHT_PRELUDE = PRELUDE.replace("from support import *", "")


def program(body):
    return PRELUDE + textwrap.dedent(body)


@contextlib.contextmanager
def server_process(arguments, setup="", before="", address="'127.0.0.1:0'"):
    """Yields the process and its address. Each line of input is answered with its CPU time."""
    source = f"""{LIGHT_PRELUDE}
{textwrap.dedent(before)}
server = fastpool.Server(address={address}, workers=2, {arguments}).start()
{setup}
print(server.address[1], flush=True)
for _ in sys.stdin:
    print(time.process_time(), flush=True)
"""
    with running(script(source)) as process:
        yield process, ("127.0.0.1", int(process.stdout.readline()))


def cpu_time(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def cpu_used_during(process, seconds):
    before = cpu_time(process)
    time.sleep(seconds)
    return cpu_time(process) - before


CAP = """
import resource
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (512 << 20)
resource.setrlimit(resource.RLIMIT_AS, (size, size))
"""
