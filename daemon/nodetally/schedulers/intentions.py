"""Logging what an adapter would have done, while `enforce` is false."""

import logging

_log = logging.getLogger("nodetally")


class Intentions:
    """Logs each skipped act once, and again only when its cause changes."""

    def __init__(self) -> None:
        self._said: dict[str, str | None] = {}

    def note(self, act: str, why: str | None) -> None:
        """`why` is None while there is no cause for the act."""
        if why is not None and why != self._said.get(act):
            _log.warning("enforce is false, or this would %s: %s", act, why)
        self._said[act] = why
