# An outcome is a call's result, or a Failure. Making one never raises.

cdef extern from "Python.h":
    """
    /* The exception that is being raised, which is then no longer. */
    static PyObject *fp_catch(void) {
    #if PY_VERSION_HEX >= 0x030C0000
        return PyErr_GetRaisedException();
    #else
        PyObject *kind, *error, *traceback;
        PyErr_Fetch(&kind, &error, &traceback);
        PyErr_NormalizeException(&kind, &error, &traceback);
        if (traceback)
            PyException_SetTraceback(error, traceback);
        Py_XDECREF(kind);
        Py_XDECREF(traceback);
        return error;
    #endif
    }

    /* A new instance, or with no memory for one the spare. */
    static PyObject *fp_new_or(PyObject *spare, PyObject *no_arguments) {
        PyObject *made = Py_TYPE(spare)->tp_new(Py_TYPE(spare), no_arguments, NULL);
        if (!made)
            PyErr_Clear();
        return made ? made : Py_NewRef(spare);
    }
    """
    object fp_catch()
    object fp_new_or(object spare, object no_arguments)


@cython.final
cdef class Failure:
    """An exception on its way to a reader. If it is dropped first, it reports itself."""

    cdef object error
    cdef object on_error
    cdef bint unread

    def __del__(self):
        if self.unread:
            self.unread = False
            report(self.on_error, self.error)

    cdef object take(self):
        self.unread = False
        return MemoryError() if self is NO_MEMORY else self.error


cdef Failure NO_MEMORY = Failure()


cdef Failure make_failure(error, on_error, bint unread):
    cdef Failure failure = <Failure>fp_new_or(NO_MEMORY, ())
    if failure is not NO_MEMORY:
        failure.error = error
        failure.on_error = on_error
        failure.unread = unread
    return failure


cdef inline object outcome_of(PyObject *result, on_error):
    # From a new reference, or from NULL and the exception that is being raised.
    if result == NULL:
        return make_failure(fp_catch(), on_error, True)
    outcome = <object>result
    Py_DECREF(outcome)
    return outcome


cdef inline int fate_of(outcome) noexcept:
    return FP_FAILED if type(outcome) is Failure else FP_COMPLETED


cdef inline object result_of(outcome):
    if type(outcome) is Failure:
        raise (<Failure>outcome).take()
    return outcome
