"""The faults that stand. Every one is raised, ended and expired here.

Callers say what has happened, and the `ends` column of the rule table says which faults that ends.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from nodetally import rules
from nodetally.facts.faults import EVENT, LATCH, READING, Fault, Findings
from nodetally.rules import By, Effect, Rule
from nodetally.rules.reasons import Cause
from nodetally.rules.rule import RESET_OR_REBOOT, WHEN_CURED, WHEN_OVER
from nodetally.settings import Settings


class Faults:
    """The faults of every card and of the node, during one merge."""

    def __init__(self, standing: Iterable[Fault], settings: Settings) -> None:
        self._policy = settings.policy
        self.hold_seconds = rules.EVENT_HOLD_INTERVALS * settings.interval
        self._by_subject: defaultdict[str, dict[object, Fault]] = defaultdict(dict)
        for fault in standing:
            # A finding that only a later release knows is dropped, since this
            # release could never end it.
            if fault.source == LATCH or rules.default_rule(fault.code):
                self._by_subject[fault.subject][fault.key] = fault

    def all(self) -> tuple[Fault, ...]:
        """Every fault, in a stable order, so that a mere reordering causes no write to disk."""
        faults = (fault for own in self._by_subject.values() for fault in own.values())
        return tuple(sorted(faults, key=lambda fault: (fault.source, fault.subject)))

    def of(self, subject: str, *sources: str) -> list[Fault]:
        """A card's faults or the node's; only those of some sources, if any is named."""
        own = self._by_subject.get(subject, {}).values()
        return [fault for fault in own if not sources or fault.source in sources]

    def announce(self, fault: Fault) -> None:
        """Raise a latch or an event.

        If the fault already stands, the earlier record is kept, so that `since` does not move. The
        new record replaces it only if it adds the kernel's log line, or if the earlier fault may
        have been cured.
        """
        own = self._by_subject[fault.subject]
        known = own.get(fault.key, fault)
        says_more = (fault.detail and not known.detail) or _may_be_cured(known)
        kept = fault if says_more and not _may_be_cured(fault) else known
        # What was seen before the fault came again is no evidence of its repair.
        own[fault.key] = replace(
            kept,
            announced_at=max(known.announced_at, fault.announced_at),
            recovery_was_asked=False,
            links_down_to=None,
        )

    def witness(self, subject: str, *, recovery_is_asked: bool, links_down_to: int | None) -> None:
        """Note a card's present symptoms on its latches, which can end when the symptoms do."""
        for fault in self.of(subject, LATCH):
            counts = (up for up in (fault.links_down_to, links_down_to) if up is not None)
            self._by_subject[subject][fault.key] = replace(
                fault,
                recovery_was_asked=fault.recovery_was_asked or recovery_is_asked,
                links_down_to=min(counts, default=None),
            )

    def review(self, subject: str, source: str, findings: Findings) -> None:
        """Raise what a source has found, and end what it has looked for and not found."""
        own, earlier = self._by_subject[subject], self.of(subject, source)
        found = [replace(fault, subject=subject, source=source) for fault in findings.found]
        standing = [
            *(fault for fault in found if self.rule_of(fault).ends.by),
            *(fault for fault in earlier if (fault.code, fault.part) in findings.unchecked),
            *(fault for fault in earlier if By.LOOK not in self.rule_of(fault).ends.by),
        ]
        for fault in earlier:
            del own[fault.key]
        for fault in standing:
            own.setdefault(fault.key, fault)
        # When a reading shows that a fault is over, the latch with the same code ends too.
        gone = {fault.code for fault in earlier} - {fault.code for fault in standing}
        if gone and source == READING:
            self.end(By.LOOK, subject, lambda fault: fault.source == LATCH and fault.code in gone)

    def end(
        self, by: By, subject: str | None = None, only: Callable[[Fault], bool] = lambda fault: True
    ) -> None:
        """End the faults that their rule lets `by` end, for one subject or for all subjects."""
        for fault in self.all() if subject is None else self.of(subject):
            if only(fault) and by in self.rule_of(fault).ends.by:
                del self._by_subject[fault.subject][fault.key]

    def expire(self, now: float) -> None:
        """End the events whose time is up."""
        self.end(By.TIME, only=lambda fault: now >= fault.announced_at + self.hold_seconds)

    def expires_at(self) -> float:
        """When the next event's time is up."""
        times = (fault.announced_at for fault in self.all() if fault.source == EVENT)
        return min(times, default=math.inf) + self.hold_seconds

    def move(self, address: str, key: str) -> None:
        """Hand what was announced for an address to the card that has turned out to be there."""
        for fault in self._by_subject.pop(address, {}).values():
            if fault.source in (LATCH, EVENT):
                self.announce(replace(fault, subject=key))

    def rule_of(self, fault: Fault) -> Rule:
        """The rule of a fault's code, adjusted for the fault's source and its own effect."""
        rule = rules.rule_for(fault.code, self._policy)
        if fault.source == EVENT:
            return rule._replace(ends=WHEN_OVER)
        if fault.source == LATCH and rule.ends == WHEN_OVER:
            # `[policy]` has made an event grave enough to be latched.
            rule = rule._replace(ends=WHEN_CURED)
        if fault.effect == "unhealthy" and fault.code not in self._policy:
            remedy = RESET_OR_REBOOT if fault.source == LATCH else rule.remedy
            rule = rule._replace(effect=Effect.UNHEALTHY, remedy=remedy)
        return rule

    def cause(self, fault: Fault) -> Cause:
        """A fault as the cause of a reason."""
        detail = fault.detail
        if fault.since:
            detail = f"seen {fault.since}" + (f" in the kernel log: {detail}" if detail else "")
        return Cause(fault.code, detail, fault.since, rule=self.rule_of(fault))


def _may_be_cured(fault: Fault) -> bool:
    return fault.inherited or fault.effect == "degraded"
