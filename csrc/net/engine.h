/* A server: its settings, its workers and its acceptor. The host (Python, or a C test) supplies the
 * threads, and is reached only through fp_hooks.
 *
 * Lock order: engine registry, then a connection's lock, then a worker's inbox lock. No hook runs
 * under any of them. */
#ifndef FP_NET_ENGINE_H
#define FP_NET_ENGINE_H

#include "os/sync.h"

#include "fastpool.h"
#include "list.h"
#include "net/block.h"
#include "net/framing.h"
#include "os/spin.h"
#include "poller/poller.h"

typedef struct fp_conn fp_conn;
typedef struct fp_worker fp_worker;
typedef struct fp_engine fp_engine;

/* Each runs on the connection's worker, between `enter` and `leave`, which bracket a batch. */
typedef struct {
    void (*enter)(fp_worker *worker);
    void (*leave)(fp_worker *worker);
    /* The connection is ready for messages. Only with `report_open`. */
    void (*open)(fp_conn *conn);
    /* Only without a native handler. */
    void (*message)(fp_conn *conn, const char *data, size_t size);
    /* After fp_conn_notify, and while `streaming` with room for output. */
    void (*resume)(fp_conn *conn);
    /* Appends plaintext to the worker's `plaintext`. Calls fp_conn_establish after the handshake.
     */
    void (*decrypt)(fp_conn *conn, const char *data, size_t size);
    /* Reads all of `data`, and only then passes ciphertext to fp_conn_emit. */
    void (*encrypt)(fp_conn *conn, const char *data, size_t size, bool last);
    /* Once, last. Only with `report_close`, a `host` object or a failure of the handler's. */
    void (*closed)(fp_conn *conn);
} fp_hooks;

typedef struct {
    fp_hooks hooks;
    fp_framing framing;
    fp_handler native;
    void *user_data;
    bool tls, report_open, report_close;
    size_t workers, buffer_size, max_connections, max_in_flight, write_high_water, max_write_buffer;
    fp_time idle_timeout, handshake_timeout;
} fp_config;

typedef struct {
    int64_t connections, accepted, messages, bytes_received, bytes_sent, errors;
} fp_stats;

/* Each timer list is in order of expiry, because all its members have the same timeout. */
enum { FP_IDLE_TIMERS, FP_HANDSHAKE_TIMERS, FP_CLOSING_TIMERS, FP_TIMER_LISTS };

struct fp_worker {
    fp_engine *engine;
    void *host;
    fp_poller *poller;

    /* The worker's thread alone. */
    fp_block *block;
    size_t block_used;
    size_t flushes;      /* rises when all that was lent has been sent or copied */
    fp_buffer stage;     /* the batch's replies, one connection after another */
    fp_buffer plaintext; /* what `decrypt` made of one read */
    fp_link ready;       /* connections that need a turn */
    fp_link timers[FP_TIMER_LISTS];
    fp_time now, next_tick;
    fp_spin spin;
    bool entered, stopping;
    int event_count;
    fp_event events[FP_MAX_EVENTS];

    /* Written by the worker, read by anyone. `sends` is odd from a send until it is counted. */
    fp_atomic64 messages, bytes_received, bytes_sent, ended, errors, sends;

    /* Shared. */
    fp_link members; /* under the registry lock */
    fp_atomic load;  /* connections, until their `closed` hook has run */
    fp_mutex inbox_lock;
    fp_link inbox;
    fp_atomic mail, asleep, stop;
};

struct fp_engine {
    fp_config config;
    fp_worker *workers;
    fp_atomic64 accepted, deadline;
    fp_atomic load, stopping, forked;
    fp_atomic arrivals; /* calls of fp_worker_run and fp_acceptor_run */

    /* Held while a descriptor is opened or closed, so that a fork finds each one in a list. */
    fp_mutex registry;
    fp_watch listener;
    fp_poller *poller; /* the acceptor's */
    size_t threads;    /* that have yet to call fp_engine_leave */
    size_t next_worker;
    bool accepting;
    fp_time next_complaint; /* the acceptor's */
};

/* On success the engine owns `listener`, which is non-blocking, or FP_NO_SOCKET for no acceptor. */
int fp_engine_create(const fp_config *config, const fp_backend *backend, fp_socket listener,
                     fp_engine **engine);
/* No thread may be inside. */
void fp_engine_destroy(fp_engine *engine);
/* Promises one thread for each worker, and one for the acceptor if there is a listener.
 * Returns false, and expects none, if the engine was stopped first. */
bool fp_engine_start(fp_engine *engine);
/* Returns once they are all in their loops, and so need nothing more from the host. */
void fp_engine_await_threads(fp_engine *engine);
/* Each of those threads calls this last. The final one closes the pollers. */
void fp_engine_leave(fp_engine *engine);
/* Any thread, any number of times. Connections still open at the earliest deadline are aborted. */
void fp_engine_stop(fp_engine *engine, fp_time deadline);
/* Hands a prepared socket to a worker, or closes it. The registry lock is held. */
int fp_engine_admit(fp_engine *engine, fp_socket socket, const fp_peer *peer);
/* Takes over one connected socket, in place of a listener. The worker ends with it. */
int fp_engine_adopt(fp_engine *engine, fp_socket socket);
/* Closes the listener, and tells the workers to finish. The registry lock is held. */
void fp_engine_stop_workers(fp_engine *engine);
void fp_engine_stats(fp_engine *engine, fp_stats *stats);
/* In a forked child, whose parent held the registry lock across the fork. */
void fp_engine_disown(fp_engine *engine);

/* Accepts until the engine stops, enforces the deadline, and returns 0. Earlier it may return why
 * accepting is failing, at most every ten seconds: report that, and call it again. */
int fp_acceptor_run(fp_engine *engine);

int fp_worker_init(fp_worker *worker, fp_engine *engine, const fp_backend *backend);
void fp_worker_release(fp_worker *worker);
/* Serves until `until`. Returns true once the worker has stopped and has no connection left. */
bool fp_worker_run(fp_worker *worker, fp_time until);
/* One round of that: waits no later than `until`, then gives each ready connection a turn. */
bool fp_worker_turn(fp_worker *worker, fp_time until);
/* Any thread: asks for a turn for the connection, whose lock is held. */
void fp_worker_post(fp_worker *worker, fp_conn *conn);
/* Room for one read of `buffer_size` bytes, or NULL if memory ran out. */
char *fp_worker_space(fp_worker *worker);

static inline void fp_worker_enter(fp_worker *worker) {
    if (!worker->entered)
        worker->engine->config.hooks.enter(worker);
    worker->entered = true;
}

static inline void fp_worker_leave(fp_worker *worker) {
    if (worker->entered)
        worker->engine->config.hooks.leave(worker);
    worker->entered = false;
}

#endif
