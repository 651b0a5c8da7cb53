/* A UDP server: its sockets, and a loop for each worker. The host supplies the threads.
 *
 * Every worker reads every socket. Nothing is queued here: input waits in the kernel until a worker
 * has room for it, and a sender waits until the kernel takes its output. */
#ifndef FP_NET_DATAGRAM_H
#define FP_NET_DATAGRAM_H

#include "os/datagram.h"

typedef struct fp_udp fp_udp;
typedef struct fp_udp_worker fp_udp_worker;

typedef struct {
    const fp_socket *sockets; /* bound, and non-blocking */
    size_t socket_count, workers, buffer_size;
    size_t poller; /* an index for fp_poller_name */
    bool spin;
} fp_udp_config;

typedef struct {
    int64_t messages, bytes_received, bytes_sent;
} fp_udp_stats;

/* On success it owns the sockets. */
int fp_udp_create(const fp_udp_config *config, fp_udp **server);
/* No thread may be inside. */
void fp_udp_destroy(fp_udp *server);
/* Promises one thread for each worker. Returns false, and expects none, if it was stopped first. */
bool fp_udp_start(fp_udp *server);
fp_udp_worker *fp_udp_worker_at(fp_udp *server, size_t index);

/* For a worker's own thread. */

/* Returns 0 once it has received up to `room` datagrams, or was woken. FP_CLOSED is the end: the
 * deadline has come, or the server has stopped with nothing left to read and the host is not
 * `awaiting` a reply. Any other result is a failure to log, after which it pauses by itself. */
int fp_udp_wait(fp_udp_worker *worker, size_t room, bool awaiting);
/* The next datagram of that wait, good until the next wait, and the index of its socket. NULL after
 * the last, or once the deadline has come. */
const fp_datagram *fp_udp_next(fp_udp_worker *worker, size_t *socket);
/* The thread calls this last. The sockets close when all have left. */
void fp_udp_leave(fp_udp_worker *worker);

/* The rest is for any thread. */

void fp_udp_wake(fp_udp_worker *worker);
/* Sends up to FP_DATAGRAM_BATCH from that socket, sets the `error` of each, and returns how many
 * failed. That is FP_CLOSED if the sockets are, and FP_WRITE_TIMEOUT if the kernel had no room for
 * five seconds, or until the deadline. */
size_t fp_udp_send(fp_udp *server, size_t socket, fp_datagram *items, size_t count);
/* Workers handle what has arrived, until the earliest deadline given. */
void fp_udp_stop(fp_udp *server, fp_time deadline);
bool fp_udp_is_stopping(fp_udp *server);
void fp_udp_read_stats(fp_udp *server, fp_udp_stats *stats);

/* Around a fork: no descriptor is closed from `hold` until `let_go` in the parent, or `disown` in
 * the child. Meanwhile the holder may call none of the above. */
void fp_udp_hold(fp_udp *server);
void fp_udp_let_go(fp_udp *server);
void fp_udp_disown(fp_udp *server);
bool fp_udp_is_disowned(fp_udp *server);

#endif
