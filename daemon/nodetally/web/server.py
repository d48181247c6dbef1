"""Listening, and running uvicorn's HTTP protocol on our own loop.

uvicorn's `Server` is not used: it takes over the signals, and wakes ten times a second.
"""

import asyncio
import socket
import ssl

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from nodetally.settings import Settings, SettingsError
from nodetally.web.limits import IDLE_SECONDS, SLOW_SECONDS, BoundedProtocol, Lobby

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


async def serve_http(
    app: ASGIApp,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    most_connections: int,
    stopping: asyncio.Event,
) -> None:
    """Serve until `stopping` is set, then give the requests under way a moment to end."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        # Anything lower logs each malformed request, which lets a client fill the journal.
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_SECONDS,
    )
    state, lobby = ServerState(), Lobby(most_connections)
    server = await asyncio.get_running_loop().create_server(
        lambda: BoundedProtocol(lobby, config=config, server_state=state, app_state={}),
        sock=listener,
        backlog=_BACKLOG,
        ssl=tls,
        ssl_handshake_timeout=SLOW_SECONDS if tls else None,
        ssl_shutdown_timeout=SLOW_SECONDS if tls else None,
    )
    await stopping.wait()
    server.close()
    for connection in list(state.connections):
        connection.shutdown()
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=_DRAIN_SECONDS)
