/* What the echo servers in C share: a listener, one worker per CPU, and the talk with compare.py
 * that processes.py describes. They show the limit, and so have no backpressure and no timeouts. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "echo_worker.h"

static void *obey(void *unused) {
    while (getchar() != EOF) {
        printf("%f\n", (double)clock() / CLOCKS_PER_SEC);
        fflush(stdout);
    }
    exit(0);
    return unused;
}

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1, workers[CPU_SETSIZE];
    cpu_set_t cpus;
    pthread_t thread;
    if (bind(listener, (struct sockaddr *)&address, length) || listen(listener, SOMAXCONN) ||
        getsockname(listener, (struct sockaddr *)&address, &length) ||
        sched_getaffinity(0, sizeof cpus, &cpus)) {
        perror(server_name);
        return 1;
    }
    int count = CPU_COUNT(&cpus);
    for (int i = 0; i < count; i++)
        workers[i] = start_worker();
    printf("Serving on 127.0.0.1:%d (%s)\n", ntohs(address.sin_port), server_name);
    fflush(stdout);
    pthread_create(&thread, NULL, obey, NULL);
    for (int turn = 0;; turn = (turn + 1) % count) {
        int client = accept(listener, NULL, NULL);
        setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        give_client(workers[turn], client);
    }
}
