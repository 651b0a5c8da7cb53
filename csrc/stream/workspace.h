/* The memory that streams borrow for a turn, so that an idle one needs none of its own, and the
 * way into the host. It belongs to the thread that runs those turns. */
#ifndef FP_STREAM_WORKSPACE_H
#define FP_STREAM_WORKSPACE_H

#include "stream/host.h"

#define FP_MAX_PINS 64

typedef struct fp_workspace fp_workspace;

/* Starts as zeros. */
struct fp_workspace {
    fp_host host;
    void *thread;
    bool entered;
    /* Around code of the user's that may block, or NULL: see fp_stream_step_out. */
    void (*step_out)(fp_workspace *space);
    void (*step_in)(fp_workspace *space);

    fp_block *block; /* what was received, for one stream after another */
    size_t block_size, block_used;
    fp_buffer stage;     /* what is to be sent, for one stream after another */
    fp_buffer plaintext; /* what the filter made of the running stream's input */
    fp_buffer replies;   /* the running stream's, on their way to the filter */
    fp_buffer joined;    /* the running stream's input, with what it held put before it */
    size_t turns;        /* that have begun and not ended */

    /* Owners of lent replies. The first `spent` have been sent, and wait for the next entry. */
    void *pins[FP_MAX_PINS];
    size_t pin_count, spent, pinned_bytes;

    /* The ration of empty items: see series.c. */
    fp_time empty_until;
    bool rationed;

    /* Any thread may read these, and they order nothing. `calls` changes with each callback, and is
     * odd during one. */
    fp_atomic64 messages, calls;
};

int fp_workspace_open(fp_workspace *space, size_t block_size);
/* No pin may be left: see fp_workspace_unpin. Safe to repeat. */
void fp_workspace_close(fp_workspace *space);
/* Where to receive next, or NULL if memory ran out. The block's size must allow for the read, after
 * up to 64 bytes of alignment. */
char *fp_workspace_room(fp_workspace *space);
/* Once no turn is in progress: empties the buffers, and frees each that is larger than `keep`. */
void fp_workspace_reset(fp_workspace *space, size_t keep);
/* Inside the host: lets go of the replies that have been sent. */
void fp_workspace_unpin(fp_workspace *space);

static inline void fp_workspace_mark_call(fp_workspace *space) {
    fp_count(&space->calls, 1 + (fp_load64(&space->calls) & 1));
}

static inline void fp_workspace_mark_no_call(fp_workspace *space) {
    fp_count(&space->calls, fp_load64(&space->calls) & 1);
}

static inline void fp_workspace_enter(fp_workspace *space) {
    if (space->entered)
        return;
    fp_workspace_mark_no_call(space); /* waiting to get in is no fault of a callback's */
    space->entered = true;
    if (space->host.enter)
        space->host.enter(space->thread);
    if (space->spent)
        fp_workspace_unpin(space);
}

static inline void fp_workspace_leave(fp_workspace *space) {
    if (space->entered && space->host.leave)
        space->host.leave(space->thread);
    space->entered = false;
    fp_workspace_mark_no_call(space);
}

#endif
