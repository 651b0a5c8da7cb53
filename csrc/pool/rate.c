/* max_rate: the time from one start to the next. The watcher of limit.c waits it out. */
#include "pool/queue_state.h"

/* A sleeper wakes late. Up to this much of that is made up, or high rates would fall well short. */
#define CATCH_UP (200 * FP_MICROSECOND)

/* Long enough that no second holds too many starts, even with that. */
fp_time fp_spacing_for(double rate) {
    double spacing = rate > 0 ? (double)(FP_SECOND + CATCH_UP) / rate : 0;
    return spacing >= (double)FP_NEVER / 2 ? FP_NEVER / 2 : spacing > 0 ? (fp_time)spacing + 1 : 0;
}

void fp_queue_space_next_start(fp_queue *queue) {
    FP_ASSERT_LOCKED(queue);
    fp_time now = fp_now();
    queue->next_start =
        (now - queue->next_start <= CATCH_UP ? queue->next_start : now) + queue->spacing;
}
