"""The daemon's log: one line per change of state, on standard error."""

import logging

from nodetally.model import Event
from nodetally.text import printable

_ROUTINE = ("ok", "healthy", "no_hardware", "starting", "paused", "open", "removed")


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A device's name must not be able to forge a line.
        return printable(super().formatMessage(record))


def configure(simulated: bool) -> None:
    """Send all logging to standard error."""
    handler = logging.StreamHandler()
    mark = "[simulated] " if simulated else ""
    handler.setFormatter(_Lines(f"%(asctime)s %(levelname)s {mark}%(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def log_event(event: Event) -> None:
    """Log a change of state."""
    level = logging.INFO if event.state in _ROUTINE else logging.WARNING
    headline = "" if event.kind == "warning" else f"{event.kind} {event.subject}: {event.state}"
    codes = f" ({', '.join(event.codes)})" if event.kind == "device" and event.codes else ""
    text = ": ".join(filter(None, (headline + codes, event.message)))
    logging.getLogger("nodetally").log(level, "%s", text, extra={"event": event})
