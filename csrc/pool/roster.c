/* Which threads a pool has: their launch, their end, and a fork. */
#include "pool/queue_state.h"

void fp_queue_forget_threads(fp_queue *queue) {
    fp_link *lists[] = {&queue->idle,       &queue->room,   &queue->quiet,
                        &queue->next_timer, &queue->roster, &queue->watcher,
                        &queue->drained,    &queue->placed, &queue->sleepers};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++)
        fp_link_init(lists[index]);
    queue->workers = queue->unready = queue->parked = queue->busy = queue->blocked = 0;
    queue->threads = queue->launching = queue->running = 0;
    queue->called = queue->watched = false;
    queue->places_taken = 0;
    fp_queue_lift_limit(queue);
    queue->timer_thread = NULL;
}

bool fp_queue_needs_thread(fp_queue *queue) {
    fp_queue_lock(queue);
    bool needed = fp_queue_is_short_handed(queue);
    fp_queue_unlock(queue);
    return needed;
}

bool fp_queue_reserve(fp_queue *queue, fp_runner *runner, uintptr_t launcher) {
    fp_queue_lock(queue);
    bool needed = fp_queue_is_short_handed(queue);
    if (needed) {
        fp_list_append(&queue->roster, &runner->link);
        runner->enrolled = true;
        runner->launcher = launcher;
        queue->workers++;
        queue->unready++;
        queue->threads++;
        queue->launching++;
    }
    fp_queue_unlock(queue);
    return needed;
}

void fp_queue_stand_down(fp_queue *queue, fp_runner *runner) {
    FP_ASSERT_LOCKED(queue);
    if (runner->busy) {
        runner->busy = false;
        if (!--queue->busy && !queue->pending)
            fp_queue_wake_all(queue, &queue->quiet);
    }
}

static void end_launch(fp_queue *queue, fp_runner *runner) {
    queue->launching -= runner->launcher != 0;
    runner->launcher = 0;
}

void fp_queue_retire(fp_queue *queue, fp_runner *runner) {
    FP_ASSERT_LOCKED(queue);
    if (!runner->enrolled)
        return;
    fp_queue_stand_down(queue, runner);
    fp_queue_give_up_place(queue, runner);
    end_launch(queue, runner);
    fp_unlink(&runner->link);
    runner->enrolled = false;
    queue->workers--;
    queue->unready -= !runner->ready;
    queue->threads -= !runner->entered;
    fp_queue_settle(queue);
}

static void give_up(fp_queue *queue, fp_runner *runner) {
    end_launch(queue, runner);
    if (!runner->entered)
        fp_queue_retire(queue, runner);
}

bool fp_queue_end_launch(fp_queue *queue, fp_runner *runner, bool started) {
    fp_queue_lock(queue);
    if (started) {
        end_launch(queue, runner);
        queue->refused = false;
    } else {
        give_up(queue, runner);
    }
    bool enrolled = runner->enrolled;
    fp_queue_unlock(queue);
    return enrolled;
}

void fp_queue_give_up_launches(fp_queue *queue, uintptr_t launcher) {
    fp_queue_lock(queue);
    for (fp_link *link = queue->roster.prev; queue->launching && link != &queue->roster;) {
        fp_runner *runner = fp_runner_at(link);
        link = link->prev;
        if (runner->launcher && (!launcher || runner->launcher == launcher))
            give_up(queue, runner);
    }
    fp_queue_unlock(queue);
}

bool fp_queue_thread_refused(fp_queue *queue) {
    fp_queue_lock(queue);
    queue->refused = true;
    fp_queue_settle(queue);
    bool alone = !queue->workers;
    fp_queue_unlock(queue);
    return alone;
}

bool fp_queue_enter(fp_queue *queue, fp_runner *runner, uintptr_t thread, fp_waiter *waiter) {
    fp_queue_lock(queue);
    bool entered = runner->entered = runner->enrolled;
    runner->waiter = waiter;
    runner->thread = thread;
    fp_queue_unlock(queue);
    return entered;
}

void fp_queue_leave(fp_queue *queue, fp_runner *runner) {
    fp_queue_lock(queue);
    fp_queue_retire(queue, runner);
    queue->threads -= runner->entered;
    runner->entered = false;
    fp_queue_wake_all(queue, &queue->quiet);
    fp_queue_unlock(queue);
}

void fp_queue_after_fork(fp_queue *queue, fp_runner *survivor) {
    fp_mutex_init(&queue->mutex);
    for (fp_link *link = queue->roster.next; link != &queue->roster; link = link->next) {
        fp_runner *runner = fp_runner_at(link);
        runner->enrolled = runner->entered = runner->busy = runner->has_place = false;
        runner->launcher = 0;
    }
    fp_queue_forget_threads(queue);
    if (survivor) {
        survivor->entered = false; /* it may have been in its finalizer, and off the roster */
        for (fp_run *run = &survivor->run; run; run = run->outer)
            queue->running += run->task != NULL;
    }
    fp_queue_drop(queue, FP_EVERYTHING, FP_FAILED);
}
