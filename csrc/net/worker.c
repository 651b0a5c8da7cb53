/* A worker's loop: wait, find the connections that need a turn, and serve them in batches. */
#include "net/conn.h"

/* A batch stops growing at this much input or this many connections, to stay in cache. */
#define BATCH_BYTES ((size_t)128 << 10)
#define BATCH_SIZE 64
/* Staged replies past this size are sent before the rest of the batch is handled. */
#define STAGE_LIMIT ((size_t)512 << 10)
#define CACHE_LINE ((size_t)64)
/* How often closing connections are looked at. */
#define TICK (10 * FP_MILLISECOND)

static fp_block *create_block(const fp_worker *worker) {
    return fp_block_create(BATCH_BYTES + FP_PAGE + worker->engine->config.buffer_size);
}

int fp_worker_init(fp_worker *worker, fp_engine *engine, const fp_backend *backend) {
    worker->engine = engine;
    fp_link_init(&worker->ready);
    fp_link_init(&worker->members);
    fp_link_init(&worker->inbox);
    for (int i = 0; i < FP_TIMER_LISTS; i++)
        fp_link_init(&worker->timers[i]);
    fp_mutex_init(&worker->inbox_lock);
    worker->block = create_block(worker);
    return worker->block ? backend->open(&worker->poller) : FP_NO_MEMORY;
}

void fp_worker_release(fp_worker *worker) {
    if (worker->poller)
        worker->poller->backend->close(worker->poller);
    fp_block_release(worker->block);
    fp_buffer_free(&worker->stage);
    fp_buffer_free(&worker->plaintext);
    worker->poller = NULL;
    worker->block = NULL;
}

char *fp_worker_space(fp_worker *worker) {
    /* A handler kept a view of the last batch: that memory is no longer ours to write. */
    if (!worker->block_used && fp_load(&worker->block->references) > 1) {
        fp_block *fresh = create_block(worker);
        if (!fresh)
            return NULL;
        fp_block_release(worker->block);
        worker->block = fresh;
    }
    worker->block_used = (worker->block_used + CACHE_LINE - 1) & ~(CACHE_LINE - 1);
    return worker->block->data + worker->block_used;
}

void fp_worker_post(fp_worker *worker, fp_conn *conn) {
    fp_lock(&worker->inbox_lock);
    if (!fp_linked(&conn->inbox))
        fp_list_append(&worker->inbox, &conn->inbox);
    fp_store(&worker->mail, true);
    fp_unlock(&worker->inbox_lock);
    if (fp_exchange(&worker->asleep, false))
        fp_poller_wake(worker->poller);
}

static void make_ready(fp_conn *conn) {
    if (!fp_linked(&conn->ready))
        fp_list_append(&conn->worker->ready, &conn->ready);
}

static void read_mail(fp_worker *worker) {
    if (!fp_load(&worker->mail))
        return;
    fp_lock(&worker->inbox_lock);
    fp_store(&worker->mail, false);
    while (!fp_list_empty(&worker->inbox))
        make_ready(FP_CONTAINER(fp_list_pop(&worker->inbox), fp_conn, inbox));
    fp_unlock(&worker->inbox_lock);
}

static fp_time next_expiry(fp_worker *worker, int list) {
    const fp_config *config = &worker->engine->config;
    if (fp_list_empty(&worker->timers[list]))
        return FP_NEVER;
    if (list == FP_CLOSING_TIMERS)
        return worker->next_tick;
    fp_time since = FP_CONTAINER(worker->timers[list].next, fp_conn, timer)->active;
    return since + (list == FP_IDLE_TIMERS ? config->idle_timeout : config->handshake_timeout);
}

static void fire_timers(fp_worker *worker) {
    for (int list = 0; list < FP_TIMER_LISTS; list++) {
        while (next_expiry(worker, list) <= worker->now) {
            fp_conn *conn = FP_CONTAINER(fp_list_pop(&worker->timers[list]), fp_conn, timer);
            conn->timer_due = true;
            make_ready(conn);
        }
    }
    if (worker->next_tick <= worker->now)
        worker->next_tick = worker->now + TICK;
}

static void follow_stop(fp_worker *worker) {
    bool expired = worker->now >= fp_load64(&worker->engine->deadline);
    if (worker->stopping && !expired)
        return;
    fp_lock(&worker->engine->registry);
    for (fp_link *link = worker->members.next; link != &worker->members; link = link->next) {
        fp_conn *conn = FP_CONTAINER(link, fp_conn, member);
        if (!worker->stopping)
            fp_conn_begin_stop(conn);
        else if (conn->phase == FP_LINGERING)
            conn->phase = FP_ENDED; /* the kernel has it all, and goes on delivering */
        else
            fp_conn_break(conn, FP_STOP_TIMEOUT);
        make_ready(conn);
    }
    fp_unlock(&worker->engine->registry);
    worker->stopping = true;
}

