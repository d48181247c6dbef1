"""Running uvicorn's HTTP protocol on our own loop.

uvicorn's `Server` is not used: it takes over the signals, and wakes ten times a second.
"""

import asyncio
import socket
import ssl
from functools import partial

from starlette.types import ASGIApp
from uvicorn.config import Config
from uvicorn.server import ServerState

from nodetally.tally import Tally
from nodetally.web.access import TokenGuard
from nodetally.web.app import create_app
from nodetally.web.limits import (
    IDLE_SECONDS,
    SLOW_SECONDS,
    BoundedProtocol,
    Lobby,
    claim_descriptors,
)
from nodetally.web.listener import BACKLOG
from nodetally.web.watch import MapWatch

_DRAIN_SECONDS = 1


async def serve_http(
    tally: Tally, listener: socket.socket, tls: ssl.SSLContext | None, stopping: asyncio.Event
) -> None:
    """Serve until `stopping` is set, then give the requests under way a moment to end."""
    most_connections = claim_descriptors()
    watch = MapWatch(most_connections)
    tally.ledger.follow(watch.update)
    app: ASGIApp = create_app(tally, watch)
    if token_file := tally.settings.token_file:
        app = TokenGuard(app, token_file, partial(tally.ledger.warn, "token"))
    config = Config(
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
    config.load()
    state, lobby = ServerState(), Lobby(most_connections)
    server = await asyncio.get_running_loop().create_server(
        lambda: BoundedProtocol(lobby, config=config, server_state=state, app_state={}),
        sock=listener,
        backlog=BACKLOG,
        ssl=tls,
        ssl_handshake_timeout=SLOW_SECONDS if tls else None,
        ssl_shutdown_timeout=SLOW_SECONDS if tls else None,
    )
    await stopping.wait()
    watch.close()
    server.close()
    for connection in list(state.connections):
        connection.shutdown()
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=_DRAIN_SECONDS)
