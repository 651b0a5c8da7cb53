#include "os/platform.h"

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

#ifdef FP_LINUX

#include <sys/mman.h>

void *fp_resize_pages(void *memory, size_t old_size, size_t size) {
    if (FP_FAULT(FP_AT_ALLOCATE))
        return NULL;
    void *pages =
        memory ? mremap(memory, old_size, size, MREMAP_MAYMOVE)
               : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    FP_TRACK_ALLOCATIONS(!memory);
    return pages;
}

void fp_free_pages(void *memory, size_t size) {
    FP_TRACK_ALLOCATIONS(-1);
    munmap(memory, size);
}

#else

void *fp_resize_pages(void *memory, size_t old_size, size_t size) {
    (void)old_size;
    return fp_resize(memory, size);
}

void fp_free_pages(void *memory, size_t size) {
    (void)size;
    fp_free(memory);
}

#endif
