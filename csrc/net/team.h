/* Threads that share one worker's loop, so that callbacks may block.
 *
 * One thread, the leader, runs the loop and the callbacks in line. When a callback blocks, another
 * thread becomes the leader, and the first is "away" with that one connection's turn. It ends the
 * turn itself, and then joins the spares. There is one thread more than may run callbacks, so the
 * loop always has one.
 *
 *   team.c      what the leader does with the loop
 *   handover.c  who leads, and who may touch a connection that is away
 *   tempo.c     how soon to hand over
 *
 * The team's lock comes after the registry and before a loop's inbox lock. Whoever holds it never
 * waits for the host. */
#ifndef FP_NET_TEAM_H
#define FP_NET_TEAM_H

#include "net/tempo.h"
#include "net/worker.h"

/* Turns that are received together, run together and sent together, which is kinder to the caches.
 */
#define FP_TEAM_BATCH 16
/* For a connection's `away`: it is in the waiting list, from which any thread may take it. */
#define FP_WAITING (-1)

typedef struct fp_team_thread fp_team_thread;

/* All that one turn needs, so that a thread can go away with it and leave the rest of the batch. */
typedef struct {
    fp_workspace space;
    fp_stream_turn turn;
    fp_conn *conn; /* NULL between turns, and in `closed` */
    fp_team_thread *thread;
} fp_slot;

struct fp_team_thread {
    fp_team *team;
    fp_traffic traffic; /* any thread may read it */
    fp_parker parker;

    /* Its own. While it is in a callback, the leader may borrow them. */
    fp_slot *slot;    /* it trades this for the batch's when it goes away */
    fp_time began;    /* its turn's first callback, or its latest once it is away */
    bool is_detached; /* the connection ended meanwhile, and is this thread's to report */

    /* Its own alone. */
    void *host_thread;
    fp_slot *running;
    fp_workspace *inside; /* through which it may be in the host, or NULL */
    int64_t call;         /* what it last stored in the team's `call` */
    int calls;            /* in this turn */
    fp_time first_began;
    bool knows_away;

    /* Under the lock. */
    fp_link spare;
    fp_place place;     /* if it left before its callback, and counts against the tempo's limit */
    bool in_callback;   /* while away */
    bool is_borrowed;   /* the leader is tending its connection */
    bool wants_back;    /* and it is waiting for that to end */
    bool needs_tending; /* the leader came when it was not in a callback */
    bool needs_loop;    /* the connection needs a turn on the loop once it is back */
    fp_time timer_due;  /* the connection's, when it left */
};

struct fp_team {
    fp_worker *worker;
    fp_team_thread *threads;
    fp_slot *slots;
    int size; /* one more than may be away */

    /* The leader's. */
    fp_slot *batch[FP_TEAM_BATCH];
    int count, handled, flushed;
    size_t received;
    fp_link ended;       /* connections that need only `closed` */
    fp_atomic has_ended; /* a hint that orders nothing, so that the waiting do not starve those */
    fp_conn *ready;      /* the one whose handle has just run */
    fp_handle nudge;     /* wakes the leader */

    /* Odd while the leader is in a callback. Whoever makes it even again has the loop: the leader,
     * returning, or the watcher, taking over. Its upper half counts turns, and its lower is 0
     * between them. */
    fp_atomic64 call;
    fp_atomic64 began; /* that turn's first callback; stored before `call`, and loaded after it */

    fp_mutex lock;
    fp_team_thread *leader, *watcher; /* or NULL */
    fp_link spares;                   /* the last to come is first */
    fp_link waiting;                  /* connections that need a callback, oldest first */
    fp_conn *tended;                  /* the one of those that the leader is using, or NULL */
    bool is_done;
    /* These three may be read without the lock. The lock orders what the two counts stand for, and
     * `is_watched` pairs with `call`: see stop_watching. */
    fp_atomic away, waiting_count;
    fp_atomic is_watched; /* there is a watcher, or one has been called */
    fp_tempo tempo;
};

/* team.c. `team` starts as zeros. Closing is safe to repeat, and after a failure to open. */
int fp_team_open(fp_team *team, fp_worker *worker, size_t size);
void fp_team_close(fp_team *team);
/* Once no thread is inside, statistics included. */
void fp_team_free(fp_team *team);
/* See fp_engine_work. */
int fp_team_run(fp_team_thread *self, void *thread);
void fp_team_add_stats(fp_team *team, fp_stats *stats);

#endif
