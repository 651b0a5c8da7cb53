/* A user's native functions, built against the public header alone. */
#include <stdlib.h>

#include "fastpool.h"

/* Takes one pair of bytes a call, and replies with it swapped and the count of pairs so far.
 * user_data counts the connections that have ended. */
ptrdiff_t swap_pairs(fp_call *call, const char *data, size_t size) {
    if (!data) {
        free(call->state);
        *(int *)call->user_data += call->reply(call, "late", 4) < 0;
        return 0;
    }
    if (size < 2 || data[0] == '?')
        return 0;
    if (data[0] == '!' || call->version < FP_CALL_VERSION)
        return -42;
    if (data[0] == '.')
        call->close(call);
    if (!call->state)
        call->state = calloc(1, 1);
    char reply[3] = {data[1] == 'N' ? '\n' : data[1], data[0],
                     (char)('0' + ++*(char *)call->state)};
    call->reply(call, reply, sizeof reply);
    return 2;
}

int squares(size_t start, size_t stop, void *user_data) {
    for (size_t i = start; i < stop; i++)
        ((int64_t *)user_data)[i] = (int64_t)(i * i);
    return 0;
}

int failing(size_t start, size_t stop, void *user_data) {
    (void)user_data;
    return start <= 500 && 500 < stop ? -7 : 0;
}
