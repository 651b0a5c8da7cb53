/* The listener. It has a loop and a thread of its own, which runs no callback of the host's, so
 * that no handler, however stuck, can keep a server from accepting, from closing its port, or from
 * meeting its deadline. */
#ifndef FP_NET_ACCEPTOR_H
#define FP_NET_ACCEPTOR_H

#include "net/worker.h"

typedef struct {
    fp_shared *shared;
    fp_worker *workers;
    fp_loop loop;
    fp_handle listener; /* its socket is closed under the registry lock */
    fp_timer retry, watchdog;
    size_t next_worker;
    int gave_up; /* clients, in a row */
    int error;   /* why accepting failed in this round */
    enum { FP_WATCHING, FP_FOUND_BLOCKED, FP_REPORTED_BLOCKED } watch;
    size_t blocked;
} fp_acceptor;

/* `acceptor` starts as zeros. On success it owns `listener`. */
int fp_acceptor_open(fp_acceptor *acceptor, fp_shared *shared, fp_worker *workers,
                     const fp_backend *backend, fp_socket listener);
/* Safe to repeat. */
void fp_acceptor_close(fp_acceptor *acceptor);
/* See fp_engine_accept. */
bool fp_acceptor_run(fp_acceptor *acceptor, fp_trouble *trouble);
void fp_acceptor_disown(fp_acceptor *acceptor);

#endif
