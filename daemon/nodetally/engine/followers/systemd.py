"""Telling systemd that we are ready, how the node is, and that the loop still turns."""

from nodetally.engine.engine import Engine
from nodetally.engine.store import NodeStore
from nodetally.outputs.check import check_node
from nodetally.system.systemd import notify
from nodetally.text import printable
from nodetally.verdicts import totals


async def report_status(store: NodeStore) -> None:
    """Say READY after the first poll, whatever it found, and keep the status line current."""
    shown = None
    async for node in store.follow():
        if store.ready_node() is None:
            continue
        status, line = check_node(node)
        line = f"{printable(totals(node))}; {line}" if status else line
        if line != shown:
            notify(f"STATUS={line}")
        if shown is None:
            notify("READY=1")
        shown = line


async def feed_watchdog(engine: Engine, seconds: float) -> None:
    """From READY on, feed a watchdog that waits for so many seconds."""
    while True:
        await engine.clock.sleep(seconds / 4)
        if engine.store.ready_node() and engine.is_alive():
            notify("WATCHDOG=1")
