"""map and map_unordered, with no future per item.

Input goes into chunks, which are nodes of the queue. Workers claim one item at a time, so a slow
item holds back no other, and an ordered map's result replaces its argument in the chunk. A chunk
grows only while it is last in the queue, which keeps map items and other tasks first in, first out.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF

from fastpool._os cimport (
    fp_allocate_zeroed, fp_free, fp_link, fp_link_init, fp_list_empty, fp_time, py_lock, py_unlock,
)
from fastpool._wait cimport Waiter, deadline_after, release_waiters
from fastpool.pool._call cimport Failure, attempt, fate_of
from fastpool.pool._crew cimport Crew
from fastpool.pool._queue cimport CANCELLED, NOWHERE, QUEUED, Queue, Task, Worker

from collections import deque
from concurrent.futures import CancelledError
from contextvars import copy_context
from itertools import islice
from sys import maxsize


cdef extern from "Python.h":
    void PyList_SET_ITEM(object items, Py_ssize_t index, PyObject *item)

cdef enum:
    MAX_CHUNK = 1024


@cython.final
cdef class Job:
    """What the chunks of one map share with its reader."""

    cdef Queue queue
    cdef object fn
    cdef bint single  # items are arguments, not tuples of them
    cdef bint with_context  # items are pairs of that and a context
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
        # One thread at a time has the right to a slot, and the list is never resized.
        old = <object>PyList_GET_ITEM(self.slots, index)
        Py_INCREF(value)
        PyList_SET_ITEM(self.slots, index, <PyObject *>value)
        Py_DECREF(old)
        return old

    cdef Py_ssize_t claim(self) noexcept:
        self.claimed += 1
        return self.claimed - 1

    cdef int execute(self, Worker worker, Py_ssize_t index) except -1:
        cdef Job job = self.job
        cdef Queue queue = job.queue
        cdef int fate
        cdef bint more = True
        cdef fp_link woken
        fp_link_init(&woken)
        while more:
            item, context = self.swap(index, None), None
            if job.with_context:
                item, context = <tuple>item
            outcome = attempt(job.fn, item, job.single, None, context, worker.on_error)
            fate = fate_of(outcome)
            if job.outcomes is None:
                self.swap(index, outcome)
            else:
                job.outcomes.append(outcome)
            item = context = outcome = None

            py_lock(&queue.lock)
            self.done[index] = True
            job.completed += 1
            if not fp_list_empty(&job.reader):
                release_waiters(&job.reader, &woken, -1)
            more = queue.is_next(self) and worker.enrolled and not worker.suspended
            queue.finish(worker, fate, False, &woken)
            if more:
                index = queue.take(self, worker, &woken)
            queue.unlock(&woken)
            if more:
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

    cdef int add_chunk(self, Py_ssize_t capacity) except -1:
        cdef Chunk chunk = Chunk.__new__(Chunk)
        chunk.job = self.job
        chunk.slots = [None] * capacity
        chunk.done = <char *>fp_allocate_zeroed(capacity)
        if chunk.done == NULL:
            raise MemoryError
        self.chunks.append(chunk)
        self.last = chunk
        if self.first is None:
            self.first = chunk
        return 0

    cdef int feed(self, list items) except -1:
        cdef Queue queue = self.job.queue
        cdef Py_ssize_t start = 0, count, index
        cdef bint staffing
        cdef Chunk chunk
        cdef fp_link woken
        fp_link_init(&woken)
        if self.job.with_context:
            items = [(item, copy_context()) for item in items]
        if self.last is None:
            self.add_chunk(max(len(items), 4))
        while start < len(items):
            chunk = self.last
            count = min(self.crew.lock_with_room(False), len(items) - start)
            count = min(count, len(chunk.slots) - chunk.filled)
            # A chunk that is out of the queue with unclaimed items has been cancelled.
            if not count or not (
                queue.is_last(chunk) or (chunk.place == NOWHERE and chunk.claimed == chunk.filled)
            ):
                py_unlock(&queue.lock)
                self.add_chunk(min(max(2 * chunk.filled, len(items) - start, 4), MAX_CHUNK))
                continue
            for index in range(count):
                chunk.swap(chunk.filled + index, <object>PyList_GET_ITEM(items, start + index))
            chunk.filled += count
            queue.add(chunk, <int>count, False, &woken)
            staffing = queue.is_short_handed() or queue.launching
            queue.unlock(&woken)
            start += count
            self.fed += count
            if staffing:
                self.crew.staff(chunk)
        return 0

    cdef int pull(self, Py_ssize_t limit, bint in_bulk) except -1:
        # Reads up to `limit` items. One that may be slow to come is queued before the next is read.
        cdef list items
        while limit > 0 and self.source is not None:
            if in_bulk:
                items = list(islice(self.source, min(limit, MAX_CHUNK)))
            else:
                item = next(self.source, self)
                items = [] if item is self else [item]
            if items:
                self.feed(items)
            else:
                self.source = None
            limit -= len(items)
            PyErr_CheckSignals()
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
        self.position += 1
        return self.first.swap(self.position - 1, None)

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

    cdef object take(self):
        outcome = self.next_in_order() if self.job.outcomes is None else self.next_completed()
        self.read += 1
        if type(outcome) is Failure:
            raise (<Failure>outcome).take()
        return outcome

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
        self.chunks.clear()
        self.first = self.last = self.source = None
        return 0

    def results(self, pool_ref):
        try:
            while self.read < self.fed:
                if self.source is not None and pool_ref() is not None:
                    self.pull(1, False)
                yield self.take()
        finally:
            self.cancel()


def start(Crew crew, fn, tuple iterables, timeout, buffersize, bint ordered):
    """Queues the input, or the first ``buffersize`` items of it, and returns the iterator."""
    cdef Job job = Job.__new__(Job)
    job.queue = crew.queue
    job.fn = fn
    job.single = len(iterables) == 1
    job.with_context = crew.copy_context
    job.outcomes = None if ordered else deque()
    fp_link_init(&job.reader)

    cdef Map reader = Map.__new__(Map)
    reader.crew = crew
    reader.job = job
    reader.deadline = deadline_after(timeout)
    reader.chunks = deque()
    reader.source = iter(iterables[0]) if job.single else zip(*iterables)
    # Reading these runs none of the user's code, and never blocks.
    in_bulk = {type(iterable) for iterable in iterables} <= {list, tuple, range}
    reader.pull(buffersize or maxsize, in_bulk)
    return reader.results(crew.owner)
