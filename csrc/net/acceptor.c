#include "net/acceptor.h"

#define RETRY_TIME (50 * FP_MILLISECOND)
#define REPORT_INTERVAL (10 * FP_SECOND)
/* Workers abort their own connections at the deadline. One that has not by now is stuck. */
#define STUCK_TIME (50 * FP_MILLISECOND)
#define BURST 64
#define LAST_BURST 4096

static bool is_full(fp_shared *shared) {
    return (size_t)fp_load(&shared->load) >= shared->config.max_connections;
}

/* The least loaded, and among equals the next in turn. */
static fp_worker *choose_worker(fp_acceptor *self) {
    size_t count = self->shared->config.workers, best = self->next_worker % count;
    for (size_t step = 1; step < count; step++) {
        size_t index = (self->next_worker + step) % count;
        if (fp_load(&self->workers[index].load) < fp_load(&self->workers[best].load))
            best = index;
    }
    self->next_worker = best + 1;
    return &self->workers[best];
}

static int accept_some(fp_acceptor *self, int limit) {
    int error = FP_OK;
    while (limit-- && !error && !is_full(self->shared)) {
        fp_socket socket;
        fp_peer peer;
        fp_lock(&self->shared->registry);
        error = fp_socket_accept(self->listener.watch.socket, &socket, &peer);
        if (!error)
            error = fp_worker_admit(choose_worker(self), socket, &peer);
        else if (error == FP_CLOSED)
            error = FP_OK;
        fp_unlock(&self->shared->registry);
    }
    return error == FP_AGAIN ? FP_OK : error;
}

static void on_listener(fp_handle *listener) {
    fp_acceptor *self = FP_CONTAINER(listener, fp_acceptor, listener);
    if (fp_load(&self->shared->stopping))
        return;
    int error = accept_some(self, BURST);
    bool full = is_full(self->shared);
    if (!error && !full)
        error = fp_poller_watch(self->loop.poller, &listener->watch, FP_READ);
    /* The listener stays readable while we cannot accept, so watching it would spin. */
    if (error || full)
        fp_poller_unwatch(self->loop.poller, &listener->watch);
    if (error)
        fp_timers_set(&self->loop.timers, &self->retry, self->loop.now + RETRY_TIME);
    self->error = error;
}

static void on_retry(fp_timer *timer) {
    fp_acceptor *self = FP_CONTAINER(timer, fp_acceptor, retry);
    fp_loop_schedule(&self->loop, &self->listener);
}

int fp_acceptor_open(fp_acceptor *self, fp_shared *shared, fp_worker *workers,
                     const fp_backend *backend, fp_socket listener) {
    int error = fp_loop_open(&self->loop, backend, false);
    if (error)
        return error;
    self->shared = shared;
    self->workers = workers;
    fp_handle_init(&self->listener, listener, on_listener);
    fp_timer_init(&self->retry, on_retry);
    fp_loop_schedule(&self->loop, &self->listener);
    shared->acceptor_loop = &self->loop;
    shared->acceptor = &self->listener;
    return FP_OK;
}

static void close_listener(fp_acceptor *self) {
    fp_socket_close(self->listener.watch.socket, false);
    self->listener.watch.socket = FP_NO_SOCKET;
}

void fp_acceptor_close(fp_acceptor *self) {
    close_listener(self);
    fp_loop_close(&self->loop);
}

void fp_acceptor_disown(fp_acceptor *self) {
    close_listener(self);
    fp_loop_disown(&self->loop);
}

static void tell_workers(fp_acceptor *self, void (*tell)(fp_worker *)) {
    fp_lock(&self->shared->registry);
    close_listener(self);
    for (size_t i = 0; i < self->shared->config.workers; i++)
        tell(&self->workers[i]);
    fp_unlock(&self->shared->registry);
}

static void shut_down(fp_acceptor *self) {
    fp_shared *shared = self->shared;
    /* Clients in the backlog believe that they are connected, and may have sent a request. */
    accept_some(self, LAST_BURST);
    fp_poller_unwatch(self->loop.poller, &self->listener.watch);
    fp_time told = fp_load64(&shared->deadline);
    tell_workers(self, fp_worker_stop);

    while (fp_load(&shared->load)) {
        fp_time deadline = fp_load64(&shared->deadline);
        if (deadline != told)
            tell_workers(self, fp_worker_stop);
        told = deadline;
        if (fp_now() >= deadline + STUCK_TIME) {
            tell_workers(self, fp_worker_cut_off);
            return;
        }
        fp_loop_round(&self->loop, deadline + STUCK_TIME);
    }
}

int fp_acceptor_run(fp_acceptor *self) {
    while (!fp_load(&self->shared->stopping)) {
        self->error = FP_OK;
        fp_loop_round(&self->loop, FP_NEVER);
        if (self->error && self->loop.now >= self->next_report) {
            self->next_report = self->loop.now + REPORT_INTERVAL;
            return self->error;
        }
    }
    shut_down(self);
    return FP_OK;
}
