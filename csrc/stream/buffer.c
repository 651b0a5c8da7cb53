#include "stream/buffer.h"

#include <stdint.h>

#include "os/memory.h"

int fp_buffer_grow(fp_buffer *buffer, size_t extra) {
    if (extra > SIZE_MAX / 4 - buffer->size)
        return FP_NO_MEMORY;
    size_t needed = buffer->size + extra;
    /* Slack of half the contents pays for each move, so appending stays linear. */
    size_t capacity = needed + buffer->size / 2;
    if (buffer->start) {
        memmove(buffer->memory, buffer->memory + buffer->start, buffer->size);
        buffer->start = 0;
    }
    if (capacity <= buffer->capacity)
        return FP_OK;
    char *memory = fp_resize(buffer->memory, capacity);
    if (!memory)
        return FP_NO_MEMORY;
    buffer->memory = memory;
    buffer->capacity = capacity;
    return FP_OK;
}

void fp_buffer_free(fp_buffer *buffer) {
    fp_free(buffer->memory);
    memset(buffer, 0, sizeof *buffer);
}

void fp_buffer_consume(fp_buffer *buffer, size_t size) {
    buffer->start += size;
    buffer->size -= size;
    if (!buffer->size)
        fp_buffer_free(buffer);
}

void fp_buffer_reset(fp_buffer *buffer, size_t keep) {
    if (buffer->capacity > keep)
        fp_buffer_free(buffer);
    buffer->start = buffer->size = 0;
}
