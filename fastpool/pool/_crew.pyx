"""A pool's threads, and the ways in and out of its queue.

Threads refer to the crew and never to the pool, so that dropping the pool can end them. This is
Cython so that no KeyboardInterrupt can land between two steps of the bookkeeping.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.limits cimport INT_MAX

from fastpool._os cimport FP_NEVER, fp_link, fp_link_init, fp_list_empty, fp_now, py_lock, py_unlock
from fastpool._wait cimport (
    Waiter, deadline_after, duration, release_waiters, this_thread, unblock_threading,
)
from fastpool.pool._call cimport attempt
from fastpool.pool._future cimport FutureBase, make_future
from fastpool.pool._queue cimport CANCELLED, COMPLETED, FAILED, HELD, IN_LOBBY, UNCOUNTED, worker_at

import contextvars
import itertools
import sys
import threading
from concurrent.futures import _base
from concurrent.futures.thread import BrokenThreadPool

from fastpool._errors import PoolFull

BROKEN = "A thread initializer failed, the thread pool is not usable anymore"


def make_thread(target, name, daemon, *args):
    """A thread with an empty context. Free-threaded Python would give it its starter's."""
    options = {"context": contextvars.Context()} if sys.version_info >= (3, 14) else {}
    return threading.Thread(target=target, name=name, daemon=daemon, args=args, **options)


cdef bint may_block() except -1:
    asyncio = sys.modules.get("asyncio.events")
    return not this_thread().serves_sockets and not (asyncio and asyncio._get_running_loop())


