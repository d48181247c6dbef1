"""The limits of docs/security.md on what a client may send and hold.

uvicorn has no settings for them, and an ASGI middleware sees a request only once its head is
whole. So a gate stands between each socket and uvicorn, and passes on one checked request at a
time. It uses only asyncio's and ASGI's public interfaces, and so needs no particular uvicorn.
"""

import asyncio
import contextlib
import re
import resource
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import httptools
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from nodetally.api import wire
from nodetally.api.responses import PROBLEM_MEDIA_TYPE, Problem

MAX_TARGET_BYTES = 4096
MAX_HEAD_BYTES = 16384
MAX_HEADERS = 100
MAX_BODY_BYTES = 1024
MAX_PIPELINED = 32
MAX_CONNECTIONS = 10_000
# For a TLS handshake, for a request to arrive, and for a client to take a response.
SLOW_SECONDS = 5
IDLE_SECONDS = 30
# About this much of a response waits in the kernel for a slow reader, and this much in our buffer.
UNSENT_BYTES = 16384

_SPARE_DESCRIPTORS = 256
_LINGER_SECONDS = 1
_END_OF_HEAD = b"\r\n\r\n"
_CONTENT_LENGTH = re.compile(rb"\ncontent-length:\s*([0-9]+)")


def claim_descriptors() -> int:
    """Raise the limit on open files, often 1,024, and return how many connections it allows."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft := min(most, 1 << 16), most))
    return min(MAX_CONNECTIONS, max(soft - _SPARE_DESCRIPTORS, soft // 2))


class Connections:
    """The open connections."""

    def __init__(self, most: int) -> None:
        self.most = most
        # By the client's address and ours, which is how ASGI names a connection.
        self.gates: dict[object, Gate] = {}
        # Connections that are idle or do not read. At the limit, the oldest of these is closed.
        self.spare: OrderedDict[Gate, None] = OrderedDict()

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Tells each gate when its request is being answered."""

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            if gate := self.gates.get((scope["client"], scope["server"])):
                gate.answer_begins()
            try:
                await app(scope, receive, send)
            finally:
                if gate:
                    gate.answer_ends()

        return answer


class LimitingLoop(uvloop.Loop):
    """An event loop whose servers have gates. Only here can a TLS handshake be given a deadline."""

    def __init__(self, connections: Connections) -> None:
        super().__init__()
        self._connections = connections

    async def create_server(self, factory: Any, /, **options: Any) -> Any:  # type: ignore[override]
        """As asyncio's."""
        if options.get("ssl"):
            options |= dict(ssl_handshake_timeout=SLOW_SECONDS, ssl_shutdown_timeout=SLOW_SECONDS)
        return await super().create_server(lambda: Gate(factory(), self._connections), **options)


class _Refusal(Exception):
    """Its arguments are a status and a detail."""


def _request_length(data: bytes) -> int | None:
    """The length of the first request; None if it has not all come. Raises _Refusal."""
    head, end, _ = data.partition(_END_OF_HEAD)
    words = head.partition(b"\r\n")[0].split(b" ", 2)
    if len(words) > 1 and len(words[1]) > MAX_TARGET_BYTES:
        raise _Refusal(414, f"the request's target is over {MAX_TARGET_BYTES} bytes")
    if len(head) > MAX_HEAD_BYTES or head.count(b"\r\n") > MAX_HEADERS:
        raise _Refusal(431, f"the limits are {MAX_HEADERS} headers and {MAX_HEAD_BYTES} bytes")
    try:
        with contextlib.suppress(httptools.HttpParserUpgrade):
            httptools.HttpRequestParser(None).feed_data(head + end)
    except httptools.HttpParserError:
        raise _Refusal(400, "this is not a valid HTTP request") from None
    if not end:
        return None
    declared = _CONTENT_LENGTH.search(lowered := head.lower())
    body = float(declared[1]) if declared else 0
    if body > MAX_BODY_BYTES or b"\ntransfer-encoding:" in lowered:
        raise _Refusal(
            413, f"no route takes a body; the limit is {MAX_BODY_BYTES} bytes, unchunked"
        )
    length = len(head) + len(end) + int(body)
    return length if length <= len(data) else None


