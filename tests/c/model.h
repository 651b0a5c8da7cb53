/* The framings as their description reads, with no care for speed. */
#ifndef MODEL_H
#define MODEL_H

#include <stdint.h>

#include "stream/framing.h"

static int model_delimited(const fp_framing *framing, const char *data, size_t size,
                           fp_frame *frame) {
    bool lines = framing->kind == FP_LINES;
    const char *delimiter = lines ? "\n" : framing->delimiter;
    size_t width = lines ? 1 : framing->width, end = 0, matched = 0;
    while (matched < width && end + matched < size) {
        if (data[end + matched] == delimiter[matched])
            matched++;
        else
            matched = 0, end++;
    }
    *frame = (fp_frame){data, lines && end && data[end - 1] == '\r' ? end - 1 : end, end + width};
    return frame->size > framing->max_size ? FP_TOO_LARGE : matched < width ? FP_AGAIN : FP_OK;
}

/* A measured message's second byte gives its size. 0 is for more bytes. */
static size_t model_measure(const char *data, size_t size) {
    return size < 2 ? 0 : 2 + (uint8_t)data[1] % 9u;
}

static int model_cut(const fp_framing *framing, const char *data, size_t size, fp_frame *frame) {
    size_t width = framing->width;
    uint64_t length = 0;
    if (framing->kind == FP_LINES || framing->kind == FP_DELIMITED)
        return model_delimited(framing, data, size, frame);
    if (framing->kind == FP_MEASURED) {
        length = model_measure(data, size);
        *frame = (fp_frame){data, length, length};
        return length > framing->max_size ? FP_TOO_LARGE
               : !length || size < length ? FP_AGAIN
                                          : FP_OK;
    }
    if (framing->kind != FP_PREFIXED) {
        length = framing->kind == FP_FIXED ? width : size / width * width;
        *frame = (fp_frame){data, length, length};
        return size < width ? FP_AGAIN : FP_OK;
    }
    for (size_t i = 0; i < width; i++) {
        size_t at = framing->little_endian ? width - 1 - i : i;
        length = length * 256 + (at < size ? (uint8_t)data[at] : 0);
    }
    if (length > framing->max_size)
        return FP_TOO_LARGE;
    if (size < width + length)
        return FP_AGAIN;
    *frame = (fp_frame){data + width, length, width + length};
    return FP_OK;
}

#endif
