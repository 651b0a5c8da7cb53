/* The part of a stream that other threads share: what they may ask for, and the turn's side of each
 * exchange. Requests name the stream, never a descriptor, so they cannot reach a later client. */
#include "stream/parts.h"

enum { WANT_TURN = 1, WANT_CLOSE = 2, WANT_RESUME = 4 };

typedef struct {
    fp_link link;
    fp_parker parker;
} drainer;

void fp_mailbox_init(fp_mailbox *box) {
    fp_mutex_init(&box->lock);
    fp_link_init(&box->drainers);
    fp_store(&box->references, 1);
}

void fp_stream_retain(fp_stream *stream) { fp_add(&stream->mailbox.references, 1); }

void fp_stream_release(fp_stream *stream) {
    if (fp_add(&stream->mailbox.references, -1) == 1)
        stream->transport->destroy(stream);
}

/* The lock is held. One wake covers all requests until a turn takes them. */
static void request(fp_stream *stream, int what) {
    fp_mailbox *box = &stream->mailbox;
    if (box->gone)
        return;
    int earlier = fp_load(&box->requests);
    fp_publish(&box->requests, earlier | what);
    if (!earlier)
        stream->transport->wake(stream);
}

void fp_request_turn(fp_stream *stream) {
    fp_lock(&stream->mailbox.lock);
    request(stream, WANT_TURN);
    fp_unlock(&stream->mailbox.lock);
}

static void request_abort(fp_stream *stream, int reason) {
    if (!stream->mailbox.abort_reason)
        stream->mailbox.abort_reason = reason;
    fp_store(&stream->mailbox.closed, true);
    request(stream, WANT_TURN);
}

static int post_bytes(fp_stream *stream, const char *data, size_t size, bool framed) {
    fp_mailbox *box = &stream->mailbox;
    if (fp_load(&box->closed)) {
        box->lost_bytes = true;
        return FP_CLOSED;
    }
    const fp_framing *framing = &stream->protocol->framing;
    size_t total = box->posted.size + box->backlog - box->exempt + size +
                   (framed ? fp_framing_overhead(framing) : 0);
    if (total > stream->limits->max_write_buffer) {
        request_abort(stream, FP_WRITE_BUFFER_FULL);
        return FP_WRITE_BUFFER_FULL;
    }
    int error = framed ? fp_framing_wrap(framing, data, size, &box->posted)
                       : fp_buffer_append(&box->posted, data, size);
    if (!error)
        request(stream, WANT_TURN);
    return error;
}

int fp_stream_send(fp_stream *stream, const char *data, size_t size, bool framed) {
    fp_lock(&stream->mailbox.lock);
    int error = post_bytes(stream, data, size, framed);
    fp_unlock(&stream->mailbox.lock);
    return error;
}

bool fp_stream_is_closed(fp_stream *stream) { return fp_load(&stream->mailbox.closed); }

void fp_stream_close(fp_stream *stream) {
    fp_lock(&stream->mailbox.lock);
    stream->mailbox.close_wanted = true;
    fp_store(&stream->mailbox.closed, true);
    request(stream, WANT_CLOSE);
    fp_unlock(&stream->mailbox.lock);
}

void fp_stream_abort(fp_stream *stream) {
    fp_lock(&stream->mailbox.lock);
    if (!stream->mailbox.gone)
        request_abort(stream, FP_ABORTED);
    fp_unlock(&stream->mailbox.lock);
}

void fp_stream_pause(fp_stream *stream, bool paused) {
    fp_lock(&stream->mailbox.lock);
    stream->mailbox.pause_wanted = paused;
    request(stream, WANT_TURN);
    fp_unlock(&stream->mailbox.lock);
}

void fp_stream_notify(fp_stream *stream) {
    fp_lock(&stream->mailbox.lock);
    request(stream, WANT_RESUME);
    fp_unlock(&stream->mailbox.lock);
}

