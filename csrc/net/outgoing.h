/* The connections that a server makes. Once made, they are served like those that it accepts.
 *
 * A closing server keeps them for as long as it has an accepted one, whose reply may need them. */
#ifndef FP_NET_OUTGOING_H
#define FP_NET_OUTGOING_H

#include "net/worker.h"

typedef struct {
    fp_shared *shared;
    fp_worker *workers;
    fp_atomic64 made; /* in all; only a count, which orders nothing */

    /* On the acceptor's loop, while the server closes. */
    fp_handle look;
    fp_timer next_look;
} fp_outgoing;

void fp_outgoing_init(fp_outgoing *outgoing, fp_shared *shared, fp_worker *workers);

/* These need the registry lock. */

/* See fp_engine_connect. It leaves the socket open after a failure. */
int fp_outgoing_admit(fp_outgoing *outgoing, const fp_attempt *attempt, fp_stream **stream);
/* The server has begun to close. */
void fp_outgoing_stop(fp_outgoing *outgoing);

#endif
