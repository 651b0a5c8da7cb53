"""One plain function, which parses JSON and may sleep, on each kind of server. It echoes."""

import asyncio
import functools
import importlib
import itertools
import json
import socket
import socketserver
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cli
import peers
import processes

import fastpool

THREADS = 32
ONE_IN = 50
TEXT = '{"id": 4711, "method": "lookup", "params": {"keys": ["a", "b", "c"], "fresh": true}}'
Work = Callable[[bytes], bytes]


def make_work(name: str, sleep: Callable[[float], object]) -> Work:
    calls = itertools.count()

    def parse(data: bytes) -> bytes:
        json.loads(TEXT)
        return data

    def seldom_sleep(data: bytes) -> bytes:
        json.loads(TEXT)
        if not next(calls) % ONE_IN:
            sleep(0.005)
        return data

    def always_sleep(data: bytes) -> bytes:
        sleep(0.002)
        return data

    return {"parse": parse, "seldom": seldom_sleep, "sleep": always_sleep}[name]


def serve_connection(work: Work, sock: socket.socket, *_: object) -> None:
    peers.no_delay(sock)
    try:
        while data := sock.recv(65536):
            sock.sendall(work(data))
    except ConnectionError:
        pass


def on_socketserver(work: Work, listener: socket.socket) -> None:
    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True

    with Server(("", 0), functools.partial(serve_connection, work), False) as server:  # type: ignore[arg-type]
        server.socket.close()
        server.socket = listener
        processes.announce(listener.getsockname(), "socketserver")
        server.serve_forever()


def on_gevent(name: str, listener: socket.socket) -> None:
    work = make_work(name, importlib.import_module("gevent").sleep)
    where = listener.getsockname()
    green = importlib.import_module("gevent.socket").socket(fileno=listener.detach())
    server = importlib.import_module("gevent.server").StreamServer(
        green, functools.partial(serve_connection, work)
    )
    processes.announce(where, "gevent")
    server.serve_forever()


def on_loop(work: Work, listener: socket.socket, loop: str, in_executor: bool) -> None:
    executor = ThreadPoolExecutor(THREADS)

    class InLine(peers.Peer, asyncio.Protocol):
        def data_received(self, data: bytes) -> None:
            self.write(work(data))

    class InExecutor(peers.Peer, asyncio.Protocol):
        """The client waits for each reply, so there is no order to keep."""

        def data_received(self, data: bytes) -> None:
            future = asyncio.get_running_loop().run_in_executor(executor, work, data)
            future.add_done_callback(self.reply)

        def reply(self, future: asyncio.Future[bytes]) -> None:
            self.write(future.result())

    protocol = InExecutor if in_executor else InLine
    peers.run(loop, lambda: peers.serve_protocol(listener, protocol, loop))


def on_fastpool(work: Work, listener: socket.socket, kind: str, workers: int | None) -> None:
    if kind == "pool":
        pool = fastpool.Pool(THREADS)
        server = fastpool.Server(lambda _, data: pool.submit(work, data), listener)
    elif kind == "workers":
        server = fastpool.Server(lambda _, data: work(data), listener, workers=workers)
    else:
        server = fastpool.Server(lambda _, data: work(data), listener, threads=THREADS)
    with server:
        processes.announce(server.address, f"fastpool, {kind}")
        server.serve_forever()


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_address()
    parser.add_argument("work", choices=["parse", "seldom", "sleep"])
    kinds = ["threads", "workers", "pool", "loop", "executor", "socketserver", "gevent"]
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--loop", choices=peers.LOOPS, default=peers.USUAL_LOOP)
    parser.add_argument("--workers", type=cli.positive)
    options = parser.parse_args()
    work = make_work(options.work, time.sleep)
    with peers.listen(options.addr) as listener:
        if options.kind == "gevent":
            on_gevent(options.work, listener)
        elif options.kind == "socketserver":
            on_socketserver(work, listener)
        elif options.kind in ("loop", "executor"):
            on_loop(work, listener, options.loop, options.kind == "executor")
        else:
            on_fastpool(work, listener, options.kind, options.workers)


if __name__ == "__main__":
    cli.run(main)
