/* Private to this folder: the parts of a turn. Each file calls only those listed above it. */
#ifndef FP_STREAM_PARTS_H
#define FP_STREAM_PARTS_H

#include "stream/state.h"

/* remote.c */
typedef struct {
    fp_buffer posted; /* the taker frees it */
    int abort_reason;
    bool paused, notified, close;
} fp_requests;

void fp_mailbox_init(fp_mailbox *mailbox);
/* With `seal`, later sends are refused. */
fp_requests fp_mailbox_take(fp_mailbox *mailbox, bool seal);
void fp_mailbox_set_backlog(fp_mailbox *mailbox, size_t backlog, size_t new_replies);
void fp_mailbox_close(fp_mailbox *mailbox, bool failed);
void fp_request_turn(fp_stream *stream);

/* quota.c */
void fp_update_share(fp_stream *stream, bool new_message);

/* deadline.c */
void fp_update_clock(fp_stream *stream, fp_time now);

/* output.c */
void fp_obey_requests(fp_stream *stream, bool seal);
/* Makes this turn's replies ready to offer. With `flush` the filter is asked even if there are
 * none. */
void fp_prepare_output(fp_stream *stream, bool flush, bool last);
/* Moves what is staged and unsent out of the workspace. */
void fp_keep_unsent(fp_stream *stream);
void fp_publish_backlog(fp_stream *stream);
/* Like fp_stream_lend, for a message that the workspace holds. */
bool fp_lend_message(fp_stream *stream, const char *data, size_t size);

static inline void fp_sync(fp_stream *stream) {
    if (fp_load(&stream->mailbox.requests))
        fp_obey_requests(stream, false);
}

/* series.c */
void fp_ration_series(fp_stream *stream, fp_time now);

/* native.c */
void fp_init_native(fp_stream *stream);
ptrdiff_t fp_call_native(fp_stream *stream, fp_workspace *space, const char *data, size_t size);

/* input.c */
void fp_open_input(fp_stream *stream);
/* Replaces what was fed with its plaintext, and returns the filter's flags. */
unsigned fp_decrypt_input(fp_stream *stream);
void fp_handle_input(fp_stream *stream, unsigned filter_flags);

/* stream.c */
bool fp_needs_callback(const fp_stream *stream);
/* The end of fp_stream_run: closes the output if that is due, and makes it ready to offer. */
void fp_end_replies(fp_stream *stream, bool flush);

#endif
