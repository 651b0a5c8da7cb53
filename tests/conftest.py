import gc
import threading

import pytest
import support
from hypothesis import HealthCheck, settings

import fastpool

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    if set(threading.enumerate()) - before:
        gc.collect()  # a pool that is garbage ends its threads
        support.until(
            lambda: not set(threading.enumerate()) - before, "the end of the test's threads"
        )


@pytest.fixture
def make_pool():
    pools = []

    def make(*args, **options):
        pools.append(fastpool.Pool(*args, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.shutdown(cancel_futures=True, timeout=support.PATIENCE)
