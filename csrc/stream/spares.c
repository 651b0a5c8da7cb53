#include "stream/spares.h"

#define MIN_SIZE ((size_t)16 << 10)
#define MAX_BYTES ((size_t)2 << 20)

/* None is more than twice too large, so that unsent output holds about what it counts as. */
void fp_spares_take(fp_spares *spares, fp_buffer *buffer, size_t size) {
    if (!spares || size < MIN_SIZE)
        return;
    fp_lock(&spares->lock);
    for (size_t i = spares->count; i-- && !buffer->memory;) {
        size_t capacity = spares->buffers[i].capacity;
        if (size <= capacity && capacity / 2 <= size) {
            *buffer = spares->buffers[i];
            memmove(spares->buffers + i, spares->buffers + i + 1,
                    (--spares->count - i) * sizeof *buffer);
            spares->bytes -= capacity;
        }
    }
    fp_unlock(&spares->lock);
}

/* The oldest make room, so that sizes which are no longer sent do not stay. */
void fp_spares_give(fp_spares *spares, fp_buffer *buffer) {
    if (!spares || buffer->capacity < MIN_SIZE || buffer->capacity > MAX_BYTES / 2) {
        fp_buffer_free(buffer);
        return;
    }
    fp_lock(&spares->lock);
    while (spares->count == FP_MAX_SPARES || spares->bytes + buffer->capacity > MAX_BYTES) {
        spares->bytes -= spares->buffers[0].capacity;
        fp_buffer_free(spares->buffers);
        memmove(spares->buffers, spares->buffers + 1, --spares->count * sizeof *buffer);
    }
    spares->buffers[spares->count++] = (fp_buffer){buffer->memory, .capacity = buffer->capacity};
    spares->bytes += buffer->capacity;
    fp_unlock(&spares->lock);
    *buffer = (fp_buffer){0};
}

void fp_spares_free(fp_spares *spares) {
    while (spares->count)
        fp_buffer_free(&spares->buffers[--spares->count]);
    spares->bytes = 0;
}
