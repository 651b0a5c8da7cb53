#include "pool/pace.h"

#define WINDOW FP_MILLISECOND
#define ITEMS_PER_RUNNER 2 /* in a window */
#define MIN_ITEMS 8
/* What a trial must gain. */
#define RISE_GAIN 1.08
#define FALL_GAIN 1.15
#define HASTY_FALL_GAIN 1.5 /* against a single window */
#define PEAK_LIFE (20 * FP_MILLISECOND)
/* Between trials. One costs about a window's work. */
#define MIN_WAIT (2 * FP_MILLISECOND)
#define MAX_WAIT (100 * FP_MILLISECOND)
/* A trial that is this far behind, this early, is not seen through. */
#define HOPELESS 0.5
#define EARLY (250 * FP_MICROSECOND)
/* A rate that moves by the first factor is other work, and worth new trials. If it falls by the
 * second, for some windows, nothing is known any more and the limit is lifted. */
#define OTHER_WORK 2.0
#define COLLAPSE 3.0
#define SLOW_WINDOWS 3

static int twice(const fp_pace *pace, int limit) {
    return limit > pace->ceiling / 2 ? pace->ceiling : 2 * limit;
}

static void back_off(fp_pace_backoff *backoff, int factor, fp_time now) {
    backoff->wait = fp_earlier(factor * backoff->wait, MAX_WAIT);
    backoff->due = now + backoff->wait;
}

static void settle_on(fp_pace *pace, int limit, double rate) {
    pace->settled = limit;
    pace->mean = pace->peak = pace->proven = rate;
    pace->windows = rate > 0;
    pace->slow_windows = 0;
    pace->rise = pace->fall = (fp_pace_backoff){.wait = MIN_WAIT};
    pace->fall_to = 1;
}

void fp_pace_reset(fp_pace *pace, int ceiling) {
    *pace = (fp_pace){.limit = ceiling, .ceiling = ceiling};
    settle_on(pace, ceiling, 0);
}

static void set_limit(fp_pace *pace, int limit, fp_progress at) {
    pace->opens_at = at.completed + (limit < pace->limit ? pace->limit : limit / 2 + 1);
    pace->limit = limit;
    pace->start = at;
    pace->open = false;
}

/* Falls are tried from 1 upwards, since a convoy is as slow on 4 threads as on 32. The next is the
 * least that could win, if this one's rate grew in step with the threads. */
static void plan_next_fall(fp_pace *pace, double rate, fp_time now) {
    double needed = rate > 0 ? pace->limit * pace->peak / rate : pace->settled;
    if (needed < 2.0 * pace->limit)
        needed = 2.0 * pace->limit;
    if (needed <= pace->settled / 4.0 || (pace->limit == 1 && needed <= pace->settled / 2.0)) {
        pace->fall_to = (int)needed;
    } else {
        pace->fall_to = 1;
        back_off(&pace->fall, 4, now);
    }
}

static void end_trial(fp_pace *pace, double rate, fp_progress at) {
    bool rising = pace->limit > pace->settled;
    double fall_gain = pace->windows > 1 ? FALL_GAIN : HASTY_FALL_GAIN;
    if (rate > (rising ? RISE_GAIN * pace->mean : fall_gain * pace->peak)) {
        settle_on(pace, pace->limit, rate);
        back_off(rising ? &pace->fall : &pace->rise, 2, at.now);
        return;
    }
    if (rising)
        back_off(&pace->rise, 3, at.now);
    else
        plan_next_fall(pace, rate, at.now);
    set_limit(pace, pace->settled, at);
}

static void end_window(fp_pace *pace, double rate, fp_progress at) {
    double faded = pace->peak * (1 - (double)(at.now - pace->start.now) / PEAK_LIFE);
    pace->peak = rate > faded ? rate : faded;
    pace->mean = (pace->mean + rate) / 2;
    pace->windows += pace->windows < 2;
    pace->slow_windows = rate * COLLAPSE < pace->proven ? pace->slow_windows + 1 : 0;
    if (pace->slow_windows >= SLOW_WINDOWS && pace->settled < pace->ceiling) {
        settle_on(pace, pace->ceiling, 0);
        set_limit(pace, pace->ceiling, at);
        return;
    }
    if (pace->peak * OTHER_WORK < pace->proven || pace->peak > OTHER_WORK * pace->proven)
        settle_on(pace, pace->settled, pace->peak);

    if (pace->settled < pace->ceiling && at.now >= pace->rise.due)
        set_limit(pace, twice(pace, pace->settled), at);
    else if (pace->settled > 1 && at.now >= pace->fall.due)
        set_limit(pace, pace->fall_to, at);
}

void fp_pace_observe(fp_pace *pace, fp_progress at) {
    if (!pace->begun) {
        pace->begun = true;
        set_limit(pace, pace->limit, at);
    }
    fp_time elapsed = at.now - pace->start.now;
    if (elapsed <= 0)
        return;
    /* Starts show a new limit at once, where completions still show the old one. */
    double items = (double)(pace->open ? at.started - pace->start.started
                                       : at.completed - pace->start.completed);
    double seconds = (double)elapsed / FP_SECOND;
    double expected = pace->peak * seconds;
    bool behind = expected >= MIN_ITEMS && items < HOPELESS * expected;
    bool full = elapsed >= WINDOW && items >= MIN_ITEMS && items / ITEMS_PER_RUNNER >= pace->limit;

    if (!pace->open) {
        if (at.completed < pace->opens_at && !(behind && elapsed >= WINDOW))
            return;
        pace->open = true;
    } else if (pace->limit != pace->settled) {
        if (!full && !(behind && elapsed >= EARLY))
            return;
        end_trial(pace, items / seconds, at);
    } else {
        if (!full && !(behind && elapsed >= WINDOW && pace->limit < pace->ceiling))
            return;
        end_window(pace, items / seconds, at);
    }
    pace->start = at;
}

void fp_pace_stalled(fp_pace *pace, fp_progress at) {
    /* Whether all that started since the last stall is what holds this one up. */
    bool again = pace->stalled_at && at.started - pace->stalled_at <= pace->limit;
    pace->stalled_at = at.started;
    if (!again) {
        fp_pace_observe(pace, at);
    } else if (pace->limit < pace->settled) {
        end_trial(pace, 0, at);
    } else { /* the tasks may need each other, so this takes no trial */
        settle_on(pace, twice(pace, pace->limit), 0);
        set_limit(pace, pace->settled, at);
    }
}
