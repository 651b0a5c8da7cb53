#include "net/worker.h"

#define FEWEST_FOR_RING 2

#define EACH_MEMBER(link, worker)                                                                  \
    for (fp_link *link = (worker)->members.next; link != &(worker)->members; link = link->next)

static fp_conn *member_at(fp_link *link) { return FP_CONTAINER(link, fp_conn, member); }

static void give_turn(fp_handle *handle) {
    fp_conn *conn = FP_CONTAINER(handle, fp_conn, handle);
    fp_worker *worker = FP_CONTAINER(conn->loop, fp_worker, loop);
    fp_worker_pass_on_stop(worker, conn);
    fp_batch_add(&worker->batch, conn);
}

void fp_worker_close_socket(fp_worker *worker, fp_conn *conn) {
    fp_count(&worker->errors, fp_stream_error(&conn->stream) != 0);
    fp_count(&worker->ended, 1);
    fp_lock(&worker->shared->registry);
    fp_unlink(&conn->member);
    fp_socket_close(conn->handle.watch.socket, fp_stream_needs_reset(&conn->stream));
    fp_unlock(&worker->shared->registry);
}

void fp_worker_release(fp_worker *worker) {
    fp_shared *shared = worker->shared;
    fp_add(&worker->load, -1);
    size_t load = (size_t)fp_add(&shared->load, -1);
    if (shared->acceptor &&
        (load == shared->config.max_connections || (load == 1 && fp_load(&shared->stopping))))
        fp_loop_post(shared->acceptor_loop, shared->acceptor);
}

static void close_socket(fp_batch *batch, fp_conn *conn) {
    fp_worker_close_socket(FP_CONTAINER(batch, fp_worker, batch), conn);
}

static void release_slot(fp_batch *batch) {
    fp_worker_release(FP_CONTAINER(batch, fp_worker, batch));
}

/* Each connection learns of it at the start of its next turn. */
static void enter_stage(fp_worker *worker, uint8_t stage) {
    worker->stop_stage = stage;
    fp_lock(&worker->shared->registry);
    EACH_MEMBER(link, worker) { fp_loop_schedule(&worker->loop, &member_at(link)->handle); }
    fp_unlock(&worker->shared->registry);
}

static void on_stop_request(fp_handle *handle) {
    fp_worker *worker = FP_CONTAINER(handle, fp_worker, stop_request);
    if (worker->stop_stage) {
        fp_time deadline = fp_load64(&worker->shared->deadline);
        fp_timers_set(&worker->loop.timers, &worker->stop_timer, deadline);
        return;
    }
    enter_stage(worker, FP_STOPPING);
    /* The timer is set behind those turns, so each has one even if the deadline has passed. */
    fp_loop_schedule(&worker->loop, handle);
}

static void on_stop_timer(fp_timer *timer) {
    enter_stage(FP_CONTAINER(timer, fp_worker, stop_timer), FP_OUT_OF_TIME);
}

int fp_worker_open(fp_worker *worker, fp_shared *shared, const fp_backend *backend) {
    const fp_config *config = &shared->config;
    worker->shared = shared;
    worker->on_ready = give_turn;
    worker->batch.outlet = &worker->outlet;
    worker->batch.close_socket = close_socket;
    worker->batch.released = release_slot;
    fp_link_init(&worker->members);
    fp_handle_init(&worker->stop_request, FP_NO_SOCKET, on_stop_request);
    fp_timer_init(&worker->stop_timer, on_stop_timer);
    int error = config->threads ? FP_OK
                                : fp_batch_open(&worker->batch, &worker->loop, &config->host,
                                                config->buffer_size);
    return error ? error : fp_loop_open(&worker->loop, backend, config->spin);
}

bool fp_worker_open_ring(fp_worker *worker) {
    int use = worker->shared->config.ring;
    if (use == FP_RING_IF_SAFE ? !fp_ring_may_be_fatal() : use != FP_RING_NEVER)
        worker->outlet = (fp_outlet){fp_ring_open(), use == FP_RING_ALWAYS ? 1 : FEWEST_FOR_RING};
    return worker->outlet.ring != NULL;
}

