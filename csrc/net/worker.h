/* A loop, the connections on it, and the batch that serves them, unless a team does. */
#ifndef FP_NET_WORKER_H
#define FP_NET_WORKER_H

#include "net/batch.h"
#include "net/shared.h"

typedef struct fp_team fp_team;

enum { FP_SERVING, FP_STOPPING, FP_OUT_OF_TIME };

typedef struct {
    fp_shared *shared;
    fp_team *team;                       /* or NULL */
    void (*on_ready)(fp_handle *handle); /* of each connection */

    /* For the thread that runs the loop. */
    fp_loop loop;
    fp_batch batch;
    fp_outlet outlet; /* its ring is opened and closed under the registry lock */
    fp_handle stop_request;
    fp_timer stop_timer;
    uint8_t stop_stage;

    /* The acceptor's alone: see fp_worker_is_blocked. */
    int64_t calls_seen;
    int times_seen;

    /* These two are under the registry lock. */
    fp_link members;
    bool is_equipped; /* it has tried to open its ring */

    fp_atomic load; /* raised before a connection is posted, and lowered after its last callback */
    /* A connection is counted as accepted before it is as ended. Statistics load them in the
     * other order, so that the difference is never negative. */
    fp_atomic64 accepted, ended, errors;
} fp_worker;

/* `worker` starts as zeros. Closing is safe to repeat, and after a failure to open. */
int fp_worker_open(fp_worker *worker, fp_shared *shared, const fp_backend *backend);
void fp_worker_close(fp_worker *worker);
/* On one of its threads, before any runs it, and under the registry lock. Returns whether it did.
 */
bool fp_worker_open_ring(fp_worker *worker);
/* See fp_engine_work. */
int fp_worker_run(fp_worker *worker, void *thread, fp_time until);

/* For the thread that runs the loop. */

/* Before each turn. */
static inline void fp_worker_pass_on_stop(fp_worker *worker, fp_conn *conn) {
    if (conn->stop_stage == worker->stop_stage)
        return;
    if (conn->stop_stage == FP_SERVING)
        fp_stream_stop(&conn->stream, fp_socket_unread(conn->handle.watch.socket));
    if (worker->stop_stage == FP_OUT_OF_TIME)
        fp_stream_stop_now(&conn->stream);
    conn->stop_stage = worker->stop_stage;
}

/* A connection has ended. Once its last callbacks have run, any thread releases it. */
void fp_worker_close_socket(fp_worker *worker, fp_conn *conn);
void fp_worker_release(fp_worker *worker);
bool fp_worker_is_finished(fp_worker *worker);
/* Why its poller keeps failing, if that is due to be logged, or 0. */
int fp_worker_trouble(fp_worker *worker);

/* For other threads, which hold the registry lock. */

/* Takes a prepared socket, or closes it. */
int fp_worker_admit(fp_worker *worker, fp_socket socket, const fp_peer *peer);
/* It gets no more connections, and finishes by the shared deadline. Repeat it if that moves. */
void fp_worker_stop(fp_worker *worker);
/* Cuts off the connections of a worker that is stuck in a callback. */
void fp_worker_cut_off(fp_worker *worker);
void fp_worker_disown(fp_worker *worker);

/* For the acceptor: whether the last `looks` calls of this all found it in the same callback. */
bool fp_worker_is_blocked(fp_worker *worker, int looks);
/* Any thread. */
void fp_worker_add_stats(fp_worker *worker, fp_stats *stats);
void fp_worker_add_traffic(fp_worker *worker, fp_traffic *traffic, fp_stats *stats);

#endif
