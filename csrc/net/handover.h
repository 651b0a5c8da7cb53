/* Who leads a team, and who may touch a connection that is away. See team.h. */
#ifndef FP_NET_HANDOVER_H
#define FP_NET_HANDOVER_H

#include "net/team.h"

/* Returns true once this thread leads, and false when the team is done. */
bool fp_await_lead(fp_team_thread *self);
/* For the leader. */
void fp_dismiss_team(fp_team *team);

/* For its workspace. */
void fp_before_callback(fp_workspace *space);
void fp_after_callback(fp_workspace *space);
/* In a callback that is about to block: hands over at once. */
void fp_step_aside(fp_team_thread *self);
/* After the callbacks of a turn. Returns the time, or 0 if there were none. If the thread is away
 * by then, it must go on to fp_come_back. */
fp_time fp_note_turn(fp_team_thread *self);
/* Gives the connection in its slot, if any, back to the loop, and with `needs_loop` asks for a
 * turn. If it returns another, that one was waiting, and the thread is now away with it. */
fp_conn *fp_come_back(fp_team_thread *self, bool needs_loop);

/* The rest is for the leader. */

enum fp_claim {
    FP_CLAIM_HOME,
    FP_CLAIM_WAITING,  /* tend it, and call fp_set_waiting */
    FP_CLAIM_BORROWED, /* tend it, and call fp_return_connection */
    FP_CLAIM_REFUSED   /* its handle will be posted */
};

enum fp_claim fp_claim_connection(fp_team *team, fp_conn *conn, fp_team_thread **owner);
void fp_return_connection(fp_team_thread *owner);
/* Puts the connection in the waiting list, leaves it in its place there, or takes it out. */
void fp_set_waiting(fp_team *team, fp_conn *conn, bool waits);
/* Between rounds: naps if every thread is away and each has a connection to go on to, so that one
 * wake-up serves many events that can only wait anyway. */
void fp_rest_if_swamped(fp_team_thread *self);
/* Takes the oldest out, or returns NULL. */
fp_conn *fp_take_waiting(fp_team *team);

#endif
