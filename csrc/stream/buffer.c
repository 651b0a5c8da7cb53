#include "stream/buffer.h"

#include <stdint.h>

#include "os/memory.h"

#define SMALL ((size_t)512)
#define LARGE ((size_t)128 << 10)

static bool uses_pages(const fp_buffer *buffer, size_t capacity) {
    return buffer->paged && capacity >= LARGE;
}

static char *enlarge(fp_buffer *buffer, size_t capacity) {
    if (!uses_pages(buffer, capacity))
        return fp_resize(buffer->memory, capacity);
    if (uses_pages(buffer, buffer->capacity))
        return fp_resize_pages(buffer->memory, buffer->capacity, capacity);
    char *pages = fp_resize_pages(NULL, 0, capacity);
    if (pages && buffer->memory) {
        memcpy(pages, buffer->memory, buffer->size);
        fp_free(buffer->memory);
    }
    return pages;
}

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
    char *memory = enlarge(buffer, capacity);
    if (!memory)
        return FP_NO_MEMORY;
    buffer->memory = memory;
    buffer->capacity = capacity;
    return FP_OK;
}

void fp_buffer_free(fp_buffer *buffer) {
    if (uses_pages(buffer, buffer->capacity))
        fp_free_pages(buffer->memory, buffer->capacity);
    else
        fp_free(buffer->memory);
    *buffer = (fp_buffer){.paged = buffer->paged};
}

/* A copy, since shrinking in place would keep a large block's mapping, or pin a part of the heap.
 */
static void shrink(fp_buffer *buffer) {
    fp_buffer smaller = {.paged = buffer->paged};
    if (fp_buffer_append(&smaller, fp_buffer_data(buffer), buffer->size))
        return;
    fp_buffer_free(buffer);
    *buffer = smaller;
}

void fp_buffer_consume(fp_buffer *buffer, size_t size) {
    buffer->start += size;
    buffer->size -= size;
    if (!buffer->size)
        fp_buffer_free(buffer);
    else if (size && buffer->capacity > SMALL && buffer->size < buffer->capacity / 4)
        shrink(buffer);
}

void fp_buffer_reset(fp_buffer *buffer, size_t keep) {
    if (buffer->capacity > keep)
        fp_buffer_free(buffer);
    buffer->start = buffer->size = 0;
}
