# The methods of Pool that are called once per task.


class NotInitialized(RuntimeError, AttributeError):
    """The standard pool raises AttributeError, which ``hasattr`` and ``getattr`` expect."""


cdef class Submitter:
    cdef Scheduler scheduler

    @property
    def _scheduler(self):
        return scheduler_of(self)

    @_scheduler.setter
    def _scheduler(self, Scheduler scheduler not None):
        self.scheduler = scheduler

    def submit(self, fn, /, *args, **kwargs):
        """Queues ``fn(*args, **kwargs)``, first in, first out, and returns its Future."""
        return submit(scheduler_of(self), fn, args, kwargs, FP_AT_TAIL)

    def submit_first(self, fn, /, *args, **kwargs):
        """Like ``submit``, at the head of the queue."""
        return submit(scheduler_of(self), fn, args, kwargs, FP_AT_HEAD)

    def spawn(self, fn, /, *args, **kwargs):
        """Like ``submit``, with no future. A failure goes to ``on_error``."""
        cdef Scheduler scheduler = scheduler_of(self)
        cdef Call call = Call.__new__(Call)
        call.prepare(fn, args, kwargs, scheduler.copy_context)
        scheduler.push(call, FP_AT_TAIL)


cdef inline Scheduler scheduler_of(Submitter pool):
    if pool.scheduler is None:
        raise NotInitialized("Pool.__init__ was not called")
    return pool.scheduler


cdef inline FutureBase submit(Scheduler scheduler, fn, tuple args, dict kwargs, int entry):
    cdef FutureBase future = make_future(scheduler.queue)
    future.prepare(fn, args, kwargs, scheduler.copy_context)
    scheduler.push(future, entry)
    return future
