/* Decides how many threads may run at once, from how fast work completes.
 *
 * Tasks that release the GIL for microseconds are slower on several threads than on one, since each
 * release hands the GIL over. Tasks that block need every thread. Their durations do not tell them
 * apart, as in a convoy short tasks look long, so this tries another limit now and then, and keeps
 * it if more gets done. It has no thread, lock or clock: its owner reports the time and a count. */
#ifndef FP_POOL_PACE_H
#define FP_POOL_PACE_H

#include <stdbool.h>
#include <stdint.h>

#include "os/clock.h"

/* When to try one direction next, in windows. Each failure doubles the wait. */
typedef struct {
    int wait, left;
} fp_pace_backoff;

/* Only `limit` and `ceiling` may be read from outside. */
typedef struct {
    int limit, ceiling;
    int settled; /* the limit outside a trial */

    /* The window being measured. After a change it opens late, once the old runners have gone. */
    bool begun, open;
    fp_time start;
    int64_t first, opens_at;

    /* Completions a second at the settled limit: lately, in the last window, and when it was last
     * found the best. Noise only ever slows, so `rate` is the better of two windows. */
    double rate, last_rate, proven_rate;

    fp_pace_backoff rise, fall;
    int fall_to;
    int64_t stalled_at;
} fp_pace;

/* Forgets all evidence, which puts the limit at the ceiling. */
void fp_pace_reset(fp_pace *pace, int ceiling);
/* Call at least every few hundred microseconds while work completes. `completed` only grows. */
void fp_pace_observe(fp_pace *pace, fp_time now, int64_t completed);
/* Work is waiting, and the limit has let none start for a while. */
void fp_pace_stalled(fp_pace *pace, fp_time now, int64_t completed);

#endif
