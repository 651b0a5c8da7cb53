/* Linux. Wake-ups come through an edge-triggered eventfd, which therefore never needs reading. */
#include "os/sockapi.h"

#ifdef FP_LINUX

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "os/memory.h"
#include "poller/poller.h"

typedef struct {
    fp_poller base;
    int epoll, bell;
} epoll_poller;

extern const fp_backend fp_epoll_backend;

static void epoll_disown(fp_poller *poller) {
    epoll_poller *self = (epoll_poller *)poller;
    if (self->epoll >= 0)
        close(self->epoll);
    if (self->bell >= 0)
        close(self->bell);
    self->epoll = self->bell = -1;
}

static void epoll_close(fp_poller *poller) {
    epoll_disown(poller);
    fp_free(poller);
}

static int epoll_open(fp_poller **poller) {
    struct epoll_event ring = {.events = EPOLLIN | EPOLLET, .data.ptr = NULL};
    epoll_poller *self = fp_allocate_zeroed(sizeof *self);
    if (!self)
        return FP_NO_MEMORY;
    self->base.backend = &fp_epoll_backend;
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    self->bell = self->epoll < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->bell < 0 || epoll_ctl(self->epoll, EPOLL_CTL_ADD, self->bell, &ring)) {
        int error = errno;
        epoll_close(&self->base);
        return error;
    }
    *poller = &self->base;
    return FP_OK;
}

static int epoll_update(fp_poller *poller, fp_watch *watch) {
    struct epoll_event event = {.events = (watch->interest & FP_READ ? EPOLLIN : 0u) |
                                          (watch->interest & FP_WRITE ? EPOLLOUT : 0u),
                                .data.ptr = watch};
    int operation = watch->added ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    return epoll_ctl(((epoll_poller *)poller)->epoll, operation, (int)watch->socket, &event)
               ? errno
               : FP_OK;
}

static void epoll_remove(fp_poller *poller, fp_watch *watch) {
    epoll_ctl(((epoll_poller *)poller)->epoll, EPOLL_CTL_DEL, (int)watch->socket, NULL);
}

static int epoll_collect(fp_poller *poller, fp_event *events, int milliseconds) {
    struct epoll_event ready[FP_MAX_EVENTS];
    int found = epoll_wait(((epoll_poller *)poller)->epoll, ready, FP_MAX_EVENTS, milliseconds);
    int count = 0;
    if (found < 0)
        return errno == EINTR ? 0 : -1;
    for (int i = 0; i < found; i++) {
        uint32_t flags = ready[i].events;
        if (!ready[i].data.ptr)
            continue;
        events[count].watch = ready[i].data.ptr;
        events[count++].flags = (flags & EPOLLIN ? FP_READ : 0u) |
                                (flags & EPOLLOUT ? FP_WRITE : 0u) |
                                (flags & (EPOLLERR | EPOLLHUP) ? FP_HANGUP : 0u);
    }
    return count;
}

static void epoll_wake(fp_poller *poller) { eventfd_write(((epoll_poller *)poller)->bell, 1); }

const fp_backend fp_epoll_backend = {"epoll",      epoll_open,   epoll_close,   epoll_disown,
                                     epoll_update, epoll_remove, epoll_collect, epoll_wake};

#endif
