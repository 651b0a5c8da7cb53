/* A bound on the input that many streams hold together, on any threads.
 *
 * At the bound a stream may still hold a small allowance, and finish a message that has arrived
 * whole. Beyond that, the one whose message is oldest reads on, so that one can always finish and
 * make room, and the others are held back.
 *
 * Its lock comes before a stream's. */
#ifndef FP_STREAM_QUOTA_H
#define FP_STREAM_QUOTA_H

#include "os/sync.h"

#include "stream/host.h"

struct fp_quota {
    size_t limit;
    fp_mutex lock;
    fp_atomic64 used;  /* may be read without the lock, which orders the rest */
    fp_link readers;   /* past their allowance, and wanting more; oldest message first */
    fp_link held_back; /* those of them that must be woken when they may read */
};

/* One stream's part in it. */
typedef struct {
    size_t counted;
    bool is_reader, is_held_back; /* as of its last turn */
    fp_link reader, held_back;    /* under the lock */
} fp_share;

void fp_quota_init(fp_quota *quota, size_t limit);

#endif
