#include "net/handover.h"

/* A turn that lasts this long loses the loop. With the system's slack, it must fit in the
 * millisecond for which a callback may delay others. */
#define PATIENCE (800 * FP_MICROSECOND)
/* While callbacks often block. Waking on a CPU that has gone idle can take a virtual machine longer
 * than all of this, so where spinning is allowed, the watcher spins while callbacks keep coming. */
#define ALERT_PATIENCE (25 * FP_MICROSECOND)
#define ALERT_INTERVAL (20 * FP_MICROSECOND)
#define ALERT_SPIN (300 * FP_MICROSECOND)
#define NAP (600 * FP_MICROSECOND)
/* The watcher stops after this long with no callback. */
#define WATCH_ON (2 * FP_MILLISECOND)

#define ONE_TURN (INT64_C(1) << 32)

static fp_team_thread *thread_of(fp_workspace *space) {
    return FP_CONTAINER(space, fp_slot, space)->thread;
}

static fp_loop *loop_of(fp_team *team) { return &team->worker->loop; }

/* A callback may fork. The child has no team, and whatever the others were doing stays undone. */
static bool is_forked(fp_team *team) { return fp_load(&loop_of(team)->disowned); }

/* Whoever is woken looks for itself at what the team lacks, so any thread will do. A wake that
 * comes late is harmless, since every wait is in a loop. */
static void unlock_and_wake_one(fp_team *team) {
    fp_team_thread *thread = fp_list_empty(&team->spares)
                                 ? team->watcher
                                 : FP_CONTAINER(fp_list_pop(&team->spares), fp_team_thread, spare);
    fp_unlock(&team->lock);
    if (thread)
        fp_unpark(&thread->parker);
}

static void unlock_and_park(fp_team_thread *self) {
    fp_unlock(&self->team->lock);
    fp_park(&self->parker, FP_NEVER);
    fp_store(&self->parker.state, FP_PARKER_EMPTY);
    fp_lock(&self->team->lock);
}

/* For whoever has the loop. Until then the watcher stays, however long the C between two callbacks
 * takes, since only a turn's first callback would call it back. */
static void end_watched_turn(fp_team *team) {
    fp_count(&team->call, -(fp_load64(&team->call) % ONE_TURN));
}

/* The leader, which is in a callback or about to be, loses the loop. The caller holds the lock, and
 * has the loop until it lets go of that. */
static void send_away(fp_team *team) {
    fp_team_thread *thread = team->leader;
    if (team->handled) { /* or else it is in `closed`, with its own slot */
        fp_slot *own = thread->slot;
        thread->slot = team->batch[team->handled - 1];
        team->batch[team->handled - 1] = own;
    }
    fp_conn *conn = thread->slot->conn;
    end_watched_turn(team);
    team->leader = NULL;
    thread->in_callback = true;
    thread->needs_tending = false;
    fp_add(&team->away, 1);
    if (!conn)
        return;
    fp_store(&conn->away, (int32_t)(thread - team->threads) + 1);
    thread->timer_due = conn->timer.due;
    thread->needs_loop = conn->due || !(conn->handle.watch.interest & FP_READ);
    /* Its output must go, its loss must be noticed, and its time must be limited. */
    if (conn->stream.out.staged || !conn->handle.watch.added || conn->due ||
        conn->stream.limits->reply_timeout < FP_NEVER)
        fp_loop_schedule(loop_of(team), &conn->handle);
}

/* Returns whether the watcher may stop. The leader writes `call` and then reads `is_watched`. This
 * does the reverse, so one of the two sees the other. */
static bool stop_watching(fp_team *team, int64_t seen) {
    fp_store(&team->is_watched, false);
    if (fp_load64(&team->call) == seen)
        return true;
    fp_store(&team->is_watched, true);
    return false;
}

/* Returns the call that has lasted too long, or 0 when it is woken or there is nothing to watch. */
static int64_t watch(fp_team_thread *self) {
    fp_team *team = self->team;
    int64_t seen = -1;
    for (fp_time changed_at = 0; !fp_unparked(&self->parker);) {
        int64_t call = fp_load64(&team->call);
        bool in_turn = call % ONE_TURN;
        fp_time now = fp_now(), began = in_turn ? fp_load64(&team->began) : now;
        bool alert = fp_tempo_is_alert(&team->tempo, now);
        fp_time due = began + (alert ? ALERT_PATIENCE : PATIENCE);
        if (call % 2 && now >= due)
            return call;
        if (call != seen)
            changed_at = now;
        seen = call;
        if (!in_turn && now - changed_at >= WATCH_ON && stop_watching(team, seen))
            break;
        if (alert && loop_of(team)->spins && now - changed_at < ALERT_SPIN)
            fp_yield();
        else if (due <= now) /* it is in our own code, and can lose the loop only in a callback */
            fp_park(&self->parker, now + PATIENCE / 4);
        else
            fp_park(&self->parker, alert ? now + ALERT_INTERVAL : due);
    }
    return 0;
}

