# Starting a ``threading.Thread`` so that an exception anywhere in its start leaves nobody waiting.

cdef object NAME_TAIL = re.compile(rb"((-\d{1,5})?_(\d{1,5}|timer))?\Z")
# What the system raises when it has no thread to give. Any other exception is an interruption.
cdef tuple REFUSALS = (RuntimeError, MemoryError, OSError)

cdef enum:
    MAX_INTERRUPTIONS = 8  # of one attempt to start a thread, before it counts as refused


@cython.final
cdef class Started:
    """For the Event that ``Thread.start`` waits on. An exception can leave a real one locked, and
    the new thread would then never run."""

    cdef object unset  # a lock, held until then
    cdef fp_atomic flag

    def __cinit__(self):
        self.unset = allocate_lock()
        self.unset.acquire()

    def is_set(self):
        return fp_load(&self.flag) != 0

    def set(self):
        if not fp_exchange(&self.flag, True):
            self.unset.release()

    def wait(self, timeout=None):
        if not self.is_set() and self.unset.acquire(True, -1 if timeout is None else timeout):
            self.unset.release()
        return self.is_set()

    def _at_fork_reinit(self):
        pass


cdef bint holds_threadings_lock() except -1:
    lock = getattr(threading, "_active_limbo_lock", None)
    return type(lock) is RLock and lock._is_owned()


cdef int release_threadings_lock() except -1:
    # From Python 3.14 an exception can land between taking a lock and the body of its ``with``. No
    # thread could start or end after that.
    while holds_threadings_lock():
        threading._active_limbo_lock.release()
    return 0


def _bootstrap(thread, at_end):
    try:
        type(thread)._bootstrap(thread)
    finally:
        release_threadings_lock()
        thread._started.set()
        at_end()


cdef object start_thread(target, at_end, name, bint daemon):
    # `at_end()` is the thread's last call, even if an exception kept it from reaching `target`.
    # Its context is empty: free-threaded Python would give it its starter's.
    options = {"context": contextvars.Context()} if sys.version_info >= (3, 14) else {}
    thread = threading.Thread(target=target, name=name, daemon=daemon, **options)
    thread._started = Started()
    thread._bootstrap = partial(_bootstrap, thread, at_end)
    cdef bint held = holds_threadings_lock()  # as it may be beneath a signal handler
    try:
        thread.start()
    finally:
        if not held:
            release_threadings_lock()
        del thread._bootstrap
    return thread


cdef int join_thread(thread, fp_time deadline) except -1:
    thread.join(0.05)
    while thread.is_alive() and fp_now() < deadline:
        unblock_threading()
        thread.join(0.05)
    return 0


cdef object name_this_thread():
    # Gives the system its name, and returns its Thread. A long name keeps the numbers at its end.
    thread = threading.current_thread()
    name = thread.name.encode("utf-8", "replace")
    if len(name) > FP_THREAD_NAME_SIZE:
        tail = NAME_TAIL.search(name)[0]
        head = name[:FP_THREAD_NAME_SIZE - len(tail)]
        name = head.decode("utf-8", "ignore").encode() + tail
    fp_name_thread(name)
    return thread
