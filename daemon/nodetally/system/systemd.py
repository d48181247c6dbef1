"""Speaking to systemd, as sd_notify(3) describes."""

import contextlib
import os
import socket


def notify(message: str) -> None:
    """Send one message, if systemd is listening."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as channel:
            abstract = address.startswith("@")
            channel.sendto(message.encode(), "\0" + address[1:] if abstract else address)


def is_listening() -> bool:
    """Whether systemd started us, and waits to hear from us."""
    return "NOTIFY_SOCKET" in os.environ


def watchdog_seconds() -> float | None:
    """The longest that systemd waits for `WATCHDOG=1`; None if it does not."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    return int(microseconds) / 1e6 or None if microseconds.isdecimal() else None
