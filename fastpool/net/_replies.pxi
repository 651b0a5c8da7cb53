# Part of _engine.pyx: what a handler returns, and what happens when it fails.

import inspect
from concurrent.futures import Future


@cython.final
cdef class Promise:
    """A future that a handler returned. It is that future's callback."""

    cdef Connection connection
    cdef object future
    cdef core.fp_pending pending

    def __call__(self, future):
        self.connection.resolved.append(self)
        core.fp_stream_notify(self.connection.stream)


cdef int report(Connection connection, error) except -1:
    on_error = connection.service.on_error
    if on_error is None:
        log_failure(f"a handler failed on {connection!r}", error)
        return 0
    try:
        on_error(connection, error)
    except BaseException as second:
        log_failure(f"on_error failed while handling {error!r}", second)
    return 0


cdef void remember(Connection connection, error) noexcept:
    # For on_close, unless something else went wrong first.
    if not core.fp_stream_error(connection.stream):
        connection.error = error


cdef void fail(Connection connection, error) noexcept:
    # The user's code is at fault.
    remember(connection, error)
    core.fp_stream_finish(connection.stream, core.FP_HOST_FAILED)
    report(connection, error)


cdef inline int reply_bytes(Connection connection, bytes reply) except -1:
    cdef Py_ssize_t size = PyBytes_GET_SIZE(reply)
    if core.fp_stream_lend(connection.stream, PyBytes_AS_STRING(reply), size, <void *>reply):
        Py_INCREF(reply)
        return 0
    cdef int status = core.fp_stream_reply(connection.stream, PyBytes_AS_STRING(reply), size)
    return check(status, &connection.service.framing) if status else 0


cdef int reply_buffer(Connection connection, reply, str what) except -1:
    cdef Py_buffer view
    view_bytes(reply, &view, what)
    cdef int status = core.fp_stream_reply(connection.stream, <const char *>view.buf, view.len)
    PyBuffer_Release(&view)
    return check(status, &connection.service.framing)


cdef int accept(Connection connection, reply) except -1:
    if reply is None:
        return 0
    if PyObject_CheckBuffer(reply):
        return reply_buffer(connection, reply, "a reply")
    if isinstance(reply, Future):
        return await_future(connection, reply)
    if PyIter_Check(reply):
        connection.iterator = reply
        core.fp_stream_begin_series(connection.stream)
        return draw(connection)

    if isinstance(reply, str):
        hint = "call .encode() on it"
    elif inspect.isawaitable(reply) or inspect.isasyncgen(reply):
        hint = "return asyncio.run_coroutine_threadsafe(coroutine, loop) or pool.submit(...)"
        if inspect.iscoroutine(reply):
            reply.close()
    else:
        hint = "to send several replies, return iter(replies)"
    raise TypeError(
        "a handler must return bytes, None, an iterator or a concurrent.futures.Future, "
        f"not {type(reply).__name__}; {hint}"
    )


# Iterators.

cdef int draw(Connection connection) except -1:
    try:
        while core.fp_stream_wants_item(connection.stream):
            item = next(connection.iterator, connection)
            if item is connection:
                connection.iterator = None
                core.fp_stream_end_series(connection.stream)
            elif item is not None:
                reply_buffer(connection, item, "what a handler's iterator yields")
    except BaseException as error:
        fail(connection, error)
        close_iterator(connection)
    return 0


cdef int close_iterator(Connection connection) except -1:
    iterator, connection.iterator = connection.iterator, None
    core.fp_stream_end_series(connection.stream)
    try:
        if hasattr(iterator, "close"):
            iterator.close()
    except BaseException as error:
        report(connection, error)
    return 0


# Futures.

cdef int await_future(Connection connection, future) except -1:
    cdef Promise promise = Promise.__new__(Promise)
    promise.connection = connection
    promise.future = future
    if connection.unresolved is None:
        connection.unresolved, connection.resolved = set(), []
    future.add_done_callback(promise)
    connection.unresolved.add(promise)
    core.fp_stream_defer(connection.stream, &promise.pending)
    return 0


cdef int accept_results(Connection connection) except -1:
    cdef Promise promise
    while connection.resolved and core.fp_stream_takes_replies(connection.stream):
        try:
            promise = connection.resolved.pop(0)
            connection.unresolved.remove(promise)
            core.fp_stream_resolve(connection.stream, &promise.pending)
            accept(connection, promise.future.result())
        except BaseException as error:
            fail(connection, error)
    return 0


cdef int abandon_replies(Connection connection) except -1:
    cdef Promise promise
    close_iterator(connection)
    while connection.unresolved:
        promise = connection.unresolved.pop()
        core.fp_stream_resolve(connection.stream, &promise.pending)
        try:
            promise.future.cancel()
        except BaseException as error:
            report(connection, error)
    if connection.resolved:
        connection.resolved.clear()
    return 0