class Gate(asyncio.Protocol):
    """One connection. At any time it has one deadline, or none while a request is answered."""

    def __init__(self, http: asyncio.Protocol, connections: Connections) -> None:
        self._http = http
        self._connections = connections
        self._received = b""
        self._timer: asyncio.TimerHandle | None = None
        self._awaits_request = self._is_busy = self._is_blocked = self._is_refused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(UNSENT_BYTES)
        ends = (transport.get_extra_info(end) or () for end in ("peername", "sockname"))
        self._key = tuple(end[:2] for end in ends)
        self._http.connection_made(transport)
        connections = self._connections
        connections.gates[self._key], connections.spare[self] = self, None
        self._await_request()
        if len(connections.gates) > connections.most:
            oldest = next(iter(connections.spare))
            oldest._refuse(503, "too many connections")
            oldest._abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        self._http.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        # Blank lines between requests are allowed, but do not keep an idle connection open.
        if self._is_refused or not (self._received or data.strip(b"\r\n")):
            return
        self._received += data
        self._advance()

    def pause_writing(self) -> None:
        self._is_blocked, self._connections.spare[self] = True, None
        # One deadline for the whole response: renewing it would let a slow reader stay for good.
        if self._timer is None:
            self._set_deadline(SLOW_SECONDS, self._abort)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._is_blocked = False
        self._http.resume_writing()
        self._advance()

    def answer_begins(self) -> None:
        """The application has the request that was passed on."""
        self._awaits_request = False
        self._connections.spare.pop(self, None)
        self._cancel_deadline()

    def answer_ends(self) -> None:
        """The application is done, though its answer may still be in the buffer."""
        self._is_busy = False
        if self._connections.gates.get(self._key) is self:
            self._connections.spare[self] = None
            self._advance()

    def _advance(self) -> None:
        """Pass on the next request, if the last is done with and the next is whole."""
        self._received = self._received.lstrip(b"\r\n")
        if self._transport.is_closing():
            # Closing waits for the client to take what is buffered, which it may never do.
            self._set_deadline(SLOW_SECONDS, self._abort)
        elif self._received.count(_END_OF_HEAD) > MAX_PIPELINED + 1:
            self._abort()
        elif self._is_busy or self._is_blocked:
            if self._received:
                self._transport.pause_reading()
        elif self._received:
            self._await_request()
            self._pass_on_request()
        elif not self._awaits_request:
            self._transport.resume_reading()
            self._set_deadline(IDLE_SECONDS, self._abort)

    def _pass_on_request(self) -> None:
        try:
            length = _request_length(self._received)
        except _Refusal as refusal:
            self._refuse(*refusal.args)
            return
        if length is None or length == len(self._received):
            self._transport.resume_reading()
        if length is not None:
            request, self._received = self._received[:length], self._received[length:]
            self._is_busy = True
            self._http.data_received(request)

    def _await_request(self) -> None:
        if not self._awaits_request:
            self._awaits_request = True
            detail = f"no whole request came within {SLOW_SECONDS}s"
            self._set_deadline(SLOW_SECONDS, partial(self._refuse, 408, detail))

    def _refuse(self, status: int, detail: str) -> None:
        if self._is_refused or self._is_busy or self._is_blocked or self._transport.is_closing():
            # A refusal now could land in the middle of another response.
            self._abort()
            return
        self._is_refused, self._received = True, b""
        body = wire.dump(Problem.of(status, detail))
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            f"content-type: {PROBLEM_MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._transport.write(head.encode() + body)
        if self._transport.can_write_eof():
            self._transport.write_eof()
        # Closing with input unread resets the connection, and the client may miss the answer.
        self._transport.resume_reading()
        self._set_deadline(_LINGER_SECONDS, self._abort)

    def _abort(self) -> None:
        self._forget()
        self._transport.abort()

    def _forget(self) -> None:
        if self._connections.gates.get(self._key) is self:
            del self._connections.gates[self._key]
        self._connections.spare.pop(self, None)
        self._cancel_deadline()

    def _set_deadline(self, seconds: float, action: Callable[[], None]) -> None:
        self._cancel_deadline()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _cancel_deadline(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
