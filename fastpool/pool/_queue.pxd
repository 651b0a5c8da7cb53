cimport cython
from cpython.object cimport PyObject

from fastpool._os cimport fp_link, fp_list_empty, fp_mutex, fp_time
from fastpool._wait cimport Waiter


# Where a task is. Whichever list it is in holds a reference to it.
cdef enum:
    NOWHERE
    QUEUED  # in `ready` or `due`
    HELD  # a timer that is not yet due
    IN_LOBBY  # waiting for room in a full queue
    DOOMED  # taken out, and about to be discarded

# How an item ended, as an index into Queue.tally.
cdef enum:
    COMPLETED
    FAILED
    CANCELLED
    UNCOUNTED

cdef class Worker


cdef class Task:
    # Guarded by the queue's lock.
    cdef fp_link link
    cdef fp_time due
    cdef short unclaimed  # items that no worker has taken
    cdef char place
    cdef char uncounted  # left out of the tally

    cdef Py_ssize_t claim(self) noexcept
    cdef int execute(self, Worker worker, Py_ssize_t index) except -1
    cdef int discard(self, error) except -1
    cdef int orphan(self, error) except -1


@cython.final
cdef class Queue:
    cdef fp_mutex lock
    cdef fp_link ready, due, held, lobby, doomed  # tasks
    cdef fp_link idle, room, quiet  # waiters: workers, submitters, and join or shutdown
    cdef fp_link roster  # workers, from their reservation until they retire
    cdef Py_ssize_t max_workers, max_pending
    cdef Py_ssize_t pending, running, held_count, lobby_count
    cdef Py_ssize_t tally[4]
    cdef Py_ssize_t workers  # on the roster; the next four count some of them
    cdef Py_ssize_t unready  # starting, or in the initializer
    cdef Py_ssize_t parked
    cdef Py_ssize_t busy
    cdef Py_ssize_t blocked  # in an untimed wait on this pool
    cdef Py_ssize_t threads  # workers, and retired ones still in the finalizer
    cdef Py_ssize_t launching  # calls of Thread.start in progress
    cdef bint called  # a parked worker has been woken, and has yet to arrive
    cdef bint closed
    cdef bint refused  # the last thread failed to start

    cdef void reset(self) noexcept
    # These need the lock. Waiters that they put in `woken` are for `unlock`.
    cdef void unlock(self, fp_link *woken) noexcept
    cdef void add(self, Task task, int count, bint first, fp_link *woken) noexcept
    cdef void add_due(self, Task task, fp_link *woken) noexcept
    cdef void set_aside(self, Task task, int place) noexcept
    cdef void promote(self, fp_time now, fp_link *woken) noexcept
    cdef int withdraw(self, Task task, int fate, fp_link *woken) noexcept
    cdef Py_ssize_t doom(self, fp_link *tasks, int fate, fp_link *woken) noexcept
    cdef bint is_last(self, Task task) noexcept
    cdef bint is_short_handed(self) noexcept
    cdef Py_ssize_t take(self, Task task, Worker worker, fp_link *woken) noexcept
    cdef void finish(self, Worker worker, int fate, bint idle, fp_link *woken) noexcept
    cdef void enrol(self, Worker worker) noexcept
    cdef void retire(self, Worker worker, fp_link *woken) noexcept
    cdef void settle(self, fp_link *woken) noexcept
    cdef void rescue(self, fp_link *woken) noexcept
    # This needs the lock, and returns without it.
    cdef int wait_for(self, Waiter waiter, Task target, fp_link *waiters,
                      fp_time deadline) except -1
    # These take it.
    cdef Task pop_doomed(self)
    cdef int discard_doomed(self, Py_ssize_t count, error) except -1
    cdef int serve(self, Worker worker, fp_time idle_time) except -1


@cython.final
cdef class Worker:
    cdef Queue queue
    cdef object on_error
    cdef object context  # as the initializer left it

    # Guarded by the queue's lock.
    cdef fp_link link
    cdef bint enrolled, entered, ready, busy
    cdef unsigned long launcher  # the thread that is inside Thread.start for it, or 0
    cdef PyObject *current  # borrowed, like the next two
    cdef PyObject *waiter  # while blocked
    cdef PyObject *target

    # Its own thread's.
    cdef list suspended  # tasks that wait beneath the current one
    cdef int stride, countdown
    cdef fp_time last_courtesy

    cdef int be_fair(self) except -1


cdef PyObject *worker_at(fp_link *link) noexcept


cdef inline bint step_within(Queue queue, Task task, Worker worker, int fate) noexcept:
    # The lock is held. Does `finish` and `take` in one step, if the task's next item is next in the
    # queue and nobody needs to hear of it.
    if (
        queue.ready.next != &task.link or task.unclaimed < 2 or not fp_list_empty(&queue.due)
        or queue.pending >= queue.max_pending or not fp_list_empty(&queue.room)
        or worker.suspended or not worker.enrolled
    ):
        return False
    queue.tally[fate] += 1
    queue.pending -= 1
    task.unclaimed -= 1
    return True