static void unlock_and_watch(fp_team_thread *self) {
    fp_team *team = self->team;
    team->watcher = self;
    fp_unlock(&team->lock);
    int64_t call = watch(self);
    fp_store(&self->parker.state, FP_PARKER_EMPTY);
    fp_lock(&team->lock);
    team->watcher = NULL;
    if (call && fp_replace64(&team->call, call, call + 1)) {
        send_away(team);
        fp_tempo_note_takeover(&team->tempo, fp_now());
    }
}

bool fp_await_lead(fp_team_thread *self) {
    fp_team *team = self->team;
    fp_lock(&team->lock);
    while (team->leader && team->leader != self && !team->is_done) {
        if (fp_load(&team->is_watched) && !team->watcher) {
            unlock_and_watch(self);
        } else {
            fp_link_after(&team->spares, &self->spare);
            unlock_and_park(self);
            fp_unlink(&self->spare);
        }
    }
    bool leads = !team->is_done;
    team->leader = self;
    self->knows_away = false;
    /* This may be the thread that was watching, or was called to. */
    if (!team->watcher)
        fp_store(&team->is_watched, false);
    fp_unlock(&team->lock);
    return leads;
}

void fp_dismiss_team(fp_team *team) {
    fp_lock(&team->lock);
    team->is_done = true;
    fp_unlock(&team->lock);
    for (int i = 0; i < team->size; i++)
        fp_unpark(&team->threads[i].parker);
}

/* Before the first callback of a turn. Returns whether it has left the loop to another. */
static bool leave_early(fp_team_thread *self) {
    fp_team *team = self->team;
    if (!fp_tempo_may_be_early(&team->tempo))
        return false;
    fp_lock(&team->lock);
    self->place = fp_tempo_take_place(&team->tempo);
    self->knows_away = self->place != 0;
    if (self->knows_away) {
        send_away(team);
        unlock_and_wake_one(team);
    } else {
        fp_unlock(&team->lock);
    }
    return self->knows_away;
}

static void begin_watched_turn(fp_team_thread *self) {
    fp_team *team = self->team;
    self->call = (fp_load64(&team->call) / ONE_TURN + 1) % INT32_MAX * ONE_TURN + 1;
    fp_count(&team->began, self->began - fp_load64(&team->began));
    fp_store64(&team->call, self->call); /* see watch() */
    if (fp_load(&team->is_watched))
        return;
    fp_lock(&team->lock);
    fp_store(&team->is_watched, true);
    unlock_and_wake_one(team);
}

static void lend_connection(fp_team_thread *self) {
    fp_team *team = self->team;
    fp_conn *conn = self->running->conn;
    bool has_output = conn->stream.out.staged > 0;
    self->began = fp_now();
    fp_lock(&team->lock);
    if ((has_output || self->needs_tending) && !self->is_detached)
        fp_loop_post(loop_of(team), &conn->handle);
    self->needs_tending = false;
    self->in_callback = true;
    fp_unlock(&team->lock);
}

void fp_before_callback(fp_workspace *space) {
    fp_team_thread *self = thread_of(space);
    if (is_forked(self->team))
        return;
    bool first = !self->calls++;
    if (first)
        self->first_began = self->began = fp_now();
    if (self->knows_away) {
        lend_connection(self);
    } else if (first) {
        if (!leave_early(self))
            begin_watched_turn(self);
    } else {
        self->call += 2;
        fp_count(&self->team->call, 1); /* releases the turn to a watcher's replacement of it */
    }
}

static bool keeps_loop(fp_team_thread *self) {
    return !self->knows_away && fp_replace64(&self->team->call, self->call, self->call + 1);
}

void fp_after_callback(fp_workspace *space) {
    fp_team_thread *self = thread_of(space);
    fp_team *team = self->team;
    if (keeps_loop(self) || is_forked(team))
        return;
    self->knows_away = true;
    bool must_enter = false;
    fp_lock(&team->lock);
    if (self->is_borrowed && space->entered) { /* the leader may need the host, to encrypt */
        fp_unlock(&team->lock);
        fp_workspace_leave(space);
        must_enter = true;
        fp_lock(&team->lock);
    }
    while ((self->wants_back = self->is_borrowed))
        unlock_and_park(self);
    self->in_callback = false;
    fp_unlock(&team->lock);
    if (must_enter)
        fp_workspace_enter(space);
}

void fp_step_aside(fp_team_thread *self) {
    fp_team *team = self->team;
    if (self->knows_away || is_forked(team))
        return;
    fp_lock(&team->lock);
    if (keeps_loop(self)) {
        self->knows_away = true;
        send_away(team);
        unlock_and_wake_one(team);
    } else {
        fp_unlock(&team->lock);
    }
}

