/* Connections that take their turns together, so that the host is entered once for all of them,
 * and their replies leave together.
 *
 * A batch holds all that its turns need: their input, their replies, and how far it has got. */
#ifndef FP_NET_BATCH_H
#define FP_NET_BATCH_H

#include "net/conn.h"

#define FP_BATCH_SIZE FP_RING_SIZE

typedef struct fp_batch fp_batch;

struct fp_batch {
    fp_workspace space;
    fp_loop *loop;
    const fp_outlet *outlet;
    size_t read_size;
    /* A connection has ended. The first must close its socket; the second follows its callbacks. */
    void (*close_socket)(fp_batch *batch, fp_conn *conn);
    void (*released)(fp_batch *batch);
    fp_traffic traffic;

    size_t count, handled, flushed;
    fp_conn *conns[FP_BATCH_SIZE];
    fp_stream_turn turns[FP_BATCH_SIZE];
};

/* `batch` starts as zeros, and its owner sets the outlet and the two callbacks. */
int fp_batch_open(fp_batch *batch, fp_loop *loop, const fp_host *host, size_t read_size);
/* Begins the connection's turn, and runs the batch if that fills it. */
void fp_batch_add(fp_batch *batch, fp_conn *conn);
/* Finishes every turn that has begun, and leaves the host. */
void fp_batch_run(fp_batch *batch);

#endif
