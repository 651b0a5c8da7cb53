/* As little as an io_uring echo server can do: a receive that stays armed for each client, buffers
 * that the kernel picks, and one call for each round. It is for small messages, and Linux 6.1. */
#include <linux/io_uring.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "echo_worker.h"

const char server_name[] = "C on io_uring";

enum { REQUESTS = 4096, BUFFERS = 2048, BUFFER = 1024 };
/* A request's tag is one of these, plus four times its socket or its buffer. */
enum { NEWCOMER, RECEIVED, SENT };

typedef struct {
    int ring, mail[2], newcomer;
    struct io_uring_params layout;
    char *queues, *memory;
    struct io_uring_sqe *requests;
    struct io_uring_buf_ring *buffers;
    unsigned tail, unsent;
} worker;

static void require(int condition) {
    if (!condition) {
        perror(server_name);
        exit(1);
    }
}

static void *map(size_t size, int descriptor, off_t offset) {
    int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, descriptor, offset);
    require(memory != MAP_FAILED);
    return memory;
}

static atomic_uint *word(worker *self, unsigned offset) { return (void *)(self->queues + offset); }

static void request(worker *self, struct io_uring_sqe entry) {
    self->requests[self->tail++ % REQUESTS] = entry;
    self->unsent++;
}

static void await_newcomer(worker *self) {
    request(self, (struct io_uring_sqe){.opcode = IORING_OP_READ,
                                        .fd = self->mail[0],
                                        .addr = (uintptr_t)&self->newcomer,
                                        .len = sizeof self->newcomer,
                                        .user_data = NEWCOMER});
}

static void receive(worker *self, int client) {
    request(self, (struct io_uring_sqe){.opcode = IORING_OP_RECV,
                                        .fd = client,
                                        .flags = IOSQE_BUFFER_SELECT,
                                        .ioprio = IORING_RECV_MULTISHOT,
                                        .user_data = 4u * (unsigned)client + RECEIVED});
}

static void offer_buffer(worker *self, unsigned number) {
    struct io_uring_buf *entry = &self->buffers->bufs[self->buffers->tail % BUFFERS];
    entry->addr = (uintptr_t)(self->memory + number * BUFFER);
    entry->len = BUFFER;
    entry->bid = (uint16_t)number;
    self->buffers->tail++; /* the kernel reads it only on this thread */
}

static void answer(worker *self, struct io_uring_cqe result) {
    unsigned kind = result.user_data % 4, number = result.flags >> IORING_CQE_BUFFER_SHIFT;
    int subject = (int)(result.user_data / 4);
    if (kind == NEWCOMER) {
        receive(self, self->newcomer);
        await_newcomer(self);
    } else if (kind == SENT) {
        offer_buffer(self, (unsigned)subject);
    } else if (result.res <= 0) {
        close(subject);
    } else {
        request(self, (struct io_uring_sqe){.opcode = IORING_OP_SEND,
                                            .fd = subject,
                                            .addr = (uintptr_t)(self->memory + number * BUFFER),
                                            .len = (unsigned)result.res,
                                            .msg_flags = MSG_NOSIGNAL | MSG_WAITALL,
                                            .user_data = 4 * number + SENT});
        if (!(result.flags & IORING_CQE_F_MORE))
            receive(self, subject);
    }
}

static void *serve(void *argument) {
    worker *self = argument;
    struct io_cqring_offsets at = self->layout.cq_off;
    struct io_uring_cqe *results = (void *)(self->queues + at.cqes);
    require(!syscall(SYS_io_uring_register, self->ring, IORING_REGISTER_ENABLE_RINGS, NULL, 0));
    await_newcomer(self);
    for (unsigned head = 0;; *word(self, at.head) = head) {
        *word(self, self->layout.sq_off.tail) = self->tail;
        long taken = syscall(SYS_io_uring_enter, self->ring, self->unsent, 1,
                             IORING_ENTER_GETEVENTS, NULL, 0L);
        self->unsent -= taken > 0 ? (unsigned)taken : 0;
        for (unsigned tail = *word(self, at.tail); head != tail && self->unsent + 2 <= REQUESTS;
             head++)
            answer(self, results[head % self->layout.cq_entries]);
    }
    return NULL;
}

int start_worker(void) {
    pthread_t thread;
    worker *self = calloc(1, sizeof *self);
    require(self && !pipe(self->mail));
    self->layout.flags =
        IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_R_DISABLED;
    require((self->ring = (int)syscall(SYS_io_uring_setup, REQUESTS, &self->layout)) >= 0);
    self->queues = map(self->layout.sq_off.array + REQUESTS * sizeof(unsigned), self->ring, 0);
    self->requests = map(REQUESTS * sizeof *self->requests, self->ring, IORING_OFF_SQES);
    for (unsigned i = 0; i < REQUESTS; i++)
        word(self, self->layout.sq_off.array)[i] = i;
    self->memory = map(BUFFERS * BUFFER, -1, 0);
    self->buffers = map(BUFFERS * sizeof(struct io_uring_buf), -1, 0);
    for (unsigned i = 0; i < BUFFERS; i++)
        offer_buffer(self, i);
    struct io_uring_buf_reg group = {.ring_addr = (uintptr_t)self->buffers,
                                     .ring_entries = BUFFERS};
    require(!syscall(SYS_io_uring_register, self->ring, IORING_REGISTER_PBUF_RING, &group, 1));
    require(!pthread_create(&thread, NULL, serve, self));
    return self->mail[1];
}

void give_client(int mail, int client) { require(write(mail, &client, sizeof client) > 0); }
