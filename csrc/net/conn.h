/* One connection. Its worker gives it turns, each in three steps:
 *
 *   fp_conn_receive   one read into the worker's buffer                      (transfer.c)
 *   fp_conn_handle    messages go to the handler, replies to the stage       (conn.c)
 *   fp_conn_flush     one send, then timers, interest and the end            (transfer.c)
 *
 * A batch does each step for all its connections before the next, so the host is entered once.
 * Other threads never touch the socket: they leave requests (remote.c). Bytes go out in the order
 * in which they were sent or replied. */
#ifndef FP_NET_CONN_H
#define FP_NET_CONN_H

#include "net/engine.h"

/* How much a native handler without framing may leave unconsumed. */
#define FP_MAX_UNCONSUMED ((size_t)16 << 20)
/* Messages, or items of an iterator, for one connection in one turn. */
#define FP_TURN_LIMIT 1024

/* A connection only moves down this list. */
enum fp_phase {
    FP_NEW,
    FP_HANDSHAKE,
    FP_OPEN,
    FP_FINISHING, /* no more messages; replies are still being made */
    FP_FLUSHING,  /* no more replies; the last bytes are going out */
    FP_LINGERING, /* all sent; input is discarded, since closing on it would reset the peer */
    FP_ENDED
};

enum fp_request {
    FP_WANT_SEND = 1,
    FP_WANT_CLOSE = 2,
    FP_WANT_ABORT = 4,
    FP_WANT_RESUME = 8,
    FP_WANT_PAUSE_CHANGE = 16
};

struct fp_conn {
    /* The worker's thread alone. */
    fp_watch watch;
    fp_worker *worker;
    const fp_config *config;
    void *host;
    int phase;
    int error;       /* the first thing that went wrong */
    unsigned events; /* from the poller, for this turn */
    bool established, heard_message;
    bool starved;   /* `input` holds no whole message */
    bool at_eof;    /* the peer will send no more */
    bool paused;    /* the worker's copy of `pause_wanted` */
    bool streaming; /* set by the host while it has an iterator to draw from */
    bool notified;  /* `resume` is owed a call */
    bool impatient; /* we chose to close, and will not wait for ever on the peer */
    bool timer_due, progressed;
    bool hung_up;       /* the poller would report that for ever, so it is not asked */
    bool reset;         /* end with a reset, so that the peer knows that something is missing */
    bool stopping;      /* the server is closing */
    bool overtime;      /* stopping, and waiting only for the rest of one message */
    size_t in_flight;   /* the host's count of unresolved futures */
    size_t stop_budget; /* bytes that had arrived when the server began to close */
    size_t scanned;
    ptrdiff_t native_code;
    int undelivered; /* the kernel's count when last asked */
    fp_time active, discarded_at;
    fp_buffer input, output;
    fp_link ready, timer;
    fp_call call;
    fp_peer peer;

    /* This turn's. Replies are either lent or in the worker's stage, never both. */
    const char *received, *lent;
    size_t received_size, staged_at, staged_size;

    fp_link member; /* under the registry lock */
    fp_link inbox;  /* under the worker's inbox lock */
    fp_atomic references;

    /* Under `lock`. Until `gone`, the worker is alive. */
    fp_mutex lock;
    fp_atomic requests; /* may be read without it */
    fp_atomic closed;   /* likewise; sends are refused */
    fp_buffer posted;   /* sent, and not yet taken by the worker */
    size_t backlog;     /* taken by the worker, and not yet by the kernel; only it writes this */
    int abort_reason;
    bool pause_wanted, close_wanted, lost_bytes, gone;
    fp_link drainers;
};

/* For the worker. */
fp_conn *fp_conn_create(fp_worker *worker, fp_socket socket, const fp_peer *peer);
void fp_conn_receive(fp_conn *conn);
void fp_conn_handle(fp_conn *conn);
/* Returns true if the connection has ended; fp_conn_bury must follow. */
bool fp_conn_flush(fp_conn *conn);
void fp_conn_bury(fp_conn *conn);
void fp_conn_begin_stop(fp_conn *conn);
/* Acts on other threads' requests. With `seal`, later sends are refused. */
void fp_conn_take_requests(fp_conn *conn, bool seal);
void fp_conn_publish_backlog(fp_conn *conn);
void fp_conn_publish_end(fp_conn *conn);
/* Applies the timeouts, and files the connection in the right timer list (timeout.c). */
void fp_conn_check_time(fp_conn *conn);
void fp_conn_set_timer(fp_conn *conn);
ptrdiff_t fp_conn_call_native(fp_conn *conn, const char *data, size_t size);
void fp_conn_init_call(fp_conn *conn);

/* For hooks, during fp_conn_handle. */
void fp_conn_establish(fp_conn *conn);
/* Stages a framed reply. A failure is the caller's to act on. */
int fp_conn_reply(fp_conn *conn, const char *data, size_t size);
/* Stages bytes as they are. */
void fp_conn_emit(fp_conn *conn, const char *data, size_t size);
/* Tries to reply without a copy. If it returns true, `data` must stay until `flushes` rises. */
bool fp_conn_lend(fp_conn *conn, const char *data, size_t size);
/* Closes after the replies in progress. `error` may be 0. */
void fp_conn_finish(fp_conn *conn, int error);
/* Ends in this turn, and drops what is unsent. */
void fp_conn_break(fp_conn *conn, int error);

static inline void fp_conn_sync(fp_conn *conn) {
    if (fp_load(&conn->requests))
        fp_conn_take_requests(conn, false);
}

static inline bool fp_conn_has_room(const fp_conn *conn) {
    return conn->phase < FP_FLUSHING &&
           conn->output.size + conn->staged_size <= conn->config->write_high_water;
}

static inline bool fp_conn_takes_messages(const fp_conn *conn) {
    return conn->phase == FP_OPEN && (!conn->paused || conn->stopping) && !conn->streaming &&
           conn->in_flight < conn->config->max_in_flight && fp_conn_has_room(conn);
}

/* For any thread that holds a reference. */
void fp_conn_retain(fp_conn *conn);
void fp_conn_release(fp_conn *conn);
/* Copies. Returns FP_CLOSED, FP_WRITE_BUFFER_FULL (and aborts), or a framing error. */
int fp_conn_send(fp_conn *conn, const char *data, size_t size, bool framed);
void fp_conn_close(fp_conn *conn);
void fp_conn_abort(fp_conn *conn);
void fp_conn_pause(fp_conn *conn, bool paused);
/* Asks for a call of the `resume` hook. */
void fp_conn_notify(fp_conn *conn);
size_t fp_conn_buffered(fp_conn *conn);
/* Blocks until the kernel has every byte. FP_AGAIN at the deadline, FP_CLOSED if it never will. */
int fp_conn_drain(fp_conn *conn, fp_time deadline);

/* Built-in handlers. */
ptrdiff_t fp_echo(fp_call *call, const char *data, size_t size);
ptrdiff_t fp_discard(fp_call *call, const char *data, size_t size);

#endif
