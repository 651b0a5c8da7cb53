/* Native handlers: the fp_call that they are given, and the two built-in ones. */
#include "net/conn.h"

static int call_reply(fp_call *call, const char *data, size_t size) {
    fp_conn *conn = FP_CONTAINER(call, fp_conn, call);
    if (conn->phase >= FP_FLUSHING || conn->error)
        return -1;
    int error = fp_conn_reply(conn, data, size);
    if (error)
        fp_conn_finish(conn, error);
    return error ? -1 : 0;
}

static void call_close(fp_call *call) { fp_conn_finish(FP_CONTAINER(call, fp_conn, call), FP_OK); }

void fp_conn_init_call(fp_conn *conn) {
    conn->call = (fp_call){FP_CALL_VERSION, conn->config->user_data, NULL, call_reply, call_close};
}

ptrdiff_t fp_conn_call_native(fp_conn *conn, const char *data, size_t size) {
    /* TLS or on_connect may have entered the host. Only echo is too brief to be worth leaving for.
     */
    if (conn->config->native != fp_echo)
        fp_worker_leave(conn->worker);
    return conn->config->native(&conn->call, data, size);
}

ptrdiff_t fp_echo(fp_call *call, const char *data, size_t size) {
    fp_conn *conn = FP_CONTAINER(call, fp_conn, call);
    /* Bytes in the worker's buffers last until the send; those in the connection's do not. */
    if (data && (conn->input.size || !fp_conn_lend(conn, data, size)))
        call_reply(call, data, size);
    return (ptrdiff_t)size;
}

ptrdiff_t fp_discard(fp_call *call, const char *data, size_t size) {
    (void)call;
    (void)data;
    return (ptrdiff_t)size;
}
