/* What the threads of one server share.
 *
 * Lock order: the registry or the quota's, then a stream's lock, then a loop's inbox lock. No
 * callback of the host's runs under any of them. */
#ifndef FP_NET_SHARED_H
#define FP_NET_SHARED_H

#include "loop/loop.h"
#include "net/binding.h"
#include "stream/quota.h"
#include "stream/spares.h"

typedef struct {
    fp_config config;
    fp_quota quota;
    fp_spares spares;
    /* Held while a descriptor is opened or closed, so that a fork finds each one in a list. */
    fp_mutex registry;
    /* Connections, until their `closed` callback has run. A worker lowers this and then loads
     * `stopping`, and the acceptor loads it after `stopping` was set, so one sees the other. */
    fp_atomic load;
    fp_atomic stopping;
    fp_atomic64 deadline; /* stored before `stopping`, and before the post that announces it */
    /* Posted when `load` falls from its limit, or to 0 while stopping. NULL without a listener. */
    fp_loop *acceptor_loop;
    fp_handle *acceptor;
    /* For each kind of trouble that repeats. They order nothing. */
    fp_atomic64 next_report[FP_WORKER_BLOCKED];
} fp_shared;

/* Whether that trouble is due to be logged. If so, it is not again for ten seconds. */
static inline bool fp_may_report(fp_shared *shared, int kind, fp_time now) {
    fp_time next = fp_load64(&shared->next_report[kind]);
    return now >= next && fp_replace64(&shared->next_report[kind], next, now + 10 * FP_SECOND);
}

#endif
