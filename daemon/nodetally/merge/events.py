"""Counting the events that cards announce, and raising those that cost something as faults.

The library and the kernel log report the same events. An event that both report is one fault.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nodetally import rules
from nodetally.facts.faults import EVENT, LATCH, Fault
from nodetally.merge.cards import Card
from nodetally.merge.faults import Faults
from nodetally.merge.inputs import Announcement, CardState, EventCount, Inputs
from nodetally.rules import By, Effect

# If the library reports an event this soon after a log line called it harmless, both are one event.
_SAME_EVENT_SECONDS = 2
# The codes of one card are limited, because the driver chooses them and each makes a metric series.
_MOST_CODES = 64


class EventCounter:
    """Counts one merge's events into `card_states`."""

    def __init__(self, card_states: dict[str, CardState], faults: Faults, inputs: Inputs) -> None:
        self._card_states, self._faults, self._inputs = card_states, faults, inputs
        self.announcements: list[Announcement] = []

    def hear(self, vendor: str, cards: Sequence[Card]) -> None:
        """Take the events of a vendor's library."""
        now, policy = self._inputs.now, self._inputs.settings.policy
        for source, event in self._inputs.events:
            who, code = event.identity, event.code
            # The UUID comes first, so that an event counts even for a card that is not listed yet.
            by_place = (
                card.key
                for card in cards
                if card.id == who.pci_address
                or (card.answer and card.answer.report.identity == who)
            )
            if source != vendor or (key := who.uuid or next(by_place, None)) is None:
                continue
            fault = Fault(code, subject=key, announced_at=now)
            count = self._begin(fault, is_news=True)
            self._keep(key, code, count._replace(heard=count.heard + 1, stands=True))
            if rules.rule_for(code, policy).effect is Effect.UNHEALTHY:
                self._faults.announce(replace(fault, source=LATCH, since=self._inputs.time))
            elif now - count.harmless_at > _SAME_EVENT_SECONDS:
                self._hold(fault)

    def log(
        self, fault: Fault, repeats: int, *, harmless: bool, stands: bool, is_news: bool
    ) -> None:
        """Take a line of the kernel log. If `stands` is false, the line is only counted."""
        count, key = self._begin(fault, is_news), fault.subject
        count = count._replace(logged=count.logged + repeats, stands=stands or count.stands)
        if harmless:
            self._keep(key, fault.code, count._replace(harmless_at=fault.announced_at))
            self._faults.end(By.CURE, key, lambda f: (f.source, f.code) == (EVENT, fault.code))
        else:
            self._keep(key, fault.code, count)
            if stands and not fault.effect:
                self._hold(replace(fault, inherited=False))

    def forget(self, key: str, codes: tuple[str, ...] = ("",), before: float = math.inf) -> None:
        """End the events whose codes start with one of `codes`. Their counts never go down."""
        if card_state := self._card_states.get(key):
            events = {
                code: EventCount(count.heard, count.logged)
                if code.startswith(codes) and count.last_at < before
                else count
                for code, count in card_state.events.items()
            }
            self._card_states[key] = replace(card_state, events=events)

    def move(self, address: str, key: str) -> None:
        """Hand what was logged for an address to the card that has turned out to be there."""
        self._faults.move(address, key)
        for code, early in self._card_states.pop(address, CardState()).events.items():
            later = self._counts(key).get(code, EventCount())
            latest = max(early, later, key=lambda count: count.last_at)
            heard, logged = early.heard + later.heard, early.logged + later.logged
            self._keep(key, code, latest._replace(heard=heard, logged=logged))

    def _hold(self, fault: Fault) -> None:
        effect = rules.rule_for(fault.code, self._inputs.settings.policy).effect
        is_recent = self._inputs.now < fault.announced_at + self._faults.hold_seconds
        is_counted = fault.code in self._counts(fault.subject)
        if effect in (Effect.NOTE, Effect.DEGRADED) and is_recent and is_counted:
            self._faults.announce(replace(fault, source=EVENT))

    def _begin(self, fault: Fault, is_news: bool) -> EventCount:
        """Announce only the first event of a run, so that a storm does not flood the history."""
        counts, at = self._counts(fault.subject), fault.announced_at
        count = counts.get(fault.code, EventCount())
        has_room = fault.code in counts or len(counts) < _MOST_CODES
        if is_news and has_room and at - count.last_at > self._faults.hold_seconds:
            self.announcements.append(Announcement(fault.subject, fault.code, fault.detail))
        return count._replace(last_at=max(at, count.last_at))

    def _counts(self, key: str) -> dict[str, EventCount]:
        return self._card_states.get(key, CardState()).events

    def _keep(self, key: str, code: str, count: EventCount) -> None:
        card_state = self._card_states.get(key, CardState())
        others = {name: other for name, other in card_state.events.items() if name != code}
        if len(others) < _MOST_CODES:
            self._card_states[key] = replace(card_state, events={**others, code: count})
