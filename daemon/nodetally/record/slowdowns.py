"""Each lasting slowdown as one entry of the history, which is rewritten while it lasts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from nodetally.api import Device, Event, Workload
from nodetally.api.node import workloads_of
from nodetally.facts.pace import Spell
from nodetally.merge.inputs import Inputs, Snapshot
from nodetally.times import spoken, timestamp

# The history is one file, so an entry is not rewritten more often than this.
_REWRITE_SECONDS = 60
# With more jobs than this an entry ends, and the next one goes on from there.
_MOST_WORKLOADS = 128


class Revision(NamedTuple):
    """An entry as it now stands. Only its first and last forms are news for the log."""

    event: Event
    is_news: bool


@dataclass
class _Entry:
    card: Device
    spell: Spell
    # When it began, on the monotonic clock and as a timestamp.
    began: float
    time: str
    # The first words for each cause.
    causes: dict[str, str] = field(default_factory=dict)
    workloads: dict[Workload, None] = field(default_factory=dict)
    told: Event | None = None
    told_at: float = 0

    def event(self, is_over: bool) -> Event:
        seconds = round(max(self.spell.last - self.began, 0), 1)
        length = spoken(seconds) if is_over else f"at least {spoken(seconds)}"
        message = f"Throttled for {length}: {'; '.join(self.causes.values())}"
        card = self.card
        facts = tuple(self.causes), card.uuid, card.serial, tuple(self.workloads)
        return Event(self.time, "slowdown", card.id, "throttled", message, *facts, seconds=seconds)


class Slowdowns:
    """The entries that are still open, by their card's key."""

    def __init__(self) -> None:
        self._open: dict[str, _Entry] = {}

    def follow(self, snapshot: Snapshot, inputs: Inputs) -> Iterator[Revision]:
        """What one merge adds to the history, or changes in it."""
        spells = {k: s.pace.throttled for k, s in snapshot.card_states.items() if s.pace.throttled}
        for key, entry in list(self._open.items()):
            if key not in spells or spells[key].began != entry.spell.began:
                del self._open[key]
                yield from [Revision(entry.event(is_over=True), True)] if entry.told else []
        for key, spell in spells.items():
            if card := snapshot.node.find(key):
                family = [d for d in snapshot.node.devices if card.id in (d.id, d.parent)]
                jobs = [job for device in family for job in workloads_of(device)]
                yield from self._continue(key, card, spell, jobs, inputs)

    def _continue(
        self, key: str, card: Device, spell: Spell, jobs: list[Workload], inputs: Inputs
    ) -> Iterator[Revision]:
        def begin(at: float) -> _Entry:
            time = datetime.fromisoformat(inputs.time) - timedelta(seconds=inputs.now - at)
            self._open[key] = _Entry(card, spell, at, timestamp(time))
            return self._open[key]

        entry = self._open.get(key) or begin(spell.began)
        entry.spell, known = spell, len(entry.workloads)
        if spell.is_now and spell.last >= inputs.now - inputs.settings.max_age:
            if known >= _MOST_WORKLOADS and {*jobs} - entry.workloads.keys():
                yield Revision(entry.event(is_over=True), True)
                entry = begin(spell.last)
            entry.workloads |= dict.fromkeys(jobs[:_MOST_WORKLOADS])
        entry.causes.setdefault(*spell.slowdown)
        is_due = inputs.now >= entry.told_at + min(_REWRITE_SECONDS, inputs.settings.slow_after)
        if spell.is_lasting and (is_due or not entry.told or len(entry.workloads) != known):
            event, told = entry.event(is_over=False), entry.told
            entry.told, entry.told_at = event, inputs.now
            yield from [Revision(event, told is None)] if event != told else []
