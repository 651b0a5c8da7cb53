#include "net/outgoing.h"

#define LOOK_INTERVAL (5 * FP_MILLISECOND)

static fp_worker *least_loaded(fp_outgoing *self) {
    fp_worker *best = self->workers;
    for (size_t i = 1; i < self->shared->config.workers; i++)
        if (fp_load(&self->workers[i].load) < fp_load(&best->load))
            best = &self->workers[i];
    return best;
}

int fp_outgoing_admit(fp_outgoing *self, const fp_attempt *attempt, fp_stream **stream) {
    const fp_config *config = &self->shared->config;
    fp_worker *worker =
        attempt->worker < config->workers ? &self->workers[attempt->worker] : least_loaded(self);
    fp_conn *conn = fp_conn_create(&worker->loop, attempt->socket, &(fp_peer){0}, worker->on_ready,
                                   attempt->protocol, &config->limits);
    if (!conn)
        return FP_NO_MEMORY;
    if (fp_stream_await_transport(&conn->stream, attempt->connect_due, attempt->open_due)) {
        fp_stream_release(&conn->stream);
        return FP_NO_MEMORY;
    }
    fp_stream_set_data(&conn->stream, attempt->data);
    fp_stream_retain(*stream = &conn->stream);
    conn->outgoing = true;
    if (config->keepalive)
        fp_socket_keep_alive(attempt->socket, config->keepalive);
    fp_list_append(&worker->members, &conn->member);
    fp_add(&worker->load, 1);
    fp_add(&self->shared->load, 1);
    fp_count(&worker->accepted, 1);
    fp_count(&self->made, 1);
    fp_loop_post(&worker->loop, &conn->handle);
    return FP_OK;
}

/* Counts the outgoing connections, as far as the first accepted one, and may close them. */
static int visit(fp_outgoing *self, bool closing) {
    int count = 0;
    for (size_t i = 0; i < self->shared->config.workers; i++) {
        fp_link *members = &self->workers[i].members;
        for (fp_link *link = members->next; link != members; link = link->next, count++) {
            fp_conn *conn = FP_CONTAINER(link, fp_conn, member);
            if (!conn->outgoing)
                return count;
            if (closing)
                fp_stream_close(&conn->stream);
        }
    }
    return count;
}

/* The load includes a connection until its last callback has run, which may still send. */
static void look(fp_outgoing *self) {
    fp_shared *shared = self->shared;
    fp_lock(&shared->registry);
    bool alone = visit(self, false) == fp_load(&shared->load);
    if (alone)
        visit(self, true);
    fp_unlock(&shared->registry);
    if (!alone)
        fp_timers_set(&shared->acceptor_loop->timers, &self->next_look, fp_now() + LOOK_INTERVAL);
}

static void on_next_look(fp_timer *timer) { look(FP_CONTAINER(timer, fp_outgoing, next_look)); }

static void on_look(fp_handle *handle) { look(FP_CONTAINER(handle, fp_outgoing, look)); }

void fp_outgoing_init(fp_outgoing *self, fp_shared *shared, fp_worker *workers) {
    self->shared = shared;
    self->workers = workers;
    fp_handle_init(&self->look, FP_NO_SOCKET, on_look);
    fp_timer_init(&self->next_look, on_next_look);
}

void fp_outgoing_stop(fp_outgoing *self) {
    if (fp_load64(&self->made))
        fp_loop_post(self->shared->acceptor_loop, &self->look);
}
