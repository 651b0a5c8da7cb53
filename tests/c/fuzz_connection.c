/* Fuzzes the connection state machine. The input scripts a peer, other threads and the clock.
 *
 * The model: the handler sees the stream's messages in order, and only when it may; the wire
 * carries exactly what was replied or sent, in that order, or else the peer is told by a reset; the
 * worker always comes to rest; and the connection ends, once. */
#include "fake_world.h"
#include "model.h"

static struct {
    fp_engine *engine;
    fp_conn *conn;
    fp_buffer expected;
    size_t handled; /* bytes of the peer's stream */
    size_t resolved, items;
    bool paused, closing, stopping, cut_short, done;
    int closed, error;
} host;

static const fp_framing *framing(void) { return &host.engine->config.framing; }

static void reply(fp_conn *conn, const char *data, size_t size) {
    int status = fp_conn_reply(conn, data, size);
    CHECK(status == fp_framing_wrap(framing(), data, size, &host.expected));
}

static void send_from_outside(const char *data, size_t size) {
    int status = fp_conn_send(host.conn, data, size, false);
    CHECK(!host.closing || status == FP_CLOSED);
    if (!status)
        CHECK(!fp_buffer_append(&host.expected, data, size));
}

static void close_from_outside(void) {
    fp_conn_close(host.conn);
    host.closing = host.cut_short = true;
}

static void resolve(void) {
    if (!host.closed && host.resolved < host.conn->in_flight) {
        host.resolved++;
        fp_conn_notify(host.conn);
    }
}

static void on_open(fp_conn *conn) {
    fp_conn_retain(conn);
    host.conn = conn;
}

static void on_message(fp_conn *conn, const char *data, size_t size) {
    fp_frame frame = {world.sent.memory + host.handled, size, size};
    CHECK(!host.closed && !host.closing && !host.items && (!host.paused || host.stopping));
    CHECK(conn->in_flight < conn->config->max_in_flight);
    CHECK(host.expected.size - world.wire.size <= conn->config->write_high_water);
    if (framing()->kind != FP_RAW)
        CHECK(!model_cut(framing(), frame.data, world.read - host.handled, &frame));
    CHECK(frame.size == size && !memcmp(frame.data, data, size));
    host.handled += frame.consumed;

    switch (size ? data[0] : 0) {
    case 'f':
        conn->in_flight++;
        return;
    case 'i':
        host.items = 1 + size;
        conn->streaming = true;
        return;
    case 'x':
        fp_conn_finish(conn, FP_HOST_FAILED);
        host.cut_short = true;
        return;
    case 'l':
        if (fp_conn_lend(conn, "lent", 4))
            CHECK(!fp_buffer_append(&host.expected, "lent", 4));
        return;
    case 'c':
        close_from_outside();
        break;
    case 'p':
        fp_conn_pause(conn, host.paused = true);
        break;
    case 's':
        send_from_outside(data, size);
        break;
    }
    reply(conn, data, size);
}

static void on_resume(fp_conn *conn) {
    for (; host.items && fp_conn_has_room(conn); host.items--)
        reply(conn, "item", 4);
    conn->streaming = host.items > 0;
    for (; host.resolved && !conn->streaming; host.resolved--, conn->in_flight--)
        reply(conn, "done", 4);
    if (host.handled % 2)
        resolve(); /* as if another thread had, just too late for this call */
}

static void on_closed(fp_conn *conn) {
    CHECK(world.closed && !host.closed++);
    host.error = conn->error;
    if (!world.closed_with_reset)
        CHECK(world.wire.size == host.expected.size && !host.items);
    if (!conn->error)
        CHECK(!conn->in_flight && world.wire.size == host.expected.size);
}

static void no_host(fp_worker *worker) {}

static void turn(void) {
    host.done = host.done || fp_worker_turn(host.engine->workers, 0);
    CHECK(world.wire.size <= host.expected.size);
}

