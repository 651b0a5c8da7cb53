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

fp_time fp_coarse_now(void) { return (fp_time)GetTickCount64() * FP_MILLISECOND; }

void fp_yield(void) { SwitchToThread(); }

void fp_sleep(fp_time duration) { Sleep((DWORD)fp_milliseconds_until(duration, 0)); }

void fp_mutex_init(fp_mutex *mutex) { InitializeSRWLock((PSRWLOCK)mutex); }

void fp_lock(fp_mutex *mutex) { AcquireSRWLockExclusive((PSRWLOCK)mutex); }

void fp_unlock(fp_mutex *mutex) { ReleaseSRWLockExclusive((PSRWLOCK)mutex); }

#ifndef CREATE_WAITABLE_TIMER_HIGH_RESOLUTION
#define CREATE_WAITABLE_TIMER_HIGH_RESOLUTION 2
#endif

void fp_parker_init(fp_parker *parker) {
    parker->timer = parker->event = NULL;
    fp_publish(&parker->on_event, false);
    fp_publish(&parker->state, FP_PARKER_EMPTY);
}

void fp_parker_destroy(fp_parker *parker) {
    if (parker->timer)
        CloseHandle(parker->timer);
    if (parker->event)
        CloseHandle(parker->event);
}

/* Every other timed wait ends on the system's tick, which is 15.6 ms. This kind of timer is from
 * Windows 10, version 1803. */
bool fp_parker_make_precise(fp_parker *parker) {
    if (!parker->timer)
        parker->timer = CreateWaitableTimerExW(NULL, NULL, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION,
                                               TIMER_MODIFY_STATE | SYNCHRONIZE);
    if (parker->timer && !parker->event)
        parker->event = CreateEventW(NULL, FALSE, FALSE, NULL);
    return parker->event != NULL;
}

#define TWO_SYSTEM_TICKS (32 * FP_MILLISECOND)

/* Returns false if the timer could not be set. */
static bool sleep_precisely(fp_parker *parker, fp_time limit) {
    HANDLE handles[] = {parker->event, parker->timer};
    LARGE_INTEGER due = {.QuadPart = -(limit / 100 + 1)};
    if (!SetWaitableTimer(parker->timer, &due, 0, NULL, NULL, FALSE))
        return false;
    /* The waker sets the state and then looks at this, so one side always sees the other. The event
     * may still be set from a wake that came too late, and the caller then comes again. */
    fp_store(&parker->on_event, true);
    if (!fp_unparked(parker))
        WaitForMultipleObjects(2, handles, FALSE, INFINITE);
    fp_store(&parker->on_event, false);
    return true;
}

/* Waiting on an address is cheaper, so the timer is kept for the last stretch. */
static void sleep_on(fp_parker *parker, fp_time limit) {
    if (parker->event && limit < FP_NEVER) {
        if (limit > 2 * TWO_SYSTEM_TICKS)
            limit -= TWO_SYSTEM_TICKS;
        else if (sleep_precisely(parker, limit))
            return;
    }
    int32_t asleep = FP_PARKER_ASLEEP;
    /* No limit is -1, which is INFINITE. */
    WaitOnAddress((void *)&parker->state, &asleep, sizeof asleep,
                  (DWORD)fp_milliseconds_until(limit, 0));
}

static void rouse(fp_parker *parker) {
    if (fp_load(&parker->on_event))
        SetEvent(parker->event);
    else
        WakeByAddressSingle((void *)&parker->state);
}

#include "os/park.h"

#endif
