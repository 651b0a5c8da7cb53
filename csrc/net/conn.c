#include "net/conn.h"

#include "net/binding.h"

#define RETRY_TIME (10 * FP_MILLISECOND)
/* A push gives up on a peer that has taken nothing for this long. */
#define PUSH_PATIENCE (100 * FP_MILLISECOND)

static fp_conn *conn_of(const fp_stream *stream) { return FP_CONTAINER(stream, fp_conn, stream); }

const fp_peer *fp_stream_peer(const fp_stream *stream) { return &conn_of(stream)->peer; }

static void set_peer(fp_stream *stream, const fp_origin *origin) {
    fp_peer *peer = &conn_of(stream)->peer;
    *peer = (fp_peer){.version = origin->version, .port = origin->port};
    memcpy(peer->address, origin->address, sizeof peer->address);
}

/* The socket is closed only after the stream is gone, so its lock keeps the descriptor ours. */

int fp_stream_local(fp_stream *stream, fp_endpoint *local) {
    fp_lock(&stream->mailbox.lock);
    int error = stream->mailbox.gone ? FP_CLOSED
                                     : fp_socket_local(conn_of(stream)->handle.watch.socket, local);
    fp_unlock(&stream->mailbox.lock);
    return error;
}

int fp_stream_set_option(fp_stream *stream, int level, int option, const char *value, size_t size) {
    fp_lock(&stream->mailbox.lock);
    int error = stream->mailbox.gone ? FP_CLOSED
                                     : fp_socket_set_option(conn_of(stream)->handle.watch.socket,
                                                            level, option, value, size);
    fp_unlock(&stream->mailbox.lock);
    return error;
}

static void wake(fp_stream *stream) {
    fp_loop_post(conn_of(stream)->loop, &conn_of(stream)->handle);
}

static void destroy(fp_stream *stream) { fp_free(conn_of(stream)); }

/* Returns whether there is anything to send. */
static bool take_offer(fp_conn *conn, fp_send *send) {
    send->socket = conn->handle.watch.socket;
    send->size = fp_stream_offer(&conn->stream, &send->data);
    send->is_last = fp_stream_offers_its_last(&conn->stream);
    conn->retrying = false;
    return send->size > 0;
}

/* Through the ring, if there is one. */
static void make_sends(fp_conn *const *conns, fp_send *sends, size_t count, fp_ring *ring,
                       fp_traffic *traffic) {
    fp_count(&traffic->sends, 1);
    if (ring)
        fp_ring_send(ring, sends, count);
    for (fp_send *send = sends; send < sends + count; send++) {
        if (!ring)
            fp_socket_make_send(send);
        fp_count(&traffic->bytes_sent, (int64_t)send->done);
    }
    fp_count(&traffic->sends, 1);
    for (size_t i = 0; i < count; i++) {
        fp_stream_sent(&conns[i]->stream, sends[i].done);
        if (sends[i].error == FP_NO_BUFFERS)
            conns[i]->retrying = true;
        else if (sends[i].error && sends[i].error != FP_AGAIN)
            fp_stream_lose(&conns[i]->stream, sends[i].error);
    }
}

/* Returns whether some of the offer is left, and sending may go on. */
static bool send_once(fp_conn *conn, fp_traffic *traffic) {
    fp_send send;
    if (!take_offer(conn, &send))
        return false;
    make_sends(&conn, &send, 1, NULL, traffic);
    return send.done < send.size && (!send.error || send.error == FP_AGAIN);
}

/* A peer that is behind already is not waited for again. */
static void push(fp_stream *stream) {
    fp_conn *conn = conn_of(stream);
    fp_time patience = fp_stream_is_backed_up(stream) ? 0 : PUSH_PATIENCE, deadline = 0;
    fp_traffic traffic = {0}; /* a lone connection has no statistics */
    for (int64_t before = -1; !fp_load(&conn->loop->disowned) && send_once(conn, &traffic);) {
        int64_t sent = fp_load64(&traffic.bytes_sent);
        if (sent != before)
            deadline = fp_now() + patience;
        before = sent;
        if (fp_now() >= deadline)
            break;
        fp_socket_wait(conn->handle.watch.socket, FP_WRITE, deadline);
    }
}

