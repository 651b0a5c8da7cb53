"""The user's handle on a connection."""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from cpython.exc cimport PyErr_CheckSignals

from fastpool._os cimport fp_load, fp_now, fp_time
from fastpool._wait cimport ThisThread, deadline_after, this_thread
from fastpool.net cimport _core as core
from fastpool.net._convert cimport address_of, check, view_bytes

import sys


@cython.final
cdef class Connection:
    """One client of a server. Any thread may use it, and it is hashed by identity."""

    def __cinit__(self, token):
        if token is not Connection:
            raise TypeError("connections are made by a server")

    def __dealloc__(self):
        if self.conn != NULL:
            core.fp_conn_release(self.conn)

    def __repr__(self):
        return f"<Connection peer={self.peer!r}{' closed' if self.closed else ''}>"

    cdef bint post(self, data, bint framed) except -1:
        cdef Py_buffer view
        view_bytes(data, &view, "a message")
        cdef int status = core.fp_conn_send(self.conn, <const char *>view.buf, view.len, framed)
        PyBuffer_Release(&view)
        if status == core.FP_CLOSED or status == core.FP_WRITE_BUFFER_FULL:
            return False
        check(status, self.framing)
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
                "drain() would block a socket worker; return an iterator, or drain in a pool task"
            )
        while True:
            until = thread.wake_by(deadline)
            with nogil:
                status = core.fp_conn_drain(self.conn, until)
            if status != core.FP_AGAIN:
                check(status, self.framing)
                return
            PyErr_CheckSignals()
            if fp_now() >= deadline or sys.is_finalizing():
                raise TimeoutError(f"{self.buffered} bytes are still unsent")

    def close(self):
        """Closes after the reply in progress, once all output is sent. Never blocks."""
        core.fp_conn_close(self.conn)

    def abort(self):
        """Resets the connection, and drops unsent output."""
        core.fp_conn_abort(self.conn)

    def pause_reading(self):
        """Holds back further messages until ``resume_reading``."""
        core.fp_conn_pause(self.conn, True)

    def resume_reading(self):
        """Undoes ``pause_reading``."""
        core.fp_conn_pause(self.conn, False)

    @property
    def peer(self):
        """The client's address as the socket module gives it, or "" on a Unix socket."""
        return address_of(&self.conn.peer)

    @property
    def closed(self):
        """Whether ``send`` would return False."""
        return fp_load(&self.conn.closed) != 0

    @property
    def buffered(self):
        """Bytes that the kernel has not taken yet."""
        return core.fp_conn_buffered(self.conn)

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
