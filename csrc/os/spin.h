/* Polling briefly before sleeping, for as long as that has been paying.
 *
 * Waking a sleeping thread costs more than serving a small message. Each poll is followed by a
 * yield, so a spinner never keeps a CPU from a thread that has work. Under a CPU quota it would
 * still use up time that such a thread needs, so there it does not spin unless told to. */
#ifndef FP_OS_SPIN_H
#define FP_OS_SPIN_H

#include <stdbool.h>

#include "os/clock.h"

/* One thread's history. Starts as zeros. */
typedef struct {
    bool despite_quota;
    unsigned skips_left, penalty;
    fp_time not_before, pause;
} fp_spin;

/* Returns whether `ready` came true. If not, the caller sleeps. */
bool fp_spin_until(fp_spin *spin, bool (*ready)(void *), void *argument);

#endif
