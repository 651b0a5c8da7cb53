# Part of _datagram_engine.pyx: one worker's round of handlers, futures and replies.

cdef enum:
    KNOWN_PEERS = 256
    LOG_INTERVAL = 10  # seconds


cdef bytes as_bytes(data, str what):
    cdef Py_buffer view
    if type(data) is bytes:
        return <bytes>data
    view_bytes(data, &view, what)
    try:
        return PyBytes_FromStringAndSize(<const char *>view.buf, view.len)
    finally:
        PyBuffer_Release(&view)


cdef object send_error(const fp_datagram *item):
    action = f"cannot send {item.size} bytes to {address_of(&item.peer)!r}"
    if item.error == core.FP_WRITE_TIMEOUT:
        return TimeoutError(f"{action}: the system's send buffer stayed full")
    error = exception_for(item.error, NULL)
    if item.error > 0:
        error.strerror = f"{action}: {error.strerror}"
    return error


cdef object wrong_reply(reply):
    hint = "to send several replies, call sendto()"
    if isinstance(reply, str):
        hint = "call .encode() on it"
    elif inspect.isawaitable(reply):
        hint = "return asyncio.run_coroutine_threadsafe(coroutine, loop) or pool.submit(...)"
        if inspect.iscoroutine(reply):
            reply.close()
    return TypeError(
        "a handler must return bytes, None or a concurrent.futures.Future, "
        f"not {type(reply).__name__}; {hint}"
    )


@cython.final
cdef class Promise:
    """One datagram's wait for a future. It is that future's callback, on any thread."""

    cdef Worker worker  # None once that has given up
    cdef readonly object future
    cdef fp_peer peer
    cdef size_t source

    def __call__(self, future):
        cdef Worker worker
        with cython.critical_section(self):
            worker = self.worker
        if worker is not None:
            worker.resolved.append(self)
            worker.wake()


