"""One end of a TLS session, as a filter over bytes. The cryptography is the ssl module's.

One thread at a time may use it. TCP's end of stream never reaches OpenSSL, which would then refuse
to encrypt the replies that are still owed.
"""

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory

from fastpool.net._core cimport fp_buffer_end, fp_buffer_reserve

cdef object ssl = None  # imported with the first session: Python may be built without it

cdef enum:
    RECORD = 16384  # the most plaintext in one TLS record
    MAX_WRITE = 1 << 18  # a memory BIO never shrinks, so it is emptied this often


def check_context(context, bint server_side):
    global ssl
    import ssl
    if not isinstance(context, ssl.SSLContext):
        raise TypeError(f"ssl must be an ssl.SSLContext, not {type(context).__name__}")
    if context.protocol == (ssl.PROTOCOL_TLS_CLIENT if server_side else ssl.PROTOCOL_TLS_SERVER):
        purpose = "CLIENT_AUTH" if server_side else "SERVER_AUTH"
        raise ValueError(
            f"ssl is a {'client' if server_side else 'server'}'s context; "
            f"use ssl.create_default_context(ssl.Purpose.{purpose})"
        )


@cython.final
cdef class Tls:
    def __init__(self, context, bint server_side, hostname=None):
        self.incoming = ssl.MemoryBIO()
        self.outgoing = ssl.MemoryBIO()
        self.ssl_object = context.wrap_bio(self.incoming, self.outgoing, server_side, hostname)

    cdef int handshake(self) except -1:
        try:
            self.ssl_object.do_handshake()
            self.established = True
        except ssl.SSLWantReadError:
            pass
        return self.established

    cdef int decrypt(self, const char *data, size_t size, fp_buffer *plaintext) except -1:
        cdef size_t count
        self.incoming.write(PyMemoryView_FromMemory(<char *>data, size, PyBUF_READ))
        if not self.established and not self.handshake():
            return 0
        try:
            # Each read takes one whole record, so an empty BIO means that nothing is left.
            while self.incoming.pending and not self.at_eof:
                if fp_buffer_reserve(plaintext, RECORD):
                    raise MemoryError
                room = PyMemoryView_FromMemory(fp_buffer_end(plaintext), RECORD, PyBUF_WRITE)
                count = self.ssl_object.read(RECORD, room)
                plaintext.size += count
                self.at_eof = not count
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.at_eof = True
        return 0

    cdef bytes encrypt(self, const char *data, size_t size, bint last):
        # Returns all that is waiting to go out, handshake messages and alerts included.
        cdef list pieces = []
        cdef size_t count
        while size:
            count = self.ssl_object.write(
                PyMemoryView_FromMemory(<char *>data, min(size, <size_t>MAX_WRITE), PyBUF_READ)
            )
            data += count
            size -= count
            if size:
                pieces.append(self.outgoing.read())
        if last and self.established:
            try:
                self.ssl_object.unwrap()
            except ssl.SSLError:  # close_notify is written; we do not wait for the answer
                pass
        if not pieces:
            return self.outgoing.read()
        return b"".join([*pieces, self.outgoing.read()])
