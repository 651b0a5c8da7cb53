"""Order, bounds, cancelling, joining, statistics and the reporting of failures."""

import asyncio
import concurrent.futures as cf
import contextvars
import gc
import math
import queue
import threading
import weakref

import pytest
from support import PATIENCE, Thing, fail, in_background, occupied, until

import fastpool


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_workers", 0, ValueError),
        ("max_workers", "2", TypeError),
        ("max_workers", math.nan, TypeError),
        ("initializer", 5, TypeError),
        ("finalizer", 5, TypeError),
        ("on_error", 5, TypeError),
        ("max_pending", 0, ValueError),
        ("max_pending", 2**80, ValueError),
        ("when_full", "drop", ValueError),
        ("idle_timeout", -1, ValueError),
        ("idle_timeout", math.nan, ValueError),
        ("idle_timeout", "1", TypeError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=name):
        fastpool.Pool(**{name: value})


def test_misuse_gets_a_clear_error(make_pool):
    pool = make_pool(1)
    with pytest.raises(RuntimeError, match="__init__"):
        fastpool.Pool.__new__(fastpool.Pool).submit(int)
    with pytest.raises(TypeError, match="submit_first"):
        pool._work_queue = queue.LifoQueue()
    for timeout, error in [("1", TypeError), (math.nan, ValueError)]:
        with pytest.raises(error, match="timeout"):
            pool.join(timeout)


def test_submit_first_goes_ahead(make_pool):
    pool, order = make_pool(1), []
    with occupied(pool):
        pool.spawn(order.append, 3)
        pool.submit_first(order.append, 2)
        pool.submit_first(order.append, 1)
    assert pool.join(PATIENCE)
    assert order == [1, 2, 3]


def test_submit_first_goes_ahead_of_a_map_in_progress(make_pool):
    pool, order = make_pool(1), []
    list(
        pool.map(
            lambda n: order.append(n) or (n == 1 and pool.submit_first(order.append, "x")), range(5)
        )
    )
    assert order == [0, 1, "x", 2, 3, 4]


def test_an_exception_that_is_false_is_raised(make_pool):
    class Falsy(Exception):
        def __bool__(self):
            return False

    pool = make_pool(1)
    for call in (
        pool.submit(fail, Falsy()).result,
        lambda: list(pool.map(fail, [Falsy()])),
        lambda: asyncio.run(pool.run(fail, Falsy())),
    ):
        with pytest.raises(Falsy):
            call()


def test_join_covers_tasks_of_tasks_and_of_callbacks(make_pool):
    pool, ran = make_pool(3), []

    def branch(depth):
        ran.append(depth)
        if depth:
            pool.spawn(branch, depth - 1)
            pool.submit(int).add_done_callback(lambda _: pool.spawn(branch, depth - 1))

    pool.spawn(branch, 8)
    assert pool.join(PATIENCE)
    assert len(ran) == 511
    assert isinstance(pool.submit(pool.join).exception(), RuntimeError)


def test_join_and_shutdown_time_out(make_pool):
    pool = make_pool(1)
    assert pool.join(0)
    with occupied(pool):
        assert not pool.join(0.01)
        with pytest.raises(TimeoutError):
            pool.shutdown(timeout=0.01)


@pytest.mark.parametrize("how", ["cancel", "cancel_pending", "shutdown"])
def test_a_cancelled_future_wakes_the_standard_waits_at_once_and_once(make_pool, how):
    pool = make_pool(1)
    with occupied(pool):
        future = pool.submit(int)
        with (
            in_background(cf.wait, [future]) as waited,
            in_background(list, cf.as_completed([future])) as listed,
        ):
            until(lambda: len(future._waiters) == 2)
            {
                "cancel": future.cancel,
                "cancel_pending": pool.cancel_pending,
                "shutdown": lambda: pool.shutdown(False, cancel_futures=True),
            }[how]()
        assert (waited.result().done, listed.result()) == ({future}, [future])
        assert cf.wait([future], 0).done == {future}


def test_stats_count_each_task_once(make_pool):
    pool = make_pool(1, on_error=id)
    with occupied(pool):
        pool.submit(int).cancel()
        pool.map(abs, range(5))
        pool.spawn(int)
        assert pool.stats() == (1, 1, 6, 0, 0, 1)
        assert pool.cancel_pending() == 6
        pool.map(int, ["1", "x"])
        pool.spawn(int, "x")
    pool.join()
    stats = pool.stats()
    assert stats._asdict() == {
        "workers": 1,
        "running": 0,
        "pending": 0,
        "completed": 2,
        "failed": 2,
        "cancelled": 7,
    }
    with pytest.raises(AttributeError):
        stats.pending = 1


def test_cancelling_frees_the_arguments_at_once(make_pool):
    pool, thing = make_pool(1), Thing()
    with occupied(pool):
        kept = [pool.submit(id, thing), pool.map(id, [thing]), pool.submit(id, thing)]
        ref = weakref.ref(thing)
        del thing
        kept[0].cancel()
        pool.cancel_pending()
        assert ref() is None


def test_a_million_queued_tasks_are_cancelled_and_freed(make_pool):
    pool = make_pool(1)
    with occupied(pool):
        for _ in range(1_000_000):
            pool.submit(int)
        assert pool.cancel_pending() == 1_000_000


