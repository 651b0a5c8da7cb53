#include "loop/loop.h"

#include "net/datagram.h"
#include "os/memory.h"

#define SEND_PATIENCE (5 * FP_SECOND)
/* The longest that a sender waits without looking at the deadline, and a failing worker's pause. */
#define SLICE (50 * FP_MILLISECOND)
/* Every kernel charges its receive buffer at least this much for a datagram, besides the data. */
#define OVERHEAD 16

/* One worker's view of one socket. */
typedef struct {
    fp_handle handle;
    fp_udp_worker *worker;
    fp_link readable;
    int64_t allowance; /* once stopping: bytes left to read, so that a flood cannot keep it open */
} endpoint;

struct fp_udp_worker {
    fp_udp *server;
    fp_loop loop;
    fp_handle bell;
    bool woken, stopping;
    fp_time paused_until;
    endpoint *endpoints;
    fp_link readable;
    char *space;
    fp_datagram batch[FP_DATAGRAM_BATCH];
    size_t count, next, source;
    fp_atomic64 messages, bytes_received; /* only counts: they order nothing */
};

struct fp_udp {
    fp_udp_config config;
    fp_socket *sockets;
    fp_udp_worker *workers;
    /* Guards `users` and the closing of descriptors. It is taken before an inbox's lock. */
    fp_mutex lock;
    size_t users; /* running workers, and threads that are sending or waking one */
    size_t threads;
    /* Both are stored under the lock, `deadline` first, and followed by a post to each worker. */
    fp_atomic64 deadline;
    fp_atomic stopping;
    fp_atomic disowned; /* stored in a child that has one thread */
    /* `bytes_sent` is added to before `sends_ended`, which a reader loads first. */
    fp_atomic64 sends_begun, sends_ended, bytes_sent;
};

/* Whole cache lines, and one more, so that the buffers do not all begin in one set of the cache. */
static size_t stride(const fp_udp *server) { return (server->config.buffer_size / 64 + 1) * 64; }

static void on_readable(fp_handle *handle) {
    endpoint *point = FP_CONTAINER(handle, endpoint, handle);
    handle->events = 0;
    if (!fp_linked(&point->readable))
        fp_list_append(&point->worker->readable, &point->readable);
}

static void on_bell(fp_handle *bell) { FP_CONTAINER(bell, fp_udp_worker, bell)->woken = true; }

static int open_worker(fp_udp *server, fp_udp_worker *worker) {
    const fp_udp_config *config = &server->config;
    worker->server = server;
    fp_link_init(&worker->readable);
    fp_handle_init(&worker->bell, FP_NO_SOCKET, on_bell);
    worker->endpoints = fp_allocate_zeroed(config->socket_count * sizeof(endpoint));
    worker->space = fp_resize_pages(NULL, 0, FP_DATAGRAM_BATCH * stride(server));
    if (!worker->endpoints || !worker->space)
        return FP_NO_MEMORY;
    for (size_t i = 0; i < FP_DATAGRAM_BATCH; i++)
        worker->batch[i].data = worker->space + i * stride(server);
    for (size_t i = 0; i < config->socket_count; i++) {
        worker->endpoints[i].worker = worker;
        fp_handle_init(&worker->endpoints[i].handle, config->sockets[i], on_readable);
        fp_link_init(&worker->endpoints[i].readable);
    }
    return fp_loop_open(&worker->loop, fp_backend_at(config->poller), config->spin);
}

static void close_sockets(fp_udp *server) {
    for (size_t i = 0; i < server->config.socket_count; i++) {
        fp_socket_close(server->sockets[i], false);
        server->sockets[i] = FP_NO_SOCKET;
    }
}

/* The lock is held, or no other thread knows the server. Safe to repeat. */
static void release_resources(fp_udp *server) {
    close_sockets(server);
    for (size_t i = 0; i < server->config.workers; i++) {
        fp_udp_worker *worker = &server->workers[i];
        fp_loop_close(&worker->loop);
        if (worker->space)
            fp_free_pages(worker->space, FP_DATAGRAM_BATCH * stride(server));
        fp_free(worker->endpoints);
        worker->space = NULL;
        worker->endpoints = NULL;
    }
}

