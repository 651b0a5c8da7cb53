/* What the passing of time does to a stream. Each deadline has a name, a rule that says when it is
 * due, and an effect. */
#include "stream/parts.h"

/* A closing server waits this long for more of a message that has begun. */
#define OVERTIME (250 * FP_MILLISECOND)
/* Lingering ends when the peer has all our bytes and has been quiet this long, ... */
#define QUIET_TIME (50 * FP_MILLISECOND)
/* ... or this long, where the system cannot say what the peer has, ... */
#define BLIND_QUIET_TIME (500 * FP_MILLISECOND)
/* ... or after this long, if the peer will not stop sending. */
#define MAX_LINGER (2 * FP_SECOND)
#define PROBE_INTERVAL (10 * FP_MILLISECOND)

/* Of several that are due, the first here gives the cause. */
enum deadline { HANDSHAKE, LINGER, LAST_MESSAGE, CLOSE, IDLE, PROBE, DEADLINES };

static bool is_lingering(const fp_stream *stream) { return stream->out.state == FP_OUT_LINGERING; }

/* Whether there is output that the peer has yet to take. Our FIN counts as one byte. */
static bool peer_is_behind(const fp_stream *stream) {
    return stream->out.queue.size || (is_lingering(stream) && stream->clock.undelivered > 1);
}

/* A pending reply suspends the idle and close timeouts, since the peer is waiting for us. */
static bool is_suspended(const fp_stream *stream) {
    return stream->out.in_flight && !stream->out.series;
}

static fp_time linger_end(const fp_stream *stream) {
    fp_time active = stream->clock.active_at, discarded = stream->clock.discarded_at;
    fp_time quiet = stream->clock.undelivered < 0 ? BLIND_QUIET_TIME : QUIET_TIME;
    return fp_earlier((active > discarded ? active : discarded) + quiet, active + MAX_LINGER);
}

/* Fills `due`, where FP_NEVER or more means that a deadline does not apply. */
static inline void list_deadlines(const fp_stream *stream, fp_time due[DEADLINES]) {
    const fp_limits *limits = stream->limits;
    fp_time active = stream->clock.active_at;
    bool behind = peer_is_behind(stream), suspended = is_suspended(stream);
    bool handshaking = stream->in.state == FP_IN_HANDSHAKE;
    bool delivered = is_lingering(stream) && !behind;

    due[HANDSHAKE] = handshaking
                         ? active + fp_earlier(limits->handshake_timeout, limits->idle_timeout)
                         : FP_NEVER;
    due[LINGER] = delivered ? linger_end(stream) : FP_NEVER;
    due[LAST_MESSAGE] = stream->in.stop == FP_STOP_OVERTIME && fp_awaits_input(stream) && !suspended
                            ? active + OVERTIME
                            : FP_NEVER;
    due[CLOSE] = stream->clock.closing && behind && !suspended
                     ? active + fp_earlier(limits->close_timeout, limits->idle_timeout)
                     : FP_NEVER;
    due[IDLE] = delivered || suspended ? FP_NEVER : active + limits->idle_timeout;
    due[PROBE] = stream->clock.probe_at;
}

fp_time fp_stream_deadline(const fp_stream *stream) {
    fp_time due[DEADLINES], first = FP_NEVER;
    list_deadlines(stream, due);
    for (int name = 0; name < DEADLINES; name++)
        first = fp_earlier(first, due[name]);
    return first;
}

/* A slow reader can empty the kernel's buffer for a long time before the socket is writable, and
 * no event says when it has had the last byte. So we ask. */
static void plan_probe(fp_stream *stream, fp_time now) {
    if (!peer_is_behind(stream) || !(stream->clock.closing || is_lingering(stream)))
        stream->clock.probe_at = FP_NEVER;
    else if (stream->clock.probe_at == FP_NEVER)
        stream->clock.probe_at = now + PROBE_INTERVAL;
}

void fp_update_clock(fp_stream *stream, fp_time now) {
    if (stream->clock.progress)
        stream->clock.active_at = now;
    if (stream->clock.discarded_at == FP_NEVER)
        stream->clock.discarded_at = now;
    stream->clock.progress = false;
    plan_probe(stream, now);
}

static void time_out(fp_stream *stream, int error) {
    bool whole = !stream->out.queue.size && !stream->out.series && error != FP_STALLED;
    fp_end(stream, error, whole ? FP_OUT_ENDED : FP_OUT_RESET);
}

void fp_stream_expire(fp_stream *stream, fp_time now, int undelivered) {
    fp_time due[DEADLINES];
    int name = 0;
    if (undelivered > 1 && undelivered != stream->clock.undelivered && stream->in.opened &&
        stream->clock.active_at < now)
        stream->clock.active_at = now; /* the peer is reading */
    stream->clock.undelivered = undelivered;
    if (stream->clock.probe_at <= now)
        stream->clock.probe_at = FP_NEVER;
    plan_probe(stream, now);

    list_deadlines(stream, due);
    while (name < DEADLINES && due[name] > now)
        name++;
    switch (name) {
    case HANDSHAKE:
        time_out(stream, FP_HANDSHAKE_TIMEOUT);
        break;
    case LINGER:
        fp_end(stream, FP_OK, FP_OUT_ENDED);
        break;
    case LAST_MESSAGE:
        fp_stream_finish(stream, fp_inside_message(stream) ? FP_INCOMPLETE : FP_OK);
        break;
    case CLOSE:
        time_out(stream, FP_STALLED);
        break;
    case IDLE:
        time_out(stream, FP_IDLE_TIMEOUT);
        break;
    }
}
