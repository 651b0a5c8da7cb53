#include "load/load.h"

#include <string.h>

#include "list.h"
#include "poller/poller.h"
#include "stream/block.h"

#define READ_SIZE ((size_t)256 << 10)

typedef struct {
    fp_watch watch;
    size_t shift, sent, received;
    fp_time started;
    bool active;
} client;

typedef struct {
    fp_load_plan *plan;
    fp_poller *poller; /* NULL for a blocking socket */
    char *pattern;     /* our own copy, which newlines are written into */
    char *space;
    int64_t begun;
    size_t active;
    fp_time heard_at;
} session;

static void mark_newlines(session *run, const client *conn, bool on) {
    const fp_load_plan *plan = run->plan;
    for (size_t end = plan->message_size; end <= plan->request_size; end += plan->message_size)
        run->pattern[conn->shift + end - 1] =
            on ? (char)'\n' : plan->pattern[conn->shift + end - 1];
}

static void record(fp_load_plan *plan, fp_time latency) {
    size_t octave = 0;
    for (; latency >= 64; latency /= 2)
        octave++;
    plan->latencies[32 * octave + (size_t)latency]++;
    plan->completed++;
}

static int send_more(session *run, client *conn) {
    size_t size = run->plan->request_size, sent;
    mark_newlines(run, conn, true);
    int error = fp_socket_send(conn->watch.socket, run->pattern + conn->shift + conn->sent,
                               size - conn->sent, &sent);
    mark_newlines(run, conn, false);
    conn->sent += sent;
    if (error && error != FP_AGAIN && error != FP_NO_BUFFERS)
        return error;
    return run->poller ? fp_poller_watch(run->poller, &conn->watch,
                                         conn->sent < size ? FP_READ | FP_WRITE : FP_READ)
                       : FP_OK;
}

static int begin_request(session *run, client *conn, fp_time now) {
    fp_load_plan *plan = run->plan;
    run->active -= conn->active;
    conn->active = run->begun < plan->limit && now < plan->deadline;
    conn->sent = conn->received = 0;
    if (!conn->active)
        return FP_OK;
    run->active++;
    run->begun++;
    conn->shift = plan->shift = (plan->shift + 64) % FP_LOAD_SHIFTS;
    conn->started = now;
    return send_more(run, conn);
}

static int receive_more(session *run, client *conn) {
    size_t size;
    int error = fp_socket_receive(conn->watch.socket, run->space, READ_SIZE, &size);
    if (error)
        return error == FP_AGAIN ? FP_OK : error;
    if (!size)
        return FP_INCOMPLETE;
    if (size > conn->sent - conn->received)
        return FP_TOO_LARGE;
    mark_newlines(run, conn, true);
    bool same = !memcmp(run->space, run->pattern + conn->shift + conn->received, size);
    mark_newlines(run, conn, false);
    if (!same)
        return FP_MISMATCH;
    conn->received += size;
    run->heard_at = fp_now();
    if (conn->received < run->plan->request_size)
        return FP_OK;
    record(run->plan, run->heard_at - conn->started);
    return begin_request(run, conn, run->heard_at);
}

static int serve_events(session *run) {
    fp_event events[FP_MAX_EVENTS];
    int count = fp_poller_wait(run->poller, events, 100), error = FP_OK;
    for (int i = 0; i < count && !error; i++) {
        client *conn = FP_CONTAINER(events[i].watch, client, watch);
        if (events[i].flags & FP_WRITE && conn->active && conn->sent < run->plan->request_size)
            error = send_more(run, conn);
        if (events[i].flags & (FP_READ | FP_HANGUP) && !error)
            error = receive_more(run, conn);
    }
    return error;
}

static int drive(session *run, client *clients) {
    fp_load_plan *plan = run->plan;
    int error = FP_OK;
    run->heard_at = fp_now();
    for (size_t i = 0; i < plan->count && !error; i++) {
        clients[i].watch.socket = plan->sockets[i];
        error = begin_request(run, &clients[i], fp_now());
    }
    while (run->active && !error && !fp_load(plan->cancel)) {
        fp_time before = run->heard_at;
        if (run->poller)
            error = serve_events(run);
        else
            error = clients->sent < plan->request_size ? send_more(run, clients)
                                                       : receive_more(run, clients);
        if (!error && run->heard_at == before && fp_now() - before > plan->patience)
            error = FP_IDLE_TIMEOUT;
    }
    return error;
}

int fp_load_run(fp_load_plan *plan) {
    size_t pattern_size = plan->request_size + FP_LOAD_SHIFTS;
    session run = {.plan = plan, .pattern = fp_resize(NULL, pattern_size)};
    client *clients = fp_allocate_zeroed(plan->count * sizeof *clients);
    fp_block *block = fp_block_create(READ_SIZE);
    int error = run.pattern && clients && block ? FP_OK : FP_NO_MEMORY;
    if (!error && !plan->blocking)
        error = fp_backend_at(0)->open(&run.poller);
    if (!error) {
        memcpy(run.pattern, plan->pattern, pattern_size);
        run.space = block->data;
        error = drive(&run, clients);
    }
    if (run.poller) {
        for (size_t i = 0; i < plan->count; i++)
            fp_poller_unwatch(run.poller, &clients[i].watch);
        run.poller->backend->close(run.poller);
    }
    fp_block_release(block);
    fp_free(clients);
    fp_free(run.pattern);
    return error;
}
