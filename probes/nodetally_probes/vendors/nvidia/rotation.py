"""Asking for what changes slowly only now and then: each call takes the driver's lock."""

import math
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

# Polls between two runs of a query. Even a name is asked again, in case the library was wrong.
SLOW, FIXED = 4, 60
# So many polls, or fewer where that would take longer than a minute.
EACH_MINUTE = 12
# A field value's id, or its id and its scope.
Field = int | tuple[int, int]


class _Kept(NamedTuple):
    answer: Any
    due: int
    basis: object
    # The time by which the query must have been repeated, whatever the count of polls.
    latest: float


class Rotation:
    """One GPU's remembered answers, each with the poll in which it is due again."""

    def __init__(self, offset: int = 0, slow_polls: int = SLOW) -> None:
        """GPUs with different offsets ask the same question in different polls."""
        self._offset = offset
        self._slow_polls = min(slow_polls, SLOW)
        self._poll = 0
        # When this poll began, and how long after the one before it.
        self._began, self._pace = time.monotonic(), 0.0
        self._kept: dict[Hashable, _Kept] = {}
        self._parts: dict[int, tuple[object, Rotation]] = {}
        # The field values of the last poll. One call fetches them all.
        self.fields: tuple[Field, ...] = ()
        # Remarks on the queries that are remembered, which must last as long as their answers.
        self.notes: set[str] = set()

    def advance(self) -> None:
        """Begin the next poll."""
        self._poll += 1
        self._began, self._pace = (now := time.monotonic()), now - self._began

    def of_part(self, slot: int, uuid: str | None) -> "Rotation":
        """The rotation of the MIG instance in a slot. A new instance gets a new rotation."""
        owner, rotation = self._parts.get(slot, (None, None))
        if rotation is None or uuid is None or uuid != owner:
            rotation = Rotation(self._offset + slot, self._slow_polls)
            self._parts[slot] = uuid, rotation
        rotation._poll, rotation.notes = self._poll, self.notes
        return rotation

    def is_due(self, key: Hashable, basis: object) -> bool:
        """Whether there is no answer that is recent enough, and was given on the same basis."""
        kept = self._kept.get(key)
        if kept is None or kept.basis != basis:
            return True
        return kept.due <= self._poll or self._began + self._pace > kept.latest

    def recall(self, key: Hashable) -> Any:
        """The last answer."""
        return self._kept[key].answer

    def keep(self, key: Hashable, answer: object, polls: int, basis: object) -> None:
        """Remember an answer for a number of polls."""
        latest = self._began + 60 if polls == EACH_MINUTE else math.inf
        polls = self._slow_polls if polls == SLOW else polls
        if key not in self._kept:
            # First answers all come in one poll, so spread their turns over the following ones.
            polls = 1 + (self._offset + len(self._kept)) % polls
        self._kept[key] = _Kept(answer, self._poll + polls, basis, latest)
