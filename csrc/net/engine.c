/* A server's life: creation, its threads, stopping, and fork. */
#include "net/acceptor.h"
#include "net/handover.h"
#include "net/outgoing.h"

struct fp_engine {
    fp_shared shared;
    fp_acceptor acceptor;
    fp_outgoing outgoing;
    fp_worker *workers;
    fp_team team;   /* with `config.threads` */
    size_t threads; /* that have yet to call fp_engine_leave; under the registry lock */
    /* Each is stored after the one above it, and loaded before. */
    fp_atomic has_ring;
    fp_atomic arrivals; /* calls of fp_engine_work and fp_engine_accept */

    fp_atomic disowned; /* stored in a child, while that has one thread, so it orders nothing */
};

const char *fp_poller_name(size_t index) {
    return fp_backend_at(index) ? fp_backend_at(index)->name : NULL;
}

/* Without the acceptor's. */
static size_t thread_count(const fp_config *config) {
    return config->threads ? config->threads + 1 : config->workers;
}

/* The registry lock is held, or no other thread knows the engine. Safe to repeat. */
static void release_resources(fp_engine *engine) {
    if (engine->shared.acceptor)
        fp_acceptor_close(&engine->acceptor);
    for (size_t i = 0; i < engine->shared.config.workers; i++)
        fp_worker_close(&engine->workers[i]);
    fp_team_close(&engine->team);
    fp_spares_free(&engine->shared.spares);
}

int fp_engine_create(const fp_config *config, const fp_socket *listeners, size_t count,
                     fp_engine **result) {
    const fp_backend *backend = fp_backend_at(config->poller);
    fp_engine *engine = fp_allocate_zeroed(sizeof *engine + config->workers * sizeof(fp_worker));
    int error = FP_OK;
    if (!engine)
        return FP_NO_MEMORY;
    fp_shared *shared = &engine->shared;
    shared->config = *config;
    fp_quota_init(&shared->quota, config->max_read_buffer);
    shared->config.limits.quota = config->max_read_buffer ? &shared->quota : NULL;
    fp_mutex_init(&shared->spares.lock);
    shared->config.limits.spares = &shared->spares;
    fp_store64(&shared->deadline, FP_NEVER);
    fp_mutex_init(&shared->registry);
    engine->workers = (fp_worker *)(engine + 1);
    fp_outgoing_init(&engine->outgoing, shared, engine->workers);
    for (size_t i = 0; i < config->workers && !error; i++)
        error = fp_worker_open(&engine->workers[i], shared, backend);
    if (!error && config->threads)
        error = fp_team_open(&engine->team, engine->workers, thread_count(config));
    if (!error && count)
        error =
            fp_acceptor_open(&engine->acceptor, shared, engine->workers, backend, listeners, count);
    if (error)
        fp_engine_destroy(engine);
    else
        *result = engine;
    return error;
}

void fp_engine_destroy(fp_engine *engine) {
    if (fp_load(&engine->disowned))
        return; /* the parent's threads may have left any of it half-written */
    release_resources(engine);
    fp_team_free(&engine->team);
    fp_free(engine);
}

bool fp_engine_start(fp_engine *engine) {
    fp_lock(&engine->shared.registry);
    bool starting = !fp_load(&engine->shared.stopping);
    if (starting)
        engine->threads = thread_count(&engine->shared.config) + (engine->shared.acceptor != NULL);
    fp_unlock(&engine->shared.registry);
    return starting;
}

void fp_engine_await_threads(fp_engine *engine) {
    fp_time deadline = fp_now() + 5 * FP_SECOND; /* in case one died on its way */
    while ((size_t)fp_load(&engine->arrivals) <= thread_count(&engine->shared.config) &&
           fp_now() < deadline)
        fp_sleep(100 * FP_MICROSECOND);
}

int fp_engine_adopt(fp_engine *engine, fp_socket socket) {
    fp_peer peer;
    fp_socket_peer(socket, &peer);
    int error = fp_socket_prepare(socket);
    if (error) {
        fp_socket_close(socket, false);
        return error;
    }
    fp_lock(&engine->shared.registry);
    error = fp_worker_admit(engine->workers, socket, &peer);
    fp_unlock(&engine->shared.registry);
    return error;
}

