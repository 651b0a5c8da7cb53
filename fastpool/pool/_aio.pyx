"""The bridge to asyncio. Finished calls gather in their loop's mailbox, which wakes the loop once
for as many as arrive before it looks."""

cimport cython

from fastpool._os cimport fp_atomic, fp_exchange, fp_link, fp_link_init, fp_store, py_lock
from fastpool._wait cimport ThisThread, this_thread
from fastpool.pool._call cimport Call, Failure, fate_of, make_failure
from fastpool.pool._crew cimport OR_LOBBY, Crew
from fastpool.pool._queue cimport CANCELLED, Queue, Worker

from collections import deque
from weakref import ref

cdef object get_running_loop = None  # importing asyncio is slow, and most programs need not
cdef object WAS_CANCELLED = object()


@cython.final
cdef class Mailbox:
    """Lives as long as a call needs it, so it never keeps a loop alive."""

    cdef object loop
    cdef object letters  # a deque of (asyncio future, outcome)
    cdef fp_atomic announced
    cdef object __weakref__

    cdef int post(self, future, outcome) except -1:
        self.letters.append((future, outcome))
        if not fp_exchange(&self.announced, True):
            try:
                self.loop.call_soon_threadsafe(self.deliver)
            except RuntimeError:  # the loop has closed
                fp_store(&self.announced, False)
                self.letters.clear()
        return 0

    def deliver(self):
        fp_store(&self.announced, False)
        for _ in range(len(self.letters)):
            future, outcome = <tuple>self.letters.popleft()
            if outcome is WAS_CANCELLED:
                future.cancel()
            elif not future.done():
                # A failure too travels as a result, so that it is reported if it is never raised.
                future.set_result(outcome)


cdef Mailbox current_mailbox():
    global get_running_loop
    if get_running_loop is None:
        import asyncio
        get_running_loop = asyncio.get_running_loop
    loop = get_running_loop()
    cdef ThisThread thread = this_thread()
    cdef Mailbox mailbox = None if thread.mailbox is None else thread.mailbox()
    if mailbox is None or mailbox.loop is not loop:
        mailbox = Mailbox.__new__(Mailbox)
        mailbox.loop = loop
        mailbox.letters = deque()
        thread.mailbox = ref(mailbox)
    return mailbox


@cython.final
cdef class LoopCall(Call):
    """One ``await pool.run(...)``."""

    cdef Queue queue
    cdef Mailbox mailbox
    cdef readonly object future

    def withdraw(self):
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&self.queue.lock)
        cdef bint was_waiting = self.queue.withdraw(self, CANCELLED, &woken)
        self.queue.unlock(&woken)
        if was_waiting:
            self.forget()

    cdef int execute(self, Worker worker, Py_ssize_t index) except -1:
        # The coroutine learns of its cancellation one turn of the loop after its future does.
        cdef bint wanted = not self.future.cancelled()
        outcome = self.invoke(worker.on_error) if wanted else None
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&self.queue.lock)
        self.queue.finish(worker, fate_of(outcome) if wanted else CANCELLED, wanted, &woken)
        self.queue.unlock(&woken)
        return self.mailbox.post(self.future, outcome) if wanted else 0

    cdef int discard(self, error) except -1:
        self.forget()
        outcome = WAS_CANCELLED if error is None else make_failure(error, None, True)
        return self.mailbox.post(self.future, outcome)


def start(Crew crew not None, fn, tuple args, dict kwargs):
    cdef LoopCall call = LoopCall.__new__(LoopCall)
    call.prepare(fn, args, kwargs, True)
    call.queue = crew.queue
    call.mailbox = current_mailbox()
    call.future = call.mailbox.loop.create_future()
    crew.push(call, OR_LOBBY)
    return call


def unwrap(outcome):
    if type(outcome) is Failure:
        raise (<Failure>outcome).take()
    return outcome
