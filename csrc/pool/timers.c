/* Tasks that wait outside the queue for their time, and the thread that brings them in. */
#include "pool/queue_state.h"

static bool needs_timer_thread(const fp_queue *queue) {
    return !queue->closed && (queue->timers.size || queue->timer_thread_keepers);
}

void fp_queue_remove_timer(fp_queue *queue, fp_task *task) {
    FP_ASSERT_LOCKED(queue);
    fp_task_heap_remove(&queue->timers, task);
    queue->repeating_timers -= task->kind == FP_REPEATING;
    if (!needs_timer_thread(queue) && queue->settings.idle_time < FP_NEVER)
        fp_queue_wake_all(queue, &queue->next_timer);
}

static void append_due(fp_queue *queue, fp_task *task) {
    task->time = fp_coarse_now();
    fp_list_append(&queue->due, &task->at.link);
    fp_task_move(task, FP_QUEUED);
    fp_queue_count_in(queue, 1);
}

void fp_queue_promote_timers(fp_queue *queue, fp_time now) {
    fp_task *task;
    while ((task = fp_task_heap_first(&queue->timers)) != NULL && task->time <= now) {
        fp_queue_remove_timer(queue, task);
        append_due(queue, task);
    }
}

void fp_queue_expire_timers(fp_queue *queue) {
    fp_queue_lock(queue);
    fp_queue_promote_timers(queue, fp_now());
    fp_queue_settle(queue);
    fp_queue_unlock(queue);
}

static enum fp_added add_timer(fp_queue *queue, fp_task *task, fp_time due) {
    fp_time now = fp_now();
    if (queue->closed)
        return FP_QUEUE_CLOSED;
    task->time = due;
    if (due > now && !fp_task_heap_push(&queue->timers, task))
        return FP_NO_ROOM_FOR_TIMER;
    queue->settings.retain(task);
    task->claimed = 0;
    task->unclaimed = 1;
    if (due <= now) {
        fp_queue_promote_timers(queue, now);
        append_due(queue, task);
        fp_queue_settle(queue);
        return FP_ADDED_NEEDS_THREAD;
    }
    fp_task_move(task, FP_TIMED);
    queue->repeating_timers += task->kind == FP_REPEATING;
    if (fp_task_heap_first(&queue->timers) == task)
        fp_queue_wake_all(queue, &queue->next_timer);
    return queue->timer_thread ? FP_ADDED : FP_ADDED_NEEDS_TIMER_THREAD;
}

enum fp_added fp_queue_add_timer(fp_queue *queue, fp_task *task, fp_time due) {
    fp_queue_lock(queue);
    enum fp_added added = add_timer(queue, task, due);
    fp_queue_unlock(queue);
    return added;
}

void fp_queue_keep_timer_thread(fp_queue *queue, int change) {
    fp_queue_lock(queue);
    queue->timer_thread_keepers += change;
    fp_queue_wake_all(queue, &queue->next_timer);
    fp_queue_unlock(queue);
}

static void appoint(fp_queue *queue, fp_timer_thread *thread) {
    if (!queue->timer_thread && !thread->resigned)
        queue->timer_thread = thread;
}

static void resign(fp_queue *queue, fp_timer_thread *thread) {
    thread->resigned = true;
    if (queue->timer_thread == thread)
        queue->timer_thread = NULL;
}

void fp_queue_appoint_timers(fp_queue *queue, fp_timer_thread *thread) {
    fp_queue_lock(queue);
    appoint(queue, thread);
    fp_queue_unlock(queue);
}

static fp_time next_wake(fp_queue *queue, fp_timer_thread *thread) {
    if (queue->timer_thread != thread || queue->closed)
        return 0;
    if (needs_timer_thread(queue)) {
        thread->idle_until = 0;
        return queue->timers.size ? fp_task_heap_first(&queue->timers)->time : FP_NEVER;
    }
    fp_time now = fp_now();
    if (!thread->idle_until)
        thread->idle_until = fp_earlier(now + queue->settings.idle_time, FP_NEVER);
    return now < thread->idle_until ? thread->idle_until : 0;
}

fp_time fp_queue_await_timers(fp_queue *queue, fp_timer_thread *thread, fp_waiter *waiter) {
    fp_queue_lock(queue);
    appoint(queue, thread);
    fp_time until = next_wake(queue, thread);
    if (until)
        fp_waiter_enlist(waiter, &queue->next_timer);
    else
        resign(queue, thread);
    fp_queue_unlock(queue);
    return until;
}

bool fp_queue_resign_timers(fp_queue *queue, fp_timer_thread *thread) {
    fp_queue_lock(queue);
    resign(queue, thread);
    bool unattended = !queue->timer_thread && queue->timers.size && !queue->closed;
    fp_queue_unlock(queue);
    return unattended;
}
