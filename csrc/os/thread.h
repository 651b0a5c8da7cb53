/* The calling thread's stack and name. */
#ifndef FP_OS_THREAD_H
#define FP_OS_THREAD_H

#include <stddef.h>
#include <stdint.h>

/* An address near the top of the stack, which grows downwards. */
uintptr_t fp_stack_position(void);
/* The lowest address of the stack. Where the system does not say, it allows 256 KiB from here. */
uintptr_t fp_stack_floor(void);

/* The longest name that every system keeps, in bytes of UTF-8. */
#define FP_THREAD_NAME_SIZE 15
/* For debuggers and process lists. Where the system has no such names it does nothing. */
void fp_name_thread(const char *name);

#endif
