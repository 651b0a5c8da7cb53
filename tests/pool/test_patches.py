"""Patches of the standard class, mocks, and the private attributes that programs use."""

import asyncio
import concurrent.futures as cf
import concurrent.futures.thread
import contextvars
import functools
import gc
import inspect
import queue
import sys
import threading
from unittest import mock

import pytest
from support import (
    LOCAL,
    PATIENCE,
    connect,
    echoes,
    fail,
    in_background,
    occupied,
    output_of,
    until,
)

import fastpool

real_submit = cf.ThreadPoolExecutor.submit
request_id = contextvars.ContextVar("request_id", default=None)


@pytest.fixture(params=[cf.ThreadPoolExecutor, fastpool.Pool], ids=["standard", "fastpool"])
def kind(request):
    return request.param


@pytest.fixture
def traced(monkeypatch):
    """Patches the standard class as a tracer does. Yields the futures that the patch was given."""
    futures = []

    def submit(self, fn, /, *args, **kwargs):
        context = contextvars.copy_context()
        futures.append(real_submit(self, functools.partial(context.run, fn), *args, **kwargs))
        futures[-1].tag = "traced"
        return futures[-1]

    monkeypatch.setattr(cf.ThreadPoolExecutor, "submit", submit)
    return futures


def first_beat(pool, fn):
    beats = queue.SimpleQueue()
    handle = pool.schedule(0.001, lambda: beats.put(fn()))
    try:
        return beats.get(timeout=PATIENCE)
    finally:
        handle.cancel()


def spawned(pool, fn):
    results = queue.SimpleQueue()
    pool.spawn(lambda: results.put(fn()))
    return results.get(timeout=PATIENCE)


def on_a_helper(pool, fn):
    barrier, results, caller = threading.Barrier(2, timeout=PATIENCE), {}, threading.get_ident()
    pool.parallel_for(
        lambda *_: barrier.wait() + len({results.setdefault(threading.get_ident(), fn())}), 2
    )
    del results[caller]
    return results.popitem()[1]


ENTRIES = {
    "submit": lambda pool, fn: pool.submit(fn).result(PATIENCE),
    "submit_first": lambda pool, fn: pool.submit_first(fn).result(PATIENCE),
    "spawn": spawned,
    "map": lambda pool, fn: next(pool.map(lambda _: fn(), [0])),
    "map_unordered": lambda pool, fn: next(pool.map_unordered(lambda _: fn(), [0])),
    "run": lambda pool, fn: asyncio.run(pool.run(fn)),
    "submit_later": lambda pool, fn: pool.submit_later(0.001, fn).result(PATIENCE),
    "submit_at": lambda pool, fn: pool.submit_at(0, fn).result(PATIENCE),
    "schedule": first_beat,
    "parallel_for": on_a_helper,
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_patch_sees_each_task_once(make_pool, traced, entry):
    pool = make_pool(1)
    for number in range(3):
        request_id.set(number)
        assert ENTRIES[entry](pool, request_id.get) == number
    assert len(traced) == 3
    assert not cf.wait(traced, PATIENCE).not_done


def test_a_patch_made_before_our_import_sees_tasks_until_it_is_undone():
    assert (
        output_of("""
        import concurrent.futures as cf
        from unittest import mock

        real = cf.ThreadPoolExecutor.submit
        with mock.patch.object(cf.ThreadPoolExecutor, "submit", autospec=True) as spy:
            spy.side_effect = real
            import fastpool

            pool = fastpool.Pool(1)
            assert pool.submit(int, "5").result() == 5
        assert pool.submit(int, "6").result() == 6
        print(spy.call_count)
    """)
        == "1"
    )


def test_under_a_patch_the_future_is_still_ours_and_the_patchs_follows_it(make_pool, traced):
    pool = make_pool(1)
    with occupied(pool):
        done, failed, cancelled = pool.submit(int, "5"), pool.submit(int, "x"), pool.submit(int)
        assert cancelled.cancel()
        assert pool.stats().pending == 2
    assert (type(done), done.tag) == (fastpool.Future, "traced")
    assert failed.exception(PATIENCE) is traced[2].exception(PATIENCE)
    assert traced[1].result(PATIENCE) == 5
    until(lambda: gc.collect() >= 0 and traced[3].cancelled())
    assert pool.submit(lambda: pool.submit(int, "7").result()).result(PATIENCE) == 7


def test_under_a_patch_a_full_queue_blocks_no_other_pool_and_no_worker(make_pool, traced):
    pool, go_on = make_pool(1, max_pending=1), threading.Event()
    first = pool.submit(lambda: go_on.wait(PATIENCE) and pool.submit(int, "5"))
    pool.submit(int)
    with in_background(pool.submit, int, "6") as blocked:
        assert not cf.wait([blocked], 0.05).done
        assert make_pool(1).submit(int).result(PATIENCE) == 0
        go_on.set()
    assert (first.result().result(), blocked.result().result()) == (5, 6)


def test_under_a_patch_an_unread_failure_is_reported_once_and_inside_it(make_pool, traced):
    seen = []
    pool = make_pool(1, on_error=lambda _: seen.append(request_id.get()))
    request_id.set("mine")
    pool.spawn(fail, KeyError())
    pool.join()
    gc.collect()
    assert (seen, pool.stats().failed) == (["mine"], 1)


def test_a_patch_may_wait_for_the_task_or_keep_it(make_pool, monkeypatch):
    pool = make_pool(1)

    def waiting(self, fn, /, *args):
        future = real_submit(self, fn, *args)
        future.result(PATIENCE)
        return future

    def keeping(self, fn, /, *args):
        future = cf.Future()
        future.set_result(fn(*args))
        return future

    monkeypatch.setattr(cf.ThreadPoolExecutor, "submit", waiting)
    assert pool.submit(int, "5").result(PATIENCE) == 5
    monkeypatch.setattr(cf.ThreadPoolExecutor, "submit", keeping)
    for entry in ["submit", "spawn", "map", "run", "submit_later"]:
        assert ENTRIES[entry](pool, threading.get_ident) == threading.get_ident()


def test_the_standard_submit_may_be_called_by_name(kind, caplog):
    with kind(1) as pool:
        assert real_submit(pool, int, "ff", base=16).result(PATIENCE) == 255
        assert isinstance(real_submit(pool, int, "x").exception(PATIENCE), ValueError)
    gc.collect()
    assert not caplog.records


def test_mocks_with_a_spec_see_self(kind):
    real = kind.submit
    with mock.patch.object(kind, "submit", autospec=True, side_effect=real) as spy, kind(1) as pool:
        assert (pool.submit(int, "5").result(), list(pool.map(abs, [-1]))) == (5, [1])
    assert spy.call_args_list == [mock.call(pool, int, "5"), mock.call(pool, abs, -1)]
    assert kind.submit is real

    fake = mock.create_autospec(kind, instance=True)
    fake.submit(int)
    fake.submit.assert_called_once_with(int)
    with pytest.raises(TypeError):
        fake.submit()
    assert list(inspect.signature(kind.submit).parameters) == ["self", "fn", "args", "kwargs"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_max_workers", 3),
        ("_thread_name_prefix", "other"),
        ("_shutdown", True),
        ("_broken", "on purpose"),
        ("_threads", set()),
        ("_shutdown_lock", threading.Lock()),
    ],
)
def test_a_private_attribute_can_be_patched_and_restored(kind, name, value):
    with kind(1) as pool:
        before = getattr(pool, name)
        with mock.patch.object(pool, name, value):
            assert getattr(pool, name) == value
            if name in ("_shutdown", "_broken"):
                with pytest.raises(RuntimeError):
                    pool.submit(int)
        assert getattr(pool, name) == before
        assert pool.submit(int).result(PATIENCE) == 0


