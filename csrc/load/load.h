/* The benchmark client's hot loop. It is part of the package so that running a benchmark needs no
 * compiler.
 *
 * Each connection sends a request, reads its echo and compares every byte, and only then sends the
 * next. A request is a window of `pattern` that moves each time, so stale bytes, or another
 * connection's, do not match. Each of its messages ends in a newline, and holds no other. */
#ifndef FP_LOAD_H
#define FP_LOAD_H

#include "os/atomic.h"
#include "os/socket.h"

/* How far the window moves, and so how much longer than a request the pattern is. */
#define FP_LOAD_SHIFTS 4093
/* Latencies are counted in buckets of nanoseconds, 32 to each power of two. */
#define FP_LOAD_BUCKETS (64 * 32)

typedef struct {
    const fp_socket *sockets;
    bool blocking; /* there is one socket, and it blocks: the cheapest client there is */
    size_t count;
    const char *pattern;
    size_t message_size, request_size;
    int64_t limit;     /* requests to make in all */
    fp_time deadline;  /* none is begun after this */
    fp_time patience;  /* how long the server may stay silent */
    fp_atomic *cancel; /* set from outside, to stop early */
    size_t shift;

    int64_t completed;
    int64_t latencies[FP_LOAD_BUCKETS];
} fp_load_plan;

/* Fails with FP_MISMATCH for a wrong byte, FP_TOO_LARGE for a surplus one, FP_INCOMPLETE if the
 * server closed, and FP_IDLE_TIMEOUT if it fell silent. */
int fp_load_run(fp_load_plan *plan);

#endif
