"""When to try a failed thing again."""

import math

# Each try starts a process, so tries are always at least this far apart.
_LEAST_SECONDS = 0.2


class Backoff:
    """Waits one interval, and then twice as long each time, up to `most_intervals`."""

    def __init__(self, interval: float, most_intervals: int = 60) -> None:
        self._first = max(interval, _LEAST_SECONDS)
        self._longest = most_intervals * self._first
        self._wait = 0.0
        self.due_at = -math.inf

    def failed(self, now: float) -> float:
        """Delay the next try, and return the time at which it is due."""
        self._wait = min(2 * self._wait or self._first, self._longest)
        self.due_at = now + self._wait
        return self.due_at

    def reset(self) -> None:
        """Forget the failures, so that the next try is due at once."""
        self._wait, self.due_at = 0, -math.inf
