/* The middle step of a turn: received bytes become messages, and replies are staged.
 * Nothing here touches a socket. */
#include "net/conn.h"

fp_conn *fp_conn_create(fp_worker *worker, fp_socket socket, const fp_peer *peer) {
    fp_conn *conn = fp_allocate_zeroed(sizeof *conn);
    if (!conn)
        return NULL;
    conn->watch.socket = socket;
    conn->worker = worker;
    conn->config = &worker->engine->config;
    conn->peer = *peer;
    conn->starved = true;
    fp_link_init(&conn->ready);
    fp_link_init(&conn->timer);
    fp_link_init(&conn->member);
    fp_link_init(&conn->inbox);
    fp_link_init(&conn->drainers);
    fp_mutex_init(&conn->lock);
    fp_store(&conn->references, 1);
    fp_conn_init_call(conn);
    return conn;
}

static const fp_hooks *enter_host(fp_conn *conn) {
    fp_worker_enter(conn->worker);
    return &conn->config->hooks;
}

static void stop_messages(fp_conn *conn, int error) {
    if (!conn->error)
        conn->error = error;
    if (conn->phase < FP_FINISHING)
        conn->phase = FP_FINISHING;
}

void fp_conn_finish(fp_conn *conn, int error) {
    stop_messages(conn, error);
    if (!conn->impatient)
        conn->progressed = true; /* the peer's time to read starts now */
    conn->impatient = true;
}

void fp_conn_break(fp_conn *conn, int error) {
    if (!conn->error)
        conn->error = error;
    conn->reset = true;
    conn->phase = FP_ENDED;
}

void fp_conn_establish(fp_conn *conn) {
    conn->phase = FP_OPEN;
    conn->established = conn->progressed = true;
    if (conn->config->report_open)
        enter_host(conn)->open(conn);
}

/* A second reply joins the lent one in the stage, so that both go in one send. */
static int recall_loan(fp_conn *conn) {
    int error =
        conn->lent ? fp_buffer_append(&conn->worker->stage, conn->lent, conn->staged_size) : FP_OK;
    if (!error)
        conn->lent = NULL;
    return error;
}

void fp_conn_emit(fp_conn *conn, const char *data, size_t size) {
    if (recall_loan(conn) || fp_buffer_append(&conn->worker->stage, data, size))
        fp_conn_break(conn, FP_NO_MEMORY);
    else
        conn->staged_size += size;
}

int fp_conn_reply(fp_conn *conn, const char *data, size_t size) {
    const fp_framing *framing = &conn->config->framing;
    fp_conn_sync(conn);
    int error = recall_loan(conn);
    if (!error)
        error = fp_framing_wrap(framing, data, size, &conn->worker->stage);
    if (!error)
        conn->staged_size += size + fp_framing_overhead(framing);
    return error;
}

bool fp_conn_lend(fp_conn *conn, const char *data, size_t size) {
    fp_conn_sync(conn);
    if (conn->staged_size || fp_framing_overhead(&conn->config->framing))
        return false;
    conn->lent = data;
    conn->staged_size = size;
    return true;
}

/* Returns how many bytes the handler took. */
static size_t deliver(fp_conn *conn, const fp_frame *frame) {
    size_t taken = frame->consumed;
    if (conn->config->native) {
        ptrdiff_t result = fp_conn_call_native(conn, frame->data, frame->size);
        bool raw = conn->config->framing.kind == FP_RAW;
        if (result < 0 || (raw && (size_t)result > frame->size)) {
            conn->native_code = result;
            fp_conn_finish(conn, FP_NATIVE_FAILED);
        } else if (raw) {
            taken = (size_t)result;
        }
    } else {
        enter_host(conn)->message(conn, frame->data, frame->size);
    }
    if (taken) {
        fp_count(&conn->worker->messages, 1);
        conn->heard_message = conn->progressed = true;
    }
    fp_conn_sync(conn);
    return taken;
}

