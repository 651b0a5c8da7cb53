"""The methods of Pool that are called once per task."""

from fastpool.pool._call cimport Call
from fastpool.pool._crew cimport AT_HEAD, AT_TAIL, Crew
from fastpool.pool._future cimport FutureBase, make_future


cdef class Submitter:
    cdef public Crew _crew

    def submit(self, fn, /, *args, **kwargs):
        """Queues ``fn(*args, **kwargs)``, first in, first out, and returns its Future."""
        return submit(crew_of(self), fn, args, kwargs, AT_TAIL)

    def submit_first(self, fn, /, *args, **kwargs):
        """Like ``submit``, at the head of the queue."""
        return submit(crew_of(self), fn, args, kwargs, AT_HEAD)

    def spawn(self, fn, /, *args, **kwargs):
        """Like ``submit``, with no future. A failure goes to ``on_error``."""
        cdef Crew crew = crew_of(self)
        cdef Call call = Call.__new__(Call)
        call.prepare(fn, args, kwargs, crew.copy_context)
        crew.push(call, AT_TAIL)


cdef inline Crew crew_of(Submitter pool):
    if pool._crew is None:
        raise RuntimeError("Pool.__init__ was not called")
    return pool._crew


cdef inline FutureBase submit(Crew crew, fn, tuple args, dict kwargs, int how):
    cdef FutureBase future = make_future(crew.queue)
    future.prepare(fn, args, kwargs, crew.copy_context)
    crew.push(future, how)
    return future
