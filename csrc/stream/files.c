/* Files in the output.
 *
 * They wait in the mailbox, in order, and each keeps the output that came after it. A turn reads
 * the next piece only once the transport has taken the last. */
#include "stream/parts.h"

static fp_parcel *parcel_at(fp_link *link) { return FP_CONTAINER(link, fp_parcel, link); }

static void destroy(fp_parcel *parcel) {
    fp_file_close(parcel->file);
    fp_buffer_free(&parcel->behind);
    fp_free(parcel);
}

int fp_stream_send_file(fp_stream *stream, fp_file file, uint64_t offset, uint64_t size) {
    fp_parcel *parcel = fp_allocate_zeroed(sizeof *parcel);
    int error = parcel ? fp_file_duplicate(file, &parcel->file) : FP_NO_MEMORY;
    if (error) {
        fp_free(parcel);
        return error;
    }
    parcel->offset = offset;
    parcel->left = size;
    error = fp_post_parcel(stream, parcel);
    if (error)
        destroy(parcel);
    return error;
}

static int stage_piece(fp_stream *stream, fp_parcel *parcel, size_t *size) {
    fp_buffer *outbox = fp_open_outbox(stream);
    *size = parcel->left < FP_FILE_PIECE ? (size_t)parcel->left : FP_FILE_PIECE;
    if (!outbox || fp_buffer_reserve(outbox, *size))
        return FP_NO_MEMORY;
    fp_workspace_leave(stream->turn->space);
    int error = fp_file_read(parcel->file, parcel->offset, fp_buffer_end(outbox), *size, size);
    outbox->size += *size;
    stream->out.staged += *size;
    return error || *size ? error : FP_FILE_SHRANK;
}

/* Returns whether the file is done. What was behind it is then posted. */
static bool advance(fp_stream *stream, fp_parcel *parcel, size_t size) {
    fp_mailbox *box = &stream->mailbox;
    fp_extras *extras = stream->extras;
    fp_lock(&box->lock);
    parcel->offset += size;
    parcel->left -= size;
    extras->in_files -= size;
    box->backlog += size;
    box->exempt += size;
    if (!parcel->left) {
        FP_INVARIANT(!box->posted.size);
        fp_buffer_free(&box->posted);
        box->posted = parcel->behind;
        parcel->behind = (fp_buffer){0};
        extras->behind_files -= box->posted.size;
        fp_unlink(&parcel->link);
    }
    fp_unlock(&box->lock);
    return !parcel->left;
}

void fp_stage_files(fp_stream *stream) {
    while (fp_wants_file_piece(stream) && stream->out.staged < FP_FILE_PIECE) {
        fp_lock(&stream->mailbox.lock);
        fp_parcel *parcel = parcel_at(stream->extras->parcels.next);
        fp_unlock(&stream->mailbox.lock);
        size_t size = 0;
        int error = parcel->left ? stage_piece(stream, parcel, &size) : FP_OK;
        if (error) {
            fp_stream_break(stream, error);
        } else if (advance(stream, parcel, size)) {
            destroy(parcel);
            fp_obey_requests(stream, false);
        }
    }
    if (!stream->out.files)
        stream->extras->parked_replies = 0;
}

void fp_drop_files(fp_stream *stream) {
    fp_link dropped;
    fp_link_init(&dropped);
    fp_lock(&stream->mailbox.lock);
    if (stream->mailbox.extras)
        fp_list_splice(&dropped, &stream->mailbox.extras->parcels);
    fp_unlock(&stream->mailbox.lock);
    while (!fp_list_empty(&dropped))
        destroy(parcel_at(fp_list_pop(&dropped)));
}