fp_time fp_note_turn(fp_team_thread *self) {
    fp_team *team = self->team;
    if (!self->calls)
        return 0;
    fp_time now = fp_now(), each = (now - self->first_began) / self->calls;
    self->calls = 0;
    if (!self->knows_away)
        end_watched_turn(team);
    if (self->knows_away || fp_tempo_cares(&team->tempo, each)) {
        fp_lock(&team->lock);
        fp_tempo_note_turn(&team->tempo, now, each, self->place);
        fp_unlock(&team->lock);
    }
    return now;
}

static fp_conn *oldest_waiting(fp_team *team) {
    return fp_list_empty(&team->waiting) ? NULL
                                         : FP_CONTAINER(team->waiting.next, fp_conn, waiting);
}

static void stop_waiting(fp_team *team, fp_conn *conn, int32_t away) {
    fp_unlink(&conn->waiting);
    fp_add(&team->waiting_count, -1);
    fp_store(&conn->away, away);
}

/* By way of the leader, each of them would wait for two wake-ups, and no two could overlap. */
static fp_conn *go_straight_on(fp_team_thread *self) {
    fp_team *team = self->team;
    fp_conn *conn = oldest_waiting(team);
    if (!conn || conn == team->tended || fp_load(&team->has_ended) ||
        !(self->place = fp_tempo_take_place(&team->tempo)))
        return NULL;
    stop_waiting(team, conn, (int32_t)(self - team->threads) + 1);
    self->needs_loop = true;
    self->needs_tending = conn->stream.limits->reply_timeout < FP_NEVER;
    return conn;
}

fp_conn *fp_come_back(fp_team_thread *self, bool needs_loop) {
    fp_team *team = self->team;
    fp_conn *conn = self->slot->conn;
    self->slot->conn = NULL;
    fp_lock(&team->lock);
    if (conn) {
        /* The post comes first, since the leader may free the connection once it is home. If it
         * acts on the post sooner, it waits for the lock. */
        if (needs_loop || self->needs_loop)
            fp_loop_post(loop_of(team), &conn->handle);
        fp_store(&conn->away, 0);
    }
    if (self->place)
        fp_tempo_give_up_place(&team->tempo);
    self->place = 0;
    conn = go_straight_on(self);
    bool was_full = !conn && fp_add(&team->away, -1) == team->size - 1;
    if (team->leader && (was_full || fp_load(&team->worker->shared->stopping)))
        fp_loop_post(loop_of(team), &team->nudge);
    fp_team_thread *napping = was_full ? team->leader : NULL;
    fp_unlock(&team->lock);
    if (napping)
        fp_unpark(&napping->parker);
    return conn;
}

enum fp_claim fp_claim_connection(fp_team *team, fp_conn *conn, fp_team_thread **owner) {
    /* Pairs with the store in fp_come_back, which follows the end of the turn. */
    if (!fp_load(&conn->away))
        return FP_CLAIM_HOME;
    enum fp_claim claim = FP_CLAIM_HOME;
    fp_lock(&team->lock);
    if (fp_load(&conn->away) == FP_WAITING) {
        team->tended = conn;
        claim = FP_CLAIM_WAITING;
    } else if (fp_load(&conn->away)) {
        fp_team_thread *thread = *owner = &team->threads[fp_load(&conn->away) - 1];
        thread->needs_loop = true;
        thread->is_borrowed = thread->in_callback;
        thread->needs_tending = !thread->in_callback;
        claim = thread->is_borrowed ? FP_CLAIM_BORROWED : FP_CLAIM_REFUSED;
    }
    fp_unlock(&team->lock);
    return claim;
}

void fp_set_waiting(fp_team *team, fp_conn *conn, bool waits) {
    fp_lock(&team->lock);
    team->tended = NULL;
    if (waits && !fp_load(&conn->away)) {
        fp_list_append(&team->waiting, &conn->waiting);
        fp_add(&team->waiting_count, 1);
        fp_store(&conn->away, FP_WAITING);
    } else if (!waits && fp_load(&conn->away)) {
        stop_waiting(team, conn, 0);
    }
    fp_unlock(&team->lock);
}

void fp_rest_if_swamped(fp_team_thread *self) {
    fp_team *team = self->team;
    int most = team->size - 1;
    if (fp_load(&team->away) < most || fp_load(&team->waiting_count) < 2 * most)
        return;
    fp_park(&self->parker, fp_now() + NAP);
    fp_store(&self->parker.state, FP_PARKER_EMPTY);
}

fp_conn *fp_take_waiting(fp_team *team) {
    if (!fp_load(&team->waiting_count)) /* only the leader raises it */
        return NULL;
    fp_lock(&team->lock);
    fp_conn *conn = oldest_waiting(team);
    if (conn)
        stop_waiting(team, conn, 0);
    fp_unlock(&team->lock);
    return conn;
}

void fp_return_connection(fp_team_thread *owner) {
    fp_lock(&owner->team->lock);
    bool waits = owner->wants_back;
    owner->is_borrowed = false;
    fp_unlock(&owner->team->lock);
    if (waits)
        fp_unpark(&owner->parker);
}
