"""The hooks through which a C worker reaches Python: handlers, their replies, callbacks and TLS.

All of it runs on the connection's worker. A hook lets no exception out: one from the user's code
closes the connection in good order, and one of our own, which means no memory, breaks it.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo, PyBuffer_Release, PyObject_CheckBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.iterator cimport PyIter_Check
from cpython.memoryview cimport PyMemoryView_FromObject
from cpython.ref cimport Py_DECREF, Py_INCREF

from fastpool._os cimport fp_bool
from fastpool.net cimport _core as core
from fastpool.net._connection cimport Connection
from fastpool.net._convert cimport check, exception_for, view_bytes
from fastpool.net._core cimport fp_block, fp_conn, fp_worker
from fastpool.net._tls cimport Tls

import inspect
from collections import deque
from concurrent.futures import Future

from fastpool._errors import NativeError, log_failure, logger


cdef extern from *:
    """
    /* A Host begins with its thread state. These run without the GIL, so they are not Cython. */
    static void fp_attach(fp_worker *worker) {
        PyEval_RestoreThread(*(PyThreadState **)worker->host);
    }

    static void fp_detach(fp_worker *worker) {
        *(PyThreadState **)worker->host = PyEval_SaveThread();
    }
    """
    void fp_attach(fp_worker *worker) noexcept
    void fp_detach(fp_worker *worker) noexcept

cdef enum:
    # A smaller reply is cheaper to copy than to keep. The limit bounds what an idle worker keeps.
    MIN_LOAN = 2048
    MAX_LOANS = 1 << 20


@cython.final
cdef class Dispatcher:
    """One worker's view of the server's Python side."""


@cython.final
cdef class Window:
    """The bytes of one message in a receive buffer, which it keeps from being reused."""

    cdef fp_block *block
    cdef const char *data
    cdef Py_ssize_t size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, <void *>self.data, self.size, True, flags)

    def __dealloc__(self):
        core.fp_block_release(self.block)


@cython.final
cdef class Promise:
    """A future that a handler returned. It is that future's callback."""

    cdef Connection connection
    cdef object future

    def __call__(self, future):
        self.connection.resolved.append(self)
        core.fp_conn_notify(self.connection.conn)


cdef inline Dispatcher dispatcher_of(fp_conn *conn):
    return <Dispatcher>(<Host *>conn.worker.host).dispatcher


cdef Connection connect(fp_conn *conn):
    cdef Dispatcher server = dispatcher_of(conn)
    cdef Connection connection = Connection.__new__(Connection, Connection)
    core.fp_conn_retain(conn)
    connection.conn = conn
    connection.engine = server.engine
    connection.framing = server.framing
    Py_INCREF(connection)  # until the `closed` hook
    conn.host = <void *>connection
    return connection


cdef inline Connection connection_of(fp_conn *conn):
    return <Connection>conn.host if conn.host != NULL else connect(conn)


cdef int report(Connection connection, error) except -1:
    on_error = dispatcher_of(connection.conn).on_error
    if on_error is None:
        log_failure(f"a handler failed on {connection!r}", error)
        return 0
    try:
        on_error(connection, error)
    except BaseException as second:
        log_failure(f"on_error failed while handling {error!r}", second)
    return 0


cdef void fail(fp_conn *conn, error, bint ours) noexcept:
    # `ours` means the server's code is at fault, and not the peer.
    if conn.host == NULL:
        core.fp_conn_break(conn, core.FP_NO_MEMORY)
        return
    cdef Connection connection = <Connection>conn.host
    if not conn.error:
        connection.error = error
    core.fp_conn_finish(conn, core.FP_HOST_FAILED)
    if ours:
        report(connection, error)


# Replies.

cdef inline int reply_bytes(Dispatcher server, fp_conn *conn, bytes reply) except -1:
    cdef Py_ssize_t size = PyBytes_GET_SIZE(reply)
    if MIN_LOAN <= size <= MAX_LOANS - server.lent_bytes:
        server.lent.append(reply)
        server.lent_bytes += size
        if core.fp_conn_lend(conn, PyBytes_AS_STRING(reply), size):
            return 0
    cdef int status = core.fp_conn_reply(conn, PyBytes_AS_STRING(reply), size)
    return check(status, server.framing) if status else 0


cdef int reply_buffer(Connection connection, reply, str what) except -1:
    cdef Py_buffer view
    view_bytes(reply, &view, what)
    cdef int status = core.fp_conn_reply(connection.conn, <const char *>view.buf, view.len)
    PyBuffer_Release(&view)
    return check(status, connection.framing)


cdef int accept(Connection connection, reply) except -1:
    cdef Promise promise
    if reply is None:
        return 0
    if PyObject_CheckBuffer(reply):
        return reply_buffer(connection, reply, "a reply")
    if isinstance(reply, Future):
        if connection.unresolved is None:
            connection.unresolved, connection.resolved = set(), deque()
        promise = Promise.__new__(Promise)
        promise.connection = connection
        promise.future = reply
        reply.add_done_callback(promise)
        connection.unresolved.add(promise)
        connection.conn.in_flight += 1
        return 0
    if PyIter_Check(reply):
        connection.iterator = reply
        connection.conn.streaming = True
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


