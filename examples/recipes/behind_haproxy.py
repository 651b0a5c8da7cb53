"""A server for haproxy.cfg, which answers each line with the address of the client that sent it.

behind_haproxy.py ADDRESS [NAME]
"""

import sys

import fastpool

pool = fastpool.Pool(4)


def answer(conn: fastpool.Connection, line: bytes) -> bytes:
    host, port = conn.peer[:2]
    return f"{sys.argv[-1]} {host} {port} ".encode() + line


if __name__ == "__main__":
    fastpool.serve(
        lambda conn, line: pool.submit_later(0.005, answer, conn, line),  # as if it were work
        sys.argv[1],
        framing=fastpool.Lines(),
        proxy_protocol=True,
    )
