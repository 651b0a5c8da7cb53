/* Checks of our own rules. Every test build makes them; a release build does not. */
#ifndef FP_INVARIANT_H
#define FP_INVARIANT_H

#if !defined(NDEBUG) || defined(FP_FAULTS)

#include <stdio.h>
#include <stdlib.h>

#define FP_INVARIANT(condition)                                                                    \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

#else

#define FP_INVARIANT(condition) ((void)sizeof(!(condition)))

#endif

#endif
