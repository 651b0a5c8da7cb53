/* What the passing of time does to a connection. */
#include "net/conn.h"

/* A connection that we are closing is aborted when its peer has read nothing for this long. */
#define STALL_TIME (5 * FP_SECOND)
/* A closing server waits this long for more of a message that has begun. */
#define OVERTIME (250 * FP_MILLISECOND)
/* Lingering ends when the peer has all our bytes and has been quiet this long, ... */
#define QUIET_TIME (50 * FP_MILLISECOND)
/* ... or this long, where the system cannot say what the peer has, ... */
#define BLIND_QUIET_TIME (500 * FP_MILLISECOND)
/* ... or after this long, if the peer will not stop sending. */
#define MAX_LINGER (2 * FP_SECOND)

/* A slow reader can drain the kernel's buffer for a long time before the socket is writable. */
static bool peer_is_reading(fp_conn *conn) {
    int before = conn->undelivered;
    conn->undelivered = fp_socket_undelivered(conn->watch.socket);
    return conn->undelivered > 1 && conn->undelivered != before;
}

static bool done_lingering(fp_conn *conn, fp_time now) {
    if (peer_is_reading(conn))
        conn->active = now;
    if (conn->undelivered > 1) /* our FIN counts as one */
        return false;
    fp_time quiet = fp_earlier(now - conn->active, now - conn->discarded_at);
    return quiet >= (conn->undelivered < 0 ? BLIND_QUIET_TIME : QUIET_TIME) ||
           now - conn->active >= MAX_LINGER;
}

static void time_out(fp_conn *conn, int error) {
    bool whole = !conn->output.size && !conn->streaming && error != FP_STALLED;
    fp_conn_break(conn, error);
    conn->reset = !whole;
}

void fp_conn_check_time(fp_conn *conn) {
    const fp_config *config = conn->config;
    fp_time now = conn->worker->now;
    bool handshaking = conn->phase == FP_HANDSHAKE;
    if (conn->timer_due && conn->in_flight && !conn->streaming)
        conn->progressed = true; /* the wait is ours, not the peer's */
    if (conn->progressed && !handshaking)
        conn->active = now;
    if (!conn->timer_due)
        return;

    fp_time silence = now - conn->active;
    fp_time limit =
        conn->impatient ? fp_earlier(config->idle_timeout, STALL_TIME) : config->idle_timeout;
    if (conn->phase == FP_LINGERING) {
        if (done_lingering(conn, now))
            conn->phase = FP_ENDED;
        else if (conn->undelivered > 1 && now - conn->active >= limit)
            time_out(conn, conn->impatient ? FP_STALLED : FP_IDLE_TIMEOUT);
    } else if (handshaking && silence >= config->handshake_timeout) {
        time_out(conn, FP_HANDSHAKE_TIMEOUT);
    } else if (conn->overtime && conn->phase <= FP_OPEN && conn->starved && silence >= OVERTIME) {
        fp_conn_finish(conn, conn->input.size ? FP_INCOMPLETE : FP_OK);
    } else if (!handshaking && silence >= limit) {
        if (peer_is_reading(conn))
            conn->active = now;
        else
            time_out(conn, conn->impatient ? FP_STALLED : FP_IDLE_TIMEOUT);
    }
}

void fp_conn_set_timer(fp_conn *conn) {
    fp_link *timers = conn->worker->timers, *list;
    if (conn->stopping || conn->phase == FP_LINGERING ||
        (conn->impatient && (conn->output.size || conn->streaming)))
        list = &timers[FP_CLOSING_TIMERS];
    else if (conn->phase == FP_HANDSHAKE)
        list = fp_linked(&conn->timer) ? NULL : &timers[FP_HANDSHAKE_TIMERS];
    else if (conn->config->idle_timeout < FP_NEVER)
        list = conn->active == conn->worker->now || !fp_linked(&conn->timer)
                   ? &timers[FP_IDLE_TIMERS]
                   : NULL;
    else {
        fp_unlink(&conn->timer);
        return;
    }
    if (list) {
        fp_unlink(&conn->timer);
        fp_list_append(list, &conn->timer);
    }
}
