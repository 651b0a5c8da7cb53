#include "net/handover.h"

/* What a thread keeps of the memory that a large reply needed. */
#define KEPT_BUFFER ((size_t)256 << 10)

/* The leader acts on it outside the loop's own code, which it may never come back to. */
static void note_ready(fp_handle *handle) {
    fp_conn *conn = FP_CONTAINER(handle, fp_conn, handle);
    FP_CONTAINER(conn->loop, fp_worker, loop)->team->ready = conn;
}

static void on_nudge(fp_handle *handle) { (void)handle; }

int fp_team_open(fp_team *team, fp_worker *worker, fp_team_thread *threads, size_t size) {
    const fp_config *config = &worker->shared->config;
    bool can_watch = true;
    int error = FP_OK;
    team->worker = worker;
    team->threads = threads;
    fp_mutex_init(&team->lock);
    fp_link_init(&team->waiting);
    fp_link_init(&team->ended);
    fp_link_init(&team->spares);
    fp_handle_init(&team->nudge, FP_NO_SOCKET, on_nudge);
    worker->team = team;
    worker->on_ready = note_ready;
    while ((size_t)team->size < size && !error) {
        fp_team_thread *thread = &threads[team->size++];
        thread->team = team;
        thread->space.host = config->host;
        thread->space.step_out = fp_before_callback;
        thread->space.step_in = fp_after_callback;
        fp_link_init(&thread->spare);
        fp_parker_init(&thread->parker);
        can_watch &= fp_parker_make_precise(&thread->parker);
        error = fp_workspace_open(&thread->space, FP_PAGE + config->buffer_size);
    }
    fp_tempo_init(&team->tempo, (int)size - 1, config->parallel, can_watch);
    return error;
}

void fp_team_close(fp_team *team) {
    for (int i = 0; i < team->size && team->threads[i].team; i++) {
        fp_workspace_close(&team->threads[i].space);
        fp_parker_destroy(&team->threads[i].parker);
        team->threads[i].team = NULL;
    }
}

static bool is_forked(fp_team *team) { return fp_load(&team->worker->loop.disowned); }

static void clear_workspace(fp_team_thread *self) {
    fp_workspace_leave(&self->space);
    fp_workspace_reset(&self->space, KEPT_BUFFER + self->space.block_size);
}

/* The end of a turn on the loop. Returns true if the connection has ended, and its socket with it.
 */
static bool send_and_end_turn(fp_team_thread *self, fp_conn *conn) {
    fp_workspace_leave(&self->space);
    fp_conn_send(conn, &self->traffic);
    if (!fp_conn_end_turn(conn, fp_now()))
        return false;
    fp_unlink(&conn->waiting);
    fp_worker_close_socket(self->team->worker, conn);
    return true;
}

/* A turn with no callback. `owner` is the thread from which the connection is borrowed, if any. */
static void tend(fp_team_thread *self, fp_conn *conn, fp_team_thread *owner) {
    fp_team *team = self->team;
    fp_stream *stream = &conn->stream;
    fp_socket socket = conn->handle.watch.socket;
    fp_pending callback;
    fp_stream_turn *interrupted = fp_stream_begin_tending(stream, &self->turn, &self->space);
    fp_worker_pass_on_stop(team->worker, conn);
    if (fp_stream_input_is_over(stream))
        fp_conn_receive(conn, team->worker->shared->config.buffer_size, &self->traffic);
    else
        fp_conn_check_hangup(conn);
    bool has_input = !owner && (conn->handle.events & (FP_READ | FP_HANGUP) ||
                                fp_linked(&conn->waiting) || fp_socket_unread(socket));
    if (fp_stream_tend(stream, has_input) && !fp_linked(&conn->waiting))
        fp_list_append(&team->waiting, &conn->waiting);
    if (owner) { /* so that reply_timeout applies */
        fp_stream_defer(stream, &callback);
        callback.since = owner->began;
    }
    bool ended = send_and_end_turn(self, conn);
    if (owner) {
        fp_stream_resolve(stream, &callback);
        fp_stream_end_tending(stream, interrupted);
        owner->is_detached = ended;
        fp_return_connection(owner);
    } else if (ended) {
        fp_list_append(&team->ended, &conn->waiting);
    }
    clear_workspace(self);
}

/* Returns whether it was away. */
static bool tend_if_away(fp_team_thread *self, fp_conn *conn) {
    fp_team_thread *owner;
    /* Pairs with the store in fp_come_back, which follows the end of the turn. */
    enum fp_claim claim =
        fp_load(&conn->away) ? fp_claim_connection(self->team, conn, &owner) : FP_CLAIM_HOME;
    if (claim == FP_CLAIM_BORROWED)
        tend(self, conn, owner);
    else if (claim == FP_CLAIM_REFUSED && conn->handle.events) /* or they would come again */
        fp_poller_unwatch(conn->loop->poller, &conn->handle.watch);
    return claim != FP_CLAIM_HOME;
}

