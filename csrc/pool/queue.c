/* Tasks on their way into the queue, and out of it without running. */
#include "pool/queue_state.h"

#include "os/memory.h"

/* The items of one task share the time at which they were queued. */
#define SAME_AGE (5 * FP_MILLISECOND)

fp_queue *fp_queue_new(const fp_queue_settings *settings) {
    fp_queue *queue = fp_allocate_zeroed(sizeof *queue);
    if (!queue)
        return NULL;
    queue->settings = *settings;
    queue->spacing = fp_spacing_for(settings->max_rate);
    fp_mutex_init(&queue->mutex);
    fp_link *lists[] = {&queue->woken, &queue->due,      &queue->first,
                        &queue->ready, &queue->overflow, &queue->dropped};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++)
        fp_link_init(lists[index]);
    fp_queue_forget_threads(queue);
    return queue;
}

void fp_queue_free(fp_queue *queue) {
    fp_task_heap_free(&queue->timers);
    fp_free(queue);
}

void fp_queue_set_limits(fp_queue *queue, ptrdiff_t max_workers, ptrdiff_t max_pending) {
    fp_queue_lock(queue);
    if (max_workers) {
        queue->settings.max_workers = max_workers;
        fp_queue_lift_limit(queue);
    }
    if (max_pending)
        queue->settings.max_pending = max_pending;
    fp_queue_settle(queue);
    fp_queue_unlock(queue);
}

static ptrdiff_t room_in(const fp_queue *queue) {
    return queue->settings.max_pending - queue->pending;
}

void fp_queue_admit(fp_queue *queue) {
    FP_ASSERT_LOCKED(queue);
    for (; queue->overflowing && room_in(queue) > 0; queue->overflowing--) {
        fp_queue_count_in(queue, 1);
        fp_link *link = fp_list_pop(&queue->overflow);
        fp_list_append(&queue->ready, link);
        fp_task_move(fp_task_at(link), FP_QUEUED);
    }
    fp_release_waiters(&queue->room, &queue->woken, room_in(queue));
}

void fp_queue_settle(fp_queue *queue) {
    fp_queue_admit(queue);
    fp_queue_call_runner(queue);
    fp_queue_rescue(queue);
    if (queue->closed) {
        if (!queue->pending) {
            fp_queue_wake_all(queue, &queue->idle);
            fp_queue_wake_all(queue, &queue->watcher);
        }
        fp_queue_wake_all(queue, &queue->room);
        fp_queue_wake_all(queue, &queue->next_timer);
    }
    if (!queue->pending && !queue->busy)
        fp_queue_wake_all(queue, &queue->quiet);
}

static enum fp_added add(fp_queue *queue, fp_task *task, int count, int entry) {
    enum fp_place place = fp_task_place(task);
    ptrdiff_t room = room_in(queue);
    if (queue->closed)
        return FP_QUEUE_CLOSED;
    if (entry & FP_AS_MANY_AS_FIT) {
        if (count > room)
            count = (int)room;
        if (count <= 0)
            return FP_ADDED;
    }
    bool full = room <= 0 && !(entry & FP_PAST_BOUND);
    if (full && !(entry & FP_OR_OVERFLOW))
        return FP_QUEUE_FULL;
    fp_time now = fp_coarse_now();
    if (place == FP_DROPPED || (place == FP_QUEUED && (queue->ready.prev != &task->at.link ||
                                                       now - task->time > SAME_AGE)))
        return FP_NOT_LAST;

    if (place != FP_QUEUED) {
        queue->settings.retain(task);
        task->time = now;
        fp_task_move(task, full ? FP_OVERFLOW : FP_QUEUED);
        if (entry & FP_AT_HEAD)
            fp_link_after(&queue->first, &task->at.link);
        else
            fp_list_append(full ? &queue->overflow : &queue->ready, &task->at.link);
    }
    task->unclaimed = (int16_t)(task->unclaimed + count);
    if (full)
        queue->overflowing += count;
    else
        fp_queue_count_in(queue, count);
    fp_queue_call_runner(queue);
    if (queue->blocked)
        fp_queue_rescue(queue);
    return fp_queue_is_short_handed(queue) || queue->launching ? FP_ADDED_NEEDS_THREAD : FP_ADDED;
}

enum fp_added fp_queue_add(fp_queue *queue, fp_task *task, int count, int entry) {
    fp_queue_lock(queue);
    enum fp_added added = add(queue, task, count, entry);
    fp_queue_unlock(queue);
    return added;
}

/* Returns how many items went into the totals. */
static ptrdiff_t remove_task(fp_queue *queue, fp_task *task, enum fp_fate fate) {
    FP_ASSERT_LOCKED(queue);
    enum fp_place place = fp_task_place(task);
    if (place == FP_TIMED) {
        fp_queue_remove_timer(queue, task);
    } else {
        fp_unlink(&task->at.link);
        if (place == FP_QUEUED)
            fp_queue_count_out(queue, task->unclaimed);
        else
            queue->overflowing -= task->unclaimed;
    }
    ptrdiff_t items = task->kind == FP_HELPER ? 0 : task->unclaimed;
    queue->totals[fate] += items;
    task->unclaimed = 0;
    fp_task_move(task, FP_DROPPED);
    return items;
}

