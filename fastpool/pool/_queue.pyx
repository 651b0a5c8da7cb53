"""A pool's shared state: its tasks, its workers, and who must wake whom.

One lock guards all of it, and the state of the pool's futures too. No Python code runs under that
lock, so finalizers and signal handlers may call the pool. The queue refers to nothing of the user's
but tasks, so a finished future can keep it without the collector's knowledge.

Two rules keep work moving. Submitters start threads until there is a free worker for each queued
item, or no more are allowed. And while anything is queued, either no worker is parked, or one is on
its way to the queue and will wake the next.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF

from fastpool._os cimport (
    FP_HAS_GIL, FP_MICROSECOND, FP_NEVER, fp_earlier, fp_link_after, fp_link_init, fp_list_append,
    fp_list_empty, fp_list_pop, fp_mutex_init, fp_now, fp_unlink, py_lock, py_unlock,
)
from fastpool._wait cimport release_waiters, wake


cdef extern from "Python.h":
    object PyContext_Copy(object)
    int PyContext_Enter(object) except -1
    int PyContext_Exit(object) except -1

# Only interpreted code notices that another thread wants the GIL. Releasing it unasked would not
# do: each release restarts the waiter's timeout, and we would win it straight back.
cdef object courtesy = eval("lambda: None", {})


cdef class Task:
    """A node of the queue, with one item of work or several."""

    cdef Py_ssize_t claim(self) noexcept:
        # The lock is held. Returns the index of the item that a worker takes.
        return 0

    cdef int execute(self, Worker worker, Py_ssize_t index) except -1:
        # Runs the item, and calls Queue.finish for it.
        raise NotImplementedError

    cdef int discard(self, error) except -1:
        # The unclaimed items will never run: they fail with `error`, or with None are cancelled.
        return 0

    cdef int orphan(self, error) except -1:
        # In a forked child: whatever is unfinished belongs to the parent.
        return 0


@cython.final
cdef class Worker:
    """One thread's place in a pool."""

    def __cinit__(self):
        fp_link_init(&self.link)
        self.suspended = []
        self.stride = self.countdown = 1

    cdef int be_fair(self) except -1:
        # Called between items. Offers the GIL every 16, or after each one while they are slow.
        self.countdown -= 1
        if self.countdown > 0 or not FP_HAS_GIL:
            return 0
        cdef fp_time now = fp_now()
        cdef bint quick = now - self.last_courtesy < 200 * FP_MICROSECOND
        self.stride = self.countdown = min(2 * self.stride, 16) if quick else 1
        self.last_courtesy = now
        courtesy()
        return 0


cdef Task sample_task = Task()
cdef Worker sample_worker = Worker()
cdef Py_ssize_t TASK_OFFSET = <char *>&sample_task.link - <char *><PyObject *>sample_task
cdef Py_ssize_t WORKER_OFFSET = <char *>&sample_worker.link - <char *><PyObject *>sample_worker


cdef inline PyObject *task_at(fp_link *link) noexcept:
    return <PyObject *>(<char *>link - TASK_OFFSET)


cdef PyObject *worker_at(fp_link *link) noexcept:
    return <PyObject *>(<char *>link - WORKER_OFFSET)


cdef inline void call_worker(Queue self, fp_link *woken) noexcept:
    # Idle workers are a stack, so the warmest is reused and the rest can time out.
    if self.pending and self.parked and not self.called:
        if self.workers == self.unready + self.parked + self.busy:
            release_waiters(&self.idle, woken, 1)
            self.called = True


cdef inline void admit(Queue self, fp_link *woken) noexcept:
    cdef PyObject *task
    while self.lobby_count and self.pending < self.max_pending:
        task = task_at(fp_list_pop(&self.lobby))
        self.lobby_count -= 1
        self.pending += 1
        (<Task>task).place = QUEUED
        fp_list_append(&self.ready, &(<Task>task).link)
    if self.pending < self.max_pending and not fp_list_empty(&self.room):
        release_waiters(&self.room, woken, self.max_pending - self.pending)


