"""The C engine as a Python object, and the bodies of its threads."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.string cimport memset

from fastpool cimport fp_handler
from fastpool._native cimport Native, wrap_handler
from fastpool._os cimport FP_NEVER, fp_load, fp_lock, fp_time, fp_unlock
from fastpool._wait cimport ThisThread, deadline_after, duration, this_thread
from fastpool.net cimport _core as core
from fastpool.net._convert cimport check, exception_for, load_framing
from fastpool.net._core cimport fp_backend, fp_config, fp_engine, fp_socket, fp_stats, fp_worker
from fastpool.net._dispatch cimport Dispatcher, Host, install_hooks

from fastpool._errors import logger
from fastpool._signatures import HANDLER


cdef extern from *:
    """
    /* The hooks attach and detach the thread state that is saved here. */
    static int fp_run_detached(fp_worker *worker, fp_time until) {
        *(PyThreadState **)worker->host = PyEval_SaveThread();
        int done = fp_worker_run(worker, until);
        PyEval_RestoreThread(*(PyThreadState **)worker->host);
        return done;
    }
    """
    bint fp_run_detached(fp_worker *worker, fp_time until)

echo = wrap_handler(<void *>core.fp_echo)
discard = wrap_handler(<void *>core.fp_discard)


def pollers():
    """This platform's, best first."""
    names = []
    while core.fp_backend_at(len(names)) != NULL:
        names.append(core.fp_backend_at(len(names)).name.decode())
    return names


def on_socket_worker():
    return this_thread().serves_sockets


cdef class Engine:
    """Also a member of ``fastpool._lifecycle.servers``."""

    cdef fp_engine *engine
    cdef readonly object settings
    cdef readonly str poller
    cdef readonly bint started
    cdef unsigned long holder  # the thread that holds the registry for a fork, or 0
    cdef fp_time stop_when_let_go
    cdef object __weakref__

    def __init__(self, settings, str poller, fp_socket listener):
        """Owns ``listener`` once it succeeds. That is -1 for an engine that will adopt a socket."""
        cdef fp_config config
        memset(&config, 0, sizeof(config))
        install_hooks(&config.hooks)
        load_framing(&config.framing, settings.framing)
        if type(settings.handler) is Native:
            (<Native>settings.handler).expect(HANDLER)
            config.native = <fp_handler>(<Native>settings.handler).function
            config.user_data = (<Native>settings.handler).user_data
        config.tls = settings.ssl is not None
        config.report_open = settings.on_connect is not None
        config.report_close = settings.on_close is not None
        config.workers = settings.workers
        config.buffer_size = settings.buffer_size
        config.max_connections = settings.max_connections or <size_t>-1
        config.max_in_flight = settings.max_in_flight
        config.write_high_water = settings.write_high_water
        config.max_write_buffer = settings.max_write_buffer
        config.idle_timeout = duration(settings.idle_timeout)
        config.handshake_timeout = duration(settings.handshake_timeout)
        cdef const fp_backend *backend = core.fp_backend_at(pollers().index(poller))
        self.settings = settings
        self.poller = poller
        check(core.fp_engine_create(&config, backend, listener, &self.engine), NULL)

    def __dealloc__(self):
        if self.engine != NULL:
            core.fp_engine_destroy(self.engine)

    @property
    def stopping(self):
        return fp_load(&self.engine.stopping) != 0

    @property
    def forked(self):
        return fp_load(&self.engine.forked) != 0

    def begin(self):
        """Sets ``started``. If that is true, every ``run_`` method must now get its thread."""
        with nogil:
            self.started = core.fp_engine_start(self.engine)

    def await_threads(self):
        with nogil:
            core.fp_engine_await_threads(self.engine)

    def stop(self, timeout):
        cdef fp_time deadline = deadline_after(timeout)
        if self.holder == <unsigned long>PyThread_get_thread_ident():  # a finalizer, mid-fork
            self.stop_when_let_go = deadline
            return
        with nogil:
            core.fp_engine_stop(self.engine, deadline)

    def counts(self):
        cdef fp_stats stats
        core.fp_engine_stats(self.engine, &stats)
        return (
            stats.connections, stats.accepted, stats.messages,
            stats.bytes_received, stats.bytes_sent, stats.errors,
        )

    def run_acceptor(self):
        cdef int error = 1
        try:
            while error:
                with nogil:
                    error = core.fp_acceptor_run(self.engine)
                if error:
                    logger.error(
                        "cannot accept connections, and will keep trying: %r",
                        exception_for(error, NULL),
                    )
        finally:
            with nogil:
                core.fp_engine_leave(self.engine)

    def run_worker(self, size_t index):
        serve(self, index, None)

    def run_socket(self, sock):
        """Serves one connection to its end on this thread, in place of all the others."""
        serve(self, 0, sock)

    def begin_exit(self):
        self.stop(5.0)

    def finish_exit(self):
        pass

    def hold(self):
        with nogil:
            fp_lock(&self.engine.registry)
        self.holder = PyThread_get_thread_ident()

    def let_go(self):
        cdef fp_time deadline = self.stop_when_let_go
        if self.holder == <unsigned long>PyThread_get_thread_ident():
            self.holder = self.stop_when_let_go = 0
            fp_unlock(&self.engine.registry)
            if deadline:
                with nogil:
                    core.fp_engine_stop(self.engine, deadline)

    def after_fork(self):
        self.holder = 0
        core.fp_engine_disown(self.engine)


cdef int serve(Engine self, size_t index, sock) except -1:
    cdef Dispatcher dispatcher = Dispatcher.__new__(Dispatcher)
    settings = self.settings
    dispatcher.engine = self
    dispatcher.framing = &self.engine.config.framing
    dispatcher.handler = settings.handler
    dispatcher.on_connect = settings.on_connect
    dispatcher.on_close = settings.on_close
    dispatcher.on_error = settings.on_error
    dispatcher.ssl = settings.ssl
    dispatcher.zero_copy = settings.zero_copy
    dispatcher.lent = []

    cdef ThisThread thread = this_thread()
    cdef bint nested = thread.serves_sockets
    cdef fp_worker *worker = &self.engine.workers[index]
    cdef fp_socket adopted
    cdef int status
    cdef Host host
    host.dispatcher = <void *>dispatcher
    worker.host = &host
    if sock is not None:
        self.begin()
        if not self.started:
            raise RuntimeError("cannot serve a socket after interpreter shutdown")
    try:
        if sock is not None:
            adopted = sock.detach()
            with nogil:
                status = core.fp_engine_adopt(self.engine, adopted)
            check(status, NULL)
        thread.serves_sockets = True
        while not fp_run_detached(worker, thread.wake_by(FP_NEVER)):
            try:
                PyErr_CheckSignals()
            except BaseException:
                self.stop(0)
                fp_run_detached(worker, FP_NEVER)
                raise
    finally:
        thread.serves_sockets = nested
        with nogil:
            core.fp_engine_leave(self.engine)
    return 0