bool fp_queue_withdraw(fp_queue *queue, fp_task *task, enum fp_fate fate) {
    fp_queue_lock(queue);
    bool waiting = fp_task_is_waiting(task);
    if (waiting) {
        remove_task(queue, task, fate);
        fp_queue_settle(queue);
    }
    fp_queue_unlock(queue);
    return waiting;
}

fp_task *fp_queue_withdraw_head(fp_queue *queue) {
    fp_queue_lock(queue);
    fp_task *task = fp_queue_head(queue);
    if (task) {
        remove_task(queue, task, FP_CANCELLED);
        fp_queue_settle(queue);
    }
    fp_queue_unlock(queue);
    return task;
}

static fp_task *next_in(fp_queue *queue, int parts) {
    if (parts & FP_THE_OVERFLOW && queue->overflowing)
        return fp_task_at(queue->overflow.next);
    if (parts & FP_THE_QUEUED && queue->pending)
        return fp_queue_head(queue);
    return parts & FP_THE_TIMERS ? fp_task_heap_first(&queue->timers) : NULL;
}

static fp_dropped drop(fp_queue *queue, int parts, enum fp_fate fate) {
    fp_dropped dropped = {0, 0, 0};
    for (fp_task *task; (task = next_in(queue, parts)) != NULL; dropped.tasks++) {
        dropped.timers += fp_task_place(task) == FP_TIMED && task->kind != FP_REPEATING;
        dropped.items += remove_task(queue, task, fate);
        fp_list_append(&queue->dropped, &task->at.link);
    }
    fp_queue_settle(queue);
    return dropped;
}

fp_dropped fp_queue_drop(fp_queue *queue, int parts, enum fp_fate fate) {
    fp_queue_lock(queue);
    fp_dropped dropped = drop(queue, parts, fate);
    fp_queue_unlock(queue);
    return dropped;
}

fp_dropped fp_queue_close(fp_queue *queue, int parts, enum fp_fate fate) {
    fp_queue_lock(queue);
    queue->closed = true;
    fp_queue_promote_timers(queue, fp_now());
    fp_dropped dropped = drop(queue, parts, fate);
    fp_queue_unlock(queue);
    return dropped;
}

void fp_queue_reopen(fp_queue *queue) {
    fp_queue_lock(queue);
    queue->closed = false;
    fp_queue_unlock(queue);
}

fp_task *fp_queue_pop_dropped(fp_queue *queue) {
    fp_queue_lock(queue);
    fp_task *task =
        fp_list_empty(&queue->dropped) ? NULL : fp_task_at(fp_list_pop(&queue->dropped));
    fp_queue_unlock(queue);
    return task;
}

/* Returns the list to wait in, or NULL if the condition holds. */
static fp_link *waiters_for(fp_queue *queue, enum fp_condition condition) {
    switch (condition) {
    case FP_HAS_ROOM:
        return queue->closed || room_in(queue) > 0 ? NULL : &queue->room;
    case FP_IS_DRAINED:
        return queue->pending ? &queue->drained : NULL;
    case FP_IS_QUIET:
        return queue->pending || queue->busy ? &queue->quiet : NULL;
    case FP_HAS_NO_TIMER:
        return queue->pending || queue->busy ||
                       (ptrdiff_t)queue->timers.size > queue->repeating_timers
                   ? &queue->quiet
                   : NULL;
    default:
        return queue->pending || queue->threads ? &queue->quiet : NULL;
    }
}

bool fp_queue_check(fp_queue *queue, enum fp_condition condition, fp_waiter *waiter) {
    fp_queue_lock(queue);
    fp_link *waiters = waiters_for(queue, condition);
    if (waiters)
        fp_waiter_enlist(waiter, waiters);
    fp_queue_unlock(queue);
    return !waiters;
}

bool fp_queue_end_wait(fp_queue *queue, fp_waiter *waiter) {
    fp_queue_lock(queue);
    bool released = fp_waiter_leave(waiter);
    fp_queue_unlock(queue);
    return released;
}

void fp_queue_pass_wake_on(fp_queue *queue) {
    fp_queue_lock(queue);
    fp_queue_settle(queue);
    fp_queue_unlock(queue);
}

void fp_queue_enlist_sleeper(fp_queue *queue, fp_waiter *waiter, const void *key) {
    fp_queue_lock(queue);
    waiter->key = key;
    fp_waiter_enlist(waiter, &queue->sleepers);
    fp_queue_unlock(queue);
}

void fp_queue_wake_sleepers(fp_queue *queue, const void *key) {
    fp_queue_lock(queue);
    for (fp_link *link = queue->sleepers.next; link != &queue->sleepers;) {
        fp_waiter *waiter = FP_CONTAINER(link, fp_waiter, link);
        link = link->next;
        if (!key || waiter->key == key)
            fp_release_waiter(waiter, &queue->woken);
    }
    fp_queue_unlock(queue);
}
