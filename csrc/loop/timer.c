#include "loop/timer.h"

/* Makes one heap of two, either of which may be empty. */
static fp_timer *join(fp_timer *a, fp_timer *b) {
    if (!a || !b)
        return a ? a : b;
    fp_timer *parent = b->due < a->due ? b : a, *child = parent == a ? b : a;
    child->previous = parent;
    child->next = parent->child;
    if (child->next)
        child->next->previous = child;
    parent->child = child;
    return parent;
}

static fp_timer *take_first(fp_timer **siblings) {
    fp_timer *first = *siblings;
    if (first) {
        *siblings = first->next;
        first->next = first->previous = NULL;
    }
    return first;
}

/* Joining in pairs first is what keeps removal logarithmic on average. */
static fp_timer *join_all(fp_timer *siblings) {
    fp_timer *pairs = NULL, *heap = NULL;
    while (siblings) {
        fp_timer *left = take_first(&siblings), *pair = join(left, take_first(&siblings));
        pair->next = pairs;
        pairs = pair;
    }
    while (pairs)
        heap = join(heap, take_first(&pairs));
    return heap;
}

static void take_out(fp_timers *timers, fp_timer *timer) {
    if (timer == timers->first)
        timers->first = NULL;
    else if (timer->previous->child == timer)
        timer->previous->child = timer->next;
    else
        timer->previous->next = timer->next;
    if (timer->next)
        timer->next->previous = timer->previous;
    timers->first = join(timers->first, join_all(timer->child));
    timer->child = timer->next = timer->previous = NULL;
}

void fp_timers_set(fp_timers *timers, fp_timer *timer, fp_time due) {
    if (timer->due < FP_NEVER)
        take_out(timers, timer);
    timer->due = fp_earlier(due, FP_NEVER);
    if (due < FP_NEVER)
        timers->first = join(timers->first, timer);
}

void fp_timers_fire(fp_timers *timers, fp_time now) {
    while (fp_timers_next(timers) <= now) {
        fp_timer *timer = timers->first;
        fp_timers_set(timers, timer, FP_NEVER);
        timer->fire(timer);
    }
}
