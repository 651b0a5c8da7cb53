"""The service's HTTP, over httptools. It knows no sockets.

GET /ad?id=N     logs the request, and answers with that ad's text
GET /click?id=N  only logs it
"""

from http import HTTPStatus
from typing import NamedTuple

import httptools

MAX_REQUEST = 16384


def response(status: HTTPStatus, body: bytes) -> bytes:
    head = b"HTTP/1.1 %d %b\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n"
    return head % (status, status.phrase.encode(), len(body)) + body


LOGGED = response(HTTPStatus.OK, b"logged\n")
NOT_FOUND = response(HTTPStatus.NOT_FOUND, b"not found\n")
BAD_REQUEST = response(HTTPStatus.BAD_REQUEST, b"bad request\n")
UNAVAILABLE = response(HTTPStatus.SERVICE_UNAVAILABLE, b"the database is unavailable\n")


def ad_response(text: bytes | None) -> bytes:
    if text is None:
        return NOT_FOUND
    return b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%b" % (
        len(text),
        text,
    )


class Request(NamedTuple):
    target: bytes
    key: bytes | None  # of the ad to read
    refusal: bytes | None  # the response, if there is nothing to do


class Parser:
    """One connection's."""

    def __init__(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.target = b""
        self.unfinished = 0  # bytes since a request last ended
        self.requests: list[Request] = []
        self.closing = False  # close the connection after these responses

    def feed(self, data: bytes) -> list[Request]:
        self.requests = []
        self.unfinished += len(data)
        try:
            self.parser.feed_data(data)
            malformed = self.unfinished > MAX_REQUEST
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            malformed = True
        if malformed and not self.closing:
            self.requests.append(Request(b"", None, BAD_REQUEST))
            self.closing = True
        return self.requests

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_message_complete(self) -> None:
        target, self.target, self.unfinished = self.target, b"", 0
        if self.closing:
            return
        path, _, key = target.partition(b"?id=")
        if self.parser.get_method() != b"GET" or len(target) > MAX_REQUEST or not target.isascii():
            self.requests.append(Request(target, None, BAD_REQUEST))
            self.closing = True
        elif key and path in (b"/ad", b"/click"):
            self.requests.append(Request(target, key if path == b"/ad" else None, None))
        else:
            self.requests.append(Request(target, None, NOT_FOUND))
        self.closing |= not self.parser.should_keep_alive()
