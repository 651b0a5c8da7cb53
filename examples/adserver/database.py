"""The service's PostgreSQL, through psycopg. What a request says reaches SQL only as parameters."""

import itertools
import logging
import secrets
import threading
from collections import deque
from typing import Any

import psycopg
from psycopg import pq

ADS = 1000
SCHEMA = """
    CREATE TABLE IF NOT EXISTS ads (key text PRIMARY KEY, body text NOT NULL);
    CREATE TABLE IF NOT EXISTS requests (batch bigint NOT NULL, target text NOT NULL);
    CREATE TABLE IF NOT EXISTS batches (id bigint PRIMARY KEY);
"""
SAMPLE_ADS = """
    INSERT INTO ads SELECT n, 'This is ad number ' || n FROM generate_series(1, %s) AS n
    WHERE NOT EXISTS (SELECT FROM ads)
"""
READ_AD = "SELECT body FROM ads WHERE key = $1"
# A batch whose commit went unconfirmed is sent again, and its id keeps it from counting twice.
WRITE_BATCH = """
    WITH fresh AS (INSERT INTO batches VALUES ($1) ON CONFLICT DO NOTHING RETURNING id)
    INSERT INTO requests SELECT id, target FROM fresh, unnest(string_to_array($2, ' ')) AS target
"""
READERS = 8
FLUSH_INTERVAL = 0.1
MAX_BATCH = 20_000
MAX_BACKLOG = 500_000  # requests that are not yet logged; past it the service answers 503

logger = logging.getLogger("adserver")


def create_tables(dsn: str) -> None:
    with psycopg.connect(dsn) as connection:
        connection.execute(SCHEMA)
        connection.execute(SAMPLE_ADS, [ADS])


class Backlog:
    """Requests that were answered and are not yet in the table."""

    def __init__(self) -> None:
        self.targets: deque[bytes] = deque()
        self.batch: list[bytes] | None = None  # the parameters of WRITE_BATCH, until it succeeds

    def next_batch(self) -> list[bytes] | None:
        if self.batch is None and self.targets:
            count = min(len(self.targets), MAX_BATCH)
            # A target holds no space: that is what ends it in HTTP.
            joined = b" ".join(self.targets.popleft() for _ in itertools.repeat(None, count))
            self.batch = [b"%d" % secrets.randbits(63), joined]
        return self.batch


class Database:
    """Each thread that calls it gets a connection of its own."""

    def __init__(self, dsn: str) -> None:
        self.dsn = dsn
        self.local = threading.local()
        self.backlog = Backlog()
        self.reachable = True

    @property
    def available(self) -> bool:
        return self.reachable and len(self.backlog.targets) < MAX_BACKLOG

    def disconnect(self) -> None:
        connection: psycopg.Connection[Any] | None = vars(self.local).pop("connection", None)
        if connection is not None:
            connection.close()

    def connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(
            self.dsn,
            autocommit=True,
            connect_timeout=5,
            tcp_user_timeout=5000,
            client_encoding="utf8",
        )
        self.local.connection = connection
        connection.execute("SET statement_timeout = '5s'")
        for name, statement in [(b"read", READ_AD), (b"write", WRITE_BATCH)]:
            connection.pgconn.prepare(name, statement.encode())
        return connection

    def execute(self, statement: bytes, parameters: list[bytes]) -> pq.abc.PGresult:
        """By psycopg's libpq layer: one call, which waits for the server without the GIL."""
        connection = getattr(self.local, "connection", None)
        try:
            result = (connection or self.connect()).pgconn.exec_prepared(statement, parameters)
            if result.status not in (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK):
                raise psycopg.OperationalError(result.error_message.decode(errors="replace"))
            return result
        except psycopg.Error:
            self.disconnect()
            if connection is None:
                raise
        return self.execute(statement, parameters)  # that one may have outlived a restart

    def read_ad(self, key: bytes) -> bytes | None:
        result = self.execute(b"read", [key])
        return result.get_value(0, 0) if result.ntuples else None

    def flush(self) -> bool:
        """Writes the backlog, and learns whether the database is there. One call at a time."""
        try:
            if self.backlog.next_batch() is None:
                self.read_ad(b"")
            for _ in range(2 + len(self.backlog.targets) // MAX_BATCH):
                if batch := self.backlog.next_batch():
                    self.execute(b"write", batch)
                    self.backlog.batch = None
        except psycopg.Error as error:
            if self.reachable:
                logger.error("the database is unavailable: %s", error)
            self.reachable = False
        else:
            self.reachable = True
        return self.reachable
