"""The interface that every source has."""

from collections.abc import Callable
from typing import Protocol

# Takes one or more facts, which are merged together. A `DeviceEvent` and the entries of a
# `LogReport` happen once. Any other fact replaces the source's last one of its type.
Publish = Callable[..., None]


class Source(Protocol):
    """An input. It is given a `Publish` as it is made, and must never block the event loop.

    If it raises, it is started again. Its last facts stand meanwhile, and no other source stops.
    """

    async def poll(self) -> None:
        """Report once, as for a command that asks no daemon."""

    async def run(self) -> None:
        """Report until cancelled."""