static void come_to_rest(void) {
    fp_worker *worker = host.engine->workers;
    fp_event event;
    size_t limit = 8 * world.sent.size + 100;
    do {
        CHECK(limit--);
        turn();
    } while (!host.done && (fake_wait(NULL, &event, 0) || !fp_list_empty(&worker->ready) ||
                            fp_load(&worker->mail)));
}

/* Returns how many bytes of `rest` it used. */
static size_t act(uint8_t code, const char *rest, size_t left) {
    size_t amount = code / 16, size = amount < left ? amount : left;
    switch (code % 16) {
    case 0:
    case 1:
    case 2:
        if (!world.half_closed && !world.reset)
            CHECK(!fp_buffer_append(&world.sent, rest, size));
        return size;
    case 3:
        send_from_outside(rest, size);
        return size;
    case 4:
        world.window += amount * amount;
        break;
    case 5:
        resolve();
        break;
    case 6:
        fp_conn_pause(host.conn, host.paused = amount % 2);
        break;
    case 7:
        world.now += (fp_time)(amount * amount * amount) * FP_MILLISECOND;
        break;
    case 8:
        world.half_closed |= amount == 0;
        world.reset |= amount == 1;
        if (amount == 2)
            close_from_outside();
        if (amount == 3)
            fp_conn_abort(host.conn);
        if (amount == 4) {
            fp_engine_stop(host.engine, world.now + FP_SECOND);
            host.stopping = host.cut_short = true;
        }
        break;
    case 9:
        come_to_rest();
        break;
    default:
        turn();
    }
    return 0;
}

static void start(const uint8_t *header) {
    static const fp_framing framings[] = {{FP_RAW, 0, 0, NULL, false},
                                          {FP_LINES, 9, 1, "\n", false},
                                          {FP_PREFIXED, 9, 1, NULL, false},
                                          {FP_FIXED, 0, 2, NULL, false}};
    fp_config config = {
        .hooks = {no_host, no_host, on_open, on_message, on_resume, NULL, NULL, on_closed},
        .framing = framings[header[0] % 4],
        .report_open = true,
        .report_close = true,
        .workers = 1,
        .buffer_size = 1 + header[1] % 32,
        .max_in_flight = 1 + header[0] / 4 % 3,
        .write_high_water = header[2] % 32,
        .max_write_buffer = 1 + header[3],
        .idle_timeout = header[0] & 128 ? 2 * FP_SECOND : FP_NEVER,
        .handshake_timeout = FP_NEVER};
    memset(&world, 0, sizeof world);
    memset(&host, 0, sizeof host);
    world.now = FP_SECOND;
    CHECK(!fp_engine_create(&config, &fake_backend, FP_NO_SOCKET, &host.engine));
    CHECK(fp_engine_start(host.engine) && !fp_engine_adopt(host.engine, 7));
    turn();
}

/* With the clock stopped, a peer that reads everything and half-closes must see the end. */
static void finish(void) {
    world.half_closed = true;
    world.window = SIZE_MAX / 2;
    for (size_t limit = world.sent.size + 10; !host.done; limit--) {
        CHECK(limit);
        fp_conn_pause(host.conn, host.paused = false);
        resolve();
        come_to_rest();
    }
    CHECK(host.closed == 1);
    CHECK(!world.wire.size || !memcmp(world.wire.memory, host.expected.memory, world.wire.size));
    if (!host.error && !host.cut_short)
        CHECK(host.handled == world.sent.size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 4)
        return 0;
    start(data);
    for (size_t at = 4; at < size && !host.done; at++)
        at += act(data[at], (const char *)data + at + 1, size - at - 1);
    finish();
    fp_engine_leave(host.engine);
    fp_conn_release(host.conn);
    fp_engine_destroy(host.engine);
    fp_buffer_free(&world.sent);
    fp_buffer_free(&world.wire);
    fp_buffer_free(&host.expected);
    return 0;
}
