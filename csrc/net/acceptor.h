/* The listeners. They have a loop and a thread of their own, which runs no callback of the host's,
 * so that no handler, however stuck, can keep a server from accepting, from closing its ports, or
 * from meeting its deadline. */
#ifndef FP_NET_ACCEPTOR_H
#define FP_NET_ACCEPTOR_H

#include "net/worker.h"

typedef struct fp_acceptor fp_acceptor;
typedef struct fp_relief fp_relief;

typedef struct {
    fp_handle handle; /* its socket is closed under the registry lock */
    fp_acceptor *acceptor;
    fp_socket first_socket; /* never changes, so it may be polled without the lock */
    bool is_primed;         /* under that lock: see fp_socket_accept */
} fp_listener;

struct fp_acceptor {
    fp_shared *shared;
    fp_worker *workers;
    fp_loop loop;
    fp_listener *listeners;
    size_t count, next_listener;
    fp_handle nudge; /* gives each listener a turn */
    fp_timer retry, watchdog;
    size_t next_worker; /* under the registry lock */
    fp_relief *reliefs;
    fp_atomic64
        rest_until; /* a hint: it orders nothing, and clearing it is followed by an unpark */
    fp_parker parker;
    int gave_up; /* clients, in a row */
    int error;   /* why accepting failed in this round */
    enum { FP_WATCHING, FP_FOUND_BLOCKED, FP_REPORTED_BLOCKED } watch;
    size_t blocked;
};

/* `acceptor` starts as zeros. On success it owns the sockets. */
int fp_acceptor_open(fp_acceptor *acceptor, fp_shared *shared, fp_worker *workers,
                     const fp_backend *backend, const fp_socket *sockets, size_t count);
/* Safe to repeat. */
void fp_acceptor_close(fp_acceptor *acceptor);
/* See fp_engine_accept. */
bool fp_acceptor_run(fp_acceptor *acceptor, fp_trouble *trouble);
/* For a worker: accepts what is waiting, and lets the acceptor rest that long.
 * The connections go to `eager` if that is not NULL, within reason. After an error, rouse it. */
int fp_acceptor_relieve(fp_acceptor *acceptor, fp_worker *eager, fp_time rest);
void fp_acceptor_rouse(fp_acceptor *acceptor);
void fp_acceptor_disown(fp_acceptor *acceptor);

#endif
