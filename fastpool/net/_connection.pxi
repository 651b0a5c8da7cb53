# Part of _engine.pyx: the user's handle on a connection.

import sys


cdef class Service:
    """A server's Python side: the context of its streams' protocol."""

    cdef fp_framing framing
    cdef object handler, on_connect, on_close, on_error, ssl
    cdef bint zero_copy
    cdef bint callbacks_block
    cdef bint has_threads
    cdef dict warned  # the names of callbacks whose result was ignored


@cython.final
cdef class Connection:
    """One client of a server. Any thread may use it, and it is hashed by identity."""

    cdef fp_stream *stream
    cdef Service service  # keeps alive all that `stream` points to
    cdef object user_state
    cdef Tls tls
    cdef object __weakref__

    # For its callbacks alone.
    cdef object context
    cdef bint entered
    cdef unsigned long pusher  # the thread that is in one, if its sends must go out at once
    cdef object error  # what one of them failed with
    cdef object iterator  # being drawn from
    cdef list unresolved  # one Promise for each future in flight, in no order
    cdef list resolved  # those that are done; any thread appends

    def __cinit__(self, token):
        if token is not Connection:
            raise TypeError("connections are made by a server")

    def __dealloc__(self):
        if self.stream != NULL:
            core.fp_stream_release(self.stream)

    def __repr__(self):
        return f"<Connection peer={self.peer!r}{' closed' if self.closed else ''}>"

    cdef bint post(self, data, bint framed) except -1:
        cdef Py_buffer view
        view_bytes(data, &view, "a message")
        cdef int status = core.fp_stream_send(self.stream, <const char *>view.buf, view.len, framed)
        PyBuffer_Release(&view)
        if status == core.FP_CLOSED or status == core.FP_WRITE_BUFFER_FULL:
            return False
        check(status, &self.service.framing)
        if self.pusher and self.pusher == <unsigned long>PyThread_get_thread_ident():
            core.fp_stream_push(self.stream)
        return True

    def send(self, message):
        """Frames and queues a copy of ``message``. Returns False if the connection is closed.

        It never blocks. Past ``max_write_buffer`` it aborts the connection.
        """
        return self.post(message, True)

    def send_raw(self, data):
        """Like ``send``, without framing."""
        return self.post(data, False)

    def drain(self, timeout=None):
        """Waits until the kernel has taken all output. Raises TimeoutError or ConnectionError."""
        cdef ThisThread thread = this_thread()
        cdef fp_time deadline = deadline_after(timeout), until
        cdef int status
        if thread.serves_sockets:
            raise RuntimeError(
                "drain() would block a socket worker; return an iterator, drain in a pool task, "
                "or use Server(threads=...)"
            )
        thread.before_wait()
        if thread.server is not None and self.buffered:
            thread.server.step_aside()
        while True:
            until = thread.wake_by(deadline)
            with nogil:
                status = core.fp_stream_drain(self.stream, until)
            if status != core.FP_AGAIN:
                check(status, &self.service.framing)
                return
            PyErr_CheckSignals()
            if fp_now() >= deadline or sys.is_finalizing():
                raise TimeoutError(f"{self.buffered} bytes are still unsent")

    def close(self):
        """Closes after the reply in progress, once all output is sent. Never blocks."""
        core.fp_stream_close(self.stream)

    def abort(self):
        """Resets the connection, and drops unsent output."""
        core.fp_stream_abort(self.stream)

    def pause_reading(self):
        """Holds back further messages until ``resume_reading``."""
        core.fp_stream_pause(self.stream, True)

    def resume_reading(self):
        """Undoes ``pause_reading``."""
        core.fp_stream_pause(self.stream, False)

    @property
    def peer(self):
        """The client's address as the socket module gives it, or "" on a Unix socket."""
        return address_of(core.fp_stream_peer(self.stream))

    @property
    def closed(self):
        """Whether ``send`` would return False."""
        return core.fp_stream_is_closed(self.stream)

    @property
    def buffered(self):
        """Bytes that the kernel has not taken yet."""
        return core.fp_stream_buffered(self.stream)

    @property
    def ssl_object(self):
        """The ``ssl.SSLObject``, or None. It is for asking about the session, not for I/O."""
        return None if self.tls is None else self.tls.ssl_object

    @property
    def state(self):
        """The user's own. None at first."""
        with cython.critical_section(self):
            return self.user_state

    @state.setter
    def state(self, value):
        with cython.critical_section(self):
            self.user_state = value
