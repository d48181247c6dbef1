"""The daemon's log: one line per change of state, on standard error."""

import json
import logging
import os
import sys
from dataclasses import asdict
from datetime import UTC, datetime

from nodetally.api import Event
from nodetally.settings import Settings
from nodetally.text import printable

_ROUTINE = (
    *("ok", "healthy", "no_hardware", "paused", "resumed", "open", "cordoned", "uncordoned"),
    *("cleared", "removed", "rebooted", "driver_changed", "power_limit_changed", "down"),
    "repaired",
)
_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}


class _Lines(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._journal = _stderr_is_journal()

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message, simulated = super().format(record), self._settings.demo
        if self._settings.log_format == "json":
            event = asdict(record.event) if hasattr(record, "event") else {}
            fields = {"time": time, "level": record.levelname.lower(), "message": message}
            line = json.dumps({**event, **fields, "simulated": simulated})
        else:
            # A device's name must not be able to forge a line.
            line = printable(f"[simulated] {message}" if simulated else message)
            # The journal keeps the time itself, and takes the level from the prefix.
            line = line if self._journal else f"{time} {record.levelname} {line}"
        return f"<{_SYSLOG_PRIORITIES.get(record.levelno, 3)}>{line}" if self._journal else line


def _stderr_is_journal() -> bool:
    status = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def configure(settings: Settings) -> None:
    """Send all logging to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(settings))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def log_event(event: Event) -> None:
    """Log a change of state."""
    level = logging.INFO if event.state in _ROUTINE else logging.WARNING
    headline = "" if event.kind == "warning" else f"{event.kind} {event.subject}: {event.state}"
    codes = f" ({', '.join(event.codes)})" if event.kind == "device" and event.codes else ""
    by = f" by {event.by}" if event.by else ""
    text = ": ".join(filter(None, (headline + codes + by, event.message)))
    logging.getLogger("nodetally").log(level, "%s", text, extra={"event": event})
