"""Responses, rendered on first use after a merge and kept until the next."""

from collections.abc import Callable
from typing import NamedTuple, Self

from fastapi import Request, Response
from prometheus_client import exposition
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from nodetally.api import Node
from nodetally.engine.store import NodeStore

# The answers of these routes depend on nothing but the node and the `Variant`.
_SERVED_FROM_CACHE = ("/metrics", "/metrics/dcgm", "/v1/resources", "/v1/devices")


class Variant(NamedTuple):
    """What tells one rendering from another. There are few, so the cache is bounded."""

    path: str
    open_metrics: bool = False
    gzip: bool = False

    @classmethod
    def wanted_by(cls, path: str, headers: Headers) -> Self:
        """The rendering that a request asks for."""
        if not path.startswith("/metrics"):
            return cls(path)
        open_metrics = "application/openmetrics-text" in headers.get("accept", "")
        return cls(path, open_metrics, exposition.gzip_accepted(headers.get("accept-encoding", "")))


class ResponseCache:
    """Holds the responses for the current node. Data that goes stale makes a new node too."""

    def __init__(self, store: NodeStore) -> None:
        self._store = store
        self._node: Node | None = None
        self._responses: dict[Variant, Response] = {}

    def get(self, node: Node, request: Request, render: Callable[[Variant], Response]) -> Response:
        """The response to a request, rendered now if this is the first for this node."""
        if node is not self._node:
            self._node, self._responses = node, {}
        variant = Variant.wanted_by(request.scope["path"], request.headers)
        if (response := self._responses.get(variant)) is None:
            response = self._responses[variant] = render(variant)
        return response

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Answers a plain, repeated request as any HTTP cache would: without asking the route."""

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            await (self._hit(scope) or app)(scope, receive, send)

        return answer

    def _hit(self, scope: Scope) -> Response | None:
        path, headers = scope["path"], Headers(scope=scope)
        is_plain = (
            scope["method"] == "GET"
            and not scope["query_string"]
            and "if-none-match" not in headers
        )
        if is_plain and path in _SERVED_FROM_CACHE and self._store.node() is self._node:
            return self._responses.get(Variant.wanted_by(path, headers))
        return None