cdef int draw(Connection connection) except -1:
    cdef fp_conn *conn = connection.conn
    try:
        for _ in range(core.FP_TURN_LIMIT):
            core.fp_conn_sync(conn)
            if not core.fp_conn_has_room(conn):
                break
            item = next(connection.iterator, connection)
            if item is connection:
                connection.iterator = None
                conn.streaming = False
                break
            if item is not None:
                reply_buffer(connection, item, "what a handler's iterator yields")
    except BaseException as error:
        fail(conn, error, True)
        close_iterator(connection)
    return 0


cdef int close_iterator(Connection connection) except -1:
    iterator, connection.iterator = connection.iterator, None
    connection.conn.streaming = False
    try:
        if hasattr(iterator, "close"):
            iterator.close()
    except BaseException as error:
        report(connection, error)
    return 0


cdef int abandon_replies(Connection connection) except -1:
    close_iterator(connection)
    while connection.unresolved:
        try:
            (<Promise>connection.unresolved.pop()).future.cancel()
        except BaseException as error:
            report(connection, error)
    if connection.resolved:
        connection.resolved.clear()
    return 0


# Hooks.

cdef void on_open(fp_conn *conn) noexcept:
    try:
        dispatcher_of(conn).on_connect(connection_of(conn))
    except BaseException as error:
        fail(conn, error, True)


cdef object view_of(fp_worker *worker, const char *data, size_t size):
    cdef Window window
    if not worker.block.data <= data < worker.block.data + worker.block_used:
        return memoryview(PyBytes_FromStringAndSize(data, size))  # reassembled, or decrypted
    window = Window.__new__(Window)
    core.fp_block_retain(worker.block)
    window.block = worker.block
    window.data = data
    window.size = size
    return PyMemoryView_FromObject(window)


cdef void on_message(fp_conn *conn, const char *data, size_t size) noexcept:
    cdef Dispatcher server = dispatcher_of(conn)
    try:
        if server.lent_bytes and server.lent_in != conn.worker.flushes:
            server.lent.clear()
            server.lent_bytes = 0
        server.lent_in = conn.worker.flushes
        connection = connection_of(conn)
        reply = server.handler(
            connection,
            view_of(conn.worker, data, size) if server.zero_copy
            else PyBytes_FromStringAndSize(data, size),
        )
        if type(reply) is bytes:
            reply_bytes(server, conn, <bytes>reply)
        else:
            accept(connection, reply)
    except BaseException as error:
        fail(conn, error, True)


cdef void on_resume(fp_conn *conn) noexcept:
    cdef Connection connection = <Connection>conn.host
    if conn.streaming:
        draw(connection)
    while connection.resolved and not conn.streaming and conn.phase < core.FP_FLUSHING:
        try:
            promise = connection.resolved.popleft()
            connection.unresolved.remove(promise)
            conn.in_flight -= 1
            accept(connection, (<Promise>promise).future.result())
        except BaseException as error:
            fail(conn, error, True)


cdef void on_decrypt(fp_conn *conn, const char *data, size_t size) noexcept:
    cdef Connection connection
    try:
        connection = connection_of(conn)
        if connection.tls is None:
            connection.tls = Tls(dispatcher_of(conn).ssl, True)
        connection.tls.decrypt(data, size, &conn.worker.plaintext)
        conn.at_eof |= connection.tls.at_eof
        if connection.tls.established and not conn.established:
            core.fp_conn_establish(conn)
    except BaseException as error:
        fail(conn, error, False)


cdef void on_encrypt(fp_conn *conn, const char *data, size_t size, fp_bool last) noexcept:
    cdef bytes ciphertext
    if conn.host == NULL or (<Connection>conn.host).tls is None:
        return
    try:
        ciphertext = (<Connection>conn.host).tls.encrypt(data, size, last)
        core.fp_conn_emit(conn, PyBytes_AS_STRING(ciphertext), PyBytes_GET_SIZE(ciphertext))
    except BaseException as error:
        fail(conn, error, False)
        core.fp_conn_break(conn, core.FP_HOST_FAILED)


cdef object reason_for_end(Connection connection):
    cdef fp_conn *conn = connection.conn
    cdef int code = conn.error
    if code == core.FP_HOST_FAILED:
        return connection.error
    if code == core.FP_INCOMPLETE and not conn.established:
        return ConnectionResetError("the peer left during the TLS handshake")
    if code == core.FP_NATIVE_FAILED:
        error = NativeError(conn.native_code)
    else:
        error = exception_for(code, connection.framing) if code else None
    if code in (core.FP_NATIVE_FAILED, core.FP_HOLDS_DELIMITER, core.FP_EXCEEDS_PREFIX):
        report(connection, error)
    return error


cdef void on_closed(fp_conn *conn) noexcept:
    cdef Connection connection = connection_of(conn)
    Py_DECREF(connection)
    conn.host = NULL
    abandon_replies(connection)
    error = reason_for_end(connection)
    connection.error = None
    on_close = dispatcher_of(conn).on_close
    if on_close is not None:
        try:
            on_close(connection, error)
        except BaseException as second:
            report(connection, second)
    elif error is not None:
        logger.debug("%r ended with %r", connection, error)


cdef void install_hooks(fp_hooks *hooks) noexcept:
    hooks.enter = fp_attach
    hooks.leave = fp_detach
    hooks.open = on_open
    hooks.message = on_message
    hooks.resume = on_resume
    hooks.decrypt = on_decrypt
    hooks.encrypt = on_encrypt
    hooks.closed = on_closed
