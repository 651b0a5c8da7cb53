/* What the threads of one server share.
 *
 * Lock order: the registry, then a stream's lock, then a loop's inbox lock. No callback of the
 * host's runs under any of them. */
#ifndef FP_NET_SHARED_H
#define FP_NET_SHARED_H

#include "loop/loop.h"
#include "net/binding.h"

typedef struct {
    fp_config config;
    /* Held while a descriptor is opened or closed, so that a fork finds each one in a list. */
    fp_mutex registry;
    fp_atomic load; /* connections, until their `closed` callback has run */
    fp_atomic stopping;
    fp_atomic64 deadline;
    /* Posted when `load` falls from its limit, or to 0 while stopping. NULL without a listener. */
    fp_loop *acceptor_loop;
    fp_handle *acceptor;
} fp_shared;

#endif
