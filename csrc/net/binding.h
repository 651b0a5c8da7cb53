/* All of the servers' C that a host includes: opaque types, and calls. */
#ifndef FP_NET_BINDING_H
#define FP_NET_BINDING_H

#include "os/socket.h"
#include "stream/host.h"

/* A server: its workers and its acceptor. The host supplies their threads. */
typedef struct fp_engine fp_engine;

typedef struct {
    fp_host host;
    fp_protocol protocol; /* what each connection begins with */
    fp_limits limits;
    size_t workers, buffer_size, max_connections;
    size_t poller; /* an index for fp_poller_name */
} fp_config;

typedef struct {
    int64_t connections, accepted, messages, bytes_received, bytes_sent, errors;
} fp_stats;

/* This platform's pollers, best first. NULL past the last. */
const char *fp_poller_name(size_t index);

/* On success the engine owns `listener`, which is non-blocking, or FP_NO_SOCKET for no acceptor. */
int fp_engine_create(const fp_config *config, fp_socket listener, fp_engine **engine);
/* No thread may be inside. */
void fp_engine_destroy(fp_engine *engine);
/* Promises one thread for each worker, and one for the acceptor if there is a listener.
 * Returns false, and expects none, if the engine was stopped first. */
bool fp_engine_start(fp_engine *engine);
/* Returns once they are all in their loops, and so need nothing more from the host. */
void fp_engine_await_threads(fp_engine *engine);
/* Takes over one connected socket, in place of a listener. The worker ends with it. */
int fp_engine_adopt(fp_engine *engine, fp_socket socket);
/* Serves as that worker until `until`, and returns FP_AGAIN, or 0 once it has stopped and has no
 * connection left. It is called outside the host, and passes `thread` to `enter` and `leave`. */
int fp_engine_work(fp_engine *engine, size_t worker, void *thread, fp_time until);
/* Accepts until the engine stops, enforces the deadline, and returns 0. Earlier it may return why
 * accepting is failing, at most every ten seconds: report that, and call it again. */
int fp_engine_accept(fp_engine *engine);
/* Each of those threads calls this last. The final one closes the pollers. */
void fp_engine_leave(fp_engine *engine);

/* The rest is for any thread. */

/* Connections still open at the earliest deadline given are aborted. */
void fp_engine_stop(fp_engine *engine, fp_time deadline);
bool fp_engine_is_stopping(fp_engine *engine);
void fp_engine_stats(fp_engine *engine, fp_stats *stats);
/* The address at the other end of one of an engine's streams. */
const fp_peer *fp_stream_peer(const fp_stream *stream);

/* Around a fork: no descriptor is opened or closed from `hold` until `let_go` in the parent, or
 * `disown` in the child. */
void fp_engine_hold(fp_engine *engine);
void fp_engine_let_go(fp_engine *engine);
void fp_engine_disown(fp_engine *engine);
bool fp_engine_is_disowned(fp_engine *engine);

#endif
