"""Sends asynchronous exceptions to workers and callers at random, and then checks the books.

Arguments: a seed, and how many exceptions to send.
"""

import asyncio
import concurrent.futures as cf
import contextlib
import ctypes
import faulthandler
import itertools
import logging
import random
import sys
import threading
import time
from collections import Counter

from support import PATIENCE, until

import fastpool

rng, to_send = random.Random(sys.argv[1]), int(sys.argv[2])
faulthandler.dump_traceback_later(PATIENCE + 20, exit=True)
# Logging's locks do not survive these exceptions, and only a disabled logger takes none.
for name in ["fastpool", "concurrent.futures"]:
    logging.getLogger(name).disabled = True
threading.excepthook = sys.unraisablehook = id
sys.setswitchinterval(2e-5)
pool = fastpool.Pool(3, "victim", idle_timeout=rng.choice([None, 0.0005]), on_error=id)
numbers, ran, futures, maps, beats = itertools.count(), [], {}, [], []
accepted, uncertain = [], []  # how many items: surely, and in calls that were interrupted
done, calling = threading.Event(), set()


class Interruption(BaseException):
    pass


class Failure(Exception):
    pass


def task(number):
    ran.append(number)
    if number % 7 == 0:
        time.sleep(0)
    return number


def nested(number):
    uncertain.append(1)
    return pool.submit(task, number).result()


def one_call(rng):
    number = next(numbers)
    how = rng.randrange(9)
    uncertain.append(5)
    if how == 0:
        pool.spawn(task, number)
    elif how == 1:
        items = [next(numbers) for _ in range(5)]
        method, fn = rng.choice([pool.map, pool.map_unordered]), rng.choice([task, abs])
        maps.append((method(fn, rng.choice([list, iter])(items), timeout=4 * PATIENCE), items))
    elif how == 2:
        pool.parallel_for(max, 8, chunksize=1)
    elif how == 3:
        futures[number] = pool.submit_later(rng.random() / 1000, task, number)
    else:
        futures[number] = future = pool.submit(rng.choice([task, abs, nested]), number)
        future.add_done_callback(lambda _: None)
        if how == 4:
            future.cancel()
        elif how == 5:
            future.exception(PATIENCE)
    uncertain.pop()
    accepted.append({1: 5, 2: 0}.get(how, 1))


def caller(seed):
    rng = random.Random(seed)
    while not done.is_set():
        with contextlib.suppress(Interruption, Failure):
            one_call(rng)


def keep_calling(seed, stopped, depth=8):
    # An exception can land in the handler of the one before. This thread must not start or end
    # among them: it is a plain one, and could leave the threading module's lock held.
    while not stopped:
        try:
            if depth:
                keep_calling(seed, stopped, depth - 1)
            else:
                calling.add(seed)
                caller(seed)
                stopped.append(True)
        except BaseException:
            pass


async def awaiting():
    while not done.is_set():
        with contextlib.suppress(Interruption, Failure):
            async with asyncio.timeout(PATIENCE):
                await pool.run(task, next(numbers))
        accepted.append(1)


def waiting():
    while not done.is_set():
        batch = [pool.submit(task, next(numbers)) for _ in range(5)]
        accepted.append(5)
        assert len(list(cf.as_completed(batch, PATIENCE))) == 5


callers = [
    threading.Thread(target=keep_calling, args=(rng.random(), []), name="victim_caller")
    for _ in range(2)
]
schedule = pool.schedule(0.001, beats.append, None)
with cf.ThreadPoolExecutor(2) as bystanders:
    spared = [bystanders.submit(asyncio.run, awaiting()), bystanders.submit(waiting)]
    for thread in callers:
        thread.start()
    until(lambda: len(calling) == len(callers))
    for _ in range(to_send):
        time.sleep(rng.random() / 3000)
        victims = [t for t in threading.enumerate() if t.name.startswith("victim") and t.ident]
        if victims:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(rng.choice(victims).ident),
                ctypes.py_object(rng.choice([Interruption, Failure])),
            )
    done.set()
    for thread in callers:
        thread.join(PATIENCE)
        assert not thread.is_alive()
for future in spared:
    future.result()

seen, deadline = len(beats), time.monotonic() + PATIENCE
while len(beats) == seen:
    assert time.monotonic() < deadline, "the schedule has stopped"
    time.sleep(0.001)
schedule.cancel()

for number, future in futures.items():
    with contextlib.suppress(cf.CancelledError, Interruption, Failure):
        assert future.result(PATIENCE) == number
    assert not (future.cancelled() and number in ran)
for results, items in maps:
    with contextlib.suppress(Interruption, Failure):
        assert sorted(results) == items
assert pool.join(PATIENCE)
pool.shutdown(timeout=PATIENCE)
stats = pool.stats()
assert stats[:3] == (0, 0, 0), stats
assert max(Counter(ran).values()) == 1
assert stats.cancelled >= sum(future.cancelled() for future in futures.values())
# A beat that fails before it counts itself is one of the exceptions sent.
least = sum(accepted) + len(beats)
assert least <= sum(stats) <= least + 5 * len(uncertain) + 6 * to_send, (least, stats)
print(stats.failed)