def test_a_subclass_may_set_attributes_before_init_and_use_ordinary_names(kind):
    class Early(kind):
        def __init__(self):
            self._max_workers, self._scheduler = 2, "mine"
            super().__init__(self._max_workers + 1)

    with Early() as pool:
        assert (pool._max_workers, pool._scheduler, pool.submit(int).result()) == (3, "mine", 0)


def test_the_initializer_is_an_attribute(make_pool):
    pool = make_pool(1, initializer=abs, initargs=(1,))
    assert (pool._initializer, pool._initargs) == (abs, (1,))


def test_the_work_queue_can_be_drained(kind):
    with kind(1) as pool, occupied(pool):
        futures = [pool.submit(pytest.fail, "one"), pool.submit(pytest.fail, "two", pytrace=False)]
        items = [pool._work_queue.get(block=False), pool._work_queue.get_nowait()]
        with pytest.raises(queue.Empty):
            pool._work_queue.get(block=False)
    assert [item.future for item in items] == futures
    assert [getattr(item, "task", None) or (item.fn, item.args, item.kwargs) for item in items] == [
        (pytest.fail, ("one",), {}),
        (pytest.fail, ("two",), {"pytrace": False}),
    ]
    assert all(future.cancel() for future in futures)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="prepare_context is from Python 3.14")
def test_a_subclass_may_prepare_its_own_worker_context(kind):
    events = []

    class Context(concurrent.futures.thread.WorkerContext):
        def run(self, task):
            return "wrapped", super().run(task)

        def finalize(self):
            events.append("finalized")

    class Wrapping(kind):
        prepare_context = Context.prepare

    with Wrapping(1, initializer=events.append, initargs=("initialized",)) as pool:
        assert [pool.submit(abs, -1).result(), *pool.map(abs, [-2])] == [
            ("wrapped", 1),
            ("wrapped", 2),
        ]
    assert events == ["initialized", "finalized"]


def test_a_servers_own_threads_are_no_business_of_a_patch():
    with (
        mock.patch.object(cf.ThreadPoolExecutor, "submit") as swallowing,
        fastpool.Server(fastpool.handlers.echo, LOCAL) as server,
        connect(server.address) as sock,
    ):
        assert echoes(sock)
    assert not swallowing.called
