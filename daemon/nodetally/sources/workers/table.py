"""The latest answer of each of a vendor's slots."""

from collections.abc import Iterable
from dataclasses import replace

from nodetally.facts.vendors import NEVER, Answer
from nodetally.sources.workers.plausible import plausible
from nodetally_probes.api import Condition, DeviceReport, Identity, Listing
from nodetally_probes.api.pci import Function, parse_address
from nodetally_probes.worker.protocol import Answered


class SlotTable:
    """Keeps each slot's answer, however old, until a newer answer comes."""

    def __init__(self) -> None:
        self.listing = Listing(())
        self.listed_at = NEVER
        # The cards that were on the bus when the library that gave the listing was opened.
        self.bus: tuple[Function, ...] = ()
        # Readings that were unreadable or impossible, since the daemon started.
        self.dropped_fields = 0
        # Why a slot's events are not being heard.
        self.unheard: dict[str, str | None] = {}
        # The identity that each slot's device last gave.
        self.identities: dict[str, Identity] = {}
        # The identity in each slot's last report. For a die, that is the whole card's identity.
        self._named: dict[str, Identity] = {}
        self._answers: dict[str, Answer] = {}

    @property
    def answers(self) -> tuple[Answer, ...]:
        """An answer for each slot. An unread slot's answer holds only its identity."""
        return tuple(
            self._answers.get(slot) or Answer(DeviceReport(self.identity(slot)))
            for slot in self.listing.slots
        )

    @property
    def unread(self) -> set[str]:
        """The slots that have not answered since the table was last emptied or expired."""
        read = {slot for slot, answer in self._answers.items() if answer.read_at != NEVER}
        return set(self.listing.slots) - read

    def identity(self, slot: str) -> Identity:
        """The identity last seen in a slot; until there is one, what the listing implies."""
        place = Identity(index=self.listing.slots.index(slot), pci_address=parse_address(slot))
        return self._named.get(slot) or self.identities.get(slot, place)

    def record(self, reply: Answered, read_at: float) -> None:
        """`read_at` is when the read began, since its first readings are that old."""
        self.unheard[reply.slot] = reply.unheard
        if reply.failed:
            self.mark_failed(reply.slot, reply.report.conditions, read_at)
        else:
            self._answers[reply.slot] = answer = Answer(plausible(reply.report), read_at)
            self._named[reply.slot] = answer.report.identity
            self.dropped_fields += answer.report.unreadable_fields

    def mark_failed(
        self, slot: str, conditions: Iterable[Condition], at: float, suspected: bool = False
    ) -> None:
        """Record that a slot could not be read. It keeps the name that it last gave."""
        report = DeviceReport(self.identity(slot), conditions=tuple(conditions))
        self._answers[slot] = Answer(report, at, failed=True, suspected=suspected)

    def expire(self) -> None:
        """Keep the slots' identities, but have each slot read again before it is reported."""
        self.listed_at = NEVER
        self._answers = {s: replace(old, read_at=NEVER) for s, old in self._answers.items()}

    def clear(self) -> None:
        """Forget the slots' identities and answers."""
        self._answers, self._named, self.identities, self.unheard = {}, {}, {}, {}
