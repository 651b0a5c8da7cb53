/* Non-blocking stream sockets. Calls return a code from error.h, and never EINTR. */
#ifndef FP_OS_SOCKET_H
#define FP_OS_SOCKET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "error.h"
#include "os/clock.h"

/* Holds a descriptor or a SOCKET. It is not a small index. */
typedef intptr_t fp_socket;
#define FP_NO_SOCKET ((fp_socket) - 1)

enum { FP_READ = 1, FP_WRITE = 2, FP_HANGUP = 4 };

typedef struct {
    uint8_t version; /* 4, 6, or 0 for a socket without an IP address */
    uint16_t port;
    uint32_t flow, scope;
    uint8_t address[16];
} fp_peer;

typedef struct {
    char *data;
    size_t size;
} fp_span;

typedef struct {
    fp_socket socket;
    const char *data;
    size_t size;
    bool is_last; /* if all of it goes, fp_socket_shutdown follows, and may share its packet */
    size_t done;
    int error;
} fp_send;

/* Makes a connected socket non-blocking, and turns off Nagle's algorithm and SIGPIPE. */
int fp_socket_prepare(fp_socket socket);
/* Has TCP probe a peer that was silent for this long. Other sockets ignore it. */
void fp_socket_keep_alive(fp_socket socket, fp_time silence);
/* The result is prepared and not inheritable. It takes fewer calls if the listener `is_primed`: it
 * was itself prepared, and has been found empty since. */
int fp_socket_accept(fp_socket listener, bool is_primed, fp_socket *accepted, fp_peer *peer);
/* Whether that failure of an accept may belong to the one client, and not to the listener. */
bool fp_client_gave_up(int error);
void fp_socket_peer(fp_socket socket, fp_peer *peer);
/* Success with `*done` at 0 is the end of the stream. */
int fp_socket_receive(fp_socket socket, char *data, size_t size, size_t *done);
/* Likewise, but it leaves the bytes where they are. */
int fp_socket_peek(fp_socket socket, char *data, size_t size, size_t *done);
/* recvmsg() without ancillary data, for any kind of socket. */
int fp_socket_scatter(fp_socket socket, const fp_span *spans, size_t count, size_t *done,
                      bool *truncated, fp_peer *from);
/* After FP_NO_BUFFERS, pause and try again. */
int fp_socket_send(fp_socket socket, const char *data, size_t size, size_t *done);
/* The same, with the arguments and the results in one place. */
void fp_socket_make_send(fp_send *send);
/* Blocks for FP_READ or FP_WRITE. FP_AGAIN means the deadline or a signal came first. */
int fp_socket_wait(fp_socket socket, unsigned interest, fp_time deadline);
/* Takes the pending error, if any. */
int fp_socket_error(fp_socket socket);
/* Bytes that a receive would find. */
size_t fp_socket_unread(fp_socket socket);
/* Bytes that the kernel has taken and the peer has not, or -1 where the system cannot tell. */
int fp_socket_undelivered(fp_socket socket);
void fp_socket_shutdown(fp_socket socket, bool reading_too);
/* Resets a TCP connection even if another process has the socket too, where the system can. */
void fp_socket_disconnect(fp_socket socket);
/* With `reset` the peer sees an error, not an orderly end. Accepts FP_NO_SOCKET. */
void fp_socket_close(fp_socket socket, bool reset);
/* Two connected, prepared sockets. */
int fp_socket_pair(fp_socket pair[2]);
/* Leaves both as FP_NO_SOCKET, which they may be already. */
void fp_socket_close_pair(fp_socket pair[2]);

#endif
