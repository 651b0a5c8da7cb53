/* Fuzzes a stream on the real worker, batch and loop, which must give it each turn that it needs
 * and no endless run of others. */
#include "fake_host.h"
#include "fake_socket.h"
#include "net/worker.h"

static fp_shared shared;
static fp_worker worker;

static void transport_open(const fp_protocol *protocol, const fp_limits *limits, size_t read_size) {
    memset(&shared, 0, sizeof shared);
    memset(&worker, 0, sizeof worker);
    shared.config = (fp_config){
        .host = fake_host, .protocol = *protocol, .limits = *limits, .buffer_size = read_size};
    fp_mutex_init(&shared.registry);
    CHECK(!fp_worker_open(&worker, &shared, &fp_poll_backend));
    CHECK(!fp_worker_admit(&worker, 7, &(fp_peer){0}));
}

static fp_stream *transport_stream(void) {
    return &FP_CONTAINER(worker.members.next, fp_conn, member)->stream;
}

static void transport_stop(fp_time deadline) {
    fp_store64(&shared.deadline, deadline);
    fp_worker_stop(&worker);
}

static bool transport_turn(void) {
    fp_event event;
    CHECK(fp_worker_run(&worker, NULL, 0) == (host.closed ? FP_OK : FP_AGAIN));
    CHECK(host.closed || !fp_list_empty(&worker.loop.ready) ||
          fp_timers_next(&worker.loop.timers) <= fp_stream_deadline(host.stream));
    return fake_wait(NULL, &event, 0) || !fp_list_empty(&worker.loop.ready) ||
           fp_load(&worker.loop.mail) || fp_timers_next(&worker.loop.timers) <= world.now;
}

static void transport_close(void) { fp_worker_close(&worker); }
