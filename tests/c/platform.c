/* What the rest of csrc takes on trust from os/ and poller/, on whichever system this is built for.
 * It is also built with the switches that give Linux another system's code. */
#include "os/sockapi.h"

#include <pthread.h>
#include <stdio.h>

#include "check.h"
#include "os/sync.h"
#include "poller/poller.h"

#define PATIENCE (20 * FP_SECOND)
#define THREADS 4
#define ROUNDS 2000
#define PAIRS 20

static fp_mutex mutex;
static int counter;

static void *count_slowly(void *unused) {
    for (int i = 0; i < ROUNDS; i++) {
        fp_lock(&mutex);
        int seen = counter;
        if (i % 500 == 0)
            fp_sleep(FP_MILLISECOND); /* so that the others give up spinning, and sleep */
        counter = seen + 1;
        fp_unlock(&mutex);
    }
    return unused;
}

static void a_mutex_excludes_and_wakes(void) {
    pthread_t threads[THREADS];
    fp_mutex_init(&mutex);
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, count_slowly, NULL));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    CHECK(counter == THREADS * ROUNDS);
}

/* A busy machine makes any one wait late, so this looks for one that is not. Without the precise
 * timer, Windows rounds every wait up to a millisecond or more. */
static void a_precise_wait_can_end_within_a_millisecond(void) {
    fp_parker parker;
    fp_parker_init(&parker);
    CHECK(fp_parker_make_precise(&parker));
    for (fp_time give_up = fp_now() + PATIENCE, took = FP_NEVER; took >= 900 * FP_MICROSECOND;) {
        fp_time start = fp_now();
        CHECK(start < give_up && !fp_park(&parker, start + 200 * FP_MICROSECOND));
        took = fp_now() - start;
        CHECK(took >= 200 * FP_MICROSECOND);
    }
    fp_parker_destroy(&parker);
}

static void connect_pair(fp_watch *ours, fp_socket *theirs) {
    struct sockaddr_in name = {.sin_family = AF_INET};
    socklen_t length = sizeof name;
    fp_os_socket listener = socket(AF_INET, SOCK_STREAM, 0);
    fp_peer peer;
    name.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    CHECK(!bind(listener, (struct sockaddr *)&name, length) && !listen(listener, 1));
    CHECK(!getsockname(listener, (struct sockaddr *)&name, &length));
    *theirs = (fp_socket)socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!connect((fp_os_socket)*theirs, (struct sockaddr *)&name, length));
    *ours = (fp_watch){0};
    CHECK(!fp_socket_accept((fp_socket)listener, false, &ours->socket, &peer));
    fp_os_close(listener);
}

/* Nothing but `watch` may be reported meanwhile. */
static void await(fp_poller *poller, fp_watch *watch, unsigned flag) {
    fp_event events[FP_MAX_EVENTS];
    unsigned seen = 0;
    for (fp_time give_up = fp_now() + PATIENCE; !(seen & flag);) {
        CHECK(fp_now() < give_up);
        for (int i = fp_poller_wait(poller, events, 1000); i--;) {
            CHECK(events[i].watch == watch);
            seen |= events[i].flags;
        }
    }
}

static void each_socket_is_heard(fp_poller *poller) {
    fp_watch watches[PAIRS];
    fp_socket peers[PAIRS];
    size_t done;
    char byte;
    for (int i = 0; i < PAIRS; i++) {
        connect_pair(&watches[i], &peers[i]);
        CHECK(!fp_poller_watch(poller, &watches[i], FP_READ));
    }
    for (int i = 0; i < PAIRS; i++) {
        CHECK(!fp_socket_send(peers[i], "x", 1, &done));
        await(poller, &watches[i], FP_READ);
        await(poller, &watches[i], FP_READ); /* for as long as it is unread */
        CHECK(!fp_socket_receive(watches[i].socket, &byte, 1, &done) && done == 1);
        CHECK(!fp_poller_watch(poller, &watches[i], FP_WRITE));
        await(poller, &watches[i], FP_WRITE);
        CHECK(!fp_poller_watch(poller, &watches[i], FP_READ));
    }
    for (int i = 0; i < PAIRS; i++) {
        fp_poller_unwatch(poller, &watches[i]);
        fp_socket_close(watches[i].socket, false);
        fp_socket_close(peers[i], false);
    }
}

static void a_paused_socket_is_quiet_until_its_reset(fp_poller *poller) {
    fp_event events[FP_MAX_EVENTS];
    fp_watch watch;
    fp_socket peer;
    size_t done;
    connect_pair(&watch, &peer);
    CHECK(!fp_poller_watch(poller, &watch, 0) && !fp_socket_send(peer, "x", 1, &done));
    for (fp_time until = fp_now() + 80 * FP_MILLISECOND; fp_now() < until;)
        CHECK(!fp_poller_wait(poller, events, 10));
#ifdef FP_POSIX /* Wine turns a reset into an orderly end */
    fp_socket_close(peer, true);
    await(poller, &watch, FP_HANGUP);
    CHECK(fp_socket_error(watch.socket) == ECONNRESET);
#else
    fp_socket_close(peer, false);
#endif
    fp_poller_unwatch(poller, &watch);
    fp_socket_close(watch.socket, false);
}

int main(void) {
#ifdef FP_WINDOWS
    WSADATA details;
    CHECK(!WSAStartup(MAKEWORD(2, 2), &details));
#endif
    a_mutex_excludes_and_wakes();
    a_precise_wait_can_end_within_a_millisecond();
    for (size_t i = 0; fp_backend_at(i); i++) {
        fp_poller *poller;
        CHECK(!fp_backend_at(i)->open(&poller));
        each_socket_is_heard(poller);
        a_paused_socket_is_quiet_until_its_reset(poller);
        poller->backend->close(poller);
        printf("%s passed\n", fp_backend_at(i)->name);
    }
    return 0;
}
