"""Listening, and running uvicorn on our own loop and signals."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from nodetally.settings import Settings, SettingsError

_BACKLOG = 4096
_DRAIN_SECONDS = 1


def listen(settings: Settings) -> socket.socket:
    """Bind before anything else is started. `[::]` takes IPv4 as well."""
    host, port = settings.listen
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=_BACKLOG,
            dualstack_ipv6=host == "::",
        )
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise SettingsError(f"listen: cannot listen on {settings.listen}: {cause}") from None


class Server(uvicorn.Server):
    """uvicorn, less its signal handlers and its ten wake-ups a second."""

    def __init__(self, app: ASGIApp, stopping: asyncio.Event) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                # Anything lower logs each malformed request, which lets a client fill the journal.
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                backlog=_BACKLOG,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
        )
        self._stopping = stopping

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._stopping.wait()
