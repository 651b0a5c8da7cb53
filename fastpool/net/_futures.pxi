# Part of _engine.pyx: futures that handlers return.
#
# Several connections may wait for one, as behind a cache that merges requests. It is cancelled when
# the last of them is lost, and a result that none of them takes is cleaned up.

cdef dict awaited = {}  # an Awaited for each future, by its id
# Its critical section guards `awaited` and each of its values, and runs no Python code.
cdef object awaited_lock = object()


@cython.final
cdef class Awaited:
    """A future that connections wait for. It is that future's callback."""

    cdef object future, key
    cdef set waiting  # promises; None once the future is done
    cdef Py_ssize_t promises  # those, and the ones that were told and have yet to act
    cdef bint taken

    def __call__(self, future):
        with cython.critical_section(awaited_lock):
            waiting, self.waiting = self.waiting, None
            unwanted = self.forget_if_finished()
        for promise in waiting or ():
            tell(promise)
        if unwanted:
            discard_result(future)

    cdef bint forget_if_finished(self) except -1:
        # In the critical section. Returns whether it was finished with its result unused.
        if self.promises or self.waiting is not None:
            return False
        return awaited.pop(self.key, None) is not None and not self.taken


@cython.final
cdef class Promise:
    """One connection's wait for a future."""

    cdef Connection connection
    cdef Awaited awaited
    cdef core.fp_pending pending


cdef int tell(Promise promise) except -1:
    promise.connection.resolved.append(promise)
    core.fp_stream_notify(promise.connection.stream)
    return 0


cdef int discard_result(future) except -1:
    # Not result(), which would count as reading an exception that its pool should report.
    result = getattr(future, "_result", None)
    try:
        if isinstance(result, Future):
            if id(result) not in awaited and not result.cancel():
                result.add_done_callback(discard_late_result)
        elif PyIter_Check(result) and hasattr(result, "close"):
            result.close()
    except BaseException as error:
        log_failure("closing a reply failed, after its connection was lost", error)
    return 0


def discard_late_result(future):
    if id(future) not in awaited:
        discard_result(future)


cdef int await_future(Connection connection, future) except -1:
    cdef Promise promise = Promise.__new__(Promise)
    cdef Awaited entry, fresh = Awaited.__new__(Awaited)
    cdef bint done
    fresh.future, fresh.key, fresh.waiting = future, id(future), set()
    promise.connection = connection
    if connection.resolved is None:
        connection.resolved = []
    if connection.unresolved is None:
        connection.unresolved = set()
    with cython.critical_section(awaited_lock):
        entry = promise.awaited = awaited.setdefault(fresh.key, fresh)
        done = entry.waiting is None
        if not done:
            entry.waiting.add(promise)
        entry.promises += 1
    connection.unresolved.add(promise)
    core.fp_stream_defer(connection.stream, &promise.pending)
    try:
        if entry is fresh:
            future.add_done_callback(entry)
        elif done:
            tell(promise)
    except BaseException:
        connection.unresolved.remove(promise)
        release(promise, False)
        awaited.pop(entry.key, None)
        raise
    return 0


cdef int release(Promise promise, bint taken) except -1:
    # It has left its connection's `unresolved`.
    cdef Awaited entry = promise.awaited
    cdef bint abandoned, unwanted
    core.fp_stream_resolve(promise.connection.stream, &promise.pending)
    with cython.critical_section(awaited_lock):
        entry.promises -= 1
        entry.taken |= taken
        if entry.waiting is not None:
            entry.waiting.discard(promise)
        abandoned = entry.waiting is not None and not entry.promises
        unwanted = entry.forget_if_finished()
    if abandoned:
        entry.future.cancel()
    elif unwanted:
        discard_result(entry.future)
    return 0


cdef int accept_results(Connection connection) except -1:
    cdef Promise promise
    if not connection.resolved:
        return 0
    # Only those that are here now, so that a chain of futures leaves turns for others.
    for _ in range(len(connection.resolved)):
        if not core.fp_stream_takes_replies(connection.stream):
            break
        try:
            promise = connection.resolved.pop(0)
            connection.unresolved.remove(promise)
            release(promise, True)
            reply = promise.awaited.future.result()
            if reply is promise.awaited.future:
                raise TypeError("a handler's future has itself as its result")
            accept(connection, reply)
        except BaseException as error:
            fail(connection, error)
    if connection.resolved:
        for promise in connection.resolved.copy():
            core.fp_pending_arrived(&promise.pending)
    if not connection.unresolved:
        connection.unresolved = None  # an idle connection stays small
    return 0


cdef int abandon_futures(Connection connection) except -1:
    while connection.unresolved:
        try:
            release(connection.unresolved.pop(), False)
        except BaseException as error:
            report(connection, error)
    if connection.resolved:
        connection.resolved.clear()
    return 0


cdef list futures_awaited_by(Service service):
    cdef Awaited entry
    cdef Promise promise
    cdef list futures = []
    for entry in awaited.copy().values():
        with cython.critical_section(awaited_lock):
            waiting = entry.waiting
        for promise in () if waiting is None else waiting.copy():
            if promise.connection.service is service:
                futures.append(entry.future)
                break
    return futures
