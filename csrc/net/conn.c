#include "net/conn.h"

#include "net/binding.h"

static fp_conn *conn_of(const fp_stream *stream) { return FP_CONTAINER(stream, fp_conn, stream); }

const fp_peer *fp_stream_peer(const fp_stream *stream) { return &conn_of(stream)->peer; }

static void wake(fp_stream *stream) {
    fp_loop_post(conn_of(stream)->loop, &conn_of(stream)->handle);
}

static void destroy(fp_stream *stream) { fp_free(conn_of(stream)); }

/* Progress moves a deadline with every message, and the timer follows only when it fires. */
static void on_timer(fp_timer *timer) {
    fp_conn *conn = FP_CONTAINER(timer, fp_conn, timer);
    fp_time deadline = fp_stream_deadline(&conn->stream);
    conn->due = deadline <= conn->loop->now;
    if (conn->due)
        fp_loop_schedule(conn->loop, &conn->handle);
    else
        fp_timers_set(&conn->loop->timers, timer, deadline);
}

fp_conn *fp_conn_create(fp_loop *loop, fp_socket socket, const fp_peer *peer,
                        void (*run)(fp_handle *), const fp_protocol *protocol,
                        const fp_limits *limits) {
    static const fp_transport transport = {wake, destroy};
    fp_conn *conn = fp_allocate_zeroed(sizeof *conn);
    if (!conn)
        return NULL;
    fp_stream_init(&conn->stream, protocol, limits, &transport);
    fp_handle_init(&conn->handle, socket, run);
    fp_timer_init(&conn->timer, on_timer);
    fp_link_init(&conn->member);
    conn->loop = loop;
    conn->peer = *peer;
    return conn;
}

void fp_conn_receive(fp_conn *conn, size_t size, fp_traffic *traffic) {
    fp_stream *stream = &conn->stream;
    fp_handle *handle = &conn->handle;
    if (!fp_stream_wants_input(stream)) {
        int error = handle->events & FP_HANGUP ? fp_socket_error(handle->watch.socket) : FP_OK;
        if (error)
            fp_stream_lose(stream, error);
        return;
    }
    /* Before a timeout is believed, look: the bytes may have come while the thread was busy. */
    if (!(handle->events & (FP_READ | FP_HANGUP)) && !conn->due)
        return;
    handle->events &= ~(unsigned)FP_READ;

    char *room = fp_workspace_room(stream->turn->space);
    int error = room ? fp_socket_receive(handle->watch.socket, room, size, &size) : FP_NO_MEMORY;
    if (!error) {
        fp_count(&traffic->bytes_received, (int64_t)size);
        fp_stream_feed(stream, size);
    } else if (error != FP_AGAIN) {
        fp_stream_lose(stream, error);
    }
}

void fp_conn_send(fp_conn *conn, fp_traffic *traffic) {
    fp_stream *stream = &conn->stream;
    const char *data;
    if (fp_stream_is_backed_up(stream) && !(conn->handle.events & (FP_WRITE | FP_HANGUP)) &&
        !conn->due)
        return;
    size_t size = fp_stream_offer(stream, &data);
    if (!size)
        return;
    fp_count(&traffic->sends, 1);
    int error = fp_socket_send(conn->handle.watch.socket, data, size, &size);
    fp_count(&traffic->bytes_sent, (int64_t)size);
    fp_count(&traffic->sends, 1);
    fp_stream_sent(stream, size);
    if (error && error != FP_AGAIN)
        fp_stream_lose(stream, error);
}

static void update_interest(fp_conn *conn) {
    fp_stream *stream = &conn->stream;
    fp_handle *handle = &conn->handle;
    unsigned interest = (fp_stream_wants_input(stream) ? FP_READ : 0u) |
                        (fp_stream_is_backed_up(stream) ? FP_WRITE : 0u);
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
    if (deadline < conn->timer.due)
        fp_timers_set(&loop->timers, &conn->timer, deadline);
    if (fp_stream_has_work(stream))
        fp_loop_schedule(loop, &conn->handle);
    conn->handle.events = 0;
    conn->due = false;
    return false;
}
