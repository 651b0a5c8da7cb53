/* While connections come and go quickly, a worker that is awake anyway accepts them, and the
 * acceptor rests. Each would otherwise cost two wake-ups, which is more than the rest of its work.
 *
 * The rest is short, and only looking again prolongs it, so a worker that blocks delays nobody by
 * more.
 */
#ifndef FP_NET_RELIEF_H
#define FP_NET_RELIEF_H

#include "net/acceptor.h"

/* One for each worker, and for the thread that runs its loop alone. */
struct fp_relief {
    fp_lookout lookout;
    fp_acceptor *acceptor;
    fp_worker *worker;
    int64_t ended;      /* how many of its connections had, ... */
    fp_time counted_at; /* ... by then */
    fp_time on_duty_until, idle_at;
};

/* `relief` starts as zeros, and the worker has not begun to run. */
void fp_relief_init(fp_relief *relief, fp_acceptor *acceptor, fp_worker *worker);

#endif
