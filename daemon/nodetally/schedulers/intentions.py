"""Logging what an adapter would have done, while `enforce` is false."""

import logging

_log = logging.getLogger("nodetally")


class Intentions:
    """Logs each act that is left undone once, for as long as its cause stays the same."""

    def __init__(self) -> None:
        self._said: dict[str, str | None] = {}

    def note(self, act: str, why: str | None) -> None:
        """`why` is None while there is no cause for the act."""
        if why is not None and why != self._said.get(act):
            _log.warning("enforce is false, or this would %s: %s", act, why)
        self._said[act] = why
