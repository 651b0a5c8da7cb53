/* A runner's round: take an item, finish it, and park when there is none. */
#include "pool/queue_state.h"

#define MAX_STRIDE 64
#define HELD_BACK (10 * FP_MILLISECOND)
#define QUICK_STRIDE (50 * FP_MICROSECOND)

/* The precise clock is read after each item while they are slow, and every 64 while they are not.
 */
static void check_clock(fp_queue *queue, fp_runner *runner) {
    fp_time now = fp_now(), elapsed = now - runner->last_check;
    if (elapsed >= 4 * QUICK_STRIDE)
        runner->stride = 1;
    else if (elapsed < QUICK_STRIDE && runner->stride < MAX_STRIDE)
        runner->stride *= 2;
    runner->countdown = runner->stride;
    runner->last_check = runner->placed_at = now;
    fp_queue_note_time(queue, now);
}

static void take_place(fp_queue *queue, fp_runner *runner) {
    runner->has_place = true;
    fp_list_append(&queue->placed, &runner->place);
    queue->places_taken++;
}

/* What every start comes to, once the item is counted out of the queue. */
static inline void start_item(fp_queue *queue, fp_runner *runner, fp_task *task, fp_turn *turn) {
    fp_time now = fp_queue_clock(queue);
    turn->index = task->claimed++;
    /* A tick of the coarse clock ends a stride, so a run of slow items is noticed within one. */
    turn->offer_gil = --runner->countdown <= 0 || now != runner->run.started;
    fp_count(&queue->starts, 1);
    runner->run.started = now;
    runner->run.serial = fp_load64(&queue->starts);
    runner->placed_at = queue->now;
    if (turn->offer_gil)
        check_clock(queue, runner);
}

/* If that was the last item, the runner gets the queue's reference. Returns whether it was. */
static bool claim(fp_queue *queue, fp_runner *runner, fp_task *task, fp_turn *turn) {
    bool last = !--task->unclaimed;
    if (last)
        fp_unlink(&task->at.link);
    fp_queue_count_out(queue, 1);
    if (task->kind == FP_HELPER) {
        fp_queue_give_up_place(queue, runner);
    } else {
        if (queue->limited && !runner->has_place)
            take_place(queue, runner);
        if (queue->spacing)
            fp_queue_space_next_start(queue);
    }
    start_item(queue, runner, task, turn);
    if (last)
        fp_task_move(task, FP_TAKEN);
    if (queue->overflowing || !fp_list_empty(&queue->room))
        fp_queue_admit(queue);
    return last;
}

void fp_queue_take(fp_queue *queue, fp_runner *runner, fp_task *task, fp_turn *turn) {
    FP_ASSERT_LOCKED(queue);
    queue->running++;
    queue->busy += !runner->busy;
    runner->busy = true;
    runner->run.task = turn->task = task;
    runner->idle_until = 0;
    if (!claim(queue, runner, task, turn))
        queue->settings.retain(task);
    fp_queue_call_runner(queue);
}

static bool has_idled_enough(fp_queue *queue, fp_runner *runner) {
    if (queue->settings.idle_time >= FP_NEVER) {
        runner->idle_until = FP_NEVER;
        return false;
    }
    fp_time now = fp_now();
    if (!runner->idle_until)
        runner->idle_until = now + queue->settings.idle_time;
    return now >= runner->idle_until;
}

static void unpark(fp_queue *queue, fp_runner *runner) {
    fp_waiter_leave(runner->waiter);
    runner->parked = queue->called = false;
    if (queue->limited)
        runner->countdown = 0; /* the time that the queue knows may be old */
    queue->parked--;
    if (runner->saw_stall && runner->starts_seen == fp_load64(&queue->starts) && queue->pending &&
        queue->limited)
        fp_queue_note_stall(queue);
    queue->watched &= !runner->watching;
    runner->watching = runner->saw_stall = false;
}

static enum fp_step next(fp_queue *queue, fp_runner *runner, fp_turn *turn) {
    if (!runner->enrolled)
        return FP_RETIRE;
    if (!runner->ready) {
        runner->ready = true;
        queue->unready--;
    }
    if (runner->parked)
        unpark(queue, runner);
    fp_task *head = fp_queue_head(queue);
    bool held_by_rate = head && fp_queue_is_too_soon(queue, head);
    if (head && !held_by_rate && fp_queue_may_start(queue, head, runner->has_place)) {
        fp_queue_take(queue, runner, head, turn);
        return FP_RUN;
    }
    fp_queue_stand_down(queue, runner);
    fp_queue_give_up_place(queue, runner);
    if (!head && (has_idled_enough(queue, runner) || queue->closed)) {
        fp_queue_retire(queue, runner);
        return FP_RETIRE;
    }
    runner->parked = true;
    queue->parked++;
    if (head && !queue->watched) {
        queue->watched = runner->watching = true;
        runner->starts_seen = fp_load64(&queue->starts);
        fp_waiter_enlist(runner->waiter, &queue->watcher);
        turn->until = queue->next_start;
        return held_by_rate ? FP_PARK : FP_WATCH;
    }
    fp_waiter_enlist(runner->waiter, queue->idle.next);
    /* One that the limit holds back stays, but looks now and then in case the work has gone. */
    turn->until = head ? fp_earlier(fp_now() + queue->settings.idle_time + HELD_BACK, FP_NEVER)
                       : runner->idle_until;
    return FP_PARK;
}

enum fp_step fp_queue_next(fp_queue *queue, fp_runner *runner, fp_turn *turn) {
    fp_queue_lock(queue);
    enum fp_step step = next(queue, runner, turn);
    fp_queue_unlock(queue);
    return step;
}

static void finish(fp_queue *queue, fp_runner *runner) {
    queue->running--;
    runner->run.task = NULL;
}

void fp_queue_finish(fp_queue *queue, fp_runner *runner, enum fp_fate fate, bool idle) {
    fp_queue_lock(queue);
    queue->totals[fate]++;
    finish(queue, runner);
    if (idle && !runner->run.outer)
        fp_queue_stand_down(queue, runner);
    fp_queue_unlock(queue);
}

bool fp_queue_finish_and_continue(fp_queue *queue, fp_runner *runner, enum fp_fate fate,
                                  fp_turn *turn) {
    fp_queue_lock(queue);
    fp_task *task = runner->run.task;
    queue->totals[fate]++;
    /* The last item is left to fp_queue_next, which hands over the queue's reference. */
    bool more = task->unclaimed > 1 && fp_queue_head(queue) == task && !runner->run.outer &&
                runner->enrolled && fp_queue_may_start(queue, task, runner->has_place);
    if (!more) {
        finish(queue, runner);
    } else if (queue->spacing || queue->settings.max_pending < PTRDIFF_MAX ||
               queue->limited != runner->has_place) {
        claim(queue, runner, task, turn);
    } else { /* all that claim() would do, for the most frequent step of all */
        task->unclaimed--;
        queue->pending--;
        start_item(queue, runner, task, turn);
    }
    fp_queue_unlock(queue);
    return more;
}
