# Part of _engine.pyx: the callbacks through which a stream reaches Python.
#
# They let no exception out. One from the user's code closes the connection in good order, and one
# of our own, which means no memory, breaks it.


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


cdef object view_of(fp_stream *stream, const char *data, size_t size):
    cdef fp_block *block = core.fp_stream_block_of(stream, data)
    if block == NULL:
        return memoryview(PyBytes_FromStringAndSize(data, size))
    cdef Window window = Window.__new__(Window)
    core.fp_block_retain(block)
    window.block = block
    window.data = data
    window.size = size
    return PyMemoryView_FromObject(window)


cdef Connection create_connection(fp_stream *stream):
    cdef Connection connection
    try:
        connection = Connection.__new__(Connection, Connection)
    except MemoryError:
        core.fp_stream_break(stream, core.FP_NO_MEMORY)
        return None
    core.fp_stream_retain(stream)
    connection.stream = stream
    connection.service = <Service>core.fp_stream_protocol(stream).context
    Py_INCREF(connection)  # until on_closed
    core.fp_stream_set_data(stream, <void *>connection)
    return connection


cdef inline Connection connection_of(fp_stream *stream):
    # None if memory ran out.
    cdef void *connection = core.fp_stream_data(stream)
    return <Connection>connection if connection != NULL else create_connection(stream)


cdef void on_open(fp_stream *stream) noexcept:
    cdef Connection connection = connection_of(stream)
    if connection is None:
        return
    try:
        connection.service.on_connect(connection)
    except BaseException as error:
        fail(connection, error)


cdef void on_message(fp_stream *stream, const char *data, size_t size) noexcept:
    cdef Connection connection = connection_of(stream)
    if connection is None:
        return
    try:
        reply = connection.service.handler(
            connection,
            view_of(stream, data, size) if connection.service.zero_copy
            else PyBytes_FromStringAndSize(data, size),
        )
        if type(reply) is bytes:
            reply_bytes(connection, <bytes>reply)
        else:
            accept(connection, reply)
    except BaseException as error:
        fail(connection, error)


cdef void on_resume(fp_stream *stream) noexcept:
    cdef Connection connection = connection_of(stream)
    draw(connection)
    accept_results(connection)


cdef unsigned on_decrypt(fp_stream *stream, const char *data, size_t size,
                         fp_buffer *out) noexcept:
    cdef Connection connection = connection_of(stream)
    if connection is None:
        return core.FP_FILTER_FAILED
    try:
        if connection.tls is None:
            connection.tls = Tls(connection.service.ssl, True)
        connection.tls.decrypt(data, size, out)
    except BaseException as error:
        remember(connection, error)
        return core.FP_FILTER_FAILED
    return (
        connection.tls.established * core.FP_FILTER_READY
        | connection.tls.at_eof * core.FP_FILTER_CLOSED
    )


cdef fp_bool on_encrypt(fp_stream *stream, const char *data, size_t size, fp_bool last,
                        fp_buffer *out) noexcept:
    cdef Connection connection = connection_of(stream)
    cdef bytes ciphertext
    if connection is None or connection.tls is None:
        return True
    try:
        ciphertext = connection.tls.encrypt(data, size, last)
        check(core.fp_buffer_append(out, ciphertext, len(ciphertext)), NULL)
    except BaseException as error:
        remember(connection, error)
        return False
    return True


cdef object reason_for_end(Connection connection):
    cdef int code = core.fp_stream_error(connection.stream)
    if code == core.FP_HOST_FAILED:
        return connection.error
    if code == core.FP_NATIVE_FAILED:
        error = NativeError(core.fp_stream_native_code(connection.stream))
    else:
        error = exception_for(code, &connection.service.framing) if code else None
    if code in (core.FP_NATIVE_FAILED, core.FP_HOLDS_DELIMITER, core.FP_EXCEEDS_PREFIX):
        report(connection, error)
    return error


cdef void on_closed(fp_stream *stream) noexcept:
    cdef Connection connection = connection_of(stream)
    if connection is None:
        return
    Py_DECREF(connection)
    core.fp_stream_set_data(stream, NULL)
    abandon_replies(connection)
    error = reason_for_end(connection)
    connection.error = None
    on_close = connection.service.on_close
    if on_close is not None:
        try:
            on_close(connection, error)
        except BaseException as second:
            report(connection, second)
    elif error is not None:
        logger.debug("%r ended with %r", connection, error)


cdef core.fp_filter tls_filter
tls_filter.decrypt = on_decrypt
tls_filter.encrypt = on_encrypt


cdef void install_callbacks(core.fp_protocol *protocol, Service service) noexcept:
    protocol.context = <void *>service
    protocol.callbacks.message = on_message
    protocol.callbacks.resume = on_resume
    protocol.callbacks.closed = on_closed
    protocol.callbacks.report_close = service.on_close is not None
    if service.on_connect is not None:
        protocol.callbacks.open = on_open
    if service.ssl is not None:
        protocol.filter = &tls_filter
