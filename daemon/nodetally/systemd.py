"""Telling systemd that we are ready, how the node is, and that the loop still turns."""

import asyncio
import contextlib
import os
import socket

from nodetally.model import Node
from nodetally.outputs import verdict
from nodetally.tally import Tally
from nodetally.text import printable


def notify(message: str) -> None:
    """Send one message, if systemd is listening."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as channel:
            abstract = address.startswith("@")
            channel.sendto(message.encode(), "\0" + address[1:] if abstract else address)


async def report(tally: Tally) -> None:
    """Say READY after the first poll, whatever it found; then feed the watchdog until cancelled."""
    shown = ""

    def show(node: Node) -> None:
        nonlocal shown
        status, line = verdict.check(node)
        line = f"{printable(verdict.totals(node))}; {line}" if status else line
        if line != shown:
            shown = line
            notify(f"STATUS={line}")

    while tally.node() is None:  # noqa: ASYNC110 (a deadline may end this, not a merge)
        await asyncio.sleep(0.05)
    tally.ledger.follow(show)
    notify("READY=1")
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    while microseconds.isdecimal() and int(microseconds):
        if tally.is_alive():
            notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 4e6)
