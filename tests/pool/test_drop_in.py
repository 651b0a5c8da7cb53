"""One suite for our pool and the standard one, which is the oracle."""

import asyncio
import concurrent.futures as cf
import contextvars
import gc
import inspect
import io
import queue
import sys
import threading
import traceback
import weakref
from concurrent.futures.thread import BrokenThreadPool

import pytest
from marks import needs_gil
from support import PATIENCE, WINDOWS, Thing, fail, occupied, until

import fastpool


@pytest.fixture(params=[cf.ThreadPoolExecutor, fastpool.Pool], ids=["standard", "fastpool"])
def kind(request):
    return request.param


def test_types_are_the_standard_ones(kind):
    with kind(1) as pool:
        future = pool.submit(int)
    assert isinstance(pool, cf.ThreadPoolExecutor)
    assert isinstance(future, cf.Future)
    assert type(future)[int].__origin__ is type(future)
    assert list(inspect.signature(pool.submit).parameters) == ["fn", "args", "kwargs"]


@pytest.mark.parametrize("args", [(), (1,), ((1, 2),), (1, 2, 3)])
@pytest.mark.parametrize("kwargs", [{}, {"fn": 1, "self": 2}])
def test_arguments_arrive_as_given(kind, args, kwargs):
    with kind(1) as pool:
        assert pool.submit(lambda *a, **k: (a, k), *args, **kwargs).result() == (args, kwargs)


def test_tasks_and_map_items_start_in_order(kind):
    order = []

    def source():
        for index in range(0, 20, 2):
            yield index
            pool.submit(order.append, index + 1)

    with kind(1) as pool, occupied(pool):
        pool.map(order.append, source())
    assert order == list(range(20))


def test_states_of_a_future(kind):
    started, gate = threading.Event(), threading.Event()
    with kind(1) as pool:
        first = pool.submit(lambda: started.set() or gate.wait(PATIENCE))
        second, third = pool.submit(int), pool.submit(fail, KeyError())
        started.wait(PATIENCE)
        assert (first.running(), first.done(), first.cancel()) == (True, False, False)
        assert "state=running" in repr(first)
        assert "state=pending" in repr(second)
        for wait in (second.result, second.exception):
            for timeout in (-1, 0, 0.01):
                with pytest.raises(TimeoutError):
                    wait(timeout)
        assert (second.cancel(), second.cancel(), second.cancelled(), second.done()) == (True,) * 4
        for wait in (second.result, second.exception):
            with pytest.raises(cf.CancelledError):
                wait()
        gate.set()
    assert repr(first).endswith("state=finished returned bool>")
    assert repr(third).endswith("state=finished raised KeyError>")
    assert (first.exception(), first.cancel(), first._state) == (None, False, "FINISHED")
    assert isinstance(third.exception(), KeyError)


@pytest.mark.parametrize(
    "error", [ValueError("x"), SystemExit(3), KeyboardInterrupt(), StopIteration()], ids=repr
)
def test_the_future_raises_it_and_the_worker_lives(kind, error):
    with kind(1) as pool:
        worker = pool.submit(threading.get_ident).result()
        with pytest.raises(type(error)) as caught:
            pool.submit(fail, error).result()
        assert pool.submit(threading.get_ident).result() == worker
    assert caught.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"


def test_callbacks_run_in_order_and_survive_each_other(kind, caplog):
    seen = []
    with kind(1) as pool, occupied(pool):
        future, cancelled = pool.submit(int, "7"), pool.submit(int)
        future.add_done_callback(lambda f: seen.append(("a", f.result())))
        future.add_done_callback(lambda f: 1 / 0)
        future.add_done_callback(lambda f: seen.append(("b", f.result())))
        cancelled.add_done_callback(lambda f: seen.append(f.cancelled()))
        cancelled.cancel()
    future.add_done_callback(lambda f: seen.append("late"))
    assert seen == [True, ("a", 7), ("b", 7), "late"]
    assert "exception calling callback" in caplog.text


def test_a_future_made_by_hand(kind):
    make = cf.Future if kind is cf.ThreadPoolExecutor else fastpool.Future
    done, failed, cancelled = make(), make(), make()
    assert done.set_running_or_notify_cancel()
    with pytest.raises(RuntimeError):
        done.set_running_or_notify_cancel()
    done.set_result(5)
    failed.set_exception(KeyError())
    cancelled.cancel()
    assert not cancelled.set_running_or_notify_cancel()
    assert cf.wait([done, failed, cancelled], 0).not_done == set()
    assert (done.result(), done._result, type(failed._exception)) == (5, 5, KeyError)
    for future in (done, cancelled):
        with pytest.raises(cf.InvalidStateError):
            future.set_result(6)


