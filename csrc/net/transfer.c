/* The first and last steps of a turn: all of a connection's socket calls, and its end. */
#include "net/conn.h"

/* An unsent tail this large takes the stage's memory with it and is not copied. */
#define HAND_OVER_SIZE ((size_t)1 << 20)

static bool wants_input(const fp_conn *conn) {
    if (conn->at_eof || conn->phase == FP_ENDED)
        return false;
    /* A closing connection reads and discards, so that a peer stuck in a send gets to its receive.
     */
    return conn->phase != FP_OPEN || (conn->starved && fp_conn_takes_messages(conn));
}

static void lose(fp_conn *conn, int error) {
    /* Once lingering, everything was sent and the peer may leave as it likes. */
    fp_conn_break(conn, conn->phase == FP_LINGERING ? FP_OK : error);
}

void fp_conn_receive(fp_conn *conn) {
    fp_worker *worker = conn->worker;
    conn->received_size = 0;
    if (!wants_input(conn)) {
        int error = conn->events & FP_HANGUP ? fp_socket_error(conn->watch.socket) : FP_OK;
        if (error)
            lose(conn, error);
        return;
    }
    /* Before a timeout is believed, look: the bytes may have come while the worker was busy. */
    if (!(conn->events & (FP_READ | FP_HANGUP)) && !conn->timer_due)
        return;
    conn->events &= ~(unsigned)FP_READ;

    size_t size = 0;
    char *space = fp_worker_space(worker);
    int error = space
                    ? fp_socket_receive(conn->watch.socket, space, conn->config->buffer_size, &size)
                    : FP_NO_MEMORY;
    if (error == FP_AGAIN)
        return;
    if (error) {
        lose(conn, error);
        return;
    }
    fp_count(&worker->bytes_received, (int64_t)size);
    if (!size) {
        conn->at_eof = true;
    } else if (conn->phase > FP_OPEN) {
        conn->discarded_at = worker->now;
    } else {
        conn->received = space;
        conn->received_size = size;
        conn->progressed = true;
        conn->stop_budget -= size < conn->stop_budget ? size : conn->stop_budget;
        worker->block_used += size;
    }
}

static size_t send_some(fp_conn *conn, const char *data, size_t size) {
    fp_worker *worker = conn->worker;
    size_t sent;
    fp_count(&worker->sends, 1);
    int error = fp_socket_send(conn->watch.socket, data, size, &sent);
    fp_count(&worker->bytes_sent, (int64_t)sent);
    fp_count(&worker->sends, 1);
    if (error && error != FP_AGAIN)
        lose(conn, error);
    else if (sent && sent < size && (conn->impatient || conn->config->idle_timeout < FP_NEVER))
        conn->undelivered = fp_socket_undelivered(conn->watch.socket);
    conn->progressed |= sent > 0;
    return sent;
}

/* Sends first, and keeps only what the kernel did not take. */
static void send_staged(fp_conn *conn) {
    fp_buffer *stage = &conn->worker->stage, *output = &conn->output;
    size_t size = conn->staged_size;
    bool queued = output->size > 0;

    if (size) {
        const char *data = conn->lent ? conn->lent : stage->memory + conn->staged_at;
        size_t sent = queued ? 0 : send_some(conn, data, size);
        if (!queued && !conn->lent && size == stage->size && size - sent >= HAND_OVER_SIZE) {
            *output = *stage;
            memset(stage, 0, sizeof *stage);
            fp_buffer_consume(output, sent);
        } else if (fp_buffer_append(output, data + sent, size - sent)) {
            fp_conn_break(conn, FP_NO_MEMORY);
        }
    }
    if (queued && conn->phase != FP_ENDED &&
        (conn->events & (FP_WRITE | FP_HANGUP) || conn->timer_due))
        fp_buffer_consume(output, send_some(conn, fp_buffer_data(output), output->size));
}

static void update_interest(fp_conn *conn) {
    fp_poller *poller = conn->worker->poller;
    unsigned interest = (wants_input(conn) ? FP_READ : 0u) | (conn->output.size ? FP_WRITE : 0u);
    conn->hung_up |= (conn->events & FP_HANGUP) != 0;
    if (conn->hung_up && !interest) {
        fp_poller_unwatch(poller, &conn->watch);
        return;
    }
    /* Most pauses end before the peer sends again, so stop listening only once it has. */
    if (!conn->at_eof && !conn->hung_up && !(conn->events & FP_READ))
        interest |= conn->watch.interest & FP_READ;
    int error = fp_poller_watch(poller, &conn->watch, interest);
    if (error)
        fp_conn_break(conn, error);
}

static bool has_work(const fp_conn *conn) {
    if (conn->streaming)
        return fp_conn_has_room(conn);
    return conn->phase == FP_FINISHING ? !conn->in_flight
                                       : !conn->starved && fp_conn_takes_messages(conn);
}

static void end(fp_conn *conn) {
    fp_worker *worker = conn->worker;
    fp_poller_unwatch(worker->poller, &conn->watch);
    fp_conn_publish_end(conn);
    fp_count(&worker->errors, conn->error != 0);
    fp_count(&worker->ended, 1);

    fp_lock(&worker->engine->registry);
    fp_unlink(&conn->member);
    fp_socket_close(conn->watch.socket, conn->reset);
    fp_unlock(&worker->engine->registry);

    fp_unlink(&conn->timer);
    fp_buffer_free(&conn->input);
    fp_buffer_free(&conn->output);
    if (conn->config->native && conn->established)
        fp_conn_call_native(conn, NULL, 0);
}

bool fp_conn_flush(fp_conn *conn) {
    if (conn->phase != FP_ENDED)
        send_staged(conn);
    conn->staged_size = 0;
    conn->lent = NULL;
    if (conn->phase == FP_FLUSHING && !conn->output.size) {
        /* Not only close: a forked child may still hold a copy of the descriptor. */
        fp_socket_shutdown(conn->watch.socket, false);
        conn->phase = FP_LINGERING;
    }
    if (conn->phase == FP_LINGERING && conn->at_eof)
        conn->phase = FP_ENDED;
    if (conn->phase != FP_ENDED)
        fp_conn_check_time(conn);
    if (conn->phase != FP_ENDED)
        update_interest(conn);
    if (conn->phase == FP_ENDED) {
        end(conn);
        return true;
    }
    fp_conn_publish_backlog(conn);
    fp_conn_set_timer(conn);
    if (has_work(conn))
        fp_list_append(&conn->worker->ready, &conn->ready);
    conn->events = 0;
    conn->timer_due = conn->progressed = false;
    return false;
}

void fp_conn_bury(fp_conn *conn) {
    int error = conn->error;
    bool handler_failed =
        error == FP_NATIVE_FAILED || error == FP_HOLDS_DELIMITER || error == FP_EXCEEDS_PREFIX;
    if (conn->host || conn->config->report_close || handler_failed) {
        fp_worker_enter(conn->worker);
        conn->config->hooks.closed(conn);
    }
    fp_conn_release(conn);
}

void fp_conn_begin_stop(fp_conn *conn) {
    conn->stopping = true;
    conn->stop_budget = fp_socket_unread(conn->watch.socket);
}
