"""Running the application under uvicorn."""

import asyncio
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from nodetally.engine.engine import Engine
from nodetally.server.access import TokenGuard
from nodetally.server.app import create_app
from nodetally.server.limits import IDLE_SECONDS
from nodetally.server.listener import BACKLOG, Endpoint
from nodetally.server.watch import Watchers

_DRAIN_SECONDS = 1


class _Server(uvicorn.Server):
    """uvicorn's own main loop wakes ten times a second, only to see whether it should stop.

    That is much of an idle daemon's CPU, so this class waits on an event instead. If uvicorn
    renames `main_loop`, the only harm is that the waking comes back.
    """

    def __init__(self, config: uvicorn.Config, stopping: asyncio.Event) -> None:
        super().__init__(config)
        self._stopping = stopping

    async def main_loop(self) -> None:
        await self._stopping.wait()


async def serve_http(engine: Engine, endpoint: Endpoint, stopping: asyncio.Event) -> None:
    """Serve until `stopping` is set, then give the requests under way a moment to end."""
    watchers = Watchers(endpoint.connections.most)
    app: ASGIApp = create_app(engine, watchers)
    if token_file := engine.settings.token_file:
        app = TokenGuard(app, token_file, partial(engine.warn, "token"))
    tls = endpoint.tls
    config = uvicorn.Config(
        endpoint.connections.middleware(app),
        http="httptools",
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        ssl_context_factory=(lambda *_: tls) if tls else None,
        log_config=None,
        # Anything lower logs each malformed request, which lets a client fill the journal.
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        # Longer than the gate's own limit, which therefore applies.
        timeout_keep_alive=2 * IDLE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = _Server(config, stopping)
    async with asyncio.TaskGroup() as tasks:
        waking = partial(watchers.follow, engine.store)
        following = tasks.create_task(engine.supervise("waking the watchers", waking))
        # uvicorn handles the signals too while it serves, but the loop still hears of them.
        tasks.create_task(server.serve([endpoint.listener]))
        await stopping.wait()
        server.should_exit = True
        following.cancel()
        watchers.close()