def test_callbacks_that_cancel_or_interrupt_strand_no_future(make_pool):
    pool = make_pool(1)
    with occupied(pool):
        futures = [pool.submit(int) for _ in range(5000)]
        for future in futures:
            future.add_done_callback(lambda _: pool.cancel_pending())
        futures[3].add_done_callback(lambda _: fail(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            pool.cancel_pending()
    assert all(future.cancelled() for future in futures)


def test_a_result_set_by_hand_replaces_the_queued_call(make_pool):
    pool, ran = make_pool(1), []
    with occupied(pool):
        future = pool.submit(ran.append, 1)
        future.set_result("mine")
    pool.join()
    assert (future.result(), ran) == ("mine", [])


def test_keyboard_interrupt_in_with_cancels_what_has_not_started():
    with pytest.raises(KeyboardInterrupt), fastpool.Pool(1) as pool:
        gate = threading.Event()
        pool.submit(gate.wait, PATIENCE)
        queued = pool.submit(int)
        queued.add_done_callback(lambda _: gate.set())
        raise KeyboardInterrupt
    assert queued.cancelled()


def test_a_full_queue_blocks_until_there_is_room(make_pool):
    pool = make_pool(1, max_pending=2)
    with occupied(pool) as gate:
        first = pool.submit(int)
        pool.submit(int)
        with in_background(pool.submit, int, "5") as blocked:
            assert not cf.wait([blocked], 0.05).done
            first.cancel()
        with in_background(lambda: list(pool.map(abs, range(50)))) as mapped:
            assert not cf.wait([mapped], 0.05).done
            assert pool.stats().pending == 2
            gate.set()
    assert (blocked.result().result(), mapped.result()) == (5, list(range(50)))


def test_shutdown_releases_a_blocked_submit(make_pool):
    pool = make_pool(1, max_pending=1)
    with occupied(pool):
        pool.submit(int)
        with in_background(pool.submit, int) as blocked:
            assert not cf.wait([blocked], 0.05).done
            pool.shutdown(wait=False)
    assert isinstance(blocked.exception(), RuntimeError)


def test_a_full_queue_raises_if_asked_to_or_on_a_loop(make_pool):
    async def on_loop(call):
        call(int)

    raising, blocking = make_pool(1, max_pending=1, when_full="raise"), make_pool(1, max_pending=1)
    with occupied(raising), occupied(blocking):
        raising.submit(int), blocking.submit(int)
        for call in (
            lambda: raising.submit(int),
            lambda: raising.spawn(int),
            lambda: raising.submit_first(int),
            lambda: raising.map(int, [1]),
            lambda: asyncio.run(raising.run(int)),
            lambda: asyncio.run(on_loop(blocking.submit)),
        ):
            with pytest.raises(fastpool.PoolFull, match="max_pending=1"):
                call()


def test_workers_and_timers_pass_the_bound(make_pool):
    pool = make_pool(1, max_pending=1, when_full="raise")
    assert len(pool.submit(lambda: [pool.submit(int) for _ in range(5)]).result()) == 5
    pool.join()
    with occupied(pool):
        pool.submit(int)
        pool.submit_later(0.001, int)
        until(lambda: pool.stats().pending == 2)


def test_many_blocked_producers_all_get_through(make_pool):
    pool, ran = make_pool(2, max_pending=1), []
    with cf.ThreadPoolExecutor(6) as producers:
        list(producers.map(lambda n: pool.spawn(ran.append, n), range(3000)))
    pool.join()
    assert sorted(ran) == list(range(3000))


def test_only_failures_that_nobody_reads_are_reported(make_pool):
    errors = []
    pool = make_pool(1, on_error=lambda error: errors.append(error.args[0]))
    pool.spawn(fail, KeyError("spawned"))
    pool.submit(fail, KeyError("dropped"))
    pool.map(fail, [KeyError("mapped")])
    pool.submit(fail, KeyError("read")).exception()
    with occupied(pool):
        pool.submit(int).add_done_callback(lambda _: fail(SystemExit("callback")))
    kept = pool.submit(fail, KeyError("kept"))
    pool.join()
    until(lambda: gc.collect() >= 0 and len(errors) == 4)
    assert sorted(errors) == ["callback", "dropped", "mapped", "spawned"]
    del kept
    until(lambda: gc.collect() >= 0 and errors[4:] == ["kept"])


def test_failures_are_logged_by_default_and_when_on_error_fails(make_pool, caplog):
    for pool in (make_pool(1), make_pool(1, on_error=lambda _: 1 / 0)):
        pool.spawn(fail, KeyError())
        pool.join()
    assert [(r.name, r.exc_info[0]) for r in caplog.records] == [
        ("fastpool", KeyError),
        ("fastpool", ZeroDivisionError),
    ]


def test_copy_context_gives_each_task_its_submitters(make_pool):
    variable, pool = contextvars.ContextVar("variable"), make_pool(1, copy_context=True)
    variable.set(1)
    pool.submit(variable.set, 2)
    seen = queue.SimpleQueue()
    with occupied(pool):
        futures = [pool.submit(variable.get), pool.submit_later(0.001, variable.get)]
        results = pool.map(lambda _: variable.get(), [0, 0])
        schedule = pool.schedule(0.001, lambda: seen.put(variable.get()))
        variable.set(3)
    assert [*(future.result() for future in futures), *results, seen.get(), seen.get()] == [1] * 6
    schedule.cancel()


def test_the_first_submitters_context_is_neither_seen_nor_kept(make_pool):
    variable, pool, thing = contextvars.ContextVar("variable", default=None), make_pool(1), Thing()

    def first(value):
        variable.set(value)
        pool.submit(int).result()
        pool.submit_later(0.001, int).result()

    contextvars.Context().run(first, thing)
    ref = weakref.ref(thing)
    del thing
    assert pool.submit(variable.get).result() is None
    until(lambda: gc.collect() >= 0 and ref() is None)
