#include "net/relief.h"

/* A worker goes on duty once this many of its connections have ended within this time. */
#define CHURN 16
#define CHURN_TIME (4 * FP_MILLISECOND)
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

static void go_off_duty(fp_relief *self) {
    self->on_duty_until = 0;
    fp_acceptor_rouse(self->acceptor);
}

static void look(fp_lookout *lookout, enum fp_mood mood) {
    fp_relief *self = FP_CONTAINER(lookout, fp_relief, lookout);
    fp_time now = self->worker->loop.now;
    if (sees_churn(self, now) &&
        (self->on_duty_until || fp_load64(&self->acceptor->rest_until) < now))
        self->on_duty_until = now + CHURN_TIME;
    if (!self->on_duty_until)
        return;
    if (mood == FP_SLEEPY || now > self->on_duty_until) {
        go_off_duty(self);
        return;
    }
    /* With nothing else to do, it can serve them sooner than another could wake. */
    int error = fp_acceptor_relieve(self->acceptor, mood == FP_IDLE ? self->worker : NULL, REST);
    if (error)
        go_off_duty(self);
}

void fp_relief_init(fp_relief *relief, fp_acceptor *acceptor, fp_worker *worker) {
    relief->lookout.look = look;
    relief->acceptor = acceptor;
    relief->worker = worker;
    worker->loop.lookout = &relief->lookout;
}
