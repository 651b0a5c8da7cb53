#include "net/acceptor.h"

#include "net/relief.h"
#include "os/memory.h"

#define RETRY_TIME (50 * FP_MILLISECOND)
/* A callback that three looks in a row find has run for over a second. */
#define LOOK_INTERVAL (500 * FP_MILLISECOND)
#define LOOKS 3
/* Workers abort their own connections at the deadline. One that has not by now is stuck. */
#define STUCK_TIME (50 * FP_MILLISECOND)
#define MAX_GAVE_UP 256
#define BURST 64
#define LAST_BURST 4096
/* How many more connections than the least loaded worker an eager one may have. */
#define MAX_LEAD 64

static bool is_full(fp_shared *shared) {
    return (size_t)fp_load(&shared->load) >= shared->config.max_connections;
}

/* Unless one is eager: the least loaded, and among equals the next in turn. */
static fp_worker *choose_worker(fp_acceptor *self, fp_worker *eager) {
    size_t count = self->shared->config.workers, best = self->next_worker % count;
    for (size_t step = 1; step < count; step++) {
        size_t index = (self->next_worker + step) % count;
        if (fp_load(&self->workers[index].load) < fp_load(&self->workers[best].load))
            best = index;
    }
    if (eager && fp_load(&eager->load) - fp_load(&self->workers[best].load) < MAX_LEAD)
        return eager;
    self->next_worker = best + 1;
    return &self->workers[best];
}

/* FP_CLOSED means that the server is full, or no longer listens. */
static int accept_one(fp_listener *listener, fp_worker *eager) {
    fp_acceptor *self = listener->acceptor;
    fp_socket socket;
    fp_peer peer;
    int error = FP_CLOSED;
    fp_lock(&self->shared->registry);
    if (listener->handle.watch.socket != FP_NO_SOCKET && !is_full(self->shared))
        error = fp_socket_accept(listener->first_socket, listener->is_primed, &socket, &peer);
    listener->is_primed |= error == FP_AGAIN;
    if (!error)
        error = fp_worker_admit(choose_worker(self, eager), socket, &peer);
    fp_unlock(&self->shared->registry);
    return error;
}

static int accept_some(fp_acceptor *self, fp_listener *listener, int limit) {
    int error = FP_OK;
    while (limit-- && !error) {
        error = accept_one(listener, NULL);
        /* If every client seems to give up, as under a security policy, the fault is ours. */
        if (fp_client_gave_up(error) && ++self->gave_up < MAX_GAVE_UP)
            error = FP_OK;
        else
            self->gave_up = 0;
    }
    return error == FP_AGAIN || error == FP_CLOSED ? FP_OK : error;
}

/* Polling is much cheaper than an accept that finds nobody. */
static int accept_if_ready(fp_listener *listener, fp_worker *eager) {
    int error = FP_OK;
    for (int left = BURST; left && !error; left--)
        error = fp_socket_wait(listener->first_socket, FP_READ, 0) ? FP_AGAIN
                                                                   : accept_one(listener, eager);
    return error == FP_AGAIN ? FP_OK : error;
}

int fp_acceptor_relieve(fp_acceptor *self, fp_worker *eager, fp_time rest) {
    int error = FP_OK;
    fp_store64(&self->rest_until, fp_now() + rest);
    for (size_t i = 0; i < self->count && !error; i++)
        error = accept_if_ready(&self->listeners[i], eager);
    return error;
}

void fp_acceptor_rouse(fp_acceptor *self) {
    fp_store64(&self->rest_until, 0);
    fp_unpark(&self->parker);
}

static void start_watchdog(fp_acceptor *self) {
    if (self->watchdog.due == FP_NEVER && self->watch == FP_WATCHING &&
        !self->shared->config.threads)
        fp_timers_set(&self->loop.timers, &self->watchdog, self->loop.now + LOOK_INTERVAL);
}

/* Returns whether it was relieved. */
static bool rest(fp_acceptor *self) {
    fp_store(&self->parker.state, FP_PARKER_EMPTY);
    fp_time until = fp_load64(&self->rest_until);
    if (until <= fp_now())
        return false;
    start_watchdog(self);
    fp_park(&self->parker, until);
    return true;
}

static void on_listener(fp_handle *listener) {
    fp_acceptor *self = FP_CONTAINER(listener, fp_listener, handle)->acceptor;
    if (fp_load(&self->shared->stopping))
        return;
    int burst = fp_load64(&self->rest_until) > self->loop.now ? 0 : BURST;
    int error = accept_some(self, FP_CONTAINER(listener, fp_listener, handle), burst);
    bool full = is_full(self->shared);
    if (!error && !full)
        error = fp_poller_watch(self->loop.poller, &listener->watch, FP_READ);
    /* The listener stays readable while we cannot accept, so watching it would spin. */
    if (error || full)
        fp_poller_unwatch(self->loop.poller, &listener->watch);
    if (error)
        fp_timers_set(&self->loop.timers, &self->retry, self->loop.now + RETRY_TIME);
    start_watchdog(self);
    if (error)
        self->error = error;
}

