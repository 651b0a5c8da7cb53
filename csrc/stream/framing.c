#include "stream/framing.h"

#include <stdint.h>

static int found(fp_frame *frame, const char *data, size_t size, size_t consumed) {
    frame->data = data;
    frame->size = size;
    frame->consumed = consumed;
    return FP_OK;
}

/* The first offset from `at` where the delimiter begins, or where the data ends inside what may
 * become one. `size` if there is neither. */
static size_t find_delimiter(const fp_framing *framing, const char *data, size_t size, size_t at) {
    for (; at < size; at++) {
        const char *candidate = memchr(data + at, framing->delimiter[0], size - at);
        if (!candidate)
            break;
        at = (size_t)(candidate - data);
        if (!memcmp(candidate, framing->delimiter,
                    size - at < framing->width ? size - at : framing->width))
            return at;
    }
    return size;
}

static int cut_line(const fp_framing *framing, const char *data, size_t size, size_t *scanned,
                    fp_frame *frame) {
    const char *newline = memchr(data + *scanned, '\n', size - *scanned);
    size_t end = newline ? (size_t)(newline - data) : size;
    size_t length = end && data[end - 1] == '\r' ? end - 1 : end;
    if (length > framing->max_size)
        return FP_TOO_LARGE;
    *scanned = newline ? 0 : size;
    return newline ? found(frame, data, length, end + 1) : FP_AGAIN;
}

static int cut_delimited(const fp_framing *framing, const char *data, size_t size, size_t *scanned,
                         fp_frame *frame) {
    size_t length = find_delimiter(framing, data, size, *scanned);
    bool whole = size - length >= framing->width;
    if (length > framing->max_size)
        return FP_TOO_LARGE;
    *scanned = whole ? 0 : length;
    return whole ? found(frame, data, length, length + framing->width) : FP_AGAIN;
}

static size_t shift_of_prefix_byte(const fp_framing *framing, size_t index) {
    return 8 * (framing->little_endian ? index : framing->width - 1 - index);
}

static int cut_prefixed(const fp_framing *framing, const char *data, size_t size, fp_frame *frame) {
    uint64_t length = 0; /* a lower bound while the prefix is incomplete */
    for (size_t i = 0; i < framing->width && i < size; i++)
        length |= (uint64_t)(unsigned char)data[i] << shift_of_prefix_byte(framing, i);
    if (length > framing->max_size)
        return FP_TOO_LARGE;
    if (size < framing->width || size - framing->width < length)
        return FP_AGAIN;
    return found(frame, data + framing->width, (size_t)length, framing->width + (size_t)length);
}

int fp_framing_cut(const fp_framing *framing, const char *data, size_t size, size_t *scanned,
                   fp_frame *frame) {
    switch (framing->kind) {
    case FP_LINES:
        return cut_line(framing, data, size, scanned, frame);
    case FP_DELIMITED:
        return cut_delimited(framing, data, size, scanned, frame);
    case FP_PREFIXED:
        return cut_prefixed(framing, data, size, frame);
    case FP_FIXED:
    case FP_FIXED_BATCH:
        if (size < framing->width)
            return FP_AGAIN;
        size = framing->kind == FP_FIXED ? framing->width : size - size % framing->width;
        return found(frame, data, size, size);
    default:
        return found(frame, data, size, size);
    }
}

int fp_framing_wrap(const fp_framing *framing, const char *data, size_t size, fp_buffer *out) {
    size_t overhead = fp_framing_overhead(framing);
    if (framing->kind == FP_LINES && size && memchr(data, '\n', size))
        return FP_HOLDS_DELIMITER;
    if (framing->kind == FP_PREFIXED && overhead < 8 && (uint64_t)size >> 8 * overhead)
        return FP_EXCEEDS_PREFIX;
    if (fp_buffer_reserve(out, size + overhead))
        return FP_NO_MEMORY;

    if (framing->kind == FP_PREFIXED) {
        for (size_t i = 0; i < overhead; i++, out->size++)
            *fp_buffer_end(out) = (char)((uint64_t)size >> shift_of_prefix_byte(framing, i) & 0xff);
        fp_buffer_put(out, data, size);
        return FP_OK;
    }
    fp_buffer_put(out, data, size);
    fp_buffer_put(out, framing->delimiter, overhead);
    /* Searching the framed bytes also catches a message whose end runs into the delimiter. */
    size += overhead;
    if (framing->kind == FP_DELIMITED &&
        find_delimiter(framing, fp_buffer_end(out) - size, size, 0) != size - overhead) {
        out->size -= size;
        return FP_HOLDS_DELIMITER;
    }
    return FP_OK;
}