cdef inline void stand_down(Queue self, Worker worker, fp_link *woken) noexcept:
    if worker.busy:
        worker.busy = False
        self.busy -= 1
        if not self.busy and not self.pending:
            release_waiters(&self.quiet, woken, -1)


@cython.final
cdef class Queue:
    def __cinit__(self):
        fp_link_init(&self.ready)
        fp_link_init(&self.due)
        fp_link_init(&self.held)
        fp_link_init(&self.lobby)
        fp_link_init(&self.doomed)
        self.reset()

    cdef void reset(self) noexcept:
        # Forgets every thread, as a forked child must.
        fp_mutex_init(&self.lock)
        fp_link_init(&self.idle)
        fp_link_init(&self.room)
        fp_link_init(&self.quiet)
        fp_link_init(&self.roster)
        self.workers = self.unready = self.parked = self.busy = self.blocked = 0
        self.threads = self.launching = self.running = 0
        self.called = False

    cdef void unlock(self, fp_link *woken) noexcept:
        py_unlock(&self.lock)
        if not fp_list_empty(woken):
            wake(woken)

    cdef void add(self, Task task, int count, bint first, fp_link *woken) noexcept:
        if task.place == NOWHERE:
            Py_INCREF(task)
            task.place = QUEUED
            fp_link_after(&self.ready if first else self.ready.prev, &task.link)
        task.unclaimed += count
        self.pending += count
        call_worker(self, woken)
        if self.blocked:
            self.rescue(woken)

    cdef void add_due(self, Task task, fp_link *woken) noexcept:
        # Moves a held timer ahead of the queue, behind the timers that were due before it.
        fp_unlink(&task.link)
        cdef fp_link *place = self.due.prev
        while place != &self.due and (<Task>task_at(place)).due > task.due:
            place = place.prev
        fp_link_after(place, &task.link)
        task.place = QUEUED
        self.held_count -= 1
        self.pending += 1
        self.settle(woken)

    cdef void set_aside(self, Task task, int place) noexcept:
        Py_INCREF(task)
        task.place = place
        task.unclaimed = 1
        fp_list_append(&self.held if place == HELD else &self.lobby, &task.link)
        self.held_count += place == HELD
        self.lobby_count += place == IN_LOBBY

    cdef void promote(self, fp_time now, fp_link *woken) noexcept:
        # For callers that cannot wait for the timer thread to notice.
        cdef fp_link *link = self.held.next
        while link != &self.held:
            link = link.next
            if (<Task>task_at(link.prev)).due <= now:
                self.add_due(<Task>task_at(link.prev), woken)

    cdef int withdraw(self, Task task, int fate, fp_link *woken) noexcept:
        # Returns how many items it took out. The caller holds a reference to the task.
        cdef int count = task.unclaimed
        if task.place == NOWHERE or task.place == DOOMED:
            return 0
        forget(self, task, fate)
        task.place = NOWHERE
        Py_DECREF(task)
        self.settle(woken)
        return count

    cdef Py_ssize_t doom(self, fp_link *tasks, int fate, fp_link *woken) noexcept:
        # Takes a whole list out at once, and returns the count to pass to discard_doomed.
        cdef Py_ssize_t count = 0
        cdef PyObject *task
        while not fp_list_empty(tasks):
            task = task_at(tasks.next)
            forget(self, <Task>task, fate)
            (<Task>task).place = DOOMED
            fp_list_append(&self.doomed, &(<Task>task).link)
            count += 1
        self.settle(woken)
        return count

    cdef Task pop_doomed(self):
        cdef Task task = None
        py_lock(&self.lock)
        if not fp_list_empty(&self.doomed):
            task = <Task>task_at(fp_list_pop(&self.doomed))
            task.place = NOWHERE
            Py_DECREF(task)
        py_unlock(&self.lock)
        return task

    cdef int discard_doomed(self, Py_ssize_t count, error) except -1:
        cdef Task task
        interruption = None
        for _ in range(count):
            task = self.pop_doomed()  # None only if a callback forked, and this is the child
            try:
                if task is not None:
                    task.discard(error)
            except BaseException as caught:  # Ctrl-C in a callback must not strand the others
                interruption = caught
        if interruption is not None:
            raise interruption
        return 0

    cdef bint is_last(self, Task task) noexcept:
        return self.ready.prev == &task.link

    cdef bint is_short_handed(self) noexcept:
        return (
            self.workers < self.max_workers
            and self.pending + self.lobby_count > self.workers - self.busy
        )

    cdef Py_ssize_t take(self, Task task, Worker worker, fp_link *woken) noexcept:
        # Claims one item of a queued task, to which the caller holds a reference.
        self.pending -= 1
        self.running += 1
        self.busy += not worker.busy
        worker.busy = True
        worker.current = <PyObject *>task
        task.unclaimed -= 1
        if not task.unclaimed:
            fp_unlink(&task.link)
            task.place = NOWHERE
            Py_DECREF(task)
        admit(self, woken)
        call_worker(self, woken)
        return task.claim()

    cdef void finish(self, Worker worker, int fate, bint idle, fp_link *woken) noexcept:
        # With `idle`, the worker promises to run nothing of the user's before it next looks at the
        # queue. Whoever sees this result and submits again then reuses it, and starts no thread.
        self.running -= 1
        self.tally[fate] += 1
        worker.current = NULL
        if idle and not worker.suspended:
            stand_down(self, worker, woken)

    cdef void enrol(self, Worker worker) noexcept:
        Py_INCREF(worker)
        fp_list_append(&self.roster, &worker.link)
        worker.enrolled = True
        self.workers += 1
        self.threads += 1
        self.unready += not worker.ready
        self.busy += worker.busy

    cdef void retire(self, Worker worker, fp_link *woken) noexcept:
        # The caller holds a reference to the worker, and sees to `threads`.
        if not worker.enrolled:
            return
        stand_down(self, worker, woken)
        worker.enrolled = False
        fp_unlink(&worker.link)
        Py_DECREF(worker)
        self.workers -= 1
        self.unready -= not worker.ready
        self.settle(woken)

    cdef void settle(self, fp_link *woken) noexcept:
        # After any unusual change: wakes everyone whose condition may now hold.
        admit(self, woken)
        call_worker(self, woken)
        self.rescue(woken)
        if self.closed:
            release_waiters(&self.idle, woken, -1)
            release_waiters(&self.room, woken, -1)
        if not self.pending and not self.busy:
            release_waiters(&self.quiet, woken, -1)

    cdef void rescue(self, fp_link *woken) noexcept:
        # If the pool is stuck, wakes a worker whose own target is queued. It will find itself the
        # last to block, and run it.
        if not is_stuck(self):
            return
        cdef fp_link *link = self.roster.next
        cdef PyObject *worker
        while link != &self.roster:
            worker = worker_at(link)
            if wants_queued_task(<Worker>worker):
                (<Waiter>(<Worker>worker).waiter).release(woken)
                return
            link = link.next

    cdef int wait_for(self, Waiter waiter, Task target, fp_link *waiters,
                      fp_time deadline) except -1:
        # Like Waiter.wait. `target` is the task that would end the wait, or None.
        cdef Worker worker = <Worker>waiter.thread.worker
        cdef fp_link woken
        # Neither an initializer nor a finalizer may run tasks.
        cdef bint ours = worker is not None and worker.queue is self
        if deadline < FP_NEVER or not ours or not worker.ready or not worker.enrolled:
            return waiter.wait(waiters, &self.lock, deadline)

        fp_link_init(&woken)
        worker.waiter = <PyObject *>waiter
        worker.target = <PyObject *>target
        waiter.listed = True  # as it is about to be
        self.blocked += 1
        if wants_queued_task(worker) and is_stuck(self):
            self.blocked -= 1
            worker.waiter = NULL
            run_nested(self, worker, target)
            return 1
        self.rescue(&woken)
        wake(&woken)  # under the lock, for once: the wait below must begin before it is released
        try:
            return waiter.wait(waiters, &self.lock, deadline)
        finally:
            py_lock(&self.lock)
            self.blocked -= 1
            worker.waiter = NULL
            py_unlock(&self.lock)

    cdef int serve(self, Worker worker, fp_time idle_time) except -1:
        # A worker's life between its initializer and its finalizer. It keeps the GIL while there is
        # work. Returns with the worker retired.
        cdef Task task
        cdef Waiter waiter = None
        cdef Py_ssize_t index
        cdef fp_time deadline = 0
        cdef bint in_time = True, was_parked = False
        cdef fp_link woken
        fp_link_init(&woken)

        py_lock(&self.lock)
        self.unready -= 1
        worker.ready = True
        while True:
            if was_parked:
                self.parked -= 1
                self.called = was_parked = False
            if self.pending and worker.enrolled:
                task = <Task>task_at(self.ready.next if fp_list_empty(&self.due) else self.due.next)
                index = self.take(task, worker, &woken)
                self.unlock(&woken)
                try:
                    task.execute(worker, index)
                finally:
                    worker.current = NULL
                task = None
                worker.be_fair()
                deadline = 0
                in_time = True
            elif self.closed or not in_time or not worker.enrolled:
                self.retire(worker, &woken)
                self.unlock(&woken)
                return 0
            elif waiter is None or worker.busy:
                stand_down(self, worker, &woken)
                self.unlock(&woken)
                waiter = Waiter.__new__(Waiter)
            else:
                deadline = deadline or fp_earlier(fp_now() + idle_time, FP_NEVER)
                self.parked += 1
                was_parked = True
                # Appending to the first link is inserting at the front.
                in_time = waiter.wait(self.idle.next, &self.lock, deadline)
                waiter = None
            py_lock(&self.lock)