/* Progress moves a deadline with every message, and the timer follows only when it fires. */
static void on_timer(fp_timer *timer) {
    fp_conn *conn = FP_CONTAINER(timer, fp_conn, timer);
    /* Pairs with the store that brings it home, which comes after the end of its turn. */
    fp_time deadline = fp_load(&conn->away) ? 0 : fp_stream_deadline(&conn->stream);
    conn->due = deadline <= conn->loop->now || conn->retrying;
    if (conn->due)
        fp_loop_schedule(conn->loop, &conn->handle);
    else
        fp_timers_set(&conn->loop->timers, timer, deadline);
}

fp_conn *fp_conn_create(fp_loop *loop, fp_socket socket, const fp_peer *peer,
                        void (*run)(fp_handle *), const fp_protocol *protocol,
                        const fp_limits *limits) {
    static const fp_transport transport = {wake, destroy, push, set_peer};
    fp_conn *conn = fp_allocate_zeroed(sizeof *conn);
    if (!conn)
        return NULL;
    fp_stream_init(&conn->stream, protocol, limits, &transport);
    fp_handle_init(&conn->handle, socket, run);
    fp_timer_init(&conn->timer, on_timer);
    fp_link_init(&conn->member);
    fp_link_init(&conn->waiting);
    conn->loop = loop;
    conn->peer = *peer;
    return conn;
}

/* For a stream that is held back: how much would finish its message, if all of that has come. */
static size_t rest_of_message(fp_conn *conn, char *room, size_t size) {
    fp_socket socket = conn->handle.watch.socket;
    uint32_t unread = (uint32_t)fp_socket_unread(socket);
    if (unread == conn->peeked || fp_socket_peek(socket, room, size, &size))
        return 0;
    conn->peeked = unread;
    return size ? fp_stream_missing(&conn->stream, room, size) : 0;
}

/* Returns false if the stream may take nothing now. */
static bool receive_once(fp_conn *conn, size_t most, fp_traffic *traffic) {
    fp_stream *stream = &conn->stream;
    char *room = fp_workspace_room(stream->turn->space);
    size_t size = fp_stream_read_limit(stream, most);
    if (room && !size && !(size = rest_of_message(conn, room, most)))
        return false;
    conn->peeked = 0;
    int error =
        room ? fp_socket_receive(conn->handle.watch.socket, room, size, &size) : FP_NO_MEMORY;
    if (!error) {
        fp_count(&traffic->bytes_received, (int64_t)size);
        fp_stream_feed(stream, size);
    } else if (error != FP_AGAIN) {
        fp_stream_lose(stream, error);
    }
    return true;
}

static void follow_connect(fp_conn *conn) {
    int status = fp_socket_connected(conn->handle.watch.socket);
    conn->handle.events = 0;
    if (!status) {
        fp_socket_peer(conn->handle.watch.socket, &conn->peer);
        fp_stream_connected(&conn->stream);
    } else if (status != FP_AGAIN) {
        fp_stream_lose(&conn->stream, status);
    }
}

void fp_conn_check_hangup(fp_conn *conn) {
    if (fp_stream_is_connecting(&conn->stream)) {
        follow_connect(conn);
        return;
    }
    int error =
        conn->handle.events & FP_HANGUP ? fp_socket_error(conn->handle.watch.socket) : FP_OK;
    if (error)
        fp_stream_lose(&conn->stream, error);
}

void fp_conn_receive(fp_conn *conn, size_t size, fp_traffic *traffic) {
    unsigned events = conn->handle.events;
    /* Before a timeout is believed, look: the bytes may have come while the thread was busy. */
    if (!(events & (FP_READ | FP_HANGUP)) && !conn->due && !fp_stream_is_connecting(&conn->stream))
        return;
    if (fp_stream_wants_input(&conn->stream) && receive_once(conn, size, traffic))
        conn->handle.events &= ~(unsigned)FP_READ;
    else
        fp_conn_check_hangup(conn);
}