void fp_worker_close(fp_worker *worker) {
    fp_ring_close(worker->outlet.ring);
    worker->outlet.ring = NULL;
    fp_loop_close(&worker->loop);
    fp_workspace_close(&worker->batch.space);
}

bool fp_worker_is_finished(fp_worker *worker) {
    return !fp_load(&worker->load) && (worker->stop_stage || !worker->shared->acceptor);
}

int fp_worker_trouble(fp_worker *worker) {
    int error = fp_poller_trouble(worker->loop.poller);
    return error && fp_may_report(worker->shared, FP_CANNOT_POLL, worker->loop.now) ? error : FP_OK;
}

int fp_worker_run(fp_worker *worker, void *thread, fp_time until) {
    fp_workspace *space = &worker->batch.space;
    space->thread = thread;
    do {
        fp_loop_round(&worker->loop, until);
        fp_batch_run(&worker->batch);
        if (fp_load(&worker->loop.disowned))
            return FP_OK;
        if (fp_worker_is_finished(worker)) {
            if (space->pin_count)
                fp_workspace_enter(space);
            fp_workspace_leave(space);
            return FP_OK;
        }
        int error = fp_worker_trouble(worker);
        if (error)
            return error;
    } while (worker->loop.now < until);
    return FP_AGAIN;
}

int fp_worker_admit(fp_worker *worker, fp_socket socket, const fp_peer *peer) {
    const fp_config *config = &worker->shared->config;
    fp_conn *conn = fp_conn_create(&worker->loop, socket, peer, worker->on_ready, &config->protocol,
                                   &config->limits);
    if (!conn) {
        fp_socket_close(socket, true);
        return FP_NO_MEMORY;
    }
    if (config->keepalive)
        fp_socket_keep_alive(socket, config->keepalive);
    fp_list_append(&worker->members, &conn->member);
    fp_add(&worker->load, 1);
    fp_add(&worker->shared->load, 1);
    fp_count(&worker->accepted, 1);
    fp_loop_post(&worker->loop, &conn->handle);
    return FP_OK;
}

void fp_worker_stop(fp_worker *worker) { fp_loop_post(&worker->loop, &worker->stop_request); }

void fp_worker_cut_off(fp_worker *worker) {
    EACH_MEMBER(link, worker) {
        fp_stream_cut_off(&member_at(link)->stream);
        /* Closing is for the worker alone. */
        fp_socket_shutdown(member_at(link)->handle.watch.socket, true);
    }
}

void fp_worker_disown(fp_worker *worker) {
    fp_loop_disown(&worker->loop);
    fp_ring_disown(worker->outlet.ring);
    EACH_MEMBER(link, worker) {
        fp_socket_close(member_at(link)->handle.watch.socket, false);
        fp_stream_disown(&member_at(link)->stream);
    }
}

bool fp_worker_is_blocked(fp_worker *worker, int looks) {
    int64_t calls = fp_load64(&worker->batch.space.calls);
    worker->times_seen = calls % 2 && calls == worker->calls_seen ? worker->times_seen + 1 : 1;
    worker->calls_seen = calls;
    return worker->times_seen >= looks;
}

void fp_worker_add_traffic(fp_worker *worker, fp_traffic *traffic, fp_stats *stats) {
    /* A client can have its reply before the send returns. Wait for that one to be counted. */
    int64_t sends = fp_load64(&traffic->sends);
    while (sends % 2 && fp_load64(&traffic->sends) == sends && !fp_load(&worker->loop.disowned))
        fp_yield();
    stats->bytes_received += fp_load64(&traffic->bytes_received);
    stats->bytes_sent += fp_load64(&traffic->bytes_sent);
}

void fp_worker_add_stats(fp_worker *worker, fp_stats *stats) {
    fp_worker_add_traffic(worker, &worker->batch.traffic, stats);
    stats->messages += fp_load64(&worker->batch.space.messages);
    int64_t ended = fp_load64(&worker->ended);
    int64_t accepted = fp_load64(&worker->accepted);
    stats->connections += accepted - ended;
    stats->accepted += accepted;
    stats->errors += fp_load64(&worker->errors);
}
