/* The pool's queue under real threads and with no GIL, for the sanitizers: submitters, runners, the
 * watcher and the timer thread all at once. Every task must run once or be cancelled. */
#include "pool/queue.h"

#include <pthread.h>

#include "check.h"

enum { WORKERS = 6, SUBMITTERS = 2, TASKS = 10000 };

typedef struct {
    fp_task node;
    fp_atomic references, endings;
} task;

typedef struct {
    pthread_t thread;
    fp_runner runner;
} worker;

static fp_queue *queue;
static task tasks[SUBMITTERS * TASKS];
static worker workers[WORKERS];
static fp_atomic launched, wake_flag, active, lowest_limit = WORKERS;

static task *task_of(fp_task *node) { return FP_CONTAINER(node, task, node); }

static void retain(fp_task *node) { fp_add(&task_of(node)->references, 1); }

static void end(fp_task *node) {
    fp_add(&task_of(node)->endings, 1);
    fp_add(&task_of(node)->references, -1);
}

/* Far slower in company, so that the limit falls. Now and then one blocks, for the watcher. */
static void run(fp_task *node) {
    fp_time until = fp_now() + (fp_add(&active, 1) ? 100 : 2) * FP_MICROSECOND;
    while (fp_now() < until)
        fp_yield();
    fp_add(&active, -1);
    if ((task_of(node) - tasks) % 1000 == 0)
        fp_sleep(FP_MILLISECOND);
    if (fp_queue_count(queue).limit == 1)
        fp_store(&lowest_limit, 1);
}

static void *serve(void *argument) {
    fp_runner *runner = argument;
    fp_waiter waiter;
    fp_turn turn;
    fp_waiter_init(&waiter, &wake_flag);
    CHECK(fp_queue_enter(queue, runner, 1, &waiter));
    for (enum fp_step step; (step = fp_queue_next(queue, runner, &turn)) != FP_RETIRE;) {
        if (step == FP_WATCH) {
            fp_queue_watch(queue, runner);
        } else if (step == FP_PARK) {
            fp_park(&waiter.parker, turn.until);
        } else {
            run(turn.task);
            fp_queue_finish(queue, runner, FP_COMPLETED, true);
            end(turn.task);
        }
    }
    fp_queue_leave(queue, runner);
    fp_waiter_destroy(&waiter);
    return NULL;
}

static void staff(void) {
    static pthread_mutex_t launching = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&launching);
    for (int next;
         (next = fp_load(&launched)) < WORKERS && fp_queue_reserve(queue, &workers[next].runner, 1);
         fp_add(&launched, 1)) {
        CHECK(!pthread_create(&workers[next].thread, NULL, serve, &workers[next].runner));
        fp_queue_end_launch(queue, &workers[next].runner, true);
    }
    pthread_mutex_unlock(&launching);
}

static void await(enum fp_condition condition) {
    fp_waiter waiter;
    fp_waiter_init(&waiter, &wake_flag);
    while (!fp_queue_check(queue, condition, &waiter)) {
        CHECK(fp_park(&waiter.parker, fp_now() + 60 * FP_SECOND));
        fp_queue_end_wait(queue, &waiter);
    }
    fp_waiter_destroy(&waiter);
}

static void *keep_time(void *argument) {
    fp_timer_thread duty = {0};
    fp_waiter waiter;
    fp_waiter_init(&waiter, &wake_flag);
    for (fp_time until; (until = fp_queue_await_timers(queue, &duty, &waiter)) != 0;) {
        fp_park(&waiter.parker, until);
        fp_queue_end_wait(queue, &waiter);
        fp_queue_expire_timers(queue);
        staff();
    }
    fp_waiter_destroy(&waiter);
    return argument;
}

static void *submit(void *argument) {
    task *own = argument;
    for (int index = 0; index < TASKS; index++) {
        fp_task *node = &own[index].node;
        if (index % 11 == 0)
            fp_queue_add_timer(queue, node, fp_now() + index % 7 * 300 * FP_MICROSECOND);
        else
            while (fp_queue_add(queue, node, 1, index % 13 ? FP_AT_TAIL : FP_AT_HEAD) ==
                   FP_QUEUE_FULL)
                await(FP_HAS_ROOM);
        staff();
        node = &own[index - index % 5].node;
        if (index % 17 == 0 && fp_queue_withdraw(queue, node, FP_CANCELLED))
            end(node);
    }
    return NULL;
}

int main(void) {
    queue = fp_queue_new(&(fp_queue_settings){.max_workers = WORKERS,
                                              .max_pending = 4000,
                                              .idle_time = FP_NEVER,
                                              .locking = true,
                                              .retain = retain});
    CHECK(queue);
    fp_queue_set_adaptive(queue, true);
    pthread_t timer_thread, submitters[SUBMITTERS];
    CHECK(!pthread_create(&timer_thread, NULL, keep_time, NULL));
    for (int index = 0; index < SUBMITTERS; index++)
        CHECK(!pthread_create(&submitters[index], NULL, submit, tasks + index * TASKS));
    for (int index = 0; index < SUBMITTERS; index++)
        pthread_join(submitters[index], NULL);
    await(FP_HAS_NO_TIMER);
    CHECK(fp_queue_close(queue, FP_EVERYTHING, FP_CANCELLED).tasks == 0);
    pthread_join(timer_thread, NULL);
    for (int index = 0; index < fp_load(&launched); index++)
        pthread_join(workers[index].thread, NULL);

    for (task *each = tasks; each < tasks + SUBMITTERS * TASKS; each++)
        CHECK(fp_load(&each->endings) == 1 && fp_load(&each->references) == 0);
    fp_queue_counts counts = fp_queue_count(queue);
    CHECK(counts.totals[FP_COMPLETED] + counts.totals[FP_CANCELLED] == SUBMITTERS * TASKS);
    CHECK(counts.totals[FP_CANCELLED] && !counts.workers && !counts.running && !counts.pending);
    printf("The queue ran %td tasks, under a limit as low as %d.\n", counts.totals[FP_COMPLETED],
           fp_load(&lowest_limit));
    fp_queue_free(queue);
    return 0;
}
