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
/* After the callbacks of a turn. If the thread is away by then, it must go on to fp_come_back. */
void fp_note_turn(fp_team_thread *self);
/* Gives its connection, if it has one, back to the loop, and with `needs_loop` asks for a turn. */
void fp_come_back(fp_team_thread *self, bool needs_loop);

enum fp_claim { FP_CLAIM_HOME, FP_CLAIM_BORROWED, FP_CLAIM_REFUSED };

/* For the leader, and a connection that was away when it looked. A refusal is followed by a post of
 * the connection's handle. */
enum fp_claim fp_claim_connection(fp_team *team, fp_conn *conn, fp_team_thread **owner);
void fp_return_connection(fp_team_thread *owner);

#endif
