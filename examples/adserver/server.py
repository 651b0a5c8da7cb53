"""An HTTP service in front of PostgreSQL: its handler parses, queries and answers.

Try it with: curl 'http://127.0.0.1:8080/ad?id=7'
"""

import argparse
import contextlib
import sys
import time

import psycopg
import web
from cluster import Cluster
from database import FLUSH_INTERVAL, READERS, Database, create_tables

import fastpool

LAST_FLUSH_TIMEOUT = 30


def respond(database: Database, request: web.Request) -> bytes:
    """Blocks only if the request has a key. Logs every request that it does not refuse."""
    if request.refusal:
        return request.refusal
    if not database.available:
        return web.UNAVAILABLE
    try:
        response = web.ad_response(database.read_ad(request.key)) if request.key else web.LOGGED
    except psycopg.Error:
        return web.UNAVAILABLE
    database.backlog.targets.append(request.target)
    return response


def write_the_rest(database: Database) -> None:
    deadline = time.monotonic() + LAST_FLUSH_TIMEOUT
    while database.backlog.next_batch() and (database.flush() or time.monotonic() < deadline):
        time.sleep(FLUSH_INTERVAL)
    while batch := database.backlog.next_batch():
        print(
            *(f"not logged: {target}" for target in batch[1].decode().split()),
            sep="\n",
            file=sys.stderr,
        )
        database.backlog.batch = None


def run(address: str, dsn: str) -> None:
    create_tables(dsn)
    database = Database(dsn)

    def handle(conn: fastpool.Connection, data: bytes) -> bytes:
        parser = conn.state = conn.state or web.Parser()
        requests = parser.feed(data)
        if parser.closing:
            conn.close()  # after the responses below
        return b"".join([respond(database, request) for request in requests])

    with fastpool.Pool(1) as writer:
        writer.schedule(FLUSH_INTERVAL, database.flush)
        fastpool.serve(handle, address, threads=READERS, idle_timeout=60)
    write_the_rest(database)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--addr", default="127.0.0.1:8080", help="(%(default)s)")
    parser.add_argument("--dsn", help="a database to use, in place of a temporary one")
    options = parser.parse_args()
    try:
        with contextlib.ExitStack() as stack:
            run(options.addr, options.dsn or stack.enter_context(Cluster()).dsn)
    except (OSError, ValueError, psycopg.Error) as error:
        sys.exit(f"{parser.prog}: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
