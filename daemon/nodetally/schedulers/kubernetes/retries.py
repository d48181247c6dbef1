"""When to ask the API server again. Waits are random, or all nodes would retry together."""

import random
import time

_FIRST_SECONDS = 0.25


class Retries:
    """Waits twice as long after each failure, and never less than the server has asked for."""

    def __init__(self, longest_seconds: float) -> None:
        self._longest, self._seconds, self._due_at = longest_seconds, _FIRST_SECONDS, 0.0

    def failed(self, retry_after: float) -> None:
        """`retry_after` is the server's header of that name, or 0."""
        wait = max(self._seconds, retry_after) * random.uniform(1, 1.5)
        self._due_at = time.monotonic() + wait
        self._seconds = min(2 * self._seconds, self._longest)

    def succeeded(self) -> None:
        """Reset the wait, so that the next failure counts as the first."""
        self._seconds = _FIRST_SECONDS

    def seconds_left(self) -> float:
        """The time until the next request may be made."""
        return max(self._due_at - time.monotonic(), 0)


class Rewrites:
    """Paces the writes of one part of the Node, in case another program keeps undoing them."""

    def __init__(self, longest_seconds: float) -> None:
        self._longest, self._retries = longest_seconds, Retries(longest_seconds)
        self._written: object = None

    def forget_unless(self, wanted: object) -> None:
        """Forget the last write if the goal has changed since, so that the next is no repeat."""
        if wanted != self._written:
            self._written = None

    def must_wait(self, wanted: object) -> bool:
        """Whether this write is a repeat that is not due yet. New content never waits."""
        return wanted == self._written and self._retries.seconds_left() > 0

    def wrote(self, wanted: object) -> bool:
        """Note a write, and return whether it was a repeat. Each repeat delays the next more."""
        if is_repeat := wanted == self._written:
            self._retries.failed(0)
        else:
            self._written, self._retries = wanted, Retries(self._longest)
        return is_repeat
