#include "pool/task_heap.h"

#include "os/memory.h"

#define MIN_CAPACITY 16

static bool precedes(const fp_task *a, const fp_task *b) {
    return a->time != b->time ? a->time < b->time : a->at.heap.order < b->at.heap.order;
}

static void put(fp_task_heap *heap, size_t index, fp_task *task) {
    heap->tasks[index] = task;
    task->at.heap.index = index;
}

/* Fills the hole at `index` with `task`, moving it up or down to where it belongs. */
static void sift(fp_task_heap *heap, size_t index, fp_task *task) {
    for (; index && precedes(task, heap->tasks[(index - 1) / 2]); index = (index - 1) / 2)
        put(heap, index, heap->tasks[(index - 1) / 2]);
    for (size_t child; (child = 2 * index + 1) < heap->size; index = child) {
        if (child + 1 < heap->size && precedes(heap->tasks[child + 1], heap->tasks[child]))
            child++;
        if (!precedes(heap->tasks[child], task))
            break;
        put(heap, index, heap->tasks[child]);
    }
    put(heap, index, task);
}

static bool resize(fp_task_heap *heap, size_t capacity) {
    fp_task **tasks = fp_resize(heap->tasks, capacity * sizeof *tasks);
    if (tasks) {
        heap->tasks = tasks;
        heap->capacity = capacity;
    }
    return tasks != NULL;
}

bool fp_task_heap_push(fp_task_heap *heap, fp_task *task) {
    if (heap->size == heap->capacity && !resize(heap, heap->size ? 2 * heap->size : MIN_CAPACITY))
        return false;
    task->at.heap.order = heap->pushes++;
    sift(heap, heap->size++, task);
    return true;
}

void fp_task_heap_remove(fp_task_heap *heap, fp_task *task) {
    fp_task *last = heap->tasks[--heap->size];
    if (last != task)
        sift(heap, task->at.heap.index, last);
    if (heap->capacity > MIN_CAPACITY && heap->size < heap->capacity / 4)
        resize(heap, heap->capacity / 2);
}

void fp_task_heap_free(fp_task_heap *heap) { fp_free(heap->tasks); }
