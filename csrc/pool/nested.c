/* Runners that wait for their own pool. */
#include "pool/queue_state.h"

static bool can_run_target(fp_runner *runner) {
    return runner->target && fp_task_place(runner->target) == FP_QUEUED;
}

static bool is_stuck(fp_queue *queue) {
    if (!queue->blocked || queue->blocked < queue->workers || !queue->pending)
        return false;
    if (queue->workers < queue->settings.max_workers && !queue->refused)
        return false;
    for (fp_link *link = queue->roster.next; link != &queue->roster; link = link->next)
        if (!fp_waiter_is_waiting(fp_runner_at(link)->waiter)) /* woken, and yet to notice */
            return false;
    return true;
}

void fp_queue_rescue(fp_queue *queue) {
    FP_ASSERT_LOCKED(queue);
    if (!is_stuck(queue))
        return;
    for (fp_link *link = queue->roster.next; link != &queue->roster; link = link->next) {
        fp_runner *runner = fp_runner_at(link);
        if (can_run_target(runner) || (runner->retargets && !fp_task_is_waiting(runner->target))) {
            /* Its list is under another lock, so it stays there. It will look again, and find
             * itself the last to block. It cannot go before fp_queue_unblock. */
            fp_unpark(&runner->waiter->parker);
            return;
        }
    }
}

fp_time fp_queue_block(fp_queue *queue, fp_runner *runner, fp_task *target, bool retargets) {
    fp_time until = FP_NEVER;
    fp_queue_lock(queue);
    /* Neither an initializer nor a finalizer may run tasks. */
    if (runner->ready && runner->enrolled) {
        runner->blocked = true;
        runner->target = target;
        runner->retargets = retargets && target;
        queue->blocked++;
        if (can_run_target(runner) && is_stuck(queue))
            until = fp_queue_is_too_soon(queue, target) ? queue->next_start : 0;
        else
            fp_queue_rescue(queue);
    }
    fp_queue_unlock(queue);
    return until;
}

void fp_queue_unblock(fp_queue *queue, fp_runner *runner) {
    fp_queue_lock(queue);
    queue->blocked -= runner->blocked;
    runner->blocked = runner->retargets = false;
    runner->target = NULL;
    fp_queue_unlock(queue);
}

bool fp_queue_take_nested(fp_queue *queue, fp_runner *runner, fp_task *target, fp_run *outer,
                          fp_turn *turn) {
    fp_queue_lock(queue);
    bool taken = fp_task_place(target) == FP_QUEUED && runner->enrolled &&
                 !fp_queue_is_too_soon(queue, target);
    if (taken) {
        *outer = runner->run;
        runner->run.outer = outer;
        fp_queue_take(queue, runner, target, turn);
    }
    fp_queue_unlock(queue);
    return taken;
}

void fp_queue_resume(fp_queue *queue, fp_runner *runner) {
    fp_queue_lock(queue);
    runner->run = *runner->run.outer;
    fp_queue_unlock(queue);
}
