/* The parker's protocol, over the including file's sleep_on() and rouse(). */

bool fp_park(fp_parker *parker, fp_time deadline) {
    int32_t expected = FP_PARKER_EMPTY;
    atomic_compare_exchange_strong(&parker->state, &expected, FP_PARKER_ASLEEP);
    while (!fp_unparked(parker)) {
        fp_time limit =
            deadline < FP_NEVER ? fp_earlier(deadline - fp_now(), 3600 * FP_SECOND) : FP_NEVER;
        if (limit <= 0)
            return false;
        sleep_on(parker, limit);
    }
    return true;
}

void fp_unpark(fp_parker *parker) {
    if (fp_exchange(&parker->state, FP_PARKER_SET) == FP_PARKER_ASLEEP)
        rouse(parker);
}
