# csrc/net, and the parts of csrc/os and csrc/poller that deal in sockets, as Cython sees them.

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, intptr_t, uint16_t, uint32_t, uint8_t

from fastpool cimport fp_call, fp_handler
from fastpool._os cimport fp_atomic, fp_bool, fp_mutex, fp_time


cdef extern from "os/socket.h" nogil:
    enum:
        FP_OK, FP_AGAIN, FP_NO_MEMORY, FP_TOO_LARGE, FP_INCOMPLETE, FP_HOLDS_DELIMITER
        FP_EXCEEDS_PREFIX, FP_WRITE_BUFFER_FULL, FP_CLOSED, FP_ABORTED, FP_IDLE_TIMEOUT
        FP_HANDSHAKE_TIMEOUT, FP_STALLED, FP_STOP_TIMEOUT, FP_NATIVE_FAILED, FP_HOST_FAILED
        FP_MISMATCH, FP_READ, FP_WRITE

    ctypedef intptr_t fp_socket

    ctypedef struct fp_peer:
        uint8_t version
        uint16_t port
        uint32_t flow, scope
        uint8_t address[16]

    ctypedef struct fp_span:
        char *data
        size_t size

    int fp_socket_prepare(fp_socket socket)
    int fp_socket_receive(fp_socket socket, char *data, size_t size, size_t *done)
    int fp_socket_scatter(fp_socket socket, const fp_span *spans, size_t count, size_t *done,
                          fp_bool *truncated, fp_peer *sender)
    int fp_socket_send(fp_socket socket, const char *data, size_t size, size_t *done)
    int fp_socket_wait(fp_socket socket, unsigned interest, fp_time deadline)
    int fp_socket_undelivered(fp_socket socket)
    void fp_socket_shutdown(fp_socket socket, bint reading_too)


cdef extern from "net/framing.h" nogil:
    ctypedef struct fp_buffer:
        size_t start, size

    char *fp_buffer_data(const fp_buffer *buffer)
    char *fp_buffer_end(const fp_buffer *buffer)
    int fp_buffer_reserve(fp_buffer *buffer, size_t extra)
    int fp_buffer_append(fp_buffer *buffer, const char *data, size_t size)
    void fp_buffer_reset(fp_buffer *buffer, size_t keep)
    void fp_buffer_free(fp_buffer *buffer)

    enum:
        FP_RAW, FP_LINES, FP_DELIMITED, FP_PREFIXED, FP_FIXED, FP_FIXED_BATCH

    ctypedef struct fp_framing:
        int kind
        size_t max_size, width
        const char *delimiter
        bint little_endian

    ctypedef struct fp_frame:
        const char *data
        size_t size, consumed

    int fp_framing_cut(const fp_framing *framing, const char *data, size_t size, size_t *scanned,
                       fp_frame *frame)
    int fp_framing_wrap(const fp_framing *framing, const char *data, size_t size, fp_buffer *out)


cdef extern from "net/conn.h":
    ctypedef struct fp_backend:
        const char *name

    ctypedef struct fp_block:
        char *data

    ctypedef struct fp_worker:
        void *host
        fp_block *block
        size_t block_used, flushes
        fp_buffer plaintext

    ctypedef struct fp_conn:
        fp_worker *worker
        void *host
        int phase, error
        bint established, at_eof, streaming
        size_t in_flight
        ptrdiff_t native_code
        fp_peer peer
        fp_atomic closed

    ctypedef struct fp_hooks:
        void (*enter)(fp_worker *worker) noexcept
        void (*leave)(fp_worker *worker) noexcept
        void (*open)(fp_conn *conn) noexcept
        void (*message)(fp_conn *conn, const char *data, size_t size) noexcept
        void (*resume)(fp_conn *conn) noexcept
        void (*decrypt)(fp_conn *conn, const char *data, size_t size) noexcept
        void (*encrypt)(fp_conn *conn, const char *data, size_t size, fp_bool last) noexcept
        void (*closed)(fp_conn *conn) noexcept

    ctypedef struct fp_config:
        fp_hooks hooks
        fp_framing framing
        fp_handler native
        void *user_data
        bint tls, report_open, report_close
        size_t workers, buffer_size, max_connections, max_in_flight
        size_t write_high_water, max_write_buffer
        fp_time idle_timeout, handshake_timeout

    ctypedef struct fp_stats:
        int64_t connections, accepted, messages, bytes_received, bytes_sent, errors

    ctypedef struct fp_engine:
        fp_config config
        fp_worker *workers
        fp_mutex registry
        fp_atomic stopping, forked


cdef extern from "net/conn.h" nogil:
    enum:
        FP_FLUSHING, FP_TURN_LIMIT, FP_MAX_UNCONSUMED

    const fp_backend *fp_backend_at(size_t index)
    void fp_block_retain(fp_block *block)
    void fp_block_release(fp_block *block)

    int fp_engine_create(const fp_config *config, const fp_backend *backend, fp_socket listener,
                         fp_engine **engine)
    void fp_engine_destroy(fp_engine *engine)
    bint fp_engine_start(fp_engine *engine)
    void fp_engine_await_threads(fp_engine *engine)
    void fp_engine_leave(fp_engine *engine)
    void fp_engine_stop(fp_engine *engine, fp_time deadline)
    int fp_engine_adopt(fp_engine *engine, fp_socket socket)
    void fp_engine_stats(fp_engine *engine, fp_stats *stats)
    void fp_engine_disown(fp_engine *engine)
    int fp_acceptor_run(fp_engine *engine)

    void fp_conn_establish(fp_conn *conn)
    int fp_conn_reply(fp_conn *conn, const char *data, size_t size)
    void fp_conn_emit(fp_conn *conn, const char *data, size_t size)
    bint fp_conn_lend(fp_conn *conn, const char *data, size_t size)
    void fp_conn_finish(fp_conn *conn, int error)
    void fp_conn_break(fp_conn *conn, int error)
    void fp_conn_sync(fp_conn *conn)
    bint fp_conn_has_room(const fp_conn *conn)

    void fp_conn_retain(fp_conn *conn)
    void fp_conn_release(fp_conn *conn)
    int fp_conn_send(fp_conn *conn, const char *data, size_t size, bint framed)
    void fp_conn_close(fp_conn *conn)
    void fp_conn_abort(fp_conn *conn)
    void fp_conn_pause(fp_conn *conn, bint paused)
    void fp_conn_notify(fp_conn *conn)
    size_t fp_conn_buffered(fp_conn *conn)
    int fp_conn_drain(fp_conn *conn, fp_time deadline)

    ptrdiff_t fp_echo(fp_call *call, const char *data, size_t size) noexcept
    ptrdiff_t fp_discard(fp_call *call, const char *data, size_t size) noexcept