size_t fp_stream_buffered(fp_stream *stream) {
    fp_mailbox *box = &stream->mailbox;
    fp_lock(&box->lock);
    size_t size = box->gone ? 0 : box->posted.size + box->backlog;
    fp_unlock(&box->lock);
    return size;
}

/* The lock is held. After our own close, draining is how a caller learns that all went out. */
static int drain_status(fp_mailbox *box) {
    if (box->lost_bytes || box->abort_reason || (box->gone && !box->close_wanted))
        return FP_CLOSED;
    return box->posted.size || box->backlog ? FP_AGAIN : FP_OK;
}

/* Lets go of the lock until the output has gone or the stream has ended, or else returns false. */
static bool unlock_and_wait(fp_mailbox *box, fp_time deadline) {
    drainer self;
    fp_parker_init(&self.parker);
    fp_list_append(&box->drainers, &self.link);
    fp_unlock(&box->lock);
    fp_park(&self.parker, deadline);
    fp_lock(&box->lock);
    bool woken = !fp_linked(&self.link);
    fp_unlink(&self.link);
    fp_parker_destroy(&self.parker);
    return woken;
}

int fp_stream_drain(fp_stream *stream, fp_time deadline) {
    fp_mailbox *box = &stream->mailbox;
    fp_lock(&box->lock);
    int status = drain_status(box);
    if (status == FP_AGAIN && unlock_and_wait(box, deadline))
        status = box->gone && (box->backlog || box->posted.size) ? FP_CLOSED : FP_OK;
    fp_unlock(&box->lock);
    return status;
}

bool fp_stream_await_loss(fp_stream *stream, fp_time deadline) {
    fp_mailbox *box = &stream->mailbox;
    fp_lock(&box->lock);
    while (!box->gone && !box->abort_reason && deadline && unlock_and_wait(box, deadline))
        continue;
    bool lost = box->gone || box->abort_reason;
    fp_unlock(&box->lock);
    return lost;
}

/* Under the lock, which keeps each drainer's stack alive. */
static void wake_drainers(fp_mailbox *box) {
    while (!fp_list_empty(&box->drainers))
        fp_unpark(&FP_CONTAINER(fp_list_pop(&box->drainers), drainer, link)->parker);
}

fp_requests fp_mailbox_take(fp_mailbox *box, bool seal) {
    fp_lock(&box->lock);
    int wanted = fp_exchange(&box->requests, 0);
    fp_requests requests = {.posted = box->posted,
                            .abort_reason = box->abort_reason,
                            .paused = box->pause_wanted,
                            .notified = (wanted & WANT_RESUME) != 0,
                            .close = (wanted & WANT_CLOSE) != 0};
    box->backlog += box->posted.size;
    box->posted = (fp_buffer){0};
    if (seal)
        fp_store(&box->closed, true);
    fp_unlock(&box->lock);
    return requests;
}

void fp_mailbox_set_backlog(fp_mailbox *box, size_t backlog, size_t new_replies) {
    /* We do not keep track of which bytes have gone, and take it that replies go last. */
    size_t exempt = box->exempt + new_replies < backlog ? box->exempt + new_replies : backlog;
    if (box->backlog == backlog && box->exempt == exempt)
        return;
    fp_lock(&box->lock);
    box->backlog = backlog;
    box->exempt = exempt;
    if (!backlog && !box->posted.size)
        wake_drainers(box);
    fp_unlock(&box->lock);
}

void fp_mailbox_close(fp_mailbox *box, bool failed) {
    fp_lock(&box->lock);
    box->gone = true;
    fp_store(&box->closed, true);
    /* From here on the backlog counts what was lost. */
    box->backlog = failed ? box->backlog + box->posted.size : 0;
    box->lost_bytes |= box->backlog > 0;
    fp_buffer_free(&box->posted);
    wake_drainers(box);
    fp_unlock(&box->lock);
}

void fp_stream_disown(fp_stream *stream) {
    fp_mutex_init(&stream->mailbox.lock);
    fp_store(&stream->mailbox.closed, true);
    stream->mailbox.gone = stream->mailbox.lost_bytes = true;
}
