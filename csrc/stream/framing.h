/* Cutting a byte stream into messages, and the reverse. It knows no sockets. */
#ifndef FP_STREAM_FRAMING_H
#define FP_STREAM_FRAMING_H

#include <stdbool.h>

#include "stream/buffer.h"

enum fp_framing_kind {
    FP_RAW,
    FP_LINES,
    FP_DELIMITED,
    FP_PREFIXED,
    FP_FIXED,
    FP_FIXED_BATCH,
    FP_MEASURED /* a stream cuts these itself, by asking its host */
};

typedef struct {
    int kind;
    size_t max_size;
    size_t width;          /* of the delimiter, the prefix or the record */
    const char *delimiter; /* borrowed; for FP_LINES, what replies end in */
    bool little_endian;
    void *measurer; /* borrowed; the host's, for FP_MEASURED */
} fp_framing;

typedef struct {
    const char *data;
    size_t size;
    size_t consumed; /* the size with its framing */
} fp_frame;

/* Finds the message that starts at `data`. Returns FP_OK, FP_AGAIN or FP_TOO_LARGE.
 * `*scanned` starts at 0 and remembers how far a search got, so that a message that trickles in is
 * searched once. `size` is not 0. */
int fp_framing_cut(const fp_framing *framing, const char *data, size_t size, size_t *scanned,
                   fp_frame *frame);

/* Appends a framed message, or nothing and returns why. */
int fp_framing_wrap(const fp_framing *framing, const char *data, size_t size, fp_buffer *out);

/* How many bytes wrapping adds. */
static inline size_t fp_framing_overhead(const fp_framing *framing) {
    return framing->kind == FP_LINES || framing->kind == FP_DELIMITED ||
                   framing->kind == FP_PREFIXED
               ? framing->width
               : 0;
}

#endif
