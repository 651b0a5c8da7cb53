/* The acceptor has a thread of its own that never enters the host, so that no handler, however
 * stuck, can keep a server from accepting, from closing its port, or from meeting its deadline. */
#include "net/conn.h"

#define RETRY_TIME (50 * FP_MILLISECOND)
#define COMPLAINT_INTERVAL (10 * FP_SECOND)
/* Workers abort their own connections at the deadline. One that has not by now is stuck. */
#define STUCK_TIME (50 * FP_MILLISECOND)
#define BURST 64
#define LAST_BURST 4096

static bool is_full(fp_engine *engine) {
    return (size_t)fp_load(&engine->load) >= engine->config.max_connections;
}

static int accept_some(fp_engine *engine, int limit) {
    int error = FP_OK;
    while (limit-- && !error && !is_full(engine)) {
        fp_socket socket;
        fp_peer peer;
        fp_lock(&engine->registry);
        error = fp_socket_accept(engine->listener.socket, &socket, &peer);
        if (!error)
            error = fp_engine_admit(engine, socket, &peer);
        else if (error == FP_CLOSED)
            error = FP_OK;
        fp_unlock(&engine->registry);
    }
    return error == FP_AGAIN ? FP_OK : error;
}

static void wait_until(fp_engine *engine, fp_time deadline) {
    fp_event events[FP_MAX_EVENTS];
    fp_poller_wait(engine->poller, events, fp_milliseconds_until(deadline, fp_now()));
}

static void cut_stuck_connections(fp_engine *engine) {
    fp_lock(&engine->registry);
    for (size_t i = 0; i < engine->config.workers; i++) {
        fp_link *members = &engine->workers[i].members;
        for (fp_link *link = members->next; link != members; link = link->next) {
            fp_conn *conn = FP_CONTAINER(link, fp_conn, member);
            fp_conn_abort(conn);
            fp_socket_shutdown(conn->watch.socket, true); /* closing is for the worker alone */
        }
    }
    fp_unlock(&engine->registry);
}

static void see_out(fp_engine *engine) {
    /* Clients in the backlog believe that they are connected, and may have sent a request. */
    accept_some(engine, LAST_BURST);
    fp_poller_unwatch(engine->poller, &engine->listener);
    fp_lock(&engine->registry);
    fp_engine_stop_workers(engine);
    fp_unlock(&engine->registry);

    while (fp_load(&engine->load)) {
        fp_time deadline = fp_load64(&engine->deadline) + STUCK_TIME;
        if (fp_now() >= deadline) {
            cut_stuck_connections(engine);
            return;
        }
        wait_until(engine, deadline);
    }
}

int fp_acceptor_run(fp_engine *engine) {
    fp_add(&engine->arrivals, 1);
    while (!fp_load(&engine->stopping)) {
        int error = accept_some(engine, BURST);
        bool full = is_full(engine);
        if (!error && !full)
            error = fp_poller_watch(engine->poller, &engine->listener, FP_READ);
        /* The listener stays readable while we cannot accept, so watching it would spin. */
        if (error || full)
            fp_poller_unwatch(engine->poller, &engine->listener);
        if (error && fp_now() >= engine->next_complaint) {
            engine->next_complaint = fp_now() + COMPLAINT_INTERVAL;
            return error;
        }
        wait_until(engine, error ? fp_now() + RETRY_TIME : FP_NEVER);
    }
    see_out(engine);
    return FP_OK;
}
