/* Injected failures, in builds that define FP_FAULTS. Elsewhere FP_FAULT is a constant 0. */
#ifndef FP_OS_FAULT_H
#define FP_OS_FAULT_H

enum fp_fault_site {
    FP_AT_ALLOCATE,
    FP_AT_RECEIVE,
    FP_AT_SEND,
    FP_AT_ACCEPT,
    FP_AT_POLL,
    FP_AT_WATCH,
    FP_AT_RING,
    FP_FAULT_SITES
};

/* In place of an errno value: the call moves one byte only. */
#define FP_FAULT_SHORT (-1)

#ifdef FP_FAULTS

#define FP_FAULT_API __attribute__((visibility("default")))

/* After `skip` more calls at `site`, every `period`th one fails with `code`, `times` in all. */
FP_FAULT_API void fp_fault_arm(int site, int code, int skip, int period, int times);
/* How many failures have been injected at `site` since it was armed. */
FP_FAULT_API int fp_fault_hits(int site);
/* Adjusts and returns the number of live allocations. */
FP_FAULT_API int fp_fault_allocations(int change);
int fp_fault(int site);

#define FP_FAULT(site) fp_fault(site)
#define FP_TRACK_ALLOCATIONS(change) fp_fault_allocations(change)

#else

#define FP_FAULT(site) 0
#define FP_TRACK_ALLOCATIONS(change) ((void)0)

#endif

#endif