/* Each comes first in turn, so that none starves while places are few. */
static void on_nudge(fp_handle *nudge) {
    fp_acceptor *self = FP_CONTAINER(nudge, fp_acceptor, nudge);
    size_t first = self->next_listener++;
    for (size_t i = 0; i < self->count; i++)
        fp_loop_schedule(&self->loop, &self->listeners[(first + i) % self->count].handle);
}

/* It runs only while there are connections, and until it has found one worker blocked. */
static void on_watchdog(fp_timer *timer) {
    fp_acceptor *self = FP_CONTAINER(timer, fp_acceptor, watchdog);
    for (size_t i = 0; i < self->shared->config.workers; i++) {
        if (fp_worker_is_blocked(&self->workers[i], LOOKS)) {
            self->watch = FP_FOUND_BLOCKED;
            self->blocked = i;
            return;
        }
    }
    if (fp_load(&self->shared->load))
        fp_timers_set(&self->loop.timers, timer, self->loop.now + LOOK_INTERVAL);
}

static void on_retry(fp_timer *timer) {
    fp_acceptor *self = FP_CONTAINER(timer, fp_acceptor, retry);
    fp_loop_schedule(&self->loop, &self->nudge);
}

int fp_acceptor_open(fp_acceptor *self, fp_shared *shared, fp_worker *workers,
                     const fp_backend *backend, const fp_socket *sockets, size_t count) {
    self->listeners = fp_allocate_zeroed(count * sizeof *self->listeners);
    self->reliefs = fp_allocate_zeroed(shared->config.workers * sizeof *self->reliefs);
    int error =
        self->listeners && self->reliefs ? fp_loop_open(&self->loop, backend, false) : FP_NO_MEMORY;
    if (error) {
        fp_free(self->listeners);
        fp_free(self->reliefs);
        return error;
    }
    fp_parker_init(&self->parker);
    for (size_t i = 0; i < shared->config.workers && shared->config.spin; i++)
        fp_relief_init(&self->reliefs[i], self, &workers[i]);
    self->shared = shared;
    self->workers = workers;
    self->count = count;
    for (size_t i = 0; i < count; i++) {
        fp_socket_prepare(sockets[i]);
        self->listeners[i].acceptor = self;
        self->listeners[i].first_socket = sockets[i];
        fp_handle_init(&self->listeners[i].handle, sockets[i], on_listener);
    }
    fp_handle_init(&self->nudge, FP_NO_SOCKET, on_nudge);
    fp_timer_init(&self->retry, on_retry);
    fp_timer_init(&self->watchdog, on_watchdog);
    fp_loop_schedule(&self->loop, &self->nudge);
    shared->acceptor_loop = &self->loop;
    shared->acceptor = &self->nudge;
    return FP_OK;
}

static void close_listeners(fp_acceptor *self) {
    for (size_t i = 0; i < self->count; i++) {
        fp_watch *watch = &self->listeners[i].handle.watch;
        fp_socket_close(watch->socket, false);
        watch->socket = FP_NO_SOCKET;
    }
}

void fp_acceptor_close(fp_acceptor *self) {
    close_listeners(self);
    fp_loop_close(&self->loop);
    if (self->listeners)
        fp_parker_destroy(&self->parker);
    fp_free(self->listeners);
    fp_free(self->reliefs);
    self->listeners = NULL;
    self->reliefs = NULL;
    self->count = 0;
}

void fp_acceptor_disown(fp_acceptor *self) {
    close_listeners(self);
    fp_loop_disown(&self->loop);
}

static void tell_workers(fp_acceptor *self, void (*tell)(fp_worker *)) {
    fp_lock(&self->shared->registry);
    close_listeners(self);
    for (size_t i = 0; i < self->shared->config.workers; i++)
        tell(&self->workers[i]);
    fp_unlock(&self->shared->registry);
}

static void shut_down(fp_acceptor *self) {
    fp_shared *shared = self->shared;
    /* Clients in the backlog believe that they are connected, and may have sent a request. */
    for (size_t i = 0; i < self->count; i++) {
        fp_watch *watch = &self->listeners[i].handle.watch;
        accept_some(self, &self->listeners[i], LAST_BURST);
        fp_poller_unwatch(self->loop.poller, watch);
    }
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

static bool find_trouble(fp_acceptor *self, fp_trouble *trouble) {
    int poll_error = fp_poller_trouble(self->loop.poller);
    if (self->error && fp_may_report(self->shared, FP_CANNOT_ACCEPT, self->loop.now)) {
        *trouble = (fp_trouble){.kind = FP_CANNOT_ACCEPT, .error = self->error};
    } else if (poll_error && fp_may_report(self->shared, FP_CANNOT_POLL, self->loop.now)) {
        *trouble = (fp_trouble){.kind = FP_CANNOT_POLL, .error = poll_error};
    } else if (self->watch == FP_FOUND_BLOCKED) {
        *trouble = (fp_trouble){.kind = FP_WORKER_BLOCKED, .worker = self->blocked};
        self->watch = FP_REPORTED_BLOCKED;
    } else {
        return false;
    }
    return true;
}

bool fp_acceptor_run(fp_acceptor *self, fp_trouble *trouble) {
    while (!fp_load(&self->shared->stopping)) {
        if (find_trouble(self, trouble))
            return true;
        self->error = FP_OK;
        fp_loop_round(&self->loop, rest(self) ? 0 : FP_NEVER);
    }
    shut_down(self);
    return false;
}
