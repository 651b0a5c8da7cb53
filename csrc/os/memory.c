#include "os/memory.h"

#include <stdlib.h>

#include "os/fault.h"

void *fp_allocate_zeroed(size_t size) {
    void *memory = FP_FAULT(FP_AT_ALLOCATE) ? NULL : calloc(1, size);
    FP_TRACK_ALLOCATIONS(memory != NULL);
    return memory;
}

void *fp_resize(void *memory, size_t size) {
    if (FP_FAULT(FP_AT_ALLOCATE))
        return NULL;
    if (memory)
        return realloc(memory, size);
    memory = malloc(size);
    FP_TRACK_ALLOCATIONS(memory != NULL);
    return memory;
}

void fp_free(void *memory) {
    FP_TRACK_ALLOCATIONS(-(memory != NULL));
    free(memory);
}