static bool poll_once(void *argument) {
    fp_worker *worker = argument;
    worker->event_count = fp_poller_wait(worker->poller, worker->events, 0);
    return worker->event_count || fp_load(&worker->mail);
}

static void wait_for_events(fp_worker *worker, fp_time until) {
    if (!fp_list_empty(&worker->ready) || until <= worker->now ||
        fp_load(&worker->stop) != worker->stopping) {
        poll_once(worker);
        return;
    }
    if (fp_spin_until(&worker->spin, poll_once, worker))
        return;
    for (int list = 0; list < FP_TIMER_LISTS; list++)
        until = fp_earlier(until, next_expiry(worker, list));
    /* Either a poster sees `asleep`, or we see its mail. A poll above may have eaten a stop's wake.
     */
    fp_store(&worker->asleep, true);
    bool called = fp_load(&worker->mail) || fp_load(&worker->stop) != worker->stopping;
    worker->event_count = fp_poller_wait(worker->poller, worker->events,
                                         called ? 0 : fp_milliseconds_until(until, worker->now));
    fp_publish(&worker->asleep, false);
}

static void release_slot(fp_worker *worker) {
    fp_engine *engine = worker->engine;
    fp_add(&worker->load, -1);
    size_t load = (size_t)fp_add(&engine->load, -1);
    if (engine->poller &&
        (load == engine->config.max_connections || (load == 1 && fp_load(&engine->stopping))))
        fp_poller_wake(engine->poller);
}

static void flush(fp_worker *worker, fp_conn **batch, size_t count) {
    size_t ended = 0;
    fp_worker_leave(worker);
    if (fp_load(&worker->engine->forked))
        return;
    worker->now = fp_now();
    for (size_t i = 0; i < count; i++)
        if (fp_conn_flush(batch[i]))
            batch[ended++] = batch[i];
    fp_buffer_reset(&worker->stage, 4 * STAGE_LIMIT);
    worker->flushes++;
    for (size_t i = 0; i < ended; i++) {
        fp_conn_bury(batch[i]);
        release_slot(worker);
    }
    fp_worker_leave(worker);
}

static void serve_batch(fp_worker *worker, fp_link *waiting) {
    const fp_config *config = &worker->engine->config;
    /* With no host to enter there is nothing to share, and a reply goes out while it is in cache.
     */
    size_t limit = config->native && !config->tls ? 1 : BATCH_SIZE;
    size_t count = 0, flushed = 0;
    fp_conn *batch[BATCH_SIZE];

    worker->block_used = 0;
    while (count < limit && worker->block_used < BATCH_BYTES && !fp_list_empty(waiting)) {
        batch[count] = FP_CONTAINER(fp_list_pop(waiting), fp_conn, ready);
        fp_conn_receive(batch[count++]);
    }
    for (size_t handled = 0; handled < count && !fp_load(&worker->engine->forked);) {
        fp_conn_handle(batch[handled++]);
        if (handled == count || worker->stage.size > STAGE_LIMIT) {
            flush(worker, batch + flushed, handled - flushed);
            flushed = handled;
        }
    }
    fp_worker_leave(worker);
}

bool fp_worker_turn(fp_worker *worker, fp_time until) {
    fp_engine *engine = worker->engine;
    fp_link waiting;

    wait_for_events(worker, until);
    worker->now = fp_now();
    for (int i = 0; i < worker->event_count; i++) {
        fp_conn *conn = FP_CONTAINER(worker->events[i].watch, fp_conn, watch);
        conn->events |= worker->events[i].flags;
        make_ready(conn);
    }
    read_mail(worker);
    if (fp_load(&worker->stop))
        follow_stop(worker);
    fire_timers(worker);

    /* A connection with more to do goes back on `ready`, behind the next poll's. */
    fp_link_init(&waiting);
    fp_list_splice(&waiting, &worker->ready);
    while (!fp_list_empty(&waiting) && !fp_load(&engine->forked))
        serve_batch(worker, &waiting);
    return fp_load(&engine->forked) ||
           (!fp_load(&worker->load) && (worker->stopping || !engine->poller));
}

bool fp_worker_run(fp_worker *worker, fp_time until) {
    fp_add(&worker->engine->arrivals, 1);
    do {
        if (fp_worker_turn(worker, until))
            return true;
    } while (worker->now < until);
    return false;
}
