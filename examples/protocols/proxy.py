"""A TCP proxy with backpressure and half-close: proxy.py ADDRESS UPSTREAM

Each connection's ``state`` is the one at the other side. Both are on one worker, as they would
be with more workers, so their callbacks never overlap.
"""

import contextlib
import logging
import sys
from concurrent.futures import Future

import fastpool

HIGH_WATER = 2**18


def relay(conn: fastpool.Connection, data: memoryview) -> None:
    other = conn.state
    other.send(data)
    if other.buffered > HIGH_WATER:
        conn.pause_reading()


def on_drain(conn: fastpool.Connection) -> None:
    conn.state.resume_reading()


def on_eof(conn: fastpool.Connection) -> bool:
    conn.state.write_eof()
    return True  # once both directions have ended, each connection closes by itself


def on_close(conn: fastpool.Connection, error: BaseException | None) -> None:
    if conn.state is not None and error is not None:
        conn.state.abort()  # so that a stream that was cut never looks whole
    elif conn.state is not None:
        conn.state.close()
    conn.state = None


class Proxy:
    def __init__(self, address: str, upstream: str) -> None:
        self.upstream = upstream
        self.server = fastpool.Server(
            relay,
            address,
            workers=1,
            zero_copy=True,
            write_high_water=HIGH_WATER,
            on_connect=self.on_client,
            on_eof=on_eof,
            on_drain=on_drain,
            on_close=on_close,
        )

    def on_client(self, client: fastpool.Connection) -> None:
        def join(upstream: fastpool.Connection) -> None:
            upstream.state, client.state = client, upstream
            client.resume_reading()
            if client.closed:
                upstream.abort()

        def check(future: Future[fastpool.Connection]) -> None:
            if error := future.exception():
                logging.warning("%s", error)
                client.abort()

        client.pause_reading()
        self.server.connect(
            self.upstream,
            relay,
            timeout=10,
            on_connect=join,
            on_eof=on_eof,
            on_drain=on_drain,
            on_close=on_close,
        ).add_done_callback(check)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with contextlib.suppress(KeyboardInterrupt):
        Proxy(sys.argv[1], sys.argv[2]).server.serve_forever()
