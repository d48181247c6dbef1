"""The faults that stand. Every one is raised, ended and expired here.

Callers say what has happened, and the `ends` column of the rule table says which faults that ends.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from nodetally import rules
from nodetally.facts.faults import EVENT, LATCH, Fault, Findings
from nodetally.rules import By, Effect, Rule
from nodetally.rules.reasons import Cause
from nodetally.rules.rule import RESET_AND_CLEAR, WHEN_CURED, WHEN_OVER, WHEN_READ
from nodetally.settings import Settings

_PERHAPS_CURED = (
    "The line is old, and the driver reports no trouble now. "
    "If the device has been reset or has worked since, run `nodetally clear ID`."
)


class Faults:
    """The faults of every card and of the node, during one merge."""

    def __init__(self, standing: Iterable[Fault], settings: Settings) -> None:
        self._policy = settings.policy
        self.hold_seconds = rules.EVENT_HOLD_INTERVALS * settings.interval
        self._by_subject: defaultdict[str, dict[object, Fault]] = defaultdict(dict)
        for fault in standing:
            # Nothing here could look for a finding that only a later release knows.
            if fault.source == LATCH or rules.default_rule(fault.code):
                self._by_subject[fault.subject][fault.key] = fault

    def all(self) -> tuple[Fault, ...]:
        """In an order that stays the same, so that a change of it is not written to disk."""
        faults = (fault for own in self._by_subject.values() for fault in own.values())
        return tuple(sorted(faults, key=lambda fault: (fault.source, fault.subject)))

    def of(self, subject: str, *sources: str) -> list[Fault]:
        """A card's faults or the node's; only those of some sources, if any is named."""
        own = self._by_subject.get(subject, {}).values()
        return [fault for fault in own if not sources or fault.source in sources]

    def announce(self, fault: Fault) -> None:
        """Raise a latch or an event.

        If it stands already, the earlier one is kept, so that `since` does not move. The new one
        replaces it only if it adds the kernel's line, or if the earlier one may have been cured.
        """
        own = self._by_subject[fault.subject]
        known = own.get(fault.key, fault)
        says_more = (fault.detail and not known.detail) or _may_be_cured(known)
        kept = fault if says_more and not _may_be_cured(fault) else known
        own[fault.key] = replace(kept, announced_at=max(known.announced_at, fault.announced_at))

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
        # If the kernel log told of the same fault, that is over too.
        if gone := {fault.code for fault in earlier} - {fault.code for fault in standing}:
            self.end(By.LOOK, subject, lambda fault: fault.source == LATCH and fault.code in gone)

    def end(
        self, by: By, subject: str | None = None, only: Callable[[Fault], bool] = lambda fault: True
    ) -> None:
        """End the faults whose rule lets this end them: one subject's, or else everyone's."""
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
        """The rule of a fault's code, as its evidence changes it."""
        rule = rules.rule_for(fault.code, self._policy)
        if fault.source == EVENT:
            return rule._replace(ends=WHEN_OVER)
        if fault.source == LATCH and rule.ends == WHEN_OVER:
            # Its line, or `[policy]`, has made an event grave enough to be latched.
            rule = rule._replace(ends=WHEN_CURED)
        if fault.effect == "unhealthy" and fault.code not in self._policy:
            rule = rule._replace(effect=Effect.UNHEALTHY, remedy=RESET_AND_CLEAR)
        return rule

    def cause(self, fault: Fault, needs_no_recovery: bool = False) -> Cause:
        """A fault as a reason's cause. `needs_no_recovery` is what its card's driver last said."""
        rule = self.rule_of(fault)
        if fault.source not in (LATCH, EVENT):
            return Cause(fault.code, fault.detail, rule=rule)
        if fault.effect == "degraded" or (fault.inherited and needs_no_recovery):
            rule = rule._replace(effect=min(rule.effect, Effect.DEGRADED), remedy=_PERHAPS_CURED)
        elif rule.ends == WHEN_READ:
            # The probe may never have seen what the log told of, and then cannot see it end.
            rule = rule._replace(remedy=f"{rule.remedy} If it stays, run `nodetally clear ID`.")
        line = f" in the kernel log: {fault.detail}" if fault.detail else ""
        detail = f"seen {fault.since}{line}" if fault.since else ""
        return Cause(fault.code, detail, fault.since, rule=rule)


def _may_be_cured(fault: Fault) -> bool:
    return fault.inherited or fault.effect == "degraded"
