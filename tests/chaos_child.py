"""Gets a pool and a server busy, and at a random moment exits, forks or is interrupted."""

import contextlib
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings

import fastpool

warnings.simplefilter("ignore")  # about forking with threads
action, rng = sys.argv[1], random.Random(sys.argv[2])
lines, ending = fastpool.Lines(), threading.Event()
pool = fastpool.Pool(3, daemon=rng.random() < 0.3, idle_timeout=rng.choice([None, 0]), on_error=id)


def on_error(conn, error):
    # Early releases of Python 3.12 start no thread once the program is exiting.
    if sys.version_info[:2] != (3, 12) or "create new thread" not in str(error):
        print(repr(error), file=sys.stderr)


server = fastpool.Server(
    rng.choice(
        [
            fastpool.handlers.echo,
            lambda conn, line: line,
            lambda conn, line: pool.submit(bytes, line),
        ]
    ),
    "127.0.0.1:0",
    framing=lines,
    workers=2,
    on_error=on_error,
).start()


def talk():
    with fastpool.Client(server.address, framing=lines, timeout=20) as client:
        if client.request_many([b"x"] * 20) != [b"x"] * 20:
            os._exit(3)


def compute():
    if pool.submit(sum, pool.map(abs, range(50)) and range(50)).result() != 1225:
        os._exit(4)
    pool.submit_later(0.001, int)


def keep(busy):
    try:
        for _ in range(10**6):
            busy()
    except BaseException as error:
        if not (ending.is_set() and isinstance(error, ConnectionError | RuntimeError)):
            traceback.print_exc()
            os._exit(5)


for busy in (talk, talk, compute):
    threading.Thread(target=keep, args=(busy,), daemon=True).start()
pool.schedule(0.001, int)
moment = rng.uniform(0, 0.03)

if action == "interrupt":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Timer(moment + 0.005, signal.raise_signal, [signal.SIGINT]).start()
        for _ in range(10**6):
            rng.choice([talk, compute, lambda: pool.join(0.001)])()
else:
    time.sleep(moment)
if action == "fork":
    if os.fork() == 0:
        compute()
        sys.exit()
    assert os.wait()[1] == 0
if action != "exit":
    talk()
    compute()
ending.set()
print("done")
