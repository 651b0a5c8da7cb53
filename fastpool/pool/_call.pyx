"""Calling the user's function. An outcome is its result, or a Failure."""

cimport cython
from cpython.object cimport PyObject

from fastpool._os cimport fp_link, fp_link_init, py_lock
from fastpool.pool._queue cimport Worker

from fastpool._errors import report


cdef extern from "Python.h":
    object PyObject_Call(object fn, object args, PyObject *kwargs)
    object PyContext_CopyCurrent()
    int PyContext_Enter(object) except -1
    int PyContext_Exit(object) except -1


@cython.final
cdef class Failure:
    """An exception on its way to a reader. If it is dropped first, it reports itself."""

    def __del__(self):
        if not self.read:
            self.read = True
            report(self.on_error, self.error)

    cdef object take(self):
        self.read = True
        return self.error


cdef Failure make_failure(error, on_error, bint read):
    cdef Failure failure = Failure.__new__(Failure)
    failure.error = error
    failure.on_error = on_error
    failure.read = read
    return failure


cdef object attempt(fn, args, bint single, kwargs, context, on_error):
    if context is not None:
        PyContext_Enter(context)
    try:
        if single:
            return fn(args)
        return PyObject_Call(fn, args, NULL if kwargs is None else <PyObject *>kwargs)
    except BaseException as error:
        return make_failure(error, on_error, False)
    finally:
        if context is not None:
            PyContext_Exit(context)


cdef class Call(Task):
    """A task of one item. As it stands it is what ``spawn`` queues: nobody reads its outcome."""

    cdef int prepare(self, fn, tuple args, dict kwargs, bint copy_context) except -1:
        self.fn = fn
        self.single = len(args) == 1 and not kwargs  # the common case keeps no tuple
        self.args = args[0] if self.single else args
        if kwargs:
            self.kwargs = kwargs
        if copy_context:
            self.context = PyContext_CopyCurrent()
        return 0

    cdef object invoke(self, on_error):
        outcome = attempt(self.fn, self.args, self.single, self.kwargs, self.context, on_error)
        self.forget()
        return outcome

    cdef void forget(self) noexcept:
        self.fn = self.args = self.kwargs = self.context = None

    cdef int execute(self, Worker worker, Py_ssize_t index) except -1:
        cdef int fate = fate_of(self.invoke(worker.on_error))
        cdef fp_link woken
        fp_link_init(&woken)
        py_lock(&worker.queue.lock)
        worker.queue.finish(worker, fate, True, &woken)
        worker.queue.unlock(&woken)
        return 0