void fp_conn_receive_away(fp_conn *conn, size_t size, fp_traffic *traffic) {
    if (fp_stream_wants_input(&conn->stream))
        receive_once(conn, size, traffic);
}

static bool may_send(const fp_conn *conn) {
    return !fp_stream_is_backed_up(&conn->stream) || conn->handle.events & (FP_WRITE | FP_HANGUP) ||
           conn->due;
}

void fp_conn_send(fp_conn *conn, fp_traffic *traffic) {
    if (may_send(conn))
        send_once(conn, traffic);
}

void fp_conn_send_all(fp_conn *const *conns, size_t count, const fp_outlet *outlet,
                      fp_traffic *traffic) {
    fp_conn *senders[FP_RING_SIZE];
    fp_send sends[FP_RING_SIZE];
    size_t offers = 0;
    for (size_t i = 0; i < count; i++)
        if (may_send(conns[i]) && take_offer(conns[i], &sends[offers]))
            senders[offers++] = conns[i];
    if (offers)
        make_sends(senders, sends, offers, offers < outlet->fewest ? NULL : outlet->ring, traffic);
}

static void update_interest(fp_conn *conn) {
    fp_stream *stream = &conn->stream;
    fp_handle *handle = &conn->handle;
    bool reads = fp_stream_wants_input(stream) && !fp_stream_is_held_back(stream);
    bool writes =
        (fp_stream_is_backed_up(stream) && !conn->retrying) || fp_stream_is_connecting(stream);
    unsigned interest = (reads ? FP_READ : 0u) | (writes ? FP_WRITE : 0u);
    conn->hung_up |= (handle->events & FP_HANGUP) != 0;
    if (conn->hung_up && !interest) {
        fp_poller_unwatch(conn->loop->poller, &handle->watch);
        return;
    }
    /* Most pauses end before the peer sends again, so stop listening only once it has. */
    if (!fp_stream_input_ended(stream) && !conn->hung_up && !(handle->events & FP_READ))
        interest |= handle->watch.interest & FP_READ;
    int error = fp_poller_watch(conn->loop->poller, &handle->watch, interest);
    if (error)
        fp_stream_break(stream, error);
}

bool fp_conn_end_turn(fp_conn *conn, fp_time now) {
    fp_stream *stream = &conn->stream;
    fp_loop *loop = conn->loop;
    fp_socket socket = conn->handle.watch.socket;
    /* Not only close: a forked child may still hold a copy of the descriptor. */
    if (fp_stream_end_turn(stream, now))
        fp_socket_shutdown(socket, false);
    if (conn->due && !fp_stream_has_ended(stream))
        fp_stream_expire(stream, loop->now, fp_socket_undelivered(socket));
    if (!fp_stream_has_ended(stream))
        update_interest(conn);
    if (fp_stream_has_ended(stream)) {
        fp_stream_detach(stream);
        fp_loop_remove(loop, &conn->handle);
        fp_timers_set(&loop->timers, &conn->timer, FP_NEVER);
        return true;
    }
    fp_time deadline = fp_stream_deadline(stream);
    if (conn->retrying)
        deadline = fp_earlier(deadline, now + RETRY_TIME);
    if (deadline < conn->timer.due)
        fp_timers_set(&loop->timers, &conn->timer, deadline);
    if (fp_stream_has_work(stream))
        fp_loop_schedule(loop, &conn->handle);
    conn->handle.events = 0;
    conn->due = false;
    return false;
}

bool fp_conn_end_turn_away(fp_conn *conn, fp_time timer_due, fp_traffic *traffic) {
    fp_stream *stream = &conn->stream;
    send_once(conn, traffic);
    if (fp_stream_end_turn(stream, fp_now()))
        fp_socket_shutdown(conn->handle.watch.socket, false);
    return fp_stream_wants_input(stream) && !fp_stream_is_held_back(stream) &&
           !fp_stream_is_backed_up(stream) && !fp_stream_has_work(stream) &&
           fp_stream_deadline(stream) >= timer_due;
}