int fp_udp_create(const fp_udp_config *config, fp_udp **result) {
    fp_udp *server = fp_allocate_zeroed(sizeof *server + config->workers * sizeof(fp_udp_worker) +
                                        config->socket_count * sizeof(fp_socket));
    int error = FP_OK;
    if (!server)
        return FP_NO_MEMORY;
    server->config = *config;
    if (config->buffer_size > FP_DATAGRAM_LIMIT)
        server->config.buffer_size = FP_DATAGRAM_LIMIT;
    server->workers = (fp_udp_worker *)(server + 1);
    server->sockets = (fp_socket *)(server->workers + config->workers);
    fp_mutex_init(&server->lock);
    fp_store64(&server->deadline, FP_NEVER);
    for (size_t i = 0; i < config->workers && !error; i++)
        error = open_worker(server, &server->workers[i]);
    if (error) {
        server->config.socket_count = 0; /* they are still the caller's */
        fp_udp_destroy(server);
        return error;
    }
    for (size_t i = 0; i < config->socket_count; i++)
        fp_datagram_prepare(server->sockets[i] = config->sockets[i]);
    server->config.sockets = server->sockets;
    *result = server;
    return FP_OK;
}

void fp_udp_destroy(fp_udp *server) {
    if (fp_load(&server->disowned))
        return; /* the parent's threads may have left any of it half-written */
    release_resources(server);
    fp_free(server);
}

bool fp_udp_start(fp_udp *server) {
    fp_lock(&server->lock);
    bool starting = !fp_load(&server->stopping);
    if (starting)
        server->users += server->threads = server->config.workers;
    fp_unlock(&server->lock);
    return starting;
}

fp_udp_worker *fp_udp_worker_at(fp_udp *server, size_t index) { return &server->workers[index]; }

/* Returns false if the server is closed. Otherwise it stays open until `end_use`. */
static bool begin_use(fp_udp *server) {
    fp_lock(&server->lock);
    bool open = !fp_load(&server->disowned) && (server->threads || !fp_load(&server->stopping));
    server->users += open;
    fp_unlock(&server->lock);
    return open;
}

static void end_use(fp_udp *server, bool by_worker) {
    fp_lock(&server->lock);
    server->threads -= by_worker;
    if (!--server->users && fp_load(&server->stopping))
        release_resources(server);
    fp_unlock(&server->lock);
}

/* A socket that is not to be read is not watched at all, since an error on it would be reported. */
static int watch_sockets(fp_udp_worker *worker, bool reading) {
    int error = FP_OK;
    for (size_t i = 0; i < worker->server->config.socket_count && !error; i++) {
        fp_watch *watch = &worker->endpoints[i].handle.watch;
        if (reading)
            error = fp_poller_watch(worker->loop.poller, watch, FP_READ);
        else
            fp_poller_unwatch(worker->loop.poller, watch);
    }
    return error;
}

static void begin_stopping(fp_udp_worker *worker) {
    worker->stopping = true;
    for (size_t i = 0; i < worker->server->config.socket_count; i++) {
        endpoint *point = &worker->endpoints[i];
        point->allowance = (int64_t)fp_datagram_capacity(point->handle.watch.socket);
        on_readable(&point->handle);
    }
}

/* One batch from the socket that has waited longest. The poller says whether it has more. */
static int receive(fp_udp_worker *worker, size_t room) {
    endpoint *point = FP_CONTAINER(fp_list_pop(&worker->readable), endpoint, readable);
    int error = fp_datagram_receive(point->handle.watch.socket, worker->batch,
                                    room < FP_DATAGRAM_BATCH ? room : FP_DATAGRAM_BATCH,
                                    worker->server->config.buffer_size, &worker->count);
    worker->source = (size_t)(point - worker->endpoints);
    if (worker->stopping && !error) {
        for (size_t i = 0; i < worker->count; i++)
            point->allowance -= (int64_t)worker->batch[i].size + OVERHEAD;
        if (point->allowance >= 0)
            on_readable(&point->handle);
    }
    return error;
}

static bool is_over(fp_udp *server) {
    return fp_load(&server->stopping) &&
           (fp_load(&server->disowned) || fp_now() >= fp_load64(&server->deadline));
}

int fp_udp_wait(fp_udp_worker *worker, size_t room, bool awaiting) {
    fp_udp *server = worker->server;
    worker->count = worker->next = 0;
    while (!is_over(server)) {
        int error;
        if (!worker->stopping && fp_load(&server->stopping))
            begin_stopping(worker);
        bool readable = !fp_list_empty(&worker->readable);
        if (worker->stopping && !readable && !awaiting)
            break;
        if (readable && room) {
            error = receive(worker, room);
            if (error == FP_AGAIN)
                continue;
        } else if (worker->woken) {
            error = FP_OK;
        } else {
            bool paused = worker->loop.now < worker->paused_until;
            error = watch_sockets(worker, room && !worker->stopping && !paused);
            if (!error) {
                fp_loop_round(&worker->loop, fp_earlier(fp_load64(&server->deadline),
                                                        paused ? worker->paused_until : FP_NEVER));
                if (!(error = fp_poller_trouble(worker->loop.poller)))
                    continue;
            }
        }
        if (error)
            worker->paused_until = fp_now() + SLICE;
        worker->woken = false;
        return error;
    }
    return FP_CLOSED;
}

