"""`nodetally serve`: the daemon from start to stop."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from nodetally import __version__
from nodetally.engine.assembly import attach_sources
from nodetally.engine.engine import Engine
from nodetally.engine.followers import downtime, feature_file
from nodetally.engine.followers.systemd import feed_watchdog, report_status
from nodetally.server.limits import Connections, LimitingLoop, claim_descriptors
from nodetally.server.listener import Endpoint, listen
from nodetally.settings import Settings
from nodetally.state.claim import Claim, claim_folder
from nodetally.system import capabilities, credentials, logs, systemd
from nodetally.system.clock import Clock
from nodetally.system.threads import DISK_SECONDS, in_thread

# The longest that the import of the web libraries waits for the first scan of the host.
_HEAD_START_SECONDS = 0.2
_log = logging.getLogger("nodetally")


def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. Raises SettingsError if the settings cannot be put to work."""
    capabilities.withhold_syslog_from_children()
    tls = credentials.for_server(settings)
    with listen(settings) as listener:
        logs.configure(settings)
        address = settings.listen._replace(port=listener.getsockname()[1])
        url = f"{settings.scheme}://{address.reachable()}"
        connections = Connections(claim_descriptors())
        with (
            claim_folder(settings.state_folder, url) as claim,
            asyncio.Runner(loop_factory=partial(LimitingLoop, connections)) as runner,
        ):
            runner.run(_run(settings, Endpoint(listener, address, tls, connections), claim))
    _log.info("stopped")


async def _run(settings: Settings, endpoint: Endpoint, claim: Claim) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    engine = Engine(settings, os.environ, Clock(), is_owner=claim.is_ours, on_event=logs.log_event)
    attach_sources(engine, resident=True)

    async with _outlasting_sighup(), asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(engine.run())]
        if not claim.is_ours:
            background.append(tasks.create_task(_take_over(claim, engine)))
        await _let_workers_start(engine)
        # This import is half of our start, and the vendors' libraries open meanwhile.
        from nodetally.server.serving import serve_http

        engine.start_deadline()
        tasks.create_task(serve_http(engine, endpoint, stopping))
        url = f"{settings.scheme}://{endpoint.address}"
        _log.info("nodetally %s is listening on %s", __version__, url)
        for name, job in _followers(engine, claim).items():
            background.append(tasks.create_task(engine.supervise(name, job)))
        await stopping.wait()
        systemd.notify("STOPPING=1")
        for task in background:
            task.cancel()
        with contextlib.suppress(OSError, TimeoutError):
            await asyncio.wait_for(in_thread(claim.touch), DISK_SECONDS)


def _followers(engine: Engine, claim: Claim) -> dict[str, Callable[[], Awaitable[None]]]:
    jobs: dict[str, Callable[[], Awaitable[None]]] = {}
    jobs["keeping a heartbeat"] = partial(downtime.keep_time, claim, engine)
    if systemd.is_listening():
        jobs["reporting to systemd"] = partial(report_status, engine.store)
        if seconds := systemd.watchdog_seconds():
            jobs["feeding the watchdog"] = partial(feed_watchdog, engine, seconds)
    if path := engine.settings.feature_file:
        jobs["writing the feature file"] = partial(feature_file.keep_current, path, engine)
    return jobs


async def _let_workers_start(engine: Engine) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_HEAD_START_SECONDS):
            await engine.store.first_node()
            # The first node has woken the vendors' sources too. Let them have their turn.
            await asyncio.sleep(0.005)


async def _take_over(claim: Claim, engine: Engine) -> None:
    folder = engine.settings.state_folder
    engine.warn("state folder", f"another daemon holds {folder}; carrying on from memory")
    # Our records can be combined with the stored ones only once a merge has tied them to a boot.
    await engine.store.first_node()
    await in_thread(claim.wait)
    await engine.take_over()
    engine.warn("state folder", None)
    _log.info("took over %s", folder)


@contextlib.asynccontextmanager
async def _outlasting_sighup() -> AsyncIterator[None]:
    loop = asyncio.get_running_loop()
    message = "SIGHUP: settings are not reloaded; restart the daemon to change them"
    # The loop's own handlers are reset as it closes, which would make the signal fatal again.
    signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(_log.warning, message))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
