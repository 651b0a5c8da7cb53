#include "net/relief.h"

/* A worker goes on duty once this many of its connections have ended within this time. */
#define CHURN 16
#define CHURN_TIME (4 * FP_MILLISECOND)
#define DUTY_TIME (2 * CHURN_TIME)
/* How long it stays awake with nothing to do, and how long it must be busy to pass work on. */
#define VIGIL (500 * FP_MICROSECOND)
#define REST FP_MILLISECOND

static bool sees_churn(fp_relief *self, fp_time now) {
    int64_t ended = fp_load64(&self->worker->ended);
    if (ended - self->ended < CHURN)
        return false;
    bool is_quick = now - self->counted_at < CHURN_TIME;
    self->ended = ended;
    self->counted_at = now;
    return is_quick;
}

/* One is enough, and spinning is no use on a machine that is full. */
static bool may_go_on_duty(fp_relief *self, fp_time now) {
    return (self->on_duty_until || fp_load64(&self->acceptor->rest_until) < now) &&
           self->worker->loop.spin.not_before < now;
}

/* A worker with time to spare can serve a newcomer sooner than another could wake. */
static bool keep_watch(fp_relief *self, enum fp_mood mood, fp_time now) {
    if (mood == FP_SLEEPY)
        return fp_now() < now + VIGIL;
    if (mood == FP_IDLE)
        self->idle_at = now;
    fp_worker *eager = now - self->idle_at < VIGIL ? self->worker : NULL;
    return !fp_acceptor_relieve(self->acceptor, eager, REST);
}

static bool look(fp_lookout *lookout, enum fp_mood mood) {
    fp_relief *self = FP_CONTAINER(lookout, fp_relief, lookout);
    fp_time now = self->worker->loop.now;
    if (sees_churn(self, now) && may_go_on_duty(self, now))
        self->on_duty_until = now + DUTY_TIME;
    if (self->on_duty_until && (now > self->on_duty_until || !keep_watch(self, mood, now))) {
        self->on_duty_until = 0;
        fp_acceptor_rouse(self->acceptor);
    }
    return self->on_duty_until != 0;
}

void fp_relief_init(fp_relief *relief, fp_acceptor *acceptor, fp_worker *worker) {
    relief->lookout.look = look;
    relief->acceptor = acceptor;
    relief->worker = worker;
    worker->loop.lookout = &relief->lookout;
}
