# One thread's place in a pool: its loop, and the tasks that it runs while it waits for them.

# Only interpreted code notices that another thread wants the GIL, or has sent this one an
# exception. Releasing the GIL unasked would not do: each release restarts the other thread's
# timeout, and we would win it straight back.
cdef object run_bytecode = eval("lambda: None", {})
cdef object recurse = eval("lambda again, depth: depth and again(again, depth - 1)", {})

cdef enum:
    SPARE_FRAMES = 40  # what a nested task leaves for callbacks and logging


@cython.final
cdef class Worker:
    cdef fp_runner runner
    cdef fp_turn turn
    cdef Queue queue
    cdef object on_error
    cdef object context  # as the initializer left it
    cdef void *thread_state
    cdef uintptr_t stack_limit  # no task is nested below this address
    cdef bint has_left
    cdef bint forked  # its thread is all that is left of the pool's, in a forked child

    cdef inline void finish(self, int fate, bint idle) noexcept:
        fp_queue_finish(self.queue.state, &self.runner, fate, idle)

    cdef void run_turn(self) noexcept:
        cdef Task task = adopt_task(self.turn.task)
        try:
            task.execute(self, self.turn.index)
        except BaseException as error:  # from a callback, say. The item has finished.
            make_failure(error, self.on_error, True)

    cdef int serve(self, ThisThread thread) except -1:
        # A worker's life between its initializer and its finalizer. It keeps the GIL while there is
        # work. Returns with the worker retired.
        cdef int step
        self.thread_state = PyThreadState_Get()
        self.stack_limit = fp_stack_floor() + (fp_stack_position() - fp_stack_floor()) // 4
        while True:
            step = fp_queue_next(self.queue.state, &self.runner, &self.turn)
            if step == FP_RUN:
                self.run_turn()
            elif step == FP_PARK:
                thread.sleep(self.turn.until)
            else:
                return 0

    cdef int check_depth(self) except -1:
        try:
            if fp_stack_position() > self.stack_limit:
                return recurse(recurse, SPARE_FRAMES)
        except RecursionError:
            pass
        raise RecursionError("too many tasks of one pool are waiting for each other")

    cdef int run_nested(self, Task task) except -1:
        self.check_depth()
        cdef Suspended outer = Suspended.__new__(Suspended)
        # The task must not see the context of the one that waits for it.
        context = PyContext_Copy(self.context)
        PyContext_Enter(context)
        if fp_queue_take_nested(self.queue.state, &self.runner, &task.node, &outer.run, &self.turn):
            self.run_turn()
            fp_queue_resume(self.queue.state, &self.runner)
        return PyContext_Exit(context)


@cython.final
cdef class Suspended:
    """Not on the C stack, which goes if the exiting interpreter ends this thread."""

    cdef fp_run run


cdef inline Worker worker_of(ThisThread thread, Queue queue):
    # None unless the thread is one of that queue's.
    cdef Worker worker = <Worker>thread.worker
    return worker if worker is not None and worker.queue is queue and not worker.forked else None


cdef int wait_for_task(ThisThread thread, owner, Queue queue, Task target,
                       fp_time deadline) except -1:
    # Like ThisThread.wait. `target` is the task that would end the wait, or None.
    cdef Worker worker = worker_of(thread, queue)
    cdef fp_time until
    cdef bint released
    if worker is None or deadline < FP_NEVER:
        return thread.wait(owner, deadline)
    until = fp_queue_block(queue.state, &worker.runner, NULL if target is None else &target.node)
    if until:
        thread.sleep(until)
    fp_queue_unblock(queue.state, &worker.runner)
    with cython.critical_section(owner):
        released = fp_waiter_leave(&thread.waiter)
    if until or released:
        return thread.after_wait(released, deadline)
    worker.run_nested(target)
    return 1
