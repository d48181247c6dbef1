"""The daemon's log: one line per change of state, on standard error."""

import logging

from nodetally.text import printable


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
