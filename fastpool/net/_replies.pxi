# Part of _engine.pyx: what a handler returns, apart from futures, and what happens when it fails.

import inspect
import io
from concurrent.futures import CancelledError, Future

cdef enum:
    FILE_PIECE = 1 << 16


# The user's code runs between these two, which let a server with `threads` carry on while it
# blocks. Only the stream's calls for any thread may be made there.

cdef inline void step_out(Connection connection) noexcept:
    if connection.service.has_threads:
        core.fp_stream_step_out(connection.stream)


cdef inline bint step_in(Connection connection) noexcept:
    return connection.service.has_threads and core.fp_stream_step_in(connection.stream)


cdef object call_out(Connection connection, function, tuple arguments):
    step_out(connection)
    try:
        return function(*arguments)
    finally:
        step_in(connection)


cdef int report(Connection connection, error) except -1:
    step_out(connection)
    try:
        return tell_on_error(connection, error)
    finally:
        step_in(connection)


cdef int tell_on_error(Connection connection, error) except -1:
    on_error = connection.service.on_error
    if on_error is None:
        log_failure(f"a handler failed on {connection!r}", error)
        return 0
    try:
        result = on_error(connection, error)
        if result is not None and not isinstance(result, Future):
            check_ignored(connection.service, "on_error", result)
    except BaseException as second:
        log_failure(f"on_error failed while handling {error!r}", second)
    return 0


cdef int check_ignored(Service service, str name, result) except -1:
    if not (
        PyObject_CheckBuffer(result) or isinstance(result, (str, Future)) or PyIter_Check(result)
        or inspect.isawaitable(result)
    ):
        return 0
    mark = object()
    if service.warned.setdefault(name, mark) is mark:
        logger.warning(
            "%s returned %r, which is ignored: only a handler's result is a reply. "
            "Use conn.send() there, and return None.",
            name, type(result),
        )
    return 0


cdef void remember(Connection connection, error) noexcept:
    # For on_close, unless something else went wrong first.
    if not core.fp_stream_error(connection.stream):
        connection.error = error


cdef void fail(Connection connection, error) noexcept:
    # The user's code is at fault, unless it only stopped because its connection was lost.
    step_in(connection)
    if (
        connection.service.has_threads and isinstance(error, CancelledError)
        and core.fp_stream_await_loss(connection.stream, 0)
    ):
        core.fp_stream_break(connection.stream, core.FP_ABORTED)
        return
    remember(connection, error)
    core.fp_stream_finish(connection.stream, core.FP_HOST_FAILED)
    report(connection, error)


cdef inline int reply_bytes(Connection connection, bytes reply) except -1:
    cdef size_t size = PyBytes_GET_SIZE(reply)
    if size >= core.FP_MIN_LENT and core.fp_stream_lend(
        connection.stream, PyBytes_AS_STRING(reply), size, <void *>reply
    ):
        Py_INCREF(reply)
        return 0
    cdef int status = core.fp_stream_reply(connection.stream, PyBytes_AS_STRING(reply), size)
    return check_output(connection, status) if status else 0


cdef int reply_buffer(Connection connection, reply, str what) except -1:
    cdef Py_buffer view
    view_bytes(reply, &view, what)
    cdef int status = core.fp_stream_reply(connection.stream, <const char *>view.buf, view.len)
    PyBuffer_Release(&view)
    return check_output(connection, status)


cdef int accept(Connection connection, reply) except -1:
    if reply is None:
        return 0
    if PyObject_CheckBuffer(reply):
        return reply_buffer(connection, reply, "a reply")
    if isinstance(reply, Future):
        return await_future(connection, reply)
    if PyIter_Check(reply):
        connection.iterator = FileReader(reply) if is_plain_file(connection, reply) else reply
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

@cython.final
cdef class FileReader:
    """A binary file in pieces of one size, where iterating over it would give lines of any."""

    cdef object read
    cdef readonly object close

    def __init__(self, file):
        self.read = file.read1 if isinstance(file, io.BufferedReader) else file.read
        self.close = file.close

    def __iter__(self):
        return self

    def __next__(self):
        piece = self.read(FILE_PIECE)
        if piece is not None and not piece:
            raise StopIteration
        return piece


cdef bint is_plain_file(Connection connection, reply) except -1:
    # Where replies go out as they are, it makes no difference to the peer how they are cut.
    return (
        core.fp_stream_protocol(connection.stream).framing.kind
        in (core.FP_RAW, core.FP_FIXED, core.FP_FIXED_BATCH, core.FP_MEASURED)
        and not PyGen_CheckExact(reply)
        and isinstance(reply, io.IOBase)
        and not isinstance(reply, io.TextIOBase)
        and not inspect.isfunction(type(reply).__next__)  # a subclass with items of its own
    )


cdef int draw(Connection connection) except -1:
    try:
        while core.fp_stream_wants_item(connection.stream):
            step_out(connection)
            item = next(connection.iterator, connection)
            step_in(connection)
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
            call_out(connection, iterator.close, ())
    except BaseException as error:
        report(connection, error)
    return 0