/* Returns how many bytes were used up. */
static size_t deliver_all(fp_conn *conn, const char *data, size_t size) {
    size_t used = 0;
    for (int count = 0; used < size && count < FP_TURN_LIMIT && fp_conn_takes_messages(conn);
         count++) {
        fp_frame frame;
        int status = fp_framing_cut(&conn->config->framing, data + used, size - used,
                                    &conn->scanned, &frame);
        if (status == FP_OK) {
            size_t taken = deliver(conn, &frame);
            used += taken;
            if (!taken)
                status = size - used > FP_MAX_UNCONSUMED ? FP_TOO_LARGE : FP_AGAIN;
        }
        if (status == FP_AGAIN) {
            conn->starved = true;
            break;
        }
        if (status)
            fp_conn_finish(conn, status);
    }
    conn->starved |= used == size;
    return used;
}

/* Whole messages are handled where they were received. Only what is left over is copied. */
static void consume(fp_conn *conn, const char *data, size_t size) {
    fp_buffer *input = &conn->input;
    int error = FP_OK;
    if (size)
        conn->starved = false;
    if (conn->starved)
        return;
    if (input->size) {
        error = fp_buffer_append(input, data, size);
        if (!error)
            fp_buffer_consume(input, deliver_all(conn, fp_buffer_data(input), input->size));
    } else {
        size_t used = deliver_all(conn, data, size);
        if (conn->phase == FP_OPEN)
            error = fp_buffer_append(input, data + used, size - used);
    }
    if (error)
        fp_conn_finish(conn, error);
}

/* When the server closes, a connection is answered for all that had arrived by then. One that is
 * inside a message, or has yet to send its first, gets overtime for that message. */
static void wind_down(fp_conn *conn) {
    if (conn->at_eof && conn->starved && conn->phase <= FP_OPEN)
        stop_messages(conn, conn->input.size || !conn->established ? FP_INCOMPLETE : FP_OK);
    if (conn->stopping && conn->starved && !conn->stop_budget && conn->phase <= FP_OPEN) {
        if (conn->heard_message && (conn->overtime || !conn->input.size))
            stop_messages(conn, FP_OK);
        conn->overtime = true;
        conn->heard_message = false;
    }
}

static void encrypt_staged(fp_conn *conn, bool last) {
    fp_buffer *stage = &conn->worker->stage;
    size_t size = conn->staged_size;
    const char *data = conn->lent ? conn->lent : size ? stage->memory + conn->staged_at : NULL;
    stage->size = conn->staged_at;
    conn->staged_size = 0;
    conn->lent = NULL;
    enter_host(conn)->encrypt(conn, data, size, last);
}

void fp_conn_handle(fp_conn *conn) {
    fp_worker *worker = conn->worker;
    const char *data = conn->received;
    size_t size = conn->received_size;
    bool tls = conn->config->tls, sealed = false;

    conn->staged_at = worker->stage.size;
    if (conn->phase == FP_NEW) {
        conn->phase = FP_HANDSHAKE;
        conn->active = worker->now;
        if (!tls)
            fp_conn_establish(conn);
    }
    fp_conn_sync(conn);
    if (tls && size && conn->phase <= FP_OPEN) {
        fp_buffer_reset(&worker->plaintext, 4 * conn->config->buffer_size + ((size_t)1 << 16));
        enter_host(conn)->decrypt(conn, data, size);
        data = fp_buffer_data(&worker->plaintext);
        size = worker->plaintext.size;
        fp_conn_sync(conn);
    }
    if (conn->phase < FP_FLUSHING &&
        (conn->notified || (conn->streaming && fp_conn_has_room(conn)))) {
        conn->notified = false; /* first: a notice that comes during the call is for next turn */
        conn->progressed = true;
        enter_host(conn)->resume(conn);
        fp_conn_sync(conn);
    }
    if (conn->phase == FP_OPEN)
        consume(conn, data, size);
    wind_down(conn);
    if (conn->phase == FP_FINISHING) {
        fp_buffer_free(&conn->input);
        if (!conn->in_flight && !conn->streaming) {
            fp_conn_take_requests(conn, true);
            sealed = conn->phase == FP_FINISHING;
        }
    }
    if (sealed)
        conn->phase = FP_FLUSHING;
    if (tls && conn->phase != FP_ENDED && (conn->received_size || conn->staged_size || sealed))
        encrypt_staged(conn, sealed);
}
