"""A client's end of a connection: framed messages over a socket, on the calling thread.

One thread at a time may send, and one may receive. Client sees to that.
"""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memset

from fastpool._os cimport (
    FP_MILLISECOND, FP_SECOND, fp_add, fp_atomic, fp_bool, fp_earlier, fp_exchange, fp_load, fp_now,
    fp_spin, fp_spin_until, fp_time,
)
from fastpool._wait cimport deadline_after
from fastpool.net cimport _core as core
from fastpool.net._convert cimport check, load_framing, view_bytes
from fastpool.net._core cimport fp_buffer, fp_frame, fp_framing, fp_socket
from fastpool.net._tls cimport Tls

from fastpool._semaphore import Semaphore

cdef enum:
    READ_SIZE = 1 << 16
    KEEP = 1 << 20  # the most buffer that is kept between messages

# One attempt to move bytes. `space` is NULL for a caller that is not receiving.
ctypedef struct Transfer:
    fp_socket socket
    const char *unsent
    size_t unsent_size
    char *space
    size_t received
    int receive_status


cdef fp_bool try_receive(void *argument) noexcept nogil:
    cdef Transfer *transfer = <Transfer *>argument
    transfer.receive_status = core.fp_socket_receive(
        transfer.socket, transfer.space, READ_SIZE, &transfer.received
    )
    return transfer.receive_status != core.FP_AGAIN


cdef int move_bytes(Transfer *transfer, fp_spin *spin, fp_time until) noexcept nogil:
    # Sends what it can, and waits for input or room. Returns the error of a send.
    cdef size_t sent = 0
    cdef int status = core.FP_OK
    transfer.receive_status = core.FP_AGAIN
    if transfer.unsent_size:
        status = core.fp_socket_send(transfer.socket, transfer.unsent, transfer.unsent_size, &sent)
        transfer.unsent += sent
        transfer.unsent_size -= sent
    if status and status != core.FP_AGAIN:
        return status
    if transfer.space == NULL:
        if transfer.unsent_size:
            core.fp_socket_wait(transfer.socket, core.FP_WRITE, until)
    elif transfer.unsent_size:
        core.fp_socket_wait(transfer.socket, core.FP_READ | core.FP_WRITE, until)
        try_receive(transfer)
    elif not fp_spin_until(spin, try_receive, transfer):
        core.fp_socket_wait(transfer.socket, core.FP_READ, until)
        try_receive(transfer)
    return core.FP_OK


