/* A stream's transport: one socket on a loop. All of a connection's socket calls are here. */
#ifndef FP_NET_CONN_H
#define FP_NET_CONN_H

#include "loop/loop.h"
#include "os/ring.h"
#include "stream/stream.h"

/* Written by one thread, and read by any. `sends` is odd from a send until it is counted,
 * and its release pairs with the load in fp_worker_add_traffic. */
typedef struct {
    fp_atomic64 bytes_received, bytes_sent, sends;
} fp_traffic;

/* How a loop's connections send together. */
typedef struct {
    fp_ring *ring; /* or NULL */
    size_t fewest; /* sends for which it pays */
} fp_outlet;

typedef struct {
    fp_stream stream;
    fp_handle handle;
    fp_timer timer; /* never later than the stream's deadline, and often earlier */
    fp_loop *loop;
    fp_link member; /* its owner's */
    fp_peer peer;
    uint32_t peeked; /* how much had arrived when it last looked for the end of a message */
    bool retrying;   /* a send found the kernel out of buffers, so only the timer brings the next */
    bool due;        /* the stream's deadline had come when this turn began */
    bool outgoing;   /* the server made it */
    bool hung_up;    /* the poller would report that for ever, so it is not asked */
    uint8_t stop_stage; /* its owner's */

    /* For a team. While it is away, the loop's thread leaves the stream and `retrying` alone. The
     * store of 0 hands them back, and pairs with that thread's loads. */
    fp_atomic away; /* one more than the index of the thread that has its turn, or FP_WAITING */
    fp_link waiting;
} fp_conn;

/* Any thread. `run` is called when it needs a turn; post the handle for the first. */
fp_conn *fp_conn_create(fp_loop *loop, fp_socket socket, const fp_peer *peer,
                        void (*run)(fp_handle *), const fp_protocol *protocol,
                        const fp_limits *limits);

/* The steps before and after fp_stream_run: one read of up to `size` bytes, and one send. */
void fp_conn_receive(fp_conn *conn, size_t size, fp_traffic *traffic);
void fp_conn_send(fp_conn *conn, fp_traffic *traffic);
/* The second, for up to FP_RING_SIZE connections. */
void fp_conn_send_all(fp_conn *const *conns, size_t count, const fp_outlet *outlet,
                      fp_traffic *traffic);
/* In place of receiving. It also looks whether an outgoing socket has connected. */
void fp_conn_check_hangup(fp_conn *conn);
/* Ends the stream's turn, and arranges the next. Returns true if the stream has ended: it has then
 * left the loop, and its socket is the caller's to close. */
bool fp_conn_end_turn(fp_conn *conn, fp_time now);

/* These two are for a thread that has the turn and not the loop. The second sends, and ends the
 * turn. It returns false if the loop has more to do than to go on reading, and to bring a turn at
 * `timer_due`. */
void fp_conn_receive_away(fp_conn *conn, size_t size, fp_traffic *traffic);
bool fp_conn_end_turn_away(fp_conn *conn, fp_time timer_due, fp_traffic *traffic);

#endif
