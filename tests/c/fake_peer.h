/* A scripted peer, the kernel between it and the server, and a stand-in for TLS.
 *
 * A record of that TLS is a header byte and then that many bytes, scrambled. Three values of the
 * header mean something else, and have no bytes after them. */
#ifndef FAKE_PEER_H
#define FAKE_PEER_H

#include "check.h"
#include "stream/stream.h"

enum { HELLO = 0, GOODBYE = 0xff, CORRUPT = 0xfe, SCRAMBLE = 0x5a, RESET = 104 };

typedef struct {
    size_t left; /* of the record that has begun */
    bool hello, goodbye, corrupt;
} tls_reader;

static struct {
    fp_time now;
    bool tls;
    size_t clear_sent, clear_heard; /* how much of each came before that */
    fp_buffer said;                 /* by the peer, in all */
    fp_buffer sent;                 /* that, as it is on the wire */
    size_t read;                    /* how much of which the server has taken */
    fp_buffer heard;                /* what the server has sent, decrypted */
    tls_reader reader;              /* of that */
    size_t window;                  /* how much more it may send */
    size_t undelivered;             /* sent, and still in its kernel */
    bool blind;                     /* the system cannot tell that */
    bool silent;                    /* the peer will send no more */
    bool half_closed, reset, shut, closed, closed_with_reset;
} world;

static void put_byte(fp_buffer *out, int value) {
    char byte = (char)value;
    CHECK(!fp_buffer_append(out, &byte, 1));
}

static void tls_write(const char *data, size_t size, fp_buffer *out) {
    for (size_t i = 0; i < size; i++) {
        if (i % 7 == 0)
            put_byte(out, size - i < 7 ? (int)(size - i) : 7);
        put_byte(out, data[i] ^ SCRAMBLE);
    }
}

static void tls_read(tls_reader *reader, const char *data, size_t size, fp_buffer *out) {
    for (size_t i = 0; i < size && !reader->goodbye && !reader->corrupt; i++) {
        uint8_t byte = (uint8_t)data[i];
        if (reader->left) {
            put_byte(out, byte ^ SCRAMBLE);
            reader->left--;
            continue;
        }
        reader->hello |= byte == HELLO;
        reader->goodbye = byte == GOODBYE && reader->hello;
        reader->corrupt = byte == CORRUPT || !reader->hello;
        reader->left = reader->goodbye || reader->corrupt ? 0 : byte;
    }
}

static void peer_says(const char *data, size_t size) {
    if (world.silent)
        return;
    if (world.tls && world.sent.size == world.clear_sent)
        put_byte(&world.sent, HELLO);
    CHECK(!fp_buffer_append(&world.said, data, size));
    if (world.tls)
        tls_write(data, size, &world.sent);
    else
        CHECK(!fp_buffer_append(&world.sent, data, size));
}

static size_t unread(void) { return world.sent.size - world.read; }

static int undelivered(void) { return world.blind ? -1 : (int)world.undelivered; }

static int kernel_receive(char *data, size_t size, size_t *done) {
    CHECK(!world.closed && size);
    *done = size < unread() ? size : unread();
    if (!*done)
        return world.reset ? RESET : world.half_closed ? FP_OK : FP_AGAIN;
    memcpy(data, world.sent.memory + world.read, *done);
    world.read += *done;
    return FP_OK;
}

static int kernel_send(const char *data, size_t size, size_t *done) {
    CHECK(!world.closed && !world.shut && size && !world.reader.goodbye);
    *done = world.reset ? 0 : size < world.window ? size : world.window;
    world.window -= *done;
    world.undelivered += *done;
    size_t clear = 0;
    for (; clear < *done && (!world.tls || world.heard.size < world.clear_heard); clear++)
        put_byte(&world.heard, data[clear]);
    tls_read(&world.reader, data + clear, *done - clear, &world.heard);
    CHECK(!world.reader.corrupt);
    return world.reset ? RESET : *done ? FP_OK : FP_AGAIN;
}

static void kernel_close(bool reset) {
    CHECK(!world.closed);
    world.closed = true;
    world.closed_with_reset = reset;
}

#endif
