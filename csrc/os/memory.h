/* Every allocation goes through here. Failure returns NULL. */
#ifndef FP_OS_MEMORY_H
#define FP_OS_MEMORY_H

#include <stddef.h>

void *fp_allocate_zeroed(size_t size);
/* Like realloc: NULL allocates, and a failure leaves `memory` as it was. */
void *fp_resize(void *memory, size_t size);
void fp_free(void *memory);

/* The same for pages that go back to the system when they are freed, where malloc might keep them.
 * `old_size` is 0 with NULL. */
void *fp_resize_pages(void *memory, size_t old_size, size_t size);
void fp_free_pages(void *memory, size_t size);

#endif
