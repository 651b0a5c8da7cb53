/* Private to this folder: every change of a stream's state, and the questions asked of it. */
#ifndef FP_STREAM_STATE_H
#define FP_STREAM_STATE_H

#include "stream/stream.h"

#include <limits.h>

#include "invariant.h"

/* For `clock.undelivered`: bytes have gone since the transport last said. */
#define FP_UNASKED INT_MAX

static inline fp_time fp_later(fp_time a, fp_time b) { return a > b ? a : b; }

bool fp_input_may_move(int from, int to);
bool fp_output_may_move(int from, int to);

static inline void fp_move_input(fp_stream *stream, int state) {
    FP_INVARIANT(fp_input_may_move(stream->in.state, state));
    stream->in.state = (uint8_t)state;
}

static inline void fp_move_output(fp_stream *stream, int state) {
    FP_INVARIANT(fp_output_may_move(stream->out.state, state));
    FP_INVARIANT(stream->in.state >= FP_IN_DISCARDING);
    stream->out.state = (uint8_t)state;
}

/* No more messages. `error` may be 0, here and below. */
void fp_stop_input(fp_stream *stream, int error);
/* No more messages, and the output closes after the replies in progress, however slow the peer. */
void fp_wind_up(fp_stream *stream, int error);
/* Ends in this turn, in `state`. */
void fp_end(fp_stream *stream, int error, int state);

static inline bool fp_has_room(const fp_stream *stream) {
    return stream->out.state < FP_OUT_FLUSHING &&
           stream->out.queue.size + stream->out.staged <= stream->limits->write_high_water;
}

/* Nothing may be left waiting while the next item blocks. */
static inline bool fp_has_room_for_item(const fp_stream *stream) {
    return fp_has_room(stream) && !(stream->limits->callbacks_block && stream->out.queue.size);
}

/* Whether a whole message would be handled now. */
static inline bool fp_takes_messages(const fp_stream *stream) {
    return stream->in.state >= FP_IN_WAITING && stream->in.state <= FP_IN_LAST &&
           (!stream->in.paused || stream->in.stop) && !stream->out.series && !stream->is_held_up &&
           stream->out.in_flight < stream->limits->max_in_flight && fp_has_room(stream);
}

/* Whether nothing can be handled until more arrives. */
static inline bool fp_awaits_input(const fp_stream *stream) {
    return stream->in.state <= FP_IN_WAITING;
}

static inline bool fp_inside_message(const fp_stream *stream) {
    return stream->in.held.size || stream->in.mid_record;
}

static inline const fp_protocol *fp_enter_host(fp_stream *stream) {
    fp_workspace_enter(stream->turn->space);
    fp_workspace_mark_call(stream->turn->space);
    return stream->protocol;
}

static inline void fp_step_out(fp_stream *stream, fp_workspace *space) {
    if (space->step_out) {
        stream->caller = space;
        space->step_out(space);
    }
}

/* It reads nothing that tending writes. */
static inline bool fp_step_in(fp_stream *stream) {
    fp_workspace *space = stream->caller;
    if (space) {
        space->step_in(space);
        stream->caller = NULL;
    }
    return space != NULL;
}

#endif
