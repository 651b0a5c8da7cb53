/* Replies that take time: those that are pending, and series of items. */
#include "stream/parts.h"

/* A series may give empty items for as long as it has nothing to say. So that this cannot keep a
 * thread busy, the series of one workspace together get 50,000 a second, after a first 250,000. */
#define EMPTY_ITEM_TIME (20 * FP_MICROSECOND)
#define EMPTY_CREDIT (5 * FP_SECOND)
/* Rests end on multiples of one of these, so that one wake-up serves many. */
#define SHORT_STEP (10 * FP_MILLISECOND)
#define LONG_STEP (100 * FP_MILLISECOND)
/* How many in a row end a turn, once they are rationed. */
#define EMPTY_RUN 16

void fp_stream_defer(fp_stream *stream, fp_pending *pending) {
    pending->since = FP_NEVER; /* until the turn ends, and says the time */
    fp_list_append(&stream->out.pending, &pending->link);
    stream->out.in_flight++;
}

void fp_pending_arrived(fp_pending *pending) { fp_unlink(&pending->link); }

void fp_stream_resolve(fp_stream *stream, fp_pending *pending) {
    FP_INVARIANT(stream->out.in_flight);
    fp_pending_arrived(pending);
    stream->out.in_flight--;
}

bool fp_stream_takes_replies(const fp_stream *stream) {
    return stream->out.state < FP_OUT_FLUSHING && !stream->out.series;
}

void fp_stream_begin_series(fp_stream *stream) { stream->out.series = true; }

void fp_stream_end_series(fp_stream *stream) {
    stream->out.series = false;
    stream->clock.rest_until = FP_NEVER;
}

bool fp_stream_wants_item(fp_stream *stream) {
    fp_stream_turn *turn = stream->turn;
    if (!stream->out.series)
        return false;
    fp_sync(stream);
    turn->empty_run = stream->out.staged == turn->staged_before ? turn->empty_run + 1 : 0;
    if (stream->limits->callbacks_block)
        fp_stream_push(stream);
    turn->staged_before = stream->out.staged;
    if (!fp_has_room_for_item(stream) || turn->items == FP_TURN_LIMIT ||
        (turn->space->rationed && turn->empty_run > EMPTY_RUN))
        return false;
    turn->items++;
    return true;
}

void fp_ration_series(fp_stream *stream, fp_time now) {
    fp_workspace *space = stream->turn->space;
    if (!stream->out.series || !stream->turn->items)
        return;
    stream->clock.rest_until = FP_NEVER;
    if (stream->turn->has_output)
        return;
    space->empty_until =
        fp_later(space->empty_until, now - EMPTY_CREDIT) + stream->turn->items * EMPTY_ITEM_TIME;
    space->rationed = space->empty_until > now;
    fp_time step = space->empty_until - now < LONG_STEP ? SHORT_STEP : LONG_STEP;
    if (space->rationed)
        stream->clock.rest_until = (space->empty_until / step + 1) * step;
}
