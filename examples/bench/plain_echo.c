/* As little as an epoll echo server can do, tuned: a page-aligned buffer, a send that may block,
 * and a brief spin before sleeping. */
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "echo_worker.h"

const char server_name[] = "plain C";

enum { BUFFER = 256 << 10, EVENTS = 256, SPINS = 50 };

static void *serve(void *argument) {
    int epoll = (int)(intptr_t)argument;
    char *buffer = aligned_alloc(4096, BUFFER);
    struct epoll_event events[EVENTS];
    for (int empty_polls = 0; buffer;) {
        int count = epoll_wait(epoll, events, EVENTS, empty_polls < SPINS ? 0 : -1);
        empty_polls = count > 0 ? 0 : empty_polls + 1;
        if (empty_polls)
            sched_yield();
        for (int i = 0; i < count; i++) {
            int client = events[i].data.fd;
            ssize_t size = recv(client, buffer, BUFFER, 0);
            if (size <= 0 || send(client, buffer, (size_t)size, MSG_NOSIGNAL) != size)
                close(client);
        }
    }
    exit(1);
}

int start_worker(void) {
    pthread_t thread;
    int epoll = epoll_create1(0);
    if (epoll < 0 || pthread_create(&thread, NULL, serve, (void *)(intptr_t)epoll))
        exit(1);
    return epoll;
}

void give_client(int epoll, int client) {
    epoll_ctl(epoll, EPOLL_CTL_ADD, client, &(struct epoll_event){EPOLLIN, {.fd = client}});
}