@cython.final
cdef class Channel:
    cdef object sock, framing_object
    cdef fp_socket handle
    cdef fp_framing framing
    cdef Tls tls
    cdef object tls_lock
    # The descriptor is closed by whoever leaves last, so no thread can use a reused one.
    cdef fp_atomic users, closing
    cdef bint has_sent  # with `send`, so no reply shows that it arrived

    # The receiver's.
    cdef fp_buffer input, ciphertext
    cdef size_t scanned
    cdef fp_spin spin
    cdef bint at_eof

    def __init__(self, framing):
        load_framing(&self.framing, framing)
        self.framing_object = framing

    def __dealloc__(self):
        core.fp_buffer_free(&self.input)
        core.fp_buffer_free(&self.ciphertext)

    def open(self, sock, Tls tls, timeout):
        self.sock = sock
        self.handle = sock.fileno()
        self.tls = tls
        self.tls_lock = Semaphore()
        fp_add(&self.users, 1)
        cdef fp_time deadline = deadline_after(timeout)
        try:
            check(core.fp_socket_prepare(self.handle), NULL)
            while tls is not None and not tls.handshake():
                self.send_all(self.encrypt(NULL, 0, False), deadline)
                self.receive_some(deadline)
            if tls is not None:
                self.send_all(self.encrypt(NULL, 0, False), deadline)
        except BaseException:
            self.abort()
            raise

    cdef int enter(self) except -1:
        fp_add(&self.users, 1)
        if fp_load(&self.closing):
            self.leave()
            raise ConnectionError("the client is closed")
        return 0

    cdef int leave(self) except -1:
        if fp_add(&self.users, -1) == 1:
            self.sock.close()
        return 0

    cdef int abort(self) except -1:
        if not fp_exchange(&self.closing, True):
            if fp_load(&self.users) > 1:
                core.fp_socket_shutdown(self.handle, True)  # wakes the others
            self.leave()
        return 0

    def close(self):
        try:
            self.enter()
        except ConnectionError:
            return
        try:
            if fp_load(&self.users) == 2:  # nobody is in a call
                self.say_goodbye()
        except OSError:
            pass
        finally:
            self.leave()
            self.abort()

    cdef int say_goodbye(self) except -1:
        cdef char ignored[4096]
        cdef size_t size = 1
        cdef int status = core.FP_OK, undelivered = 0, before
        cdef fp_time deadline = fp_now() + FP_SECOND
        if self.tls is not None:
            self.send_all(self.encrypt(NULL, 0, True), deadline)
        if not self.has_sent:
            return 0
        # Input that meets a closed socket causes a reset, which can destroy what we sent last. So
        # wait for the server's end of stream, for as long as it is taking our bytes.
        core.fp_socket_shutdown(self.handle, False)
        while (status == core.FP_AGAIN or (not status and size)) and fp_now() < deadline:
            with nogil:
                core.fp_socket_wait(self.handle, core.FP_READ, fp_now() + 50 * FP_MILLISECOND)
                status = core.fp_socket_receive(self.handle, ignored, sizeof(ignored), &size)
            before, undelivered = undelivered, core.fp_socket_undelivered(self.handle)
            if undelivered < before:
                deadline = fp_now() + FP_SECOND
            PyErr_CheckSignals()
        return 0

    # Bytes.

    cdef bytes encrypt(self, const char *data, size_t size, bint last):
        with self.tls_lock:
            return self.tls.encrypt(data, size, last)

    cdef bytes encode(self, messages):
        cdef fp_buffer framed
        cdef Py_buffer view
        cdef int status
        memset(&framed, 0, sizeof(framed))
        try:
            for message in messages:
                view_bytes(message, &view, "a message")
                status = core.fp_framing_wrap(
                    &self.framing, <const char *>view.buf, view.len, &framed
                )
                PyBuffer_Release(&view)
                check(status, &self.framing)
            if self.tls is not None:
                return self.encrypt(core.fp_buffer_data(&framed), framed.size, False)
            return PyBytes_FromStringAndSize(core.fp_buffer_data(&framed), framed.size)
        finally:
            core.fp_buffer_free(&framed)

    cdef int step(self, Transfer *transfer, bint receiving, fp_time deadline) except -1:
        cdef fp_buffer *target = &self.input if self.tls is None else &self.ciphertext
        # In slices on every thread: on Windows, neither Ctrl-C nor shutdown() ends a wait.
        cdef fp_time until = fp_earlier(deadline, fp_now() + 50 * FP_MILLISECOND)
        cdef int status
        transfer.socket = self.handle
        transfer.space = NULL
        if receiving:
            if self.at_eof and self.input.size:
                check(core.FP_INCOMPLETE, NULL)
            if self.at_eof:
                raise ConnectionError("the server closed the connection")
            check(core.fp_buffer_reserve(target, READ_SIZE), NULL)
            transfer.space = core.fp_buffer_end(target)
        with nogil:
            status = move_bytes(transfer, &self.spin, until)
        if fp_load(&self.closing):
            raise ConnectionError("the client is closed")
        check(status, NULL)
        if transfer.receive_status != core.FP_AGAIN:
            check(transfer.receive_status, NULL)
            self.at_eof = not transfer.received
            if self.tls is None:
                self.input.size += transfer.received
            else:
                with self.tls_lock:
                    self.tls.decrypt(transfer.space, transfer.received, &self.input)
                self.at_eof |= self.tls.at_eof
        PyErr_CheckSignals()
        return 0

    cdef int send_all(self, bytes data, fp_time deadline) except -1:
        cdef Transfer transfer
        transfer.unsent, transfer.unsent_size = data, len(data)
        while transfer.unsent_size:
            self.step(&transfer, False, deadline)
            if transfer.unsent_size and fp_now() >= deadline:
                raise TimeoutError("the server did not take the message in time")
        return 0

    cdef int receive_some(self, fp_time deadline) except -1:
        cdef Transfer transfer
        transfer.unsent, transfer.unsent_size = NULL, 0
        self.step(&transfer, True, deadline)
        if transfer.receive_status == core.FP_AGAIN and fp_now() >= deadline:
            raise TimeoutError("nothing came from the server in time")
        return 0

    # Messages.

    cdef object next_message(self, const fp_framing *framing):
        cdef fp_frame frame
        if not self.input.size:
            return None
        cdef int status = core.fp_framing_cut(
            framing, core.fp_buffer_data(&self.input), self.input.size, &self.scanned, &frame
        )
        if status == core.FP_AGAIN:
            return None
        check(status, framing)
        message = PyBytes_FromStringAndSize(frame.data, frame.size)
        self.input.start += frame.consumed
        self.input.size -= frame.consumed
        if not self.input.size:
            core.fp_buffer_reset(&self.input, KEEP)
        return message

    def exchange(self, messages, timeout):
        """One reply for each message. A failure once anything is sent closes the channel."""
        cdef fp_time deadline = deadline_after(timeout)
        cdef Py_ssize_t count = len(messages)
        cdef list replies = []
        cdef Transfer transfer
        cdef fp_framing framing = self.framing
        if framing.kind == core.FP_FIXED_BATCH:
            framing.kind = core.FP_FIXED
        self.enter()
        try:
            data = self.encode(messages)
            transfer.unsent, transfer.unsent_size = data, len(data)
            try:
                if self.input.size:
                    raise ConnectionError("the server sent more replies than there were requests")
                while len(replies) < count or transfer.unsent_size:
                    self.step(&transfer, len(replies) < count, deadline)
                    while len(replies) < count:
                        reply = self.next_message(&framing)
                        if reply is None:
                            break
                        replies.append(reply)
                    if (len(replies) < count or transfer.unsent_size) and fp_now() >= deadline:
                        raise TimeoutError("no reply came in time, so the client was closed")
            except BaseException:
                self.abort()
                raise
        finally:
            self.leave()
        return replies

    def send(self, message, timeout):
        self.enter()
        try:
            data = self.encode((message,))
            try:
                self.has_sent = True
                self.send_all(data, deadline_after(timeout))
            except BaseException:
                self.abort()
                raise
        finally:
            self.leave()

    def receive(self, timeout):
        cdef fp_time deadline = deadline_after(timeout)
        cdef bint late = False
        self.enter()
        try:
            while True:
                message = self.next_message(&self.framing)
                if message is not None:
                    return message
                if late:
                    raise TimeoutError("no whole message came in time")
                self.receive_some(deadline)
                late = fp_now() >= deadline
        finally:
            self.leave()
