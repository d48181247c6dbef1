"""Counting an event once, although several workers hear it during a handover."""

from collections import Counter
from collections.abc import Iterable

from nodetally_probes.api import DeviceEvent, Identity


class Duplicates:
    """The events that other workers have reported, and that one worker is expected to repeat.

    An event carries no number of its own, so repeats are matched by device and code.
    """

    def __init__(self) -> None:
        self._devices: set[object] = set()
        self._expected: Counter[tuple[object, str]] = Counter()

    def listens_to(self, identity: Identity) -> None:
        """The worker hears this device from now on."""
        self._devices.add(_name(identity))

    def is_news(self, event: DeviceEvent, others: Iterable["Duplicates"]) -> bool:
        """Whether this worker is the first to report an event. If so, `others` will repeat it."""
        key = _name(event.identity), event.code
        if self._expected[key]:
            self._expected[key] -= 1
            return False
        for other in others:
            if key[0] in other._devices:
                other._expected[key] += 1
        return True

    def forget(self) -> None:
        """Expect no more repeats. An event from just before this worker listened never comes."""
        self._expected.clear()


def _name(identity: Identity) -> object:
    return identity.uuid or identity.pci_address or identity.index