@cython.final
cdef class Worker:
    """Its thread owns all of it, except that any may append to ``resolved`` and call ``wake``."""

    cdef DatagramEngine engine
    cdef fp_udp *server
    cdef fp_udp_worker *loop
    cdef size_t source  # the socket of the datagram that is being handled
    cdef set promises
    cdef object resolved
    cdef fp_time quiet_until[2]  # for datagrams that were lost, and for a failing socket

    # Replies from one socket. The first `sent` have been tried, and `failed` of those did not go.
    cdef fp_datagram replies[FP_DATAGRAM_BATCH]
    cdef list pinned  # their bytes
    cdef size_t reply_source, staged, sent, failed

    # Making an address costs more than a small handler does, so recent ones are kept.
    cdef fp_peer known[KNOWN_PEERS]
    cdef list addresses

    def __init__(self, DatagramEngine engine not None, size_t index):
        self.engine, self.server = engine, engine.get()
        self.loop = fp_udp_worker_at(self.server, index)
        self.promises, self.resolved, self.pinned = set(), collections.deque(), []
        self.addresses = [""] * KNOWN_PEERS

    def wake(self):
        if self.loop and not (self.engine.holder and self.engine.postpone(self.wake)):
            with nogil:
                fp_udp_wake(self.loop)

    cdef int run(self) except -1:
        cdef int status = core.FP_OK
        cdef size_t waiting, limit = self.engine.max_in_flight
        while status != core.FP_CLOSED:
            waiting, status = len(self.promises), core.FP_OK
            with nogil:
                self.send_replies()
                if not self.failed:
                    status = fp_udp_wait(self.loop, limit - waiting, waiting)
            if fp_udp_is_disowned(self.server):  # a handler forked, and this is the child
                return 0
            try:
                self.settle()
                if status and status != core.FP_CLOSED and self.may_log(1):
                    error = exception_for(status, NULL)
                    logger.error("cannot receive datagrams, and will keep trying: %r", error)
                self.take_results()
                self.handle_batch()
            except MemoryError:  # so short of it that reporting failed too
                pass
        self.flush()
        return self.abandon_futures()

    cdef int handle_batch(self) except -1:
        cdef const fp_datagram *item
        handler = self.engine.handler
        while True:
            item = fp_udp_next(self.loop, &self.source)
            if item == NULL:
                return 0
            if item.error:
                self.report_loss(&item.peer, MessageTooLarge(
                    f"a datagram is larger than the buffer_size of {self.engine.buffer_size} bytes"
                ))
                continue
            try:
                peer = self.address(&item.peer)
                data = PyBytes_FromStringAndSize(item.data, item.size)
                # A context of its own, so that what is set for one peer is not seen for the next.
                context = PyContext_CopyCurrent()
                PyContext_Enter(context)
                try:
                    reply = handler(peer, data)
                finally:
                    PyContext_Exit(context)
                self.accept(reply, &item.peer, self.source)
            except BaseException as error:
                self.report(&item.peer, error)

    cdef object address(self, const fp_peer *peer):
        cdef size_t slot = (peer.port + 31 * (peer.address[3] + peer.address[15])) % KNOWN_PEERS
        if memcmp(&self.known[slot], peer, sizeof(fp_peer)):
            self.addresses[slot] = address_of(peer)
            memcpy(&self.known[slot], peer, sizeof(fp_peer))
        return self.addresses[slot]

    cdef int accept(self, reply, const fp_peer *peer, size_t source) except -1:
        cdef Promise promise
        if reply is None:
            return 0
        if PyObject_CheckBuffer(reply):
            return self.stage(as_bytes(reply, "a reply"), peer, source)
        if not isinstance(reply, Future):
            raise wrong_reply(reply)
        promise = Promise.__new__(Promise)
        promise.worker, promise.future, promise.peer, promise.source = self, reply, peer[0], source
        self.promises.add(promise)
        try:
            reply.add_done_callback(promise)
        except BaseException:
            self.promises.discard(promise)
            raise
        return 0

    cdef int take_results(self) except -1:
        cdef Promise promise
        # Only those that are here now, so that a chain of futures leaves turns for datagrams.
        for _ in range(len(self.resolved)):
            promise = self.resolved.popleft()
            self.promises.discard(promise)
            try:
                reply = promise.future.result()
                if reply is promise.future:
                    raise TypeError("a handler's future has itself as its result")
                self.accept(reply, &promise.peer, promise.source)
            except BaseException as error:
                self.report(&promise.peer, error)
        return 0

    cdef int abandon_futures(self) except -1:
        cdef Promise promise
        for promise in self.promises.copy():
            with cython.critical_section(promise):
                promise.worker = None
            try:
                promise.future.cancel()
            except BaseException as error:
                log_failure("cancelling a handler's future failed", error)
            self.report_loss(
                &promise.peer, TimeoutError("the server closed before this reply was ready")
            )
        self.promises.clear()
        self.resolved.clear()
        return 0

    # Replies.

    cdef int stage(self, bytes reply, const fp_peer *peer, size_t source) except -1:
        if self.staged == FP_DATAGRAM_BATCH or (self.staged and source != self.reply_source):
            self.flush()
        self.pinned.append(reply)
        cdef fp_datagram *item = &self.replies[self.staged]
        item.data, item.size, item.peer = PyBytes_AS_STRING(reply), PyBytes_GET_SIZE(reply), peer[0]
        self.reply_source = source
        self.staged += 1
        return 0

    cdef void send_replies(self) noexcept nogil:
        if self.sent < self.staged:
            self.failed += fp_udp_send(
                self.server, self.reply_source, self.replies + self.sent, self.staged - self.sent
            )
            self.sent = self.staged

    cdef int flush(self) except -1:
        with nogil:
            self.send_replies()
        return self.settle()

    cdef int settle(self) except -1:
        # Once every reply has been tried: forgets them, and reports those that did not go.
        cdef size_t index, count = self.staged if self.failed else 0
        self.staged = self.sent = self.failed = 0
        del self.pinned[:]
        for index in range(count):
            if self.replies[index].error and self.replies[index].error != core.FP_CLOSED:
                self.report_loss(&self.replies[index].peer, send_error(&self.replies[index]))
        return 0

    # Failures.

    cdef int report(self, const fp_peer *peer, error) except -1:
        fp_add64(&self.engine.errors, 1)
        if self.engine.on_error is None:
            log_failure(f"a handler failed on a datagram from {address_of(peer)!r}", error)
            return 0
        try:
            PyContext_CopyCurrent().run(self.engine.on_error, address_of(peer), error)
        except BaseException as second:
            log_failure(f"on_error failed while handling {error!r}", second)
        return 0

    cdef int report_loss(self, const fp_peer *peer, error) except -1:
        # A peer can cause any number of these, so it must not be able to fill the log.
        if self.engine.on_error is not None:
            return self.report(peer, error)
        fp_add64(&self.engine.errors, 1)
        if self.may_log(0):
            logger.error(
                "a datagram from or to %r was dropped: %r. For %d s, others are only counted.",
                address_of(peer), error, LOG_INTERVAL,
            )
        return 0

    cdef bint may_log(self, int kind) noexcept:
        if fp_now() < self.quiet_until[kind]:
            return False
        self.quiet_until[kind] = fp_now() + LOG_INTERVAL * FP_SECOND
        return True