@pytest.mark.parametrize("cycle", ["attribute", "result", "exception"])
def test_a_future_in_a_cycle_is_collected(kind, cycle):
    box = []
    with kind(1) as pool, occupied(pool):
        task = {
            "attribute": int,
            "result": lambda box=box: box,
            "exception": lambda box=box: fail(KeyError(box)),
        }
        future = pool.submit(task.pop(cycle))
        box.append(future)
        if cycle == "attribute":
            future.me = future
    future.exception()
    ref = weakref.ref(future)
    del future, box, task
    gc.collect()
    assert ref() is None


def test_map(kind):
    with kind(3) as pool:
        assert list(pool.map(pow, range(5000), [2] * 4000)) == [n * n for n in range(4000)]
        assert list(pool.map(len, [(1, 2), ()], chunksize=7)) == [2, 0]
        assert list(pool.map(str, iter(range(3000)))) == list(map(str, range(3000)))
        assert list(pool.map(int)) == list(pool.map(int, [])) == []
        with pytest.raises(TypeError):
            pool.map(int, 5)


def test_map_failure_ends_the_iterator(kind):
    with kind(2) as pool:
        results = pool.map(int, ["1", "x", "3"])
        assert next(results) == 1
        with pytest.raises(ValueError):
            next(results)
        assert list(results) == []


def test_map_turns_stop_iteration_into_runtime_error(kind):
    with kind(1) as pool, pytest.raises(RuntimeError) as caught:
        list(pool.map(fail, [StopIteration()]))
    assert isinstance(caught.value.__cause__, StopIteration)


@pytest.mark.parametrize("ending", ["close", "drop", "throw"])
@pytest.mark.parametrize("started", [False, True])
def test_ending_a_map_cancels_the_rest_only_once_started(kind, started, ending):
    ran, arrived, gate = [], threading.Event(), threading.Event()

    def task(index):
        if index == 1:
            arrived.set()
            gate.wait(PATIENCE)
        ran.append(index)

    with kind(1) as pool:
        results = pool.map(task, range(5))
        arrived.wait(PATIENCE)
        if started:
            results.send(None)
        if ending == "close":
            results.close()
        elif ending == "throw":
            with pytest.raises(KeyError):
                results.throw(KeyError())
        del results
        gate.set()
    assert ran == ([0, 1] if started else [0, 1, 2, 3, 4])


def test_map_runs_while_its_input_is_read(kind):
    ran = threading.Event()

    def source():
        yield ran
        assert ran.wait(PATIENCE)
        raise KeyError

    with kind(1) as pool, pytest.raises(KeyError):
        pool.map(threading.Event.set, source())


def test_map_cancelled_by_shutdown(kind):
    pool = kind(1)
    with occupied(pool):
        results = pool.map(abs, range(3))
        pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(cf.CancelledError):
        next(results)


def test_map_buffersize_reads_as_far_ahead_as_the_standard(kind):
    if kind is cf.ThreadPoolExecutor and sys.version_info < (3, 14):
        pytest.skip("the standard pool has buffersize from Python 3.14")
    source = iter(range(100))
    with kind(2) as pool:
        results = pool.map(str, source, buffersize=4)
        assert (next(results), next(source)) == ("0", 5)
        for size, error in [(0, ValueError), (1.5, TypeError)]:
            with pytest.raises(error, match="buffersize"):
                pool.map(str, [], buffersize=size)


