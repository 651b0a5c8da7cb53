"""An SMTP sink, which prints a line for each mail: smtp.py [ADDRESS [PEM]]

With a PEM file that holds a key and its certificate, it offers STARTTLS. When it is told to stop,
it lets a mail that has begun finish, and says goodbye to everybody else.
"""

import hashlib
import ssl
import sys
from dataclasses import dataclass, field

import fastpool

GOODBYE = b"421 Shutting down"


@dataclass
class Mail:
    recipients: int = 0
    in_body: bool = False
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)


class Sink:
    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self.tls = tls
        self.closing = False

    def on_shutdown(self, conn: fastpool.Connection) -> None:
        self.closing = True
        self.dismiss_if_idle(conn)

    def dismiss_if_idle(self, conn: fastpool.Connection) -> None:
        if self.closing and conn.state is None:
            conn.send(GOODBYE)
            conn.close()

    def on_line(self, conn: fastpool.Connection, line: bytes) -> None:
        if conn.state is not None and conn.state.in_body:
            self.on_body(conn, conn.state, line)
        elif line.upper() == b"QUIT":
            conn.send(b"221 Bye")
            conn.close()
        else:
            conn.send(self.on_command(conn, conn.state, line[:8].upper()))
        self.dismiss_if_idle(conn)

    def on_body(self, conn: fastpool.Connection, mail: Mail, line: bytes) -> None:
        if line != b".":
            mail.digest.update(line.removeprefix(b".") + b"\r\n")
            return
        how = "TLS" if conn.ssl_object else "plain"
        print(f"{mail.recipients} {how} {mail.digest.hexdigest()}", flush=True)
        conn.state = None
        conn.send(b"250 Taken")

    def on_command(self, conn: fastpool.Connection, mail: Mail | None, command: bytes) -> bytes:
        tls = None if conn.ssl_object else self.tls
        match command[:4]:
            case b"EHLO" | b"HELO" | b"RSET":
                conn.state = None
                if tls and command.startswith(b"EHLO"):
                    conn.send(b"250-sink")
                    return b"250 STARTTLS"
            case b"STAR" if tls and command == b"STARTTLS":
                conn.state = None  # nothing that was said in the clear may count
                conn.start_tls(tls)
                return b"220 Go ahead"
            case b"MAIL" if mail is None:
                conn.state = Mail()
            case b"RCPT" if mail is not None:
                mail.recipients += 1
            case b"DATA" if mail is not None and mail.recipients:
                mail.in_body = True
                return b"354 End with a dot"
            case b"MAIL" | b"RCPT" | b"DATA":
                return b"503 Out of order"
            case other if other != b"NOOP":
                return b"502 Not implemented"
        return b"250 OK"


if __name__ == "__main__":
    context = None
    if len(sys.argv) > 2:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(sys.argv[2])
    sink = Sink(context)
    fastpool.serve(
        sink.on_line,
        sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:2525",
        framing=fastpool.Lines(b"\r\n", max_size=4096),
        workers=1,
        idle_timeout=300,
        on_connect=lambda conn: conn.send(b"220 sink"),
        on_shutdown=sink.on_shutdown,
    )
