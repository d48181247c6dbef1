"""`nodetally serve`: the daemon from start to stop."""

import asyncio
import logging
import os
import signal
import socket
import ssl
from functools import partial

import uvloop
from starlette.types import ASGIApp

from nodetally import __version__, credentials, logs, systemd
from nodetally.feature_file import keep_current
from nodetally.settings import Settings
from nodetally.state import presence
from nodetally.tally import Tally
from nodetally.web.access import TokenGuard
from nodetally.web.app import create_app
from nodetally.web.limits import claim_descriptors
from nodetally.web.server import listen, serve_http
from nodetally.web.watch import MapWatch

_log = logging.getLogger("nodetally")


def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. Raises SettingsError if the settings cannot be put to work."""
    tls = credentials.for_server(settings)
    with listen(settings) as listener:
        logs.configure(settings)
        address = settings.listen._replace(port=listener.getsockname()[1])
        url = f"{settings.scheme}://{address.reachable()}"
        with presence.claim(settings.state_folder, url) as owner:
            _log.info("nodetally %s is listening on %s://%s", __version__, settings.scheme, address)
            uvloop.run(_run(settings, listener, tls, owner))
    _log.info("stopped")


async def _run(
    settings: Settings, listener: socket.socket, tls: ssl.SSLContext | None, owner: bool
) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    tally = Tally(settings, os.environ, owner=owner)
    tally.ledger.on_event = logs.log_event
    if not owner:
        warning = f"another daemon holds {settings.state_folder}; carrying on from memory"
        tally.ledger.warn("state folder", warning)
    most_connections = claim_descriptors()
    watch = MapWatch(most_connections)
    tally.ledger.listeners.append(watch.update)
    app: ASGIApp = create_app(tally, watch)
    if settings.token_file:
        app = TokenGuard(app, settings.token_file, partial(tally.ledger.warn, "token"))
    # If any task fails, the daemon ends: a restart is better than a map that no one tends.
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(serve_http(app, listener, tls, most_connections, stopping))
        background = [tasks.create_task(tally.run())]
        if "NOTIFY_SOCKET" in os.environ:
            background.append(tasks.create_task(systemd.report(tally)))
        if settings.feature_file:
            background.append(tasks.create_task(keep_current(settings.feature_file, tally)))
        await stopping.wait()
        systemd.notify("STOPPING=1")
        watch.close()
        for task in background:
            task.cancel()