int fp_engine_connect(fp_engine *engine, const fp_attempt *attempt, fp_stream **stream) {
    fp_shared *shared = &engine->shared;
    int error = fp_socket_prepare(attempt->socket);
    fp_lock(&shared->registry);
    if (!engine->threads || !shared->acceptor || fp_load(&shared->stopping))
        error = FP_CLOSED;
    if (!error)
        error = fp_outgoing_admit(&engine->outgoing, attempt, stream);
    if (error)
        fp_socket_close(attempt->socket, false);
    fp_unlock(&shared->registry);
    return error;
}

static void equip(fp_engine *engine, fp_worker *worker) {
    fp_lock(&engine->shared.registry);
    if (!worker->is_equipped && fp_worker_open_ring(worker))
        fp_store(&engine->has_ring, true);
    worker->is_equipped = true;
    fp_unlock(&engine->shared.registry);
}

int fp_engine_work(fp_engine *engine, size_t worker, void *thread, fp_time until) {
    if (fp_load(&engine->disowned))
        return FP_OK;
    if (engine->shared.config.ring)
        equip(engine, &engine->workers[engine->team.size ? 0 : worker]);
    fp_add(&engine->arrivals, 1);
    return engine->team.size ? fp_team_run(&engine->team.threads[worker], thread)
                             : fp_worker_run(&engine->workers[worker], thread, until);
}

void fp_engine_step_aside(fp_engine *engine, size_t thread) {
    fp_step_aside(&engine->team.threads[thread]);
}

fp_stream *fp_engine_running_stream(fp_engine *engine, size_t thread) {
    fp_conn *conn = engine->team.threads[thread].running->conn;
    return conn ? &conn->stream : NULL;
}

bool fp_engine_accept(fp_engine *engine, fp_trouble *trouble) {
    fp_add(&engine->arrivals, 1);
    return !fp_load(&engine->disowned) && fp_acceptor_run(&engine->acceptor, trouble);
}

void fp_engine_leave(fp_engine *engine) {
    fp_lock(&engine->shared.registry);
    if (!fp_load(&engine->disowned) && !--engine->threads)
        release_resources(engine);
    fp_unlock(&engine->shared.registry);
}

void fp_engine_stop(fp_engine *engine, fp_time deadline) {
    fp_shared *shared = &engine->shared;
    if (fp_load(&engine->disowned))
        return;
    fp_lock(&shared->registry);
    fp_store64(&shared->deadline, fp_earlier(deadline, fp_load64(&shared->deadline)));
    fp_store(&shared->stopping, true);
    if (engine->threads)
        fp_outgoing_stop(&engine->outgoing);
    if (!engine->threads)
        release_resources(engine);
    else if (shared->acceptor)
        fp_loop_post(shared->acceptor_loop, shared->acceptor);
    else
        fp_worker_stop(engine->workers);
    fp_unlock(&shared->registry);
}

bool fp_engine_has_ring(fp_engine *engine) { return fp_load(&engine->has_ring); }

bool fp_engine_is_stopping(fp_engine *engine) { return fp_load(&engine->shared.stopping); }

void fp_engine_stats(fp_engine *engine, fp_stats *stats) {
    /* Workers count outgoing connections as accepted, so that they are among the open ones. */
    *stats = (fp_stats){.accepted = -fp_load64(&engine->outgoing.made)};
    fp_team_add_stats(&engine->team, stats);
    for (size_t i = 0; i < engine->shared.config.workers; i++)
        fp_worker_add_stats(&engine->workers[i], stats);
}

void fp_engine_hold(fp_engine *engine) { fp_lock(&engine->shared.registry); }

void fp_engine_let_go(fp_engine *engine) { fp_unlock(&engine->shared.registry); }

/* Only close(): shutdown() or a change to an epoll set would act on what the parent still uses. */
void fp_engine_disown(fp_engine *engine) {
    fp_mutex_init(&engine->shared.registry);
    if (fp_exchange(&engine->disowned, true))
        return;
    fp_store(&engine->shared.stopping, true);
    if (engine->shared.acceptor)
        fp_acceptor_disown(&engine->acceptor);
    for (size_t i = 0; i < engine->shared.config.workers; i++)
        fp_worker_disown(&engine->workers[i]);
}

bool fp_engine_is_disowned(fp_engine *engine) { return fp_load(&engine->disowned); }
