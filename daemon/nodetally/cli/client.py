"""One HTTP request. http.client ignores proxy variables, which must not divert a local call."""

import http.client
import ssl
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from nodetally.outputs.verdict import CannotTellError, RefusedError

_MAX_REPLY_BYTES = 64 << 20


class NobodyThereError(CannotTellError):
    """Nothing listens at the address."""


def get(
    base: str,
    path: str,
    timeout: float,
    headers: Mapping[str, str],
    tls: Callable[[], ssl.SSLContext],
) -> tuple[int, bytes]:
    """The status and the body. Raises RefusedError for a wrong URL, else CannotTellError."""
    try:
        parts = urlsplit(base)
        if parts.username is not None:
            raise RefusedError("a URL must not hold a user name or a password")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must begin with http:// or https://")
        secure = parts.scheme == "https"
        address = parts.hostname, parts.port or (443 if secure else 80)
        connection = (
            http.client.HTTPSConnection(*address, timeout=timeout, context=tls())
            if secure
            else http.client.HTTPConnection(*address, timeout=timeout)
        )
    except (ValueError, http.client.InvalidURL) as error:
        raise RefusedError(f"{base!r} is not a usable URL: {error}") from None
    try:
        connection.request("GET", parts.path.rstrip("/") + path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read(_MAX_REPLY_BYTES)
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        kind = NobodyThereError if isinstance(error, ConnectionRefusedError) else CannotTellError
        raise kind(f"no answer from {base}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        connection.close()
