/* A receive buffer. Views of it hold references, and its workspace writes to it only as sole
 * owner. It starts on a page boundary, where some processors copy half as fast again. */
#ifndef FP_STREAM_BLOCK_H
#define FP_STREAM_BLOCK_H

#include "os/atomic.h"
#include "os/memory.h"

#define FP_PAGE ((size_t)4096)

typedef struct {
    /* A view's release follows its last read. It pairs with the load that finds the block free to
     * write again, and with the last release. */
    fp_atomic references;
    char *data;
} fp_block;

static inline fp_block *fp_block_create(size_t size) {
    fp_block *block = fp_resize(NULL, sizeof *block + FP_PAGE + size);
    if (block) {
        char *after = (char *)(block + 1);
        fp_store(&block->references, 1);
        block->data = after + (FP_PAGE - (uintptr_t)after % FP_PAGE);
    }
    return block;
}

static inline void fp_block_retain(fp_block *block) { fp_add(&block->references, 1); }

static inline void fp_block_release(fp_block *block) {
    if (block && fp_add(&block->references, -1) == 1)
        fp_free(block);
}

#endif