@cython.final
cdef class Crew:
    def __init__(self, max_workers, name_prefix, initializer, initargs, finalizer, max_pending,
                 raise_when_full, idle_timeout, daemon, copy_context, on_error):
        self.queue = Queue()
        self.queue.max_workers = max_workers
        self.queue.max_pending = max_pending
        self.threads = set()
        self.numbers = itertools.count()
        self.name_prefix = name_prefix
        self.initializer = initializer
        self.initargs = initargs
        self.finalizer = finalizer
        self.raise_when_full = raise_when_full
        self.idle_timeout = idle_timeout
        self.daemon = daemon
        self.copy_context = copy_context
        self.on_error = on_error

    @property
    def closed(self):
        return self.queue.closed

    @property
    def max_workers(self):
        return self.queue.max_workers

    @property
    def timers_waiting(self):
        return self.queue.held_count

    def set_limits(self, max_workers=None, max_pending=None):
        cdef Py_ssize_t workers = max_workers or self.queue.max_workers
        cdef Py_ssize_t pending = max_pending or self.queue.max_pending
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&self.queue.lock)
        self.queue.max_workers = workers
        self.queue.max_pending = pending
        self.queue.settle(&woken)
        self.queue.unlock(&woken)

    def counts(self):
        cdef Queue queue = self.queue
        py_lock(&queue.lock)
        cdef Py_ssize_t workers = queue.workers, running = queue.running, pending = queue.pending
        cdef Py_ssize_t completed = queue.tally[<int>COMPLETED], failed = queue.tally[<int>FAILED]
        cdef Py_ssize_t cancelled = queue.tally[<int>CANCELLED]
        py_unlock(&queue.lock)
        return workers, running, pending, completed, failed, cancelled

    # Ways in.

    cdef int push(self, Task task, int how) except -1:
        cdef Queue queue = self.queue
        cdef fp_link woken
        fp_link_init(&woken)
        if self.lock_with_room(how == OR_LOBBY):
            queue.add(task, 1, how == AT_HEAD, &woken)
        else:
            queue.set_aside(task, IN_LOBBY)
        cdef bint staffing = queue.is_short_handed() or queue.launching
        queue.unlock(&woken)
        return self.staff(task) if staffing else 0

    cdef Py_ssize_t lock_with_room(self, bint lobby) except -1:
        # Returns holding the lock, with how many items may be added. That is 0 only with `lobby`.
        cdef Queue queue = self.queue
        cdef Waiter waiter = None
        cdef bint exempt = False
        cdef fp_link woken
        while True:
            py_lock(&queue.lock)
            if queue.closed:
                py_unlock(&queue.lock)
                self.refuse()
            if exempt:
                return INT_MAX
            if queue.pending < queue.max_pending:
                return queue.max_pending - queue.pending
            if lobby and not self.raise_when_full:
                return 0
            if waiter is not None:
                try:
                    waiter.wait(&queue.room, &queue.lock, FP_NEVER)
                except BaseException:
                    fp_link_init(&woken)
                    py_lock(&queue.lock)
                    queue.settle(&woken)  # the room that we were woken for is another's now
                    queue.unlock(&woken)
                    raise
                waiter = None
                continue
            py_unlock(&queue.lock)
            exempt = self.is_own_thread()  # a worker that waited for room could wait for itself
            if not exempt and (self.raise_when_full or not may_block()):
                raise PoolFull(
                    f"the queue is full (max_pending={queue.max_pending})"
                    + ("" if self.raise_when_full else ", and this thread must not block")
                )
            self.take_over(False)
            waiter = Waiter.__new__(Waiter)

    cdef int refuse(self) except -1:
        if self.broken:
            raise BrokenThreadPool(BROKEN)
        if self.exiting:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        raise RuntimeError("cannot schedule new futures after shutdown")

    def hold(self, delay, fn, tuple args, dict kwargs):
        """A future that waits outside the queue until ``release``, or until it is cancelled."""
        cdef FutureBase future = make_future(self.queue)
        future.prepare(fn, args, kwargs, self.copy_context)
        future.due = deadline_after(delay)
        py_lock(&self.queue.lock)
        if self.queue.closed:
            py_unlock(&self.queue.lock)
            self.refuse()
        self.queue.set_aside(future, HELD)
        py_unlock(&self.queue.lock)
        return future

    def release(self, Task task):
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&self.queue.lock)
        if task.place == HELD:
            self.queue.add_due(task, &woken)
        self.queue.unlock(&woken)
        self.staff(None)

    # Threads.

    cdef int staff(self, Task task) except -1:
        # Starts the threads that the queue calls for. If the pool is left with none, all that is
        # queued fails, and the error is raised if that includes `task`, which may be None.
        cdef Queue queue = self.queue
        cdef bint wanted, alone, withdrawn
        cdef fp_link woken
        fp_link_init(&woken)
        self.take_over(False)
        interruption = None
        while True:
            py_lock(&queue.lock)
            wanted = queue.is_short_handed()
            py_unlock(&queue.lock)
            if not wanted:
                break
            try:
                self.launch(Worker())
            except (RuntimeError, MemoryError, OSError) as refusal:
                py_lock(&queue.lock)
                queue.refused = True
                alone = not queue.workers
                withdrawn = alone and task is not None and queue.withdraw(task, UNCOUNTED, &woken)
                queue.settle(&woken)
                queue.unlock(&woken)
                if alone:
                    self.fail_all(refusal)
                if withdrawn:
                    raise
                break
            except BaseException as error:
                # Ctrl-C. Other threads' tasks may be counting on this worker, so try once more.
                if interruption is not None:
                    raise
                interruption = error
        if interruption is not None:
            raise interruption
        return 0

    cdef int launch(self, Worker worker) except -1:
        cdef Queue queue = self.queue
        cdef bint started = False, wanted
        cdef fp_link woken
        fp_link_init(&woken)
        worker.queue = queue
        worker.on_error = self.on_error
        cdef unsigned long me = PyThread_get_thread_ident()

        py_lock(&queue.lock)
        wanted = queue.is_short_handed()
        if wanted:
            queue.enrol(worker)
            queue.launching += 1
            worker.launcher = me
        py_unlock(&queue.lock)
        if not wanted:
            return 0
        try:
            name = f"{self.name_prefix}_{next(self.numbers)}"
            thread = make_thread(self.work, name, self.daemon, worker)
            thread.start()
            started = True
            self.threads.add(thread)  # not earlier: one that has not started cannot be joined
            if not worker.enrolled and not queue.closed:  # it has come and gone already
                self.threads.discard(thread)
        finally:
            py_lock(&queue.lock)
            if worker.launcher:
                end_launch(queue, worker, not started, &woken)
            queue.refused &= not started
            queue.unlock(&woken)
        return 0

    cdef int take_over(self, bint all_launches) except -1:
        # A finalizer or a signal handler may be running inside Thread.start, and a thread that is
        # waited for there would never come. Gives such launches up; staff() replaces them.
        cdef Queue queue = self.queue
        cdef unsigned long me = PyThread_get_thread_ident()
        cdef PyObject *worker
        cdef fp_link woken
        cdef fp_link *link
        fp_link_init(&woken)
        py_lock(&queue.lock)
        link = queue.roster.next
        while queue.launching and link != &queue.roster:
            worker = worker_at(link)
            link = link.next
            if (<Worker>worker).launcher and (all_launches or (<Worker>worker).launcher == me):
                end_launch(queue, <Worker>worker, True, &woken)
        queue.unlock(&woken)
        return 0

    def work(self, Worker worker):
        """The body of a worker's thread."""
        cdef Queue queue = self.queue
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&queue.lock)
        worker.entered = worker.enrolled
        py_unlock(&queue.lock)
        if not worker.entered:
            return
        try:
            this_thread().worker = worker
            self.threads.add(threading.current_thread())
            if self.initialize():
                worker.context = contextvars.copy_context()
                try:
                    queue.serve(worker, duration(self.idle_timeout))
                finally:
                    if self.finalizer is not None:
                        attempt(self.finalizer, (), False, None, None, self.on_error)
        finally:
            worker.context = None
            if not queue.closed:
                self.threads.discard(threading.current_thread())
            py_lock(&queue.lock)
            queue.retire(worker, &woken)
            queue.threads -= worker.entered
            release_waiters(&queue.quiet, &woken, -1)
            queue.unlock(&woken)
            self.staff(None)  # in case an error of our own, such as MemoryError, ended this one

    def initialize(self):
        if self.initializer is None:
            return True
        try:
            self.initializer(*self.initargs)
        except BaseException:
            _base.LOGGER.critical("Exception in initializer:", exc_info=True)
            self.broken = True
            py_lock(&self.queue.lock)
            self.queue.closed = True
            py_unlock(&self.queue.lock)
            self.fail_all(BrokenThreadPool(BROKEN))
            self.close()
            return False
        return True

    cdef bint is_own_thread(self) except -1:
        worker = this_thread().worker
        return worker is not None and (<Worker>worker).queue is self.queue

    # Ways out.

    cdef int fail_all(self, error) except -1:
        cdef Queue queue = self.queue
        cdef Py_ssize_t count
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&queue.lock)
        count = queue.doom(&queue.lobby, FAILED, &woken)
        count += queue.doom(&queue.due, FAILED, &woken)
        count += queue.doom(&queue.ready, FAILED, &woken)
        if queue.closed:
            count += queue.doom(&queue.held, FAILED, &woken)
        queue.unlock(&woken)
        return queue.discard_doomed(count, error)

    def cancel_pending(self):
        cdef Queue queue = self.queue
        cdef Py_ssize_t count, items
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&queue.lock)
        items = queue.tally[<int>CANCELLED]
        count = queue.doom(&queue.due, CANCELLED, &woken)
        count += queue.doom(&queue.ready, CANCELLED, &woken)
        items = queue.tally[<int>CANCELLED] - items
        queue.unlock(&woken)
        queue.discard_doomed(count, None)
        return items

    def close(self, bint cancel=False):
        """Refuses new tasks, and cancels the timers that are not due. Does not wait."""
        cdef Queue queue = self.queue
        cdef Py_ssize_t count = 0
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&queue.lock)
        queue.closed = True
        queue.promote(fp_now(), &woken)
        if cancel:
            count += queue.doom(&queue.lobby, CANCELLED, &woken)
            count += queue.doom(&queue.due, CANCELLED, &woken)
            count += queue.doom(&queue.ready, CANCELLED, &woken)
        count += queue.doom(&queue.held, CANCELLED, &woken)
        queue.unlock(&woken)
        try:
            queue.discard_doomed(count, None)
        finally:
            self.timers.nudge()
            self.staff(None)

    def join(self, timeout):
        if self.is_own_thread():
            raise RuntimeError("cannot join a pool from one of its own workers")
        return self.wait_until_quiet(False, deadline_after(timeout))

    def join_threads(self, timeout):
        """After ``close``. Returns whether they all ended in time."""
        cdef fp_time deadline = deadline_after(timeout)
        if sys.is_finalizing():
            return True
        if self.is_own_thread():
            raise RuntimeError("cannot join current thread")
        if not self.wait_until_quiet(True, deadline):
            return False
        # They have left our code by now, but may still be freeing their thread-local data.
        threads = self.threads.copy()
        threads.add(self.timers.thread)
        for thread in threads - {None, threading.current_thread()}:
            thread.join(0.05)
            while thread.is_alive() and fp_now() < deadline:
                unblock_threading()
                thread.join(0.05)
        return True

    cdef bint wait_until_quiet(self, bint for_threads, fp_time deadline) except -1:
        cdef Queue queue = self.queue
        cdef Waiter waiter
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&queue.lock)
        queue.promote(fp_now(), &woken)
        queue.unlock(&woken)
        self.take_over(for_threads)
        self.staff(None)
        while True:
            waiter = Waiter.__new__(Waiter)
            py_lock(&queue.lock)
            if not queue.pending and not (queue.threads if for_threads else queue.busy):
                py_unlock(&queue.lock)
                return True
            if not waiter.wait(&queue.quiet, &queue.lock, deadline):
                return False

    # For fastpool._lifecycle.

    def begin_exit(self):
        self.exiting = True
        self.close()

    def finish_exit(self):
        if not self.daemon:
            self.join_threads(None)

    def after_fork(self):
        cdef Queue queue = self.queue
        cdef Worker worker
        cdef Task task
        cdef list orphans = []
        cdef fp_link woken
        cdef fp_link *link = queue.roster.next
        fp_link_init(&woken)
        survivor = this_thread().worker
        while link != &queue.roster:
            worker = <Worker>worker_at(link)
            link = link.next
            worker.enrolled = worker.entered = worker.busy = False
            worker.launcher = 0
            if worker is not survivor:
                orphans += worker.suspended
                orphans.append(None if worker.current == NULL else <object>worker.current)
        queue.reset()
        # A worker that forked finishes its task in the child, as no part of the pool, and ends.
        if self.is_own_thread():
            this_thread().worker = None
            queue.running = 1 + len((<Worker>survivor).suspended)
        self.threads.clear()
        self.timers.after_fork()

        queue.doom(&queue.lobby, FAILED, &woken)
        queue.doom(&queue.held, FAILED, &woken)
        queue.doom(&queue.due, FAILED, &woken)
        queue.doom(&queue.ready, FAILED, &woken)
        while not fp_list_empty(&queue.doomed):
            orphans.append(queue.pop_doomed())
        error = RuntimeError("the process forked before this task ended; it runs in the parent")
        for task in orphans:
            if task is not None:
                task.orphan(error)


cdef void end_launch(Queue queue, Worker worker, bint give_up, fp_link *woken) noexcept:
    # The lock is held, and the launching thread holds a reference to the worker.
    worker.launcher = 0
    queue.launching -= 1
    if give_up and not worker.entered:
        queue.threads -= 1
        queue.retire(worker, woken)