cdef void forget(Queue self, Task task, int fate) noexcept:
    fp_unlink(&task.link)
    if task.place == QUEUED:
        self.pending -= task.unclaimed
    self.held_count -= task.place == HELD
    self.lobby_count -= task.place == IN_LOBBY
    self.tally[UNCOUNTED if task.uncounted else fate] += task.unclaimed
    task.unclaimed = 0


cdef inline bint wants_queued_task(Worker worker) noexcept:
    return worker.target != <PyObject *>None and (<Task>worker.target).place == QUEUED


cdef bint is_stuck(Queue self) noexcept:
    if not self.blocked or self.blocked < self.workers or not self.pending:
        return False
    if self.workers < self.max_workers and not self.refused:
        return False
    cdef fp_link *link = self.roster.next
    cdef PyObject *waiter
    while link != &self.roster:
        waiter = (<Worker>worker_at(link)).waiter
        if waiter == NULL or not (<Waiter>waiter).listed:  # woken, and yet to notice
            return False
        link = link.next
    return True


cdef int run_nested(Queue self, Worker worker, Task task) except -1:
    # Called with the lock held, and returns without it.
    cdef fp_link woken
    fp_link_init(&woken)
    cdef PyObject *outer = worker.current
    cdef Py_ssize_t index = self.take(task, worker, &woken)
    self.unlock(&woken)
    worker.suspended.append(None if outer == NULL else <object>outer)
    # The task must not see the context of the one that waits for it.
    context = PyContext_Copy(worker.context)
    PyContext_Enter(context)
    try:
        task.execute(worker, index)
    finally:
        worker.current = outer
        worker.suspended.pop()
        PyContext_Exit(context)
    return 0
