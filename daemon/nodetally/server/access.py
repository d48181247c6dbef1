"""Asking for the bearer token."""

import hashlib
import hmac
from collections.abc import Callable
from pathlib import Path

from starlette.types import ASGIApp, Receive, Scope, Send

from nodetally.server.page import page
from nodetally.server.problems import problem
from nodetally.settings import SettingsError
from nodetally.system.credentials import read_token

OPEN_PATHS = ("/healthz", "/readyz")
_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="nodetally"'}


class TokenGuard:
    """Reads the file for each request, so that replacing it takes effect at once."""

    def __init__(self, app: ASGIApp, path: Path, warn: Callable[[str | None], None]) -> None:
        self._app = app
        self._path = path
        self._warn = warn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if scope["path"] in OPEN_PATHS or self._admits(headers):
            await self._app(scope, receive, send)
            return
        # A browser's refusal is the status page, which holds no data and asks for the token.
        browser = scope["path"] == "/" and b"text/html" in headers.get(b"accept", b"")
        refusal = page(401) if browser else problem(401, "a valid bearer token is needed")
        refusal.headers.update(_CHALLENGE)
        await refusal(scope, receive, send)

    def _admits(self, headers: dict[bytes, bytes]) -> bool:
        try:
            token = read_token(self._path)
        except SettingsError as error:
            self._warn(f"{error}; every request is refused")
            return False
        self._warn(None)
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        # Digests all have one length, so the comparison's time does not reveal the token's length.
        ours, theirs = (hashlib.sha256(text).digest() for text in (token, given.strip()))
        return hmac.compare_digest(ours, theirs) and scheme.lower() == b"bearer"
