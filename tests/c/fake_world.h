/* One scripted socket, a poller that reports on it truthfully, and a clock that moves when told.
 * It is linked in place of os/socket.c, with --wrap=fp_now. */
#ifndef FAKE_WORLD_H
#define FAKE_WORLD_H

#include "check.h"
#include "net/conn.h"

static struct {
    fp_time now;
    fp_buffer sent; /* by the peer, in all */
    size_t read;    /* how much of that the server has taken */
    fp_buffer wire; /* what the server has sent */
    size_t window;  /* how much more it may */
    bool half_closed, reset, shut, closed, closed_with_reset;
    fp_watch *watch;
} world;

fp_time __wrap_fp_now(void) { return world.now; }

int fp_socket_prepare(fp_socket socket) { return socket == FP_NO_SOCKET; }

void fp_socket_peer(fp_socket socket, fp_peer *peer) { memset(peer, 0, sizeof *peer); }

int fp_socket_error(fp_socket socket) { return world.reset ? 104 : FP_OK; }

size_t fp_socket_unread(fp_socket socket) { return world.sent.size - world.read; }

int fp_socket_undelivered(fp_socket socket) { return 0; }

void fp_socket_shutdown(fp_socket socket, bool reading_too) { world.shut = true; }

int fp_socket_receive(fp_socket socket, char *data, size_t size, size_t *done) {
    CHECK(!world.closed);
    *done = size < fp_socket_unread(socket) ? size : fp_socket_unread(socket);
    if (!*done)
        return world.reset ? 104 : world.half_closed ? FP_OK : FP_AGAIN;
    memcpy(data, world.sent.memory + world.read, *done);
    world.read += *done;
    return FP_OK;
}

int fp_socket_send(fp_socket socket, const char *data, size_t size, size_t *done) {
    CHECK(!world.closed && !world.shut && size);
    *done = world.reset ? 0 : size < world.window ? size : world.window;
    world.window -= *done;
    CHECK(!fp_buffer_append(&world.wire, data, *done));
    return world.reset ? 32 : *done ? FP_OK : FP_AGAIN;
}

void fp_socket_close(fp_socket socket, bool reset) {
    if (socket == FP_NO_SOCKET)
        return;
    CHECK(!world.closed && !world.watch);
    world.closed = true;
    world.closed_with_reset = reset;
}

static const fp_backend fake_backend;

static int fake_open(fp_poller **poller) {
    static fp_poller only = {&fake_backend};
    *poller = &only;
    return FP_OK;
}

static void fake_nothing(fp_poller *poller) {}

static int fake_update(fp_poller *poller, fp_watch *watch) {
    world.watch = watch;
    return FP_OK;
}

static void fake_remove(fp_poller *poller, fp_watch *watch) { world.watch = NULL; }

static int fake_wait(fp_poller *poller, fp_event *events, int milliseconds) {
    unsigned ready =
        (fp_socket_unread(0) || world.half_closed ? FP_READ : 0) | (world.window ? FP_WRITE : 0);
    unsigned hangup = world.reset || (world.half_closed && world.shut) ? FP_HANGUP : 0;
    events[0] = (fp_event){world.watch, world.watch ? (ready & world.watch->interest) | hangup : 0};
    return events[0].flags != 0;
}

static const fp_backend fake_backend = {"fake",      fake_open,   fake_nothing, fake_nothing,
                                        fake_update, fake_remove, fake_wait,    fake_nothing};

#endif
