/* Memory that large sends were posted in, kept for the next ones. Given back to malloc, it would go
 * back to the system, and each page would fault again: a relay spent a third of its time on that.
 *
 * Any thread may use it. Its lock comes after a stream's. */
#ifndef FP_STREAM_SPARES_H
#define FP_STREAM_SPARES_H

#include "os/sync.h"

#include "stream/host.h"

#define FP_MAX_SPARES 32

/* Starts as zeros, with its lock initialized. */
struct fp_spares {
    fp_mutex lock;
    size_t count, bytes;
    fp_buffer buffers[FP_MAX_SPARES];
};

/* For these two, `spares` may be NULL. */

/* `buffer` owns nothing, and is about to be given `size` bytes. It may get memory for them. */
void fp_spares_take(fp_spares *spares, fp_buffer *buffer, size_t size);
/* In place of fp_buffer_free. */
void fp_spares_give(fp_spares *spares, fp_buffer *buffer);

/* No other thread may be using it. Safe to repeat. */
void fp_spares_free(fp_spares *spares);

#endif
