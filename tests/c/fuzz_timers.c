/* Fuzzes the timer heap against an array: each timer fires once when it is due, earliest first. */
#include <stdint.h>

#include "check.h"
#include "loop/timer.h"

enum { TIMERS = 64 };

static fp_timer timers[TIMERS];
static fp_time model[TIMERS], now;

static fp_time earliest(void) {
    fp_time first = FP_NEVER;
    for (int i = 0; i < TIMERS; i++)
        first = fp_earlier(first, model[i]);
    return first;
}

static void fire(fp_timer *timer) {
    CHECK(model[timer - timers] == earliest() && earliest() <= now && timer->due == FP_NEVER);
    model[timer - timers] = FP_NEVER;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fp_timers heap = {0};
    now = 0;
    for (int i = 0; i < TIMERS; i++) {
        fp_timer_init(&timers[i], fire);
        model[i] = FP_NEVER;
    }
    for (size_t at = 0; at + 1 < size; at += 2) {
        int index = data[at] % TIMERS, action = data[at] / TIMERS;
        if (action) {
            model[index] = action == 1 ? FP_NEVER : now + data[at + 1];
            fp_timers_set(&heap, &timers[index], model[index]);
        } else {
            fp_timers_fire(&heap, now += index);
            CHECK(earliest() > now);
        }
        CHECK(fp_timers_next(&heap) == earliest());
    }
    return 0;
}
