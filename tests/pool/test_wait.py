"""Our wait and as_completed, with the standard ones as the oracle."""

import concurrent.futures as cf
import gc
import inspect
import sys
import threading
import weakref

import pytest
from marks import needs_fork, needs_gil
from support import PATIENCE, Thing, fail, in_background, occupied, output_of, until

import fastpool


@pytest.fixture(params=[cf, fastpool], ids=["standard", "fastpool"])
def module(request):
    return request.param


@pytest.fixture(params=[cf.Future, fastpool.Future], ids=["standard futures", "our futures"])
def make(request):
    return request.param


def ended(make, how):
    future = make()
    if how == "cancelled":
        future.cancel()
        future.set_running_or_notify_cancel()
    else:
        future.set_result(1) if how == "returned" else future.set_exception(KeyError())
    return future


@pytest.mark.parametrize("name", ["wait", "as_completed"])
def test_the_signatures_are_the_standard_ones(name):
    assert inspect.signature(getattr(fastpool, name)) == inspect.signature(getattr(cf, name))


@pytest.mark.parametrize("when", [cf.FIRST_COMPLETED, cf.FIRST_EXCEPTION, cf.ALL_COMPLETED])
@pytest.mark.parametrize("how", ["returned", "raised", "cancelled"])
def test_wait_returns_what_has_ended_and_waits_only_if_it_must(module, make, when, how):
    done, pending = ended(make, how), make()
    enough = when == cf.FIRST_COMPLETED or (when, how) == (cf.FIRST_EXCEPTION, "raised")
    result = module.wait(iter([done, pending, done]), None if enough else 0.01, when)
    assert (result.done, result.not_done) == ({done}, {pending})
    assert module.wait([], None, when) == (set(), set())
    assert not pending._waiters


def test_wait_wakes_for_the_first_exception_of_either_kind(module, make):
    futures = [make(), cf.Future(), fastpool.Future()]
    with in_background(module.wait, futures, PATIENCE, cf.FIRST_EXCEPTION) as waited:
        until(lambda: futures[1]._waiters)
        futures[2].set_result(1)
        assert not cf.wait([waited], 0.02).done
        futures[0].set_exception(KeyError())
    assert waited.result().not_done == {futures[1]}


def test_a_bad_condition_is_named(module, make):
    with pytest.raises(ValueError, match="Invalid return condition"):
        module.wait([make()], return_when="SOME")


def test_as_completed_yields_each_once_in_order_of_ending_and_then_times_out(module, make):
    done, first, second, never = ended(make, "raised"), make(), cf.Future(), make()
    results = module.as_completed([never, second, first, done, done], 0.05)
    assert next(results) is done
    first.set_result(1)
    second.set_result(2)
    assert [next(results), next(results)] == [first, second]
    with pytest.raises(TimeoutError, match=r"1 \(of 4\) futures unfinished"):
        next(results)
    assert not (never._waiters or second._waiters)


@needs_gil
def test_as_completed_keeps_no_future_that_it_has_yielded(module, make):
    futures = [ended(make, "returned"), make()]
    ref, results = weakref.ref(futures[0]), module.as_completed(futures)
    next(results)
    del futures[0]
    assert ref() is None


def test_many_may_wait_for_the_same_racing_futures(make_pool):
    pool, before = make_pool(3), sys.getswitchinterval()
    readers = [
        lambda futures: fastpool.wait(futures, PATIENCE).done,
        lambda futures: fastpool.as_completed(futures, PATIENCE),
        lambda futures: fastpool.as_completed(futures, PATIENCE),
        lambda futures: cf.as_completed(futures, PATIENCE),
    ]
    sys.setswitchinterval(1e-6)
    try:
        with cf.ThreadPoolExecutor(4) as threads:
            for _ in range(200):
                futures = [pool.submit_later(n / 20_000, abs, n) for n in range(6)]
                seen = [threads.submit(lambda r, f: list(r(f)), read, futures) for read in readers]
                for each in seen:
                    assert sorted(future.result(0) for future in each.result()) == list(range(6))
    finally:
        sys.setswitchinterval(before)


def test_waiting_does_not_count_as_reading_a_failure(make_pool):
    errors = []
    pool = make_pool(1, on_error=errors.append)
    future = pool.submit(fail, KeyError())
    pool.join()
    assert fastpool.wait([future], 0, cf.FIRST_EXCEPTION).done == {future}
    del future
    until(lambda: gc.collect() >= 0 and errors)


def test_a_wait_that_timed_out_leaves_nothing_behind(make_pool):
    pool, result = make_pool(1), Thing()
    with occupied(pool):
        pending, done = pool.submit(int), fastpool.Future()
        done.set_result(result)
        assert fastpool.wait([pending, done], 0.001).not_done == {pending}
        ref = weakref.ref(result)
        del done, result
        until(lambda: gc.collect() >= 0 and ref() is None)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("how", ["wait", "first", "as_completed"])
def test_on_a_worker_they_are_rescued(make_pool, workers, how):
    pool = make_pool(workers)

    def tree(depth):
        if not depth:
            return 1
        pending = {pool.submit(tree, depth - 1), pool.submit(tree, depth - 1)}
        pending.add(pool.submit_later(0.0005, tree, depth - 1))
        futures = list(pending)
        if how == "as_completed":
            futures = list(fastpool.as_completed(futures))
        while pending and how != "as_completed":
            when = cf.FIRST_COMPLETED if how == "first" else cf.ALL_COMPLETED
            pending = fastpool.wait(pending, None, when).not_done
        return sum(future.result(0) for future in futures)

    assert pool.submit(tree, 4).result(PATIENCE) == 81


def test_a_waiting_worker_turns_to_another_future_when_its_first_is_taken(make_pool):
    pool, gate, outside = make_pool(2), threading.Event(), fastpool.Future()
    stuck = pool.submit_later(1000, int)

    def waiter():
        futures = [pool.submit(lambda: stuck.exception()), pool.submit(outside.set_result, 1)]
        gate.set()
        return len(fastpool.wait(futures, None, cf.FIRST_COMPLETED).done)

    pool.submit(gate.wait, PATIENCE)
    assert pool.submit(waiter).result(PATIENCE) == 1
    stuck.set_result(None)


@needs_fork
def test_as_completed_goes_on_in_a_forked_child():
    assert (
        output_of("""
        import os, threading, warnings, fastpool
        warnings.simplefilter("ignore")
        pool, gate = fastpool.Pool(2), threading.Event()
        results = fastpool.as_completed([pool.submit(int), pool.submit(gate.wait)], 30)
        next(results)
        if os.fork() == 0:
            print(type(next(results).exception()).__name__)
            raise SystemExit
        os.wait()
        gate.set()
    """)
        == "RuntimeError"
    )