const fp_datagram *fp_udp_next(fp_udp_worker *worker, size_t *socket) {
    if (worker->next == worker->count || is_over(worker->server))
        return NULL;
    const fp_datagram *item = &worker->batch[worker->next++];
    fp_count(&worker->messages, !item->error);
    fp_count(&worker->bytes_received, (int64_t)item->size);
    *socket = worker->source;
    return item;
}

void fp_udp_leave(fp_udp_worker *worker) {
    if (fp_load(&worker->server->disowned))
        return;
    watch_sockets(worker, false);
    end_use(worker->server, true);
}

void fp_udp_wake(fp_udp_worker *worker) {
    if (begin_use(worker->server)) {
        fp_loop_post(&worker->loop, &worker->bell);
        end_use(worker->server, false);
    }
}

static int send_counted(fp_udp *server, fp_socket socket, fp_datagram *items, size_t count,
                        size_t *done) {
    int64_t bytes = 0;
    fp_add64(&server->sends_begun, 1);
    int error = fp_datagram_send(socket, items, count, done);
    for (size_t i = 0; i < *done; i++) {
        bytes += (int64_t)items[i].size;
        items[i].error = FP_OK;
    }
    fp_add64(&server->bytes_sent, bytes);
    fp_add64(&server->sends_ended, 1);
    return error;
}

/* Returns false if it is too late to wait. */
static bool wait_for_room(fp_udp *server, fp_socket socket, int error, fp_time *give_up) {
    fp_time now = fp_now();
    *give_up = fp_earlier(fp_earlier(*give_up, now + SEND_PATIENCE), fp_load64(&server->deadline));
    if (now >= *give_up)
        return false;
    if (error == FP_NO_BUFFERS)
        fp_sleep(FP_MILLISECOND);
    else
        fp_socket_wait(socket, FP_WRITE, fp_earlier(*give_up, now + SLICE));
    return true;
}

size_t fp_udp_send(fp_udp *server, size_t socket, fp_datagram *items, size_t count) {
    bool open = begin_use(server);
    fp_time give_up = FP_NEVER;
    size_t failures = 0;
    for (size_t at = 0, done; at < count; at += done) {
        done = 0;
        int error = FP_CLOSED;
        if (open)
            error = send_counted(server, server->sockets[socket], items + at, count - at, &done);
        if (error == FP_AGAIN || error == FP_NO_BUFFERS)
            error = wait_for_room(server, server->sockets[socket], error, &give_up)
                        ? FP_OK
                        : FP_WRITE_TIMEOUT;
        if (error) {
            items[at].error = error;
            failures++;
            done = 1;
        }
    }
    if (open)
        end_use(server, false);
    return failures;
}

void fp_udp_stop(fp_udp *server, fp_time deadline) {
    if (fp_load(&server->disowned))
        return;
    fp_lock(&server->lock);
    fp_store64(&server->deadline, fp_earlier(deadline, fp_load64(&server->deadline)));
    fp_store(&server->stopping, true);
    if (!server->users)
        release_resources(server);
    for (size_t i = 0; server->threads && i < server->config.workers; i++)
        fp_loop_post(&server->workers[i].loop, &server->workers[i].bell);
    fp_unlock(&server->lock);
}

bool fp_udp_is_stopping(fp_udp *server) { return fp_load(&server->stopping); }

void fp_udp_read_stats(fp_udp *server, fp_udp_stats *stats) {
    /* A peer can have its reply before the send returns. Wait for that one to be counted. */
    int64_t begun = fp_load64(&server->sends_begun);
    while (fp_load64(&server->sends_ended) < begun && !fp_load(&server->disowned))
        fp_yield();
    *stats = (fp_udp_stats){.bytes_sent = fp_load64(&server->bytes_sent)};
    for (size_t i = 0; i < server->config.workers; i++) {
        stats->messages += fp_load64(&server->workers[i].messages);
        stats->bytes_received += fp_load64(&server->workers[i].bytes_received);
    }
}

void fp_udp_hold(fp_udp *server) { fp_lock(&server->lock); }

void fp_udp_let_go(fp_udp *server) { fp_unlock(&server->lock); }

void fp_udp_disown(fp_udp *server) {
    fp_mutex_init(&server->lock);
    if (fp_exchange(&server->disowned, true))
        return;
    fp_store(&server->stopping, true);
    close_sockets(server);
    for (size_t i = 0; i < server->config.workers; i++)
        fp_loop_disown(&server->workers[i].loop);
}

bool fp_udp_is_disowned(fp_udp *server) { return fp_load(&server->disowned); }
