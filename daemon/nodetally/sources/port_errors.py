"""A port's error counters. Their totals may be years old, so only how fast they rise is judged."""

from collections import defaultdict, deque
from collections.abc import Iterator

from nodetally.rules.node import PORT_ERRORS
from nodetally.times import spoken
from nodetally_probes.linux.sysfs import read_int

# The last is exported and not judged, since it also counts packets that were damaged further away.
_COUNTERS = (*PORT_ERRORS, "port_rcv_errors")


class ErrorCounters:
    """The error counters of one port."""

    def __init__(self) -> None:
        self.totals: dict[str, int] = {}
        # Whether they have ever risen by more than they may.
        self.has_risen = False
        # On a port that firmware owns, each read fails and is logged by the kernel.
        # So a counter that has never answered is tried ever more rarely.
        self._reads = 0
        # For each counter, when it rose and by how much.
        self._rises: defaultdict[str, deque[tuple[float, int]]] = defaultdict(deque)

    def read(self, folder: str, now: float, *, has_flapped: bool) -> None:
        """A link that goes down and comes up counts errors that say nothing more."""
        self._reads += 1
        names = _COUNTERS if self._reads.bit_count() == 1 else self.totals
        found = {name: read_int(f"{folder}/counters/{name}") for name in names}
        totals = {name: total for name, total in found.items() if total is not None}
        for name in () if has_flapped else PORT_ERRORS.keys() & totals.keys() & self.totals.keys():
            # A counter that someone has reset falls.
            if (rise := totals[name] - self.totals[name]) > 0:
                self._rises[name].append((now, rise))
        # A counter that has answered before may only have failed for a moment.
        self.totals = self.totals | totals

    def too_many(self, now: float) -> Iterator[str]:
        """Each counter that has risen by more than it may."""
        for name, rises in self._rises.items():
            most, seconds = PORT_ERRORS[name]
            while rises and rises[0][0] <= now - seconds:
                rises.popleft()
            if sum(rise for _, rise in rises) > most:
                self.has_risen = True
                yield f"{name} {f'over {most}' if most else 'rose'} in {spoken(seconds)}"
