#include "pool/pace.h"

#define WINDOW FP_MILLISECOND
#define ITEMS_PER_RUNNER 4 /* in a window */
#define MIN_ITEMS 8
#define GAIN 1.08 /* what a trial must show */
#define MAX_WAIT 64
/* A trial that is this far behind, this early, is not seen through. */
#define HOPELESS 0.5
#define EARLY (250 * FP_MICROSECOND)
/* A rate that moves by this factor means other work, of which nothing is known. */
#define OTHER_WORK 2.0

static int min(int a, int b) { return a < b ? a : b; }

static int twice(const fp_pace *pace, int limit) {
    return limit > pace->ceiling / 2 ? pace->ceiling : 2 * limit;
}

static void try_soon(fp_pace *pace) {
    pace->rise = pace->fall = (fp_pace_backoff){.wait = 1, .left = 0};
    pace->fall_to = 1;
}

static void back_off(fp_pace_backoff *backoff) {
    backoff->left = backoff->wait = min(2 * backoff->wait, MAX_WAIT);
}

void fp_pace_reset(fp_pace *pace, int ceiling) {
    *pace = (fp_pace){.limit = ceiling, .ceiling = ceiling, .settled = ceiling, .stalled_at = -1};
    try_soon(pace);
}

static void set_limit(fp_pace *pace, int limit, fp_time now, int64_t completed) {
    pace->opens_at = completed + (limit > pace->limit ? limit : pace->limit);
    pace->limit = limit;
    pace->start = now;
    pace->first = completed;
    pace->open = false;
}

static void settle_on(fp_pace *pace, int limit, double rate) {
    pace->settled = limit;
    pace->rate = pace->last_rate = pace->proven_rate = rate;
    try_soon(pace);
}

static void end_trial(fp_pace *pace, double rate, fp_time now, int64_t completed) {
    bool rising = pace->limit > pace->settled;
    if (rate > GAIN * pace->rate) {
        settle_on(pace, pace->limit, rate);
        (rising ? &pace->fall : &pace->rise)->left = 2; /* go on the same way first */
        return;
    }
    if (rising) {
        back_off(&pace->rise);
    } else {
        /* Falls are tried from 1 upwards, since a convoy is as slow on 4 threads as on 32. The next
         * is the least that could keep up, if this one's rate grew in step with the threads. */
        double needed = rate > 0 ? pace->limit * pace->rate / rate : pace->settled;
        pace->fall_to = twice(pace, pace->limit);
        if (needed > pace->fall_to)
            pace->fall_to = needed < pace->settled ? (int)needed : pace->settled;
        if (pace->fall_to >= pace->settled) {
            pace->fall_to = 1;
            back_off(&pace->fall);
        }
    }
    set_limit(pace, pace->settled, now, completed);
}

static bool is_due(fp_pace_backoff *backoff) { return !backoff->left || !--backoff->left; }

static void end_window(fp_pace *pace, double rate, fp_time now, int64_t completed) {
    pace->rate = rate > pace->last_rate ? rate : pace->last_rate;
    pace->last_rate = rate;
    if (pace->rate * OTHER_WORK < pace->proven_rate && pace->settled < pace->ceiling) {
        settle_on(pace, pace->ceiling, 0);
        set_limit(pace, pace->ceiling, now, completed);
        return;
    }
    if (pace->rate * OTHER_WORK < pace->proven_rate || pace->rate > OTHER_WORK * pace->proven_rate)
        settle_on(pace, pace->settled, pace->rate);

    bool may_fall = is_due(&pace->fall) && pace->settled > 1;
    bool may_rise = is_due(&pace->rise) && pace->settled < pace->ceiling;
    if (may_rise || may_fall)
        set_limit(pace, may_rise ? twice(pace, pace->settled) : pace->fall_to, now, completed);
}

void fp_pace_observe(fp_pace *pace, fp_time now, int64_t completed) {
    if (!pace->begun) {
        pace->begun = true;
        set_limit(pace, pace->limit, now, completed);
    }
    fp_time elapsed = now - pace->start;
    if (elapsed <= 0)
        return;
    double items = (double)(completed - pace->first), seconds = (double)elapsed / FP_SECOND;
    double expected = pace->rate * seconds;
    bool behind = expected >= MIN_ITEMS && items < HOPELESS * expected;
    bool full =
        elapsed >= WINDOW && items >= MIN_ITEMS && items >= (double)ITEMS_PER_RUNNER * pace->limit;

    if (!pace->open) {
        if (completed < pace->opens_at && !(behind && elapsed >= WINDOW))
            return;
        pace->open = true;
    } else if (pace->limit != pace->settled) {
        if (!full && !(behind && elapsed >= EARLY))
            return;
        end_trial(pace, items / seconds, now, completed);
    } else {
        if (!full && !(behind && elapsed >= WINDOW && pace->limit < pace->ceiling))
            return;
        end_window(pace, items / seconds, now, completed);
    }
    pace->start = now;
    pace->first = completed;
}

void fp_pace_stalled(fp_pace *pace, fp_time now, int64_t completed) {
    bool again = completed == pace->stalled_at;
    pace->stalled_at = completed;
    if (!again) {
        fp_pace_observe(pace, now, completed);
    } else if (pace->limit < pace->settled) {
        end_trial(pace, 0, now, completed);
    } else { /* the tasks may need each other, so this takes no trial */
        settle_on(pace, twice(pace, pace->limit), 0);
        set_limit(pace, pace->settled, now, completed);
    }
}
