/* Clock, locks and parking on Windows. */
#include "os/sync.h"

#ifdef FP_WINDOWS

#include <windows.h>

_Static_assert(sizeof(fp_mutex) == sizeof(SRWLOCK), "fp_mutex stands in for SRWLOCK");

fp_time fp_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceFrequency(&rate);
    QueryPerformanceCounter(&ticks);
    return ticks.QuadPart / rate.QuadPart * FP_SECOND +
           ticks.QuadPart % rate.QuadPart * FP_SECOND / rate.QuadPart;
}

void fp_yield(void) { SwitchToThread(); }

void fp_sleep(fp_time duration) { Sleep((DWORD)fp_milliseconds_until(duration, 0)); }

void fp_mutex_init(fp_mutex *mutex) { InitializeSRWLock((PSRWLOCK)mutex); }

void fp_lock(fp_mutex *mutex) { AcquireSRWLockExclusive((PSRWLOCK)mutex); }

void fp_unlock(fp_mutex *mutex) { ReleaseSRWLockExclusive((PSRWLOCK)mutex); }

void fp_parker_init(fp_parker *parker) { fp_publish(&parker->state, FP_PARKER_EMPTY); }

void fp_parker_destroy(fp_parker *parker) { (void)parker; }

static void sleep_on(fp_parker *parker, fp_time limit) {
    int32_t asleep = FP_PARKER_ASLEEP;
    /* No limit is -1, which is INFINITE. */
    WaitOnAddress((void *)&parker->state, &asleep, sizeof asleep,
                  (DWORD)fp_milliseconds_until(limit, 0));
}

static void rouse(fp_parker *parker) { WakeByAddressSingle((void *)&parker->state); }

#include "os/park.h"

#endif
