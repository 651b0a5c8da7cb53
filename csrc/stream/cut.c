/* Messages whose size the host gives: in advance, or from their first bytes. */
#include "stream/parts.h"

/* The host is shown no more than it needs, so that a copy for it costs little. */
static int measure(fp_stream *stream, const char *data, size_t size) {
    size_t most = stream->protocol->framing.max_size, length = 0;
    size = size < most ? size : most;
    for (size_t shown = FP_FIRST_LOOK;; shown *= 4) {
        shown = shown < size ? shown : size;
        int status = fp_enter_host(stream)->callbacks.measure(stream, data, shown, &length);
        if (status == FP_OK) {
            FP_INVARIANT(length);
            stream->in.scanned = length;
            return length > most ? FP_TOO_LARGE : FP_OK;
        }
        if (status != FP_AGAIN || shown == size)
            return status == FP_AGAIN && shown == most ? FP_TOO_LARGE : status;
    }
}

int fp_cut_sized(fp_stream *stream, const char *data, size_t size, fp_frame *frame) {
    int status = stream->in.exact || stream->in.scanned ? FP_OK : measure(stream, data, size);
    size_t length = fp_announced_size(stream);
    if (status || size < length)
        return status ? status : FP_AGAIN;
    stream->in.exact = false;
    stream->in.scanned = 0;
    *frame = (fp_frame){data, length, length};
    return FP_OK;
}
