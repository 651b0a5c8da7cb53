/* Facts about the calling thread. */
#ifndef FP_OS_THREAD_H
#define FP_OS_THREAD_H

#include <stddef.h>
#include <stdint.h>

/* An address near the top of the stack, which grows downwards. */
uintptr_t fp_stack_position(void);
/* The lowest address of the stack. Where the system does not say, it allows 256 KiB from here. */
uintptr_t fp_stack_floor(void);

#endif
