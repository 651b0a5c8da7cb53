/* Locks and parking. */
#ifndef FP_OS_SYNC_H
#define FP_OS_SYNC_H

#include "os/platform.h"

#include "os/atomic.h"
#include "os/clock.h"

#ifdef FP_POSIX
#include <pthread.h>
#endif

#if defined(FP_WINDOWS)
typedef struct {
    void *srw;
} fp_mutex;
#elif defined(FP_WORD_LOCK)
typedef struct {
    fp_atomic word;
} fp_mutex;
#else
typedef pthread_mutex_t fp_mutex;
#endif

/* Not recursive. It owns no resource, so it is never destroyed, and a forked child may
 * initialize it again. */
void fp_mutex_init(fp_mutex *mutex);
void fp_lock(fp_mutex *mutex);
void fp_unlock(fp_mutex *mutex);

/* An event with one waiter. It must outlive the call to fp_unpark. */
typedef struct {
    /* The exchange in fp_unpark pairs with the load in fp_unparked, so the waiter sees what the
     * waker wrote before. Both sides change this one word, so one of them always sees the other. */
    fp_atomic state;
#if defined(FP_POSIX) && !defined(FP_LINUX)
    pthread_mutex_t mutex;
    pthread_cond_t changed;
#elif defined(FP_WINDOWS)
    void *timer, *event; /* once it is precise */
    fp_atomic on_event;  /* the waiter is using those two */
#endif
} fp_parker;

enum { FP_PARKER_EMPTY, FP_PARKER_ASLEEP, FP_PARKER_SET };

void fp_parker_init(fp_parker *parker);
void fp_parker_destroy(fp_parker *parker);
/* Makes deadlines good to a fraction of a millisecond, and returns false if the system cannot. For
 * the waiter, between waits. */
bool fp_parker_make_precise(fp_parker *parker);
/* Returns false if the deadline came first. */
bool fp_park(fp_parker *parker, fp_time deadline);
void fp_unpark(fp_parker *parker);

/* For the waiter, once no call of fp_unpark can be in progress. The next waker learns of the
 * waiter through a lock, which orders this store before its exchange. */
static inline void fp_parker_reset(fp_parker *parker) {
    fp_publish(&parker->state, FP_PARKER_EMPTY);
}

static inline bool fp_unparked(fp_parker *parker) {
    return fp_load(&parker->state) == FP_PARKER_SET;
}

/* Offers this CPU to another runnable thread. */
void fp_yield(void);
void fp_sleep(fp_time duration);

#endif
