#include "stream/workspace.h"

#include "invariant.h"

#define CACHE_LINE ((size_t)64)

int fp_workspace_open(fp_workspace *space, size_t block_size) {
    space->block_size = block_size;
    space->empty_until = -FP_NEVER;
    space->block = fp_block_create(block_size);
    return space->block ? FP_OK : FP_NO_MEMORY;
}

void fp_workspace_close(fp_workspace *space) {
    FP_INVARIANT(!space->pin_count);
    fp_workspace_reset(space, 0);
    fp_block_release(space->block);
    space->block = NULL;
}

char *fp_workspace_room(fp_workspace *space) {
    /* A handler kept a view of earlier input: that memory is no longer ours to write. */
    if (!space->block_used && fp_load(&space->block->references) > 1) {
        fp_block *fresh = fp_block_create(space->block_size);
        if (!fresh)
            return NULL;
        fp_block_release(space->block);
        space->block = fresh;
    }
    space->block_used = (space->block_used + CACHE_LINE - 1) & ~(CACHE_LINE - 1);
    return space->block->data + space->block_used;
}

void fp_workspace_reset(fp_workspace *space, size_t keep) {
    FP_INVARIANT(!space->turns);
    fp_buffer_reset(&space->stage, keep);
    fp_buffer_reset(&space->plaintext, keep);
    fp_buffer_reset(&space->replies, keep);
    fp_buffer_reset(&space->joined, keep);
    space->block_used = 0;
    space->spent = space->pin_count;
}

void fp_workspace_unpin(fp_workspace *space) {
    FP_INVARIANT(space->spent == space->pin_count);
    while (space->pin_count)
        space->host.unpin(space->pins[--space->pin_count]);
    space->spent = space->pinned_bytes = 0;
}