def test_after_shutdown(kind):
    with kind(1) as pool:
        pass
    assert pool._shutdown
    for call in (lambda: pool.submit(int), lambda: pool.map(int, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            call()


def test_a_worker_cannot_wait_for_its_own_end(kind):
    with kind(1) as pool, occupied(pool):
        future = pool.submit(pool.shutdown)
    assert isinstance(future.exception(), RuntimeError)


def test_a_failed_initializer_breaks_the_pool(kind, caplog):
    gate = threading.Event()
    with kind(1, initializer=lambda: gate.wait(PATIENCE) / 0) as pool:
        future, results = pool.submit(int), pool.map(int, [1])
        gate.set()
        for call in (future.result, lambda: next(results), lambda: pool.submit(int)):
            with pytest.raises(BrokenThreadPool):
                call()
        assert pool._broken
    assert "ZeroDivisionError" in caplog.text


def test_tasks_see_what_the_initializer_set(kind):
    local, variable = threading.local(), contextvars.ContextVar("variable")

    def initialize(value):
        local.value = value
        variable.set(value)

    with kind(3, "named", initialize, (7,)) as pool:
        assert set(pool.map(lambda _: (local.value, variable.get()), range(50))) == {(7, 7)}
        assert pool.submit(lambda: threading.current_thread().name).result().startswith("named_")
        assert pool._thread_name_prefix == "named"


def test_settrace_sees_tasks(kind):
    def task():
        pass

    seen, before = [], threading.gettrace()
    threading.settrace(lambda frame, event, arg: seen.append(frame.f_code))
    try:
        with kind(1) as pool:
            pool.submit(task)
    finally:
        threading.settrace(before)
    assert task.__code__ in seen


def test_the_private_attributes_that_programs_use(kind):
    with kind(2.0) as pool, occupied(pool, 2):
        pool.submit(int)
        assert (pool._max_workers, len(pool._threads), pool._work_queue.qsize()) == (2, 2, 1)
        assert not (pool._work_queue.empty() or pool._shutdown or pool._broken)
        pool._max_workers = 3
        pool._thread_name_prefix = "renamed"
        assert pool.submit(threading.current_thread).result(PATIENCE).name == "renamed_2"
        pool._shutdown = True
        with pytest.raises(RuntimeError):
            pool.submit(int)


def test_a_subclass_sees_every_submit_and_may_bound_the_queue(kind):
    class Counting(kind):
        def __init__(self):
            super().__init__(2)
            self._work_queue = queue.Queue(maxsize=50)
            self.count = 0

        def submit(self, fn, /, *args, **kwargs):
            self.count += 1
            return super().submit(fn, *args, **kwargs)

    with Counting() as pool:
        assert list(pool.map(abs, range(-200, 0))) == list(range(200, 0, -1))
    assert pool.count == 200


def test_a_dropped_pool_finishes_its_tasks_and_ends_its_threads(kind):
    pool, gate = kind(2), threading.Event()
    futures = [pool.submit(gate.wait, PATIENCE) for _ in range(6)]
    threads = list(pool._threads)
    del pool
    gate.set()
    assert [future.result(PATIENCE) for future in futures] == [True] * 6
    until(lambda: not any(thread.is_alive() for thread in threads))


@needs_gil
def test_a_dropped_future_frees_everything_without_the_collector(kind):
    gc.disable()
    try:
        with kind(1) as pool:
            task, argument = (lambda _: Thing()), Thing()
            future = pool.submit(task, argument)
            refs = [weakref.ref(thing) for thing in (task, argument, future.result(), future)]
            del task, argument, future
            until(lambda: not any(ref() for ref in refs))
    finally:
        gc.enable()


@pytest.mark.parametrize("when", [cf.FIRST_COMPLETED, cf.FIRST_EXCEPTION, cf.ALL_COMPLETED])
def test_wait_over_both_kinds_of_future(kind, when):
    gate = threading.Event()
    with kind(2) as pool, cf.ThreadPoolExecutor(1) as other:
        slow = other.submit(gate.wait, PATIENCE)
        failing = pool.submit(lambda: until(lambda: slow._waiters) and 1 / 0)
        if when == cf.ALL_COMPLETED:
            failing.add_done_callback(lambda _: gate.set())
        done, _ = cf.wait([slow, failing], PATIENCE, when)
        gate.set()
    assert done == ({slow, failing} if when == cf.ALL_COMPLETED else {failing})
    assert isinstance(failing.exception(), ZeroDivisionError)


def test_as_completed_never_misses_or_repeats_a_racing_future(kind):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with kind(3) as pool:
            for _ in range(400):
                futures = [pool.submit(abs, n) for n in range(6)]
                assert sorted(f.result() for f in cf.as_completed(futures, PATIENCE)) == list(
                    range(6)
                )
    finally:
        sys.setswitchinterval(before)


def test_tqdm_over_as_completed(kind):
    tqdm = pytest.importorskip("tqdm").tqdm
    tqdm.monitor_interval = 0
    with kind(2) as pool:
        futures = [pool.submit(abs, n) for n in range(30)]
        bar = tqdm(cf.as_completed(futures), total=30, file=(shown := io.StringIO()))
        assert sum(future.result() for future in bar) == sum(range(30))
    assert "30/30" in shown.getvalue()


@pytest.mark.parametrize("library", ["asyncio", "winloop" if WINDOWS else "uvloop"])
def test_as_an_event_loops_executor(kind, library):
    def name():
        return threading.current_thread().name[:4]

    async def main():
        loop, pool = asyncio.get_running_loop(), kind(2, "mine")
        loop.set_default_executor(pool)
        with pytest.raises(KeyError):
            await asyncio.to_thread(fail, KeyError())
        return [
            await loop.run_in_executor(None, name),
            await loop.run_in_executor(pool, name),
            await asyncio.to_thread(name),
            await asyncio.wrap_future(pool.submit(name)),
        ]

    with asyncio.Runner(loop_factory=pytest.importorskip(library).new_event_loop) as runner:
        assert runner.run(main()) == ["mine"] * 4
