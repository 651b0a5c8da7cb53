/* Native handlers and range functions for fastpool. Nothing needs linking.
 * fastpool.get_include() returns the folder that holds this file. */
#ifndef FASTPOOL_H
#define FASTPOOL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FP_CALL_VERSION 1

/* Use it only during a call of the handler, on that thread. Fields are only ever appended, and
 * `version` rises when they are. */
typedef struct fp_call {
    uint32_t version;
    /* From fastpool.native(). All workers share it. */
    void *user_data;
    /* The handler's own, one per connection, NULL at first. */
    void *state;
    /* Copies and frames a reply. Returns 0, or -1 if it cannot be sent: the connection then ends.
     */
    int (*reply)(struct fp_call *call, const char *data, size_t size);
    /* Closes the connection after this call's replies. */
    void (*close)(struct fp_call *call);
} fp_call;

/* Runs without the GIL, and may block only in a server with `threads`. Returns the bytes consumed,
 * or a negative failure code.
 *
 * With a framing, `data` is one message. Without, it is the bytes not yet consumed: the handler is
 * called again with the rest until it returns 0, and that rest is kept, up to 16 MiB, until more
 * arrives. The last call, when the connection ends, has `data == NULL`. */
typedef ptrdiff_t (*fp_handler)(fp_call *call, const char *data, size_t size);

/* For parallel_for. Runs without the GIL. A negative return is a failure code. */
typedef int (*fp_range)(size_t start, size_t stop, void *user_data);

#ifdef __cplusplus
}
#endif

#endif
