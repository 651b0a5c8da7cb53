/* The part of a connection that other threads share: what they may ask for, and the worker's side
 * of each exchange. Requests name the connection, never its descriptor, so they cannot reach a
 * later client. */
#include "net/conn.h"

typedef struct {
    fp_link link;
    fp_parker parker;
} drainer;

void fp_conn_retain(fp_conn *conn) { fp_add(&conn->references, 1); }

void fp_conn_release(fp_conn *conn) {
    if (fp_add(&conn->references, -1) == 1)
        fp_free(conn);
}

/* The lock is held. One post covers all requests until the worker takes them. */
static void request(fp_conn *conn, int what) {
    if (conn->gone)
        return;
    int earlier = fp_load(&conn->requests);
    fp_publish(&conn->requests, earlier | what);
    if (!earlier)
        fp_worker_post(conn->worker, conn);
}

static void request_abort(fp_conn *conn, int reason) {
    if (!conn->abort_reason)
        conn->abort_reason = reason;
    fp_store(&conn->closed, true);
    request(conn, FP_WANT_ABORT);
}

static int post_bytes(fp_conn *conn, const char *data, size_t size, bool framed) {
    if (fp_load(&conn->closed)) {
        conn->lost_bytes = true;
        return FP_CLOSED;
    }
    const fp_framing *framing = &conn->config->framing;
    size_t total =
        conn->posted.size + conn->backlog + size + (framed ? fp_framing_overhead(framing) : 0);
    if (total > conn->config->max_write_buffer) {
        request_abort(conn, FP_WRITE_BUFFER_FULL);
        return FP_WRITE_BUFFER_FULL;
    }
    int error = framed ? fp_framing_wrap(framing, data, size, &conn->posted)
                       : fp_buffer_append(&conn->posted, data, size);
    if (!error)
        request(conn, FP_WANT_SEND);
    return error;
}

int fp_conn_send(fp_conn *conn, const char *data, size_t size, bool framed) {
    fp_lock(&conn->lock);
    int error = post_bytes(conn, data, size, framed);
    fp_unlock(&conn->lock);
    return error;
}

void fp_conn_close(fp_conn *conn) {
    fp_lock(&conn->lock);
    conn->close_wanted = true;
    fp_store(&conn->closed, true);
    request(conn, FP_WANT_CLOSE);
    fp_unlock(&conn->lock);
}

void fp_conn_abort(fp_conn *conn) {
    fp_lock(&conn->lock);
    if (!conn->gone)
        request_abort(conn, FP_ABORTED);
    fp_unlock(&conn->lock);
}

void fp_conn_pause(fp_conn *conn, bool paused) {
    fp_lock(&conn->lock);
    conn->pause_wanted = paused;
    request(conn, FP_WANT_PAUSE_CHANGE);
    fp_unlock(&conn->lock);
}

void fp_conn_notify(fp_conn *conn) {
    fp_lock(&conn->lock);
    request(conn, FP_WANT_RESUME);
    fp_unlock(&conn->lock);
}

size_t fp_conn_buffered(fp_conn *conn) {
    fp_lock(&conn->lock);
    size_t size = conn->gone ? 0 : conn->posted.size + conn->backlog;
    fp_unlock(&conn->lock);
    return size;
}

/* The lock is held. After our own close, draining is how a caller learns that all went out. */
static int drain_status(fp_conn *conn) {
    if (conn->lost_bytes || conn->abort_reason || (conn->gone && !conn->close_wanted))
        return FP_CLOSED;
    return conn->posted.size || conn->backlog ? FP_AGAIN : FP_OK;
}

int fp_conn_drain(fp_conn *conn, fp_time deadline) {
    fp_lock(&conn->lock);
    int status = drain_status(conn);
    if (status == FP_AGAIN) {
        drainer self;
        fp_parker_init(&self.parker);
        fp_list_append(&conn->drainers, &self.link);
        fp_unlock(&conn->lock);
        fp_park(&self.parker, deadline);
        fp_lock(&conn->lock);
        if (!fp_linked(&self.link))
            status = conn->gone && (conn->backlog || conn->posted.size) ? FP_CLOSED : FP_OK;
        fp_unlink(&self.link);
        fp_parker_destroy(&self.parker);
    }
    fp_unlock(&conn->lock);
    return status;
}

/* Under the lock, which keeps each drainer's stack alive. */
static void wake_drainers(fp_conn *conn) {
    while (!fp_list_empty(&conn->drainers))
        fp_unpark(&FP_CONTAINER(fp_list_pop(&conn->drainers), drainer, link)->parker);
}

void fp_conn_take_requests(fp_conn *conn, bool seal) {
    fp_lock(&conn->lock);
    int requests = fp_exchange(&conn->requests, 0), abort_reason = conn->abort_reason;
    fp_buffer posted = conn->posted;
    memset(&conn->posted, 0, sizeof conn->posted);
    conn->backlog += posted.size;
    conn->paused = conn->pause_wanted;
    if (seal)
        fp_store(&conn->closed, true);
    fp_unlock(&conn->lock);

    conn->notified |= (requests & FP_WANT_RESUME) != 0;
    if (abort_reason)
        fp_conn_break(conn, abort_reason);
    else if (posted.size)
        fp_conn_emit(conn, fp_buffer_data(&posted), posted.size);
    if (requests & FP_WANT_CLOSE)
        fp_conn_finish(conn, FP_OK);
    fp_buffer_free(&posted);
}

void fp_conn_publish_backlog(fp_conn *conn) {
    if (conn->backlog == conn->output.size)
        return;
    fp_lock(&conn->lock);
    conn->backlog = conn->output.size;
    if (!conn->backlog && !conn->posted.size)
        wake_drainers(conn);
    fp_unlock(&conn->lock);
}

void fp_conn_publish_end(fp_conn *conn) {
    fp_lock(&conn->lock);
    conn->gone = true;
    fp_store(&conn->closed, true);
    /* From here on the backlog counts what was lost. */
    conn->backlog = conn->error ? conn->backlog + conn->posted.size : 0;
    conn->lost_bytes |= conn->backlog > 0;
    fp_buffer_free(&conn->posted);
    wake_drainers(conn);
    fp_lock(&conn->worker->inbox_lock);
    fp_unlink(&conn->inbox);
    fp_unlock(&conn->worker->inbox_lock);
    fp_unlock(&conn->lock);
}
