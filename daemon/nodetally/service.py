"""`nodetally serve`: the daemon from start to stop."""

import asyncio
import logging
import os
import resource
import signal
import socket

import uvloop

from nodetally import __version__, logs
from nodetally.feature_file import keep_current
from nodetally.settings import Settings
from nodetally.state import presence
from nodetally.tally import Tally
from nodetally.web.app import create_app
from nodetally.web.server import Server, listen
from nodetally.web.watch import MapWatch

_log = logging.getLogger("nodetally")


def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. Raises SettingsError if the settings cannot be put to work."""
    # Every watcher holds a descriptor, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    with listen(settings) as listener:
        logs.configure(settings.demo)
        address = settings.listen._replace(port=listener.getsockname()[1])
        url = f"http://{address.reachable()}"
        with presence.claim(settings.state_folder, url) as owner:
            _log.info("nodetally %s is listening on http://%s", __version__, address)
            uvloop.run(_run(settings, listener, owner))
    _log.info("stopped")


async def _run(settings: Settings, listener: socket.socket, owner: bool) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    tally = Tally(settings, os.environ, owner=owner)
    tally.ledger.on_event = logs.log_event
    if not owner:
        warning = f"another daemon holds {settings.state_folder}; carrying on from memory"
        tally.ledger.warn("state folder", warning)
    watch = MapWatch()
    tally.ledger.listeners.append(watch.update)
    # If either task fails, the daemon ends: a restart is better than a map that no one tends.
    async with asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(tally.run())]
        if settings.feature_file:
            background.append(tasks.create_task(keep_current(settings.feature_file, tally)))
        tasks.create_task(Server(create_app(tally, watch), stopping).serve([listener]))
        await stopping.wait()
        watch.close()
        for task in background:
            task.cancel()
