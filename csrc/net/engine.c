/* An engine's life: creation, sharing out connections, stopping, and fork. */
#include "net/conn.h"

/* The registry lock is held, or no other thread knows the engine. Safe to repeat. */
static void release_resources(fp_engine *engine) {
    fp_socket_close(engine->listener.socket, false);
    engine->listener.socket = FP_NO_SOCKET;
    if (engine->poller)
        engine->poller->backend->close(engine->poller);
    engine->poller = NULL;
    for (size_t i = 0; i < engine->config.workers; i++)
        fp_worker_release(&engine->workers[i]);
}

int fp_engine_create(const fp_config *config, const fp_backend *backend, fp_socket listener,
                     fp_engine **result) {
    fp_engine *engine = fp_allocate_zeroed(sizeof *engine + config->workers * sizeof(fp_worker));
    int error = FP_OK;
    if (!engine)
        return FP_NO_MEMORY;
    engine->config = *config;
    engine->config.handshake_timeout = fp_earlier(config->handshake_timeout, config->idle_timeout);
    engine->workers = (fp_worker *)(engine + 1);
    engine->listener.socket = FP_NO_SOCKET;
    fp_store64(&engine->deadline, FP_NEVER);
    fp_mutex_init(&engine->registry);
    for (size_t i = 0; i < config->workers && !error; i++)
        error = fp_worker_init(&engine->workers[i], engine, backend);
    if (!error && listener != FP_NO_SOCKET)
        error = backend->open(&engine->poller);
    if (error) {
        fp_engine_destroy(engine);
        return error;
    }
    engine->listener.socket = listener;
    *result = engine;
    return FP_OK;
}

void fp_engine_destroy(fp_engine *engine) {
    if (fp_load(&engine->forked))
        return; /* the parent's threads may have left any of it half-written */
    release_resources(engine);
    fp_free(engine);
}

bool fp_engine_start(fp_engine *engine) {
    fp_lock(&engine->registry);
    bool starting = !fp_load(&engine->stopping);
    if (starting) {
        engine->accepting = engine->poller != NULL;
        engine->threads = engine->config.workers + engine->accepting;
    }
    fp_unlock(&engine->registry);
    return starting;
}

void fp_engine_await_threads(fp_engine *engine) {
    fp_time deadline = fp_now() + 5 * FP_SECOND; /* in case one died on its way */
    while ((size_t)fp_load(&engine->arrivals) <= engine->config.workers && fp_now() < deadline)
        fp_sleep(100 * FP_MICROSECOND);
}

void fp_engine_leave(fp_engine *engine) {
    fp_lock(&engine->registry);
    if (!fp_load(&engine->forked) && !--engine->threads)
        release_resources(engine);
    fp_unlock(&engine->registry);
}

void fp_engine_stop_workers(fp_engine *engine) {
    fp_socket_close(engine->listener.socket, false);
    engine->listener.socket = FP_NO_SOCKET;
    for (size_t i = 0; i < engine->config.workers; i++) {
        fp_store(&engine->workers[i].stop, true);
        fp_poller_wake(engine->workers[i].poller);
    }
}

void fp_engine_stop(fp_engine *engine, fp_time deadline) {
    if (fp_load(&engine->forked))
        return;
    fp_lock(&engine->registry);
    fp_store64(&engine->deadline, fp_earlier(deadline, fp_load64(&engine->deadline)));
    fp_store(&engine->stopping, true);
    if (!engine->threads)
        release_resources(engine);
    else if (engine->accepting)
        fp_poller_wake(engine->poller);
    else
        fp_engine_stop_workers(engine);
    fp_unlock(&engine->registry);
}

/* The least loaded, and among equals the next in turn. */
static fp_worker *choose_worker(fp_engine *engine) {
    size_t count = engine->config.workers, best = engine->next_worker % count;
    for (size_t step = 1; step < count; step++) {
        size_t index = (engine->next_worker + step) % count;
        if (fp_load(&engine->workers[index].load) < fp_load(&engine->workers[best].load))
            best = index;
    }
    engine->next_worker = best + 1;
    return &engine->workers[best];
}

int fp_engine_admit(fp_engine *engine, fp_socket socket, const fp_peer *peer) {
    fp_worker *worker = choose_worker(engine);
    fp_conn *conn = fp_conn_create(worker, socket, peer);
    if (!conn) {
        fp_socket_close(socket, true);
        return FP_NO_MEMORY;
    }
    fp_list_append(&worker->members, &conn->member);
    fp_add(&worker->load, 1);
    fp_add(&engine->load, 1);
    fp_count(&engine->accepted, 1);
    fp_worker_post(worker, conn);
    return FP_OK;
}

int fp_engine_adopt(fp_engine *engine, fp_socket socket) {
    fp_peer peer;
    fp_socket_peer(socket, &peer);
    int error = fp_socket_prepare(socket);
    if (error) {
        fp_socket_close(socket, false);
        return error;
    }
    fp_lock(&engine->registry);
    error = fp_engine_admit(engine, socket, &peer);
    fp_unlock(&engine->registry);
    return error;
}

void fp_engine_stats(fp_engine *engine, fp_stats *stats) {
    int64_t ended = 0;
    memset(stats, 0, sizeof *stats);
    for (size_t i = 0; i < engine->config.workers; i++) {
        fp_worker *worker = &engine->workers[i];
        /* A client can have its reply before the send returns. Wait for that one to be counted. */
        int64_t sends = fp_load64(&worker->sends);
        while (sends % 2 && fp_load64(&worker->sends) == sends && !fp_load(&engine->forked))
            fp_yield();
        ended += fp_load64(&worker->ended);
        stats->errors += fp_load64(&worker->errors);
        stats->messages += fp_load64(&worker->messages);
        stats->bytes_received += fp_load64(&worker->bytes_received);
        stats->bytes_sent += fp_load64(&worker->bytes_sent);
    }
    stats->accepted = fp_load64(&engine->accepted);
    stats->connections = stats->accepted - ended;
}

static void disown_poller(fp_poller *poller) {
    if (poller)
        poller->backend->disown(poller);
}

/* Only close(): shutdown() or a change to an epoll set would act on what the parent still uses. */
void fp_engine_disown(fp_engine *engine) {
    fp_mutex_init(&engine->registry);
    if (fp_exchange(&engine->forked, true))
        return;
    fp_store(&engine->stopping, true);
    fp_socket_close(engine->listener.socket, false);
    disown_poller(engine->poller);
    for (size_t i = 0; i < engine->config.workers; i++) {
        fp_worker *worker = &engine->workers[i];
        disown_poller(worker->poller);
        for (fp_link *link = worker->members.next; link != &worker->members; link = link->next) {
            fp_conn *conn = FP_CONTAINER(link, fp_conn, member);
            fp_socket_close(conn->watch.socket, false);
            fp_mutex_init(&conn->lock);
            fp_store(&conn->closed, true);
            conn->gone = conn->lost_bytes = true;
        }
    }
}
