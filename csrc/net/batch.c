#include "net/batch.h"

/* A batch stops growing at this much input, to stay in cache. */
#define BATCH_BYTES ((size_t)128 << 10)
#define NATIVE_BYTES ((size_t)32 << 10)
#define NATIVE_SIZE 32
/* Staged replies past this size are sent before the rest of the batch is handled. */
#define STAGE_LIMIT ((size_t)512 << 10)

int fp_batch_open(fp_batch *batch, fp_loop *loop, const fp_host *host, size_t read_size) {
    batch->loop = loop;
    batch->read_size = read_size;
    batch->space.host = *host;
    return fp_workspace_open(&batch->space, BATCH_BYTES + FP_PAGE + read_size);
}

void fp_batch_add(fp_batch *batch, fp_conn *conn) {
    const fp_protocol *protocol = conn->stream.protocol;
    fp_stream_begin_turn(&conn->stream, &batch->turns[batch->count], &batch->space);
    batch->conns[batch->count++] = conn;
    fp_conn_receive(conn, batch->read_size, &batch->traffic);
    /* With no host to enter there is less to share, and replies go while they are in cache. */
    bool is_native = protocol->native && !protocol->filter;
    if (batch->count >= (is_native ? NATIVE_SIZE : FP_BATCH_SIZE) ||
        batch->space.block_used >= (is_native ? NATIVE_BYTES : BATCH_BYTES))
        fp_batch_run(batch);
}

/* A callback may fork. The child must then leave the sockets alone. */
static bool is_forked(fp_batch *batch) { return fp_load(&batch->loop->disowned); }

static void flush(fp_batch *batch) {
    fp_conn *ended[FP_BATCH_SIZE];
    size_t count = 0;
    fp_workspace_leave(&batch->space);
    if (is_forked(batch))
        return;
    fp_time now = fp_now();
    fp_conn_send_all(batch->conns + batch->flushed, batch->handled - batch->flushed, batch->outlet,
                     &batch->traffic);
    while (batch->flushed < batch->handled) {
        fp_conn *conn = batch->conns[batch->flushed++];
        if (fp_conn_end_turn(conn, now)) {
            batch->close_socket(batch, conn);
            ended[count++] = conn;
        }
    }
    batch->space.stage.size = 0;
    for (size_t i = 0; i < count && !is_forked(batch); i++) {
        fp_stream_report_end(&ended[i]->stream, &batch->space);
        if (!is_forked(batch))
            batch->released(batch);
    }
    fp_workspace_leave(&batch->space);
}

void fp_batch_run(fp_batch *batch) {
    if (!batch->count)
        return;
    while (batch->handled < batch->count && !is_forked(batch)) {
        fp_stream_run(&batch->conns[batch->handled++]->stream);
        if (batch->handled == batch->count || batch->space.stage.size > STAGE_LIMIT)
            flush(batch);
    }
    fp_workspace_leave(&batch->space);
    if (is_forked(batch))
        return;
    batch->count = batch->handled = batch->flushed = 0;
    fp_workspace_reset(&batch->space, 4 * STAGE_LIMIT + batch->read_size);
}
