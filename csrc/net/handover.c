#include "net/handover.h"

/* A turn that two ticks in a row find has lost the loop. Both, with the system's slack, must fit in
 * the millisecond for which it may delay others. */
#define TICK (300 * FP_MICROSECOND)
/* While callbacks often block, one that lasts this long is taken to have blocked. */
#define ALERT_PATIENCE (20 * FP_MICROSECOND)
#define ALERT_TICK (10 * FP_MICROSECOND)
/* The watcher stops after this long with no callback. */
#define WATCH_ON (2 * FP_MILLISECOND)

#define ONE_TURN (INT64_C(1) << 32)

static fp_team_thread *thread_of(fp_workspace *space) {
    return FP_CONTAINER(space, fp_team_thread, space);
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
    fp_conn *conn = thread->conn;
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

static bool stays_in_call(fp_team *team, int64_t call) {
    /* It yields, because it may have taken the leader's CPU in order to look. */
    for (fp_time end = fp_now() + ALERT_PATIENCE; fp_load64(&team->call) == call; fp_yield())
        if (fp_now() >= end)
            return true;
    return false;
}

/* Returns the call that has lasted too long, or 0 when it is woken or there is nothing to watch. */
static int64_t watch(fp_team_thread *self) {
    fp_team *team = self->team;
    int64_t seen = fp_load64(&team->call);
    for (fp_time now = fp_now(), changed_at = now, seen_at = now;;) {
        bool alert = fp_tempo_is_alert(&team->tempo, now);
        if (fp_park(&self->parker, now + (alert ? ALERT_TICK : TICK)))
            return 0;
        now = fp_now();
        int64_t call = fp_load64(&team->call);
        bool same_turn = call / ONE_TURN == seen / ONE_TURN;
        if (call % 2 &&
            ((same_turn && now - seen_at >= TICK) || (alert && stays_in_call(team, call))))
            return call;
        if (call != seen)
            changed_at = now;
        if (!same_turn)
            seen_at = now;
        seen = call;
        if (call % ONE_TURN || now - changed_at < WATCH_ON)
            continue;
        /* The leader writes `call` and then reads `is_watched`. We do the reverse, so one of us
         * sees the other. */
        fp_store(&team->is_watched, false);
        if (fp_load64(&team->call) == seen)
            return 0;
        fp_store(&team->is_watched, true);
    }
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
    self->knows_away = self->is_early = fp_tempo_take_place(&team->tempo);
    if (self->is_early) {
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
    fp_store64(&team->call, self->call); /* see watch() */
    if (fp_load(&team->is_watched))
        return;
    fp_lock(&team->lock);
    fp_store(&team->is_watched, true);
    unlock_and_wake_one(team);
}

static void lend_connection(fp_team_thread *self) {
    fp_team *team = self->team;
    bool has_output = self->conn->stream.out.staged > 0;
    self->began = fp_now();
    fp_lock(&team->lock);
    if ((has_output || self->needs_tending) && !self->is_detached)
        fp_loop_post(loop_of(team), &self->conn->handle);
    self->needs_tending = false;
    self->in_callback = true;
    fp_unlock(&team->lock);
}

void fp_before_callback(fp_workspace *space) {
    fp_team_thread *self = thread_of(space);
    if (is_forked(self->team))
        return;
    if (!self->calls++) {
        self->first_began = self->began = fp_now();
        if (!leave_early(self))
            begin_watched_turn(self);
    } else if (self->knows_away) {
        lend_connection(self);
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

void fp_note_turn(fp_team_thread *self) {
    fp_team *team = self->team;
    if (!self->calls)
        return;
    fp_time now = fp_now(), each = (now - self->first_began) / self->calls;
    self->calls = 0;
    if (!self->knows_away)
        end_watched_turn(team);
    if (!self->knows_away && !fp_tempo_cares(&team->tempo, each))
        return;
    fp_lock(&team->lock);
    fp_tempo_note_turn(&team->tempo, now, each, self->is_early);
    self->is_early = false;
    fp_unlock(&team->lock);
}

void fp_come_back(fp_team_thread *self, bool needs_loop) {
    fp_team *team = self->team;
    fp_lock(&team->lock);
    if (self->conn) {
        /* The post comes first, since the leader may free the connection once it is home. If it
         * acts on the post sooner, it waits for the lock. */
        if (needs_loop || self->needs_loop)
            fp_loop_post(loop_of(team), &self->conn->handle);
        fp_store(&self->conn->away, 0);
    }
    self->conn = NULL;
    bool was_full = fp_add(&team->away, -1) == team->size - 1;
    if (team->leader && (was_full || fp_load(&team->worker->shared->stopping)))
        fp_loop_post(loop_of(team), &team->nudge);
    fp_unlock(&team->lock);
}

enum fp_claim fp_claim_connection(fp_team *team, fp_conn *conn, fp_team_thread **owner) {
    enum fp_claim claim = FP_CLAIM_HOME;
    fp_lock(&team->lock);
    if (fp_load(&conn->away)) {
        fp_team_thread *thread = *owner = &team->threads[fp_load(&conn->away) - 1];
        thread->needs_loop = true;
        thread->is_borrowed = thread->in_callback;
        thread->needs_tending = !thread->in_callback;
        claim = thread->is_borrowed ? FP_CLAIM_BORROWED : FP_CLAIM_REFUSED;
    }
    fp_unlock(&team->lock);
    return claim;
}

void fp_return_connection(fp_team_thread *owner) {
    fp_lock(&owner->team->lock);
    bool waits = owner->wants_back;
    owner->is_borrowed = false;
    fp_unlock(&owner->team->lock);
    if (waits)
        fp_unpark(&owner->parker);
}
