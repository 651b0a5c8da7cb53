/* Tasks by their time, earliest first. Starts as zeros. It is an array, because the links of the
 * loop's kind of heap would make every future larger. */
#ifndef FP_POOL_TASK_HEAP_H
#define FP_POOL_TASK_HEAP_H

#include "pool/task.h"

typedef struct {
    fp_task **tasks;
    size_t size, capacity;
    uint64_t pushes;
} fp_task_heap;

/* Returns false if there is no memory. */
bool fp_task_heap_push(fp_task_heap *heap, fp_task *task);
void fp_task_heap_remove(fp_task_heap *heap, fp_task *task);
void fp_task_heap_free(fp_task_heap *heap);

static inline fp_task *fp_task_heap_first(const fp_task_heap *heap) {
    return heap->size ? heap->tasks[0] : NULL;
}

#endif
