/* Timers in a pairing heap. It is intrusive, so setting a timer never allocates or fails. */
#ifndef FP_LOOP_TIMER_H
#define FP_LOOP_TIMER_H

#include <stddef.h>

#include "os/clock.h"

typedef struct fp_timer fp_timer;

struct fp_timer {
    fp_time due; /* FP_NEVER while it is not set */
    void (*fire)(fp_timer *timer);
    fp_timer *child, *next;
    fp_timer *previous; /* the sibling before it, or else its parent */
};

/* All zeros is empty. */
typedef struct {
    fp_timer *first;
} fp_timers;

static inline void fp_timer_init(fp_timer *timer, void (*fire)(fp_timer *)) {
    *timer = (fp_timer){.due = FP_NEVER, .fire = fire};
}

/* Sets the timer, moves it, or with FP_NEVER cancels it. */
void fp_timers_set(fp_timers *timers, fp_timer *timer, fp_time due);
/* Cancels and fires each timer that is due, earliest first. One may be set again for later. */
void fp_timers_fire(fp_timers *timers, fp_time now);

static inline fp_time fp_timers_next(const fp_timers *timers) {
    return timers->first ? timers->first->due : FP_NEVER;
}

#endif
