import concurrent.futures as cf
import threading

import pytest
from support import PATIENCE, in_background

import fastpool


@pytest.fixture(params=[threading.Semaphore, fastpool.Semaphore], ids=["standard", "fastpool"])
def kind(request):
    return request.param


def test_counting(kind):
    semaphore = kind(2)
    with semaphore as entered:
        assert entered is True
        assert [semaphore.acquire(), semaphore.acquire(False)] == [True, False]
        assert [semaphore.acquire(timeout=t) for t in (-1, 0, 0.01)] == [False] * 3
    semaphore.release(n=2)
    assert [semaphore.acquire(blocking=False) for _ in range(4)] == [True, True, True, False]
    assert "value=0" in repr(semaphore)


def test_bad_arguments(kind):
    for call in (lambda: kind(-1), lambda: kind().release(0), lambda: kind().acquire(False, 1)):
        with pytest.raises(ValueError):
            call()


def test_release_lets_that_many_through(kind):
    semaphore = kind(0)
    with cf.ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(semaphore.acquire, timeout=PATIENCE) for _ in range(3)]
        semaphore.release(2)
        done = cf.as_completed(waiting)
        assert next(done).result() and next(done).result()
        assert len(cf.wait(waiting, 0.05).not_done) == 1
        semaphore.release()


def test_mutual_exclusion_under_contention(kind):
    semaphore, inside = kind(), []

    def work(_):
        for _ in range(2000):
            with semaphore:
                inside.append(1)
                threading.Event().wait(0)
                assert inside == [1]
                inside.pop()

    with cf.ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_value_and_subclasses():
    class Doubling(fastpool.Semaphore):
        def release(self):
            super().release(2)

    semaphore = Doubling(0)
    with in_background(semaphore.__enter__):
        semaphore.__exit__(None, None, None)
    assert semaphore.value == 1
    with pytest.raises(OverflowError):
        fastpool.Semaphore(1).release(2**63 - 1)