/* The stream has left the loop, so all of this is as good as one callback. */
static void report_end(fp_team_thread *self, fp_conn *conn) {
    fp_stream_report_end(&conn->stream, &self->space);
    fp_workspace_leave(&self->space);
    if (!is_forked(self->team))
        fp_worker_release(self->team->worker);
}

static void report_end_in_line(fp_team_thread *self, fp_conn *conn) {
    if (!fp_stream_has_last_calls(&conn->stream)) {
        report_end(self, conn);
        return;
    }
    fp_before_callback(&self->space);
    report_end(self, conn);
    fp_after_callback(&self->space);
    if (is_forked(self->team))
        return;
    fp_note_turn(self);
    if (self->knows_away)
        fp_come_back(self, false);
}

static void end_turn_away(fp_team_thread *self, fp_conn *conn) {
    bool is_settled = true;
    if (self->is_detached) {
        fp_stream_end_turn(&conn->stream, fp_now());
        self->is_detached = false;
        self->conn = NULL;
    } else {
        is_settled = fp_conn_end_turn_away(conn, self->timer_due, &self->traffic);
    }
    clear_workspace(self);
    if (!self->conn)
        report_end(self, conn);
    if (!is_forked(self->team))
        fp_come_back(self, !is_settled);
}

static void take_turn(fp_team_thread *self, fp_conn *conn) {
    fp_team *team = self->team;
    fp_unlink(&conn->waiting);
    fp_stream_begin_turn(&conn->stream, &self->turn, &self->space);
    fp_worker_pass_on_stop(team->worker, conn);
    fp_conn_receive(conn, team->worker->shared->config.buffer_size, &self->traffic);
    self->conn = conn;
    fp_stream_run(&conn->stream);
    fp_workspace_leave(&self->space);
    if (is_forked(team))
        return;
    fp_note_turn(self);
    if (self->knows_away) {
        end_turn_away(self, conn);
        return;
    }
    self->conn = NULL;
    if (send_and_end_turn(self, conn))
        fp_list_append(&team->ended, &conn->waiting);
    clear_workspace(self);
}

static fp_conn *pop(fp_link *list) { return FP_CONTAINER(fp_list_pop(list), fp_conn, waiting); }

/* Returns false at the end of a round. */
static bool take_step(fp_team_thread *self) {
    fp_team *team = self->team;
    /* Only the leader can raise it, and whoever lowers it from the top posts the nudge. */
    bool may_call = fp_load(&team->away) < team->size - 1;
    fp_conn *conn;
    if (may_call && !fp_list_empty(&team->ended)) {
        report_end_in_line(self, pop(&team->ended));
        return true;
    }
    if (may_call && !fp_list_empty(&team->waiting)) {
        conn = pop(&team->waiting);
        conn->handle.events |= FP_READ;
        take_turn(self, conn);
        return true;
    }
    team->ready = NULL;
    if (!fp_loop_run_one(&team->worker->loop))
        return false;
    conn = team->ready;
    if (!conn || tend_if_away(self, conn))
        return true;
    if (may_call)
        take_turn(self, conn);
    else
        tend(self, conn, NULL);
    return true;
}

/* Until it has lost the loop, or the team is done, or there is trouble to log. */
static int lead(fp_team_thread *self) {
    fp_team *team = self->team;
    fp_worker *worker = team->worker;
    while (!self->knows_away && !is_forked(team)) {
        if (take_step(self))
            continue;
        if (fp_worker_is_finished(worker)) {
            fp_dismiss_team(team);
            break;
        }
        int error = fp_worker_trouble(worker);
        if (error)
            return error;
        fp_loop_begin_round(&worker->loop, FP_NEVER);
    }
    return FP_OK;
}

int fp_team_run(fp_team_thread *self, void *thread) {
    int error = FP_OK;
    self->space.thread = thread;
    while (!error && !is_forked(self->team) && fp_await_lead(self))
        error = lead(self);
    if (self->space.spent && !is_forked(self->team))
        fp_workspace_enter(&self->space);
    fp_workspace_leave(&self->space);
    return error;
}

void fp_team_add_stats(fp_team *team, fp_stats *stats) {
    for (int i = 0; i < team->size; i++)
        fp_worker_add_traffic(team->worker, &team->threads[i].traffic, &team->threads[i].space,
                              stats);
}
