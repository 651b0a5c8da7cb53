"""map and map_unordered, with no future per item.

Input goes into chunks, which are nodes of the queue. Workers claim one item at a time, so a slow
item holds back no other, and an ordered map's result replaces its argument in the chunk. A chunk
grows only while it is last in the queue, which keeps map items and other tasks first in, first out.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM

from fastpool._os cimport (
    FP_HAS_GIL, fp_allocate_zeroed, fp_free, fp_link, fp_link_init, fp_list_empty, fp_mutex,
    fp_mutex_init, fp_time, py_lock, py_unlock,
)
from fastpool._wait cimport Waiter, deadline_after, release_waiters, wake
from fastpool.pool._call cimport Failure, attempt, fate_of, make_failure
from fastpool.pool._crew cimport Crew
from fastpool.pool._queue cimport CANCELLED, NOWHERE, QUEUED, Queue, Task, Worker, step_within

from collections import deque
from concurrent.futures import CancelledError
from contextvars import copy_context
from itertools import islice
from sys import maxsize


cdef extern from "Python.h":
    """
    /* One thread at a time has the right to a slot, and the list is never resized. */
    static inline PyObject *fp_swap_item(PyObject *list, Py_ssize_t index, PyObject *item) {
        PyObject *old = PyList_GET_ITEM(list, index);
        PyList_SET_ITEM(list, index, Py_NewRef(item));
        return old;
    }

    static inline PyObject *fp_call_one(PyObject *fn, PyObject *argument) {
        PyObject *stack[2] = {NULL, argument};
        size_t count = 1 | PY_VECTORCALL_ARGUMENTS_OFFSET;
        if (PyFunction_Check(fn))
            return ((PyFunctionObject *)fn)->vectorcall(fn, stack + 1, count, NULL);
        return PyObject_Vectorcall(fn, stack + 1, count, NULL);
    }
    """
    object fp_swap_item(object items, Py_ssize_t index, object item)
    object fp_call_one(object fn, object argument)
    bint PyFunction_Check(object)

cdef enum:
    MAX_CHUNK = 1024


@cython.final
cdef class Job:
    """What the chunks of one map share with its reader."""

    cdef Queue queue
    cdef object fn
    cdef bint single  # items are arguments, not tuples of them
    cdef bint with_context  # items are pairs of that and a context
    cdef bint plain  # single, and with no context
    cdef object outcomes  # a deque, in order of completion; None for an ordered map

    # Guarded by the queue's lock.
    cdef fp_link reader
    cdef Py_ssize_t completed, dropped
    cdef object error  # why items were dropped, if they were not cancelled
    cdef bint orphaned


@cython.final
cdef class Chunk(Task):
    cdef Job job
    cdef list slots
    # Guarded by the queue's lock. Slots below `claimed` were taken by workers.
    cdef char *done
    cdef Py_ssize_t filled, claimed
    cdef bint discarded

    def __dealloc__(self):
        fp_free(self.done)

    cdef inline object swap(self, Py_ssize_t index, value):
        return fp_swap_item(self.slots, index, value)

    cdef Py_ssize_t claim(self) noexcept:
        self.claimed += 1
        return self.claimed - 1

    cdef inline int run_item(self, Job job, Worker worker, Py_ssize_t index) except -1:
        item = fp_swap_item(self.slots, index, None)
        if job.plain:
            try:
                outcome = fp_call_one(job.fn, item)
            except BaseException as error:
                outcome = make_failure(error, worker.on_error, False)
        else:
            item, context = <tuple>item if job.with_context else (item, None)
            outcome = attempt(job.fn, item, job.single, None, context, worker.on_error)
        if job.outcomes is None:
            fp_swap_item(self.slots, index, outcome)
        else:
            job.outcomes.append(outcome)
        return fate_of(outcome)

    cdef int execute(self, Worker worker, Py_ssize_t index) except -1:
        # Goes on with this chunk for as long as it is next in the queue.
        cdef Job job = self.job
        cdef Queue queue = job.queue
        cdef int fate
        cdef bint more = True, interpreted = PyFunction_Check(job.fn)
        cdef fp_link woken
        fp_link_init(&woken)
        while more:
            fate = self.run_item(job, worker, index)
            py_lock(&queue.lock)
            self.done[index] = True
            job.completed += 1
            if not fp_list_empty(&job.reader):
                release_waiters(&job.reader, &woken, -1)
            if step_within(queue, self, worker, fate):
                index = self.claimed
                self.claimed += 1
            else:
                queue.finish(worker, fate, False, &woken)
                more = False
            py_unlock(&queue.lock)
            if not fp_list_empty(&woken):
                wake(&woken)
            if not interpreted:
                worker.be_fair()
        return 0

    cdef int discard(self, error) except -1:
        cdef Job job = self.job
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&job.queue.lock)
        cdef Py_ssize_t start = self.claimed, stop = self.claimed if self.discarded else self.filled
        self.discarded = True
        job.dropped += stop - start
        if job.error is None:
            job.error = error
        release_waiters(&job.reader, &woken, -1)
        job.queue.unlock(&woken)
        for index in range(start, stop):
            self.swap(index, None)
        return 0

    cdef int orphan(self, error) except -1:
        fp_link_init(&self.job.reader)
        self.job.error = error
        self.job.orphaned = True
        return 0


@cython.final
cdef class Map:
    """The reader's side: it feeds chunks to the pool, and takes outcomes from them."""

    cdef Crew crew
    cdef Job job
    cdef object source  # an iterator, or None once it is used up
    cdef object chunks  # a deque of those still needed, from `first` to `last`
    cdef Chunk first, last
    cdef Py_ssize_t position  # the next slot of `first` to read
    cdef Py_ssize_t known_done  # its slots, or an unordered map's outcomes, below this are ready
    cdef Py_ssize_t fed, read
    cdef fp_time deadline
    cdef bint started, executing
    cdef fp_mutex guard  # for `executing`
    cdef object __weakref__

    cdef int add_chunk(self, list slots) except -1:
        cdef Chunk chunk = Chunk.__new__(Chunk)
        chunk.job = self.job
        chunk.slots = slots
        chunk.done = <char *>fp_allocate_zeroed(len(slots))
        if chunk.done == NULL:
            raise MemoryError
        self.chunks.append(chunk)
        self.last = chunk
        if self.first is None:
            self.first = chunk
        return 0

    cdef int publish(self, Chunk chunk, Py_ssize_t count) except -1:
        # Called with the lock held, and returns without it.
        cdef Queue queue = self.job.queue
        cdef fp_link woken
        fp_link_init(&woken)
        chunk.filled += count
        self.fed += count
        queue.add(chunk, <int>count, False, &woken)
        cdef bint staffing = queue.is_short_handed() or queue.launching
        queue.unlock(&woken)
        return self.crew.staff(chunk) if staffing else 0

    cdef int feed(self, item) except -1:
        cdef Queue queue = self.job.queue
        cdef Chunk chunk = self.last
        if self.job.with_context:
            item = (item, copy_context())
        while True:
            self.crew.lock_with_room(False)
            # A chunk that is out of the queue with unclaimed items has been cancelled.
            if chunk is not None and chunk.filled < len(chunk.slots) and (
                queue.is_last(chunk) or (chunk.place == NOWHERE and chunk.claimed == chunk.filled)
            ):
                chunk.swap(chunk.filled, item)
                return self.publish(chunk, 1)
            py_unlock(&queue.lock)
            self.add_chunk([None] * (4 if chunk is None else min(2 * chunk.filled + 1, MAX_CHUNK)))
            chunk = self.last

    cdef int pull(self, Py_ssize_t limit, bint in_bulk) except -1:
        # Reads up to `limit` items. One that may be slow to come is queued before the next is read.
        cdef list items
        while limit > 0:
            if in_bulk:
                items = list(islice(self.source, min(limit, MAX_CHUNK)))
                if not items:
                    break
                self.add_chunk(items)
                self.crew.lock_with_room(False)
                self.publish(self.last, len(items))
                limit -= len(items)
            else:
                item = next(self.source, self)
                if item is self:
                    break
                self.feed(item)
                limit -= 1
            PyErr_CheckSignals()
        else:
            return 0
        self.source = None
        return 0

    cdef int give_up(self) except -1:
        if self.job.error is None:
            raise CancelledError
        raise self.job.error

    cdef int drop_first(self) except -1:
        self.chunks.popleft()
        self.first = self.chunks[0]
        return 0

    cdef object next_in_order(self):
        cdef Queue queue = self.job.queue
        cdef Waiter waiter = None
        cdef Chunk chunk
        while self.position == self.known_done:
            while self.position == self.first.filled:
                self.drop_first()
                self.position = self.known_done = 0
            chunk = self.first
            py_lock(&queue.lock)
            while self.known_done < chunk.claimed and chunk.done[self.known_done]:
                self.known_done += 1
            if self.known_done > self.position:
                py_unlock(&queue.lock)
            elif self.job.orphaned or (chunk.discarded and self.position >= chunk.claimed):
                py_unlock(&queue.lock)
                self.give_up()
            else:
                waiter = self.wait(waiter, chunk)
        return self.next_ready()

    cdef inline object next_ready(self):
        self.position += 1
        return fp_swap_item(self.first.slots, self.position - 1, None)

    cdef object next_completed(self):
        cdef Job job = self.job
        cdef Waiter waiter = None
        cdef bint spent
        while self.read == self.known_done:
            py_lock(&job.queue.lock)
            self.known_done = job.completed
            spent = self.first is not self.last and self.first.place != QUEUED
            if spent or self.known_done > self.read:
                py_unlock(&job.queue.lock)
                while self.first is not self.last and self.first.place != QUEUED:
                    self.drop_first()
            elif job.orphaned or self.read + job.dropped == self.fed:
                py_unlock(&job.queue.lock)
                self.give_up()
            else:
                waiter = self.wait(waiter, self.first)
        return job.outcomes.popleft()

    cdef Waiter wait(self, Waiter waiter, Chunk target):
        # Called with the lock held. With no waiter it makes one, and the caller looks again.
        if waiter is None:
            py_unlock(&self.job.queue.lock)
            return Waiter.__new__(Waiter)
        if not self.job.queue.wait_for(waiter, target, &self.job.reader, self.deadline):
            raise TimeoutError
        return None

    cdef object advance(self):
        if self.read == self.fed:
            raise StopIteration
        try:
            if self.source is not None and self.crew.owner() is not None:
                self.pull(1, False)
            outcome = self.next_in_order() if self.job.outcomes is None else self.next_completed()
            self.read += 1
            if type(outcome) is Failure:
                raise (<Failure>outcome).take()
            return outcome
        except StopIteration as error:  # a task's, which must not pass for the end of the results
            raise RuntimeError("generator raised StopIteration") from error

    cdef int cancel(self) except -1:
        cdef Queue queue = self.job.queue
        cdef list chunks = list(self.chunks)
        cdef Py_ssize_t index
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&queue.lock)
        for index in range(len(chunks)):
            queue.withdraw(<Chunk>PyList_GET_ITEM(chunks, index), CANCELLED, &woken)
        queue.unlock(&woken)
        return 0

    cdef int begin_call(self) except -1:
        py_lock(&self.guard)
        cdef bint executing = self.executing
        self.executing = True
        py_unlock(&self.guard)
        if executing:
            raise ValueError("generator already executing")
        return 0

    cdef inline void end_call(self) noexcept:
        py_lock(&self.guard)
        self.executing = False
        py_unlock(&self.guard)

    cdef int end(self) except -1:
        # Like the standard pool's generator, which cancels nothing unless it has been started.
        if self.started and self.job is not None:
            self.cancel()
        self.read = self.fed
        self.position = self.known_done = 0
        self.job = self.first = self.last = self.chunks = self.source = None
        return 0

    # The generator protocol, written out because a real generator would cost as much as a call.

    def __iter__(self):
        return self

    def __next__(self):
        if FP_HAS_GIL and self.position < self.known_done and self.is_plain_sailing():
            self.read += 1
            return self.next_ready()
        self.begin_call()
        self.started = True
        try:
            return self.advance()
        except BaseException:
            self.end()
            raise
        finally:
            self.end_call()

    cdef inline bint is_plain_sailing(self) noexcept:
        return (
            not self.executing and self.source is None and self.job.outcomes is None
            and type(<object>PyList_GET_ITEM(self.first.slots, self.position)) is not Failure
        )

    def send(self, value):
        return next(self)

    def throw(self, error, *legacy):
        self.close()
        raise error

    def close(self):
        self.begin_call()
        try:
            self.end()
        finally:
            self.end_call()

    def __del__(self):
        self.end()


def start(Crew crew, fn, tuple iterables, timeout, buffersize, bint ordered):
    """Queues the input, or the first ``buffersize`` items of it, and returns the iterator."""
    cdef Job job = Job.__new__(Job)
    job.queue = crew.queue
    job.fn = fn
    job.single = len(iterables) == 1
    job.with_context = crew.copy_context
    job.plain = job.single and not job.with_context
    job.outcomes = None if ordered else deque()
    fp_link_init(&job.reader)

    cdef Map reader = Map.__new__(Map)
    fp_mutex_init(&reader.guard)
    reader.crew = crew
    reader.job = job
    reader.deadline = deadline_after(timeout)
    reader.chunks = deque()
    reader.source = iter(iterables[0]) if job.single else zip(*iterables)
    # Reading these runs none of the user's code, and never blocks.
    in_bulk = {type(iterable) for iterable in iterables} <= {list, tuple, range}
    in_bulk = in_bulk and not crew.copy_context and crew.queue.max_pending == maxsize
    reader.pull(buffersize or maxsize, in_bulk)
    return reader
