/* Its globals exist only in test builds. */
#include "os/fault.h"
#include "os/atomic.h"

#ifdef FP_FAULTS

/* `code` is stored last and loaded first, so a call that finds it finds the rest of its plan. */
static struct {
    fp_atomic code, calls, period, times, hits;
} plans[FP_FAULT_SITES];
static fp_atomic allocations; /* only a count: it orders nothing */

void fp_fault_arm(int site, int code, int skip, int period, int times) {
    fp_store(&plans[site].code, 0);
    fp_store(&plans[site].calls, -skip);
    fp_store(&plans[site].period, period);
    fp_store(&plans[site].times, times);
    fp_store(&plans[site].hits, 0);
    fp_store(&plans[site].code, code);
}

int fp_fault_hits(int site) { return fp_load(&plans[site].hits); }

int fp_fault_allocations(int change) { return fp_add(&allocations, change) + change; }

int fp_fault(int site) {
    int code = fp_load(&plans[site].code);
    if (!code)
        return 0;
    int call = fp_add(&plans[site].calls, 1);
    if (call < 0 || call % fp_load(&plans[site].period) || fp_add(&plans[site].times, -1) <= 0)
        return 0;
    fp_add(&plans[site].hits, 1);
    return code;
}

#endif
