"""Applying the rule table: from what was found, to reasons and a health."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from nodetally import rules
from nodetally.api import Device, Health, Reason
from nodetally.rules import Effect, Rule
from nodetally.verdicts import NOT_OWN_FAULTS

_HEALTH = {
    Effect.MISSING: Health.MISSING,
    Effect.UNHEALTHY: Health.UNHEALTHY,
    Effect.UNKNOWN: Health.UNKNOWN,
    Effect.DEGRADED: Health.DEGRADED,
}


class Cause(NamedTuple):
    """A reason code, with what is particular to this case."""

    code: str
    detail: str = ""
    since: str | None = None
    subject: str | None = None
    # In place of the code's own, where this case is graver or milder.
    rule: Rule | None = None


class Ruling(NamedTuple):
    """What some causes come to. The gravest is first, and `health` is None if none bears on it."""

    health: Health | None
    effects: tuple[Effect, ...]
    reasons: tuple[Reason, ...]

    @property
    def is_fault(self) -> bool:
        """Whether one of the causes withdraws a device as broken."""
        return self.health in (Health.UNHEALTHY, Health.MISSING)

    @property
    def is_own_fault(self) -> bool:
        """Whether one of those is the device's own."""
        ruled = zip(self.effects, self.reasons, strict=False)
        return any(e >= Effect.UNHEALTHY and r.code not in NOT_OWN_FAULTS for e, r in ruled)


def apply_rules(causes: Iterable[Cause], overrides: Mapping[str, str]) -> Ruling:
    """`overrides` is the `[policy]` table."""
    ruled = [(cause, cause.rule or rules.rule_for(cause.code, overrides)) for cause in causes]
    ruled.sort(key=lambda pair: -pair[1].effect)
    effects = tuple(rule.effect for _, rule in ruled)
    return Ruling(
        next((_HEALTH[effect] for effect in effects if effect in _HEALTH), None),
        effects,
        tuple(reason_for(cause, rule) for cause, rule in ruled if rule.effect),
    )


def reason_for(cause: Cause, rule: Rule) -> Reason:
    """A cause in the words of its rule."""
    message = f"{rule.meaning} ({cause.detail})" if cause.detail else rule.meaning
    effect = rule.effect.name.lower()
    return Reason(str(cause.code), message, rule.remedy, cause.since, cause.subject, effect=effect)


def withhold(device: Device, reason: Reason) -> Device:
    """Take a device off offer for a reason that is no fault of its own."""
    if device.has_reason(reason.code):
        return device
    # The gravest reason comes first. If the device was on offer until now, that is this one.
    reasons = (reason, *device.reasons) if device.allocatable else (*device.reasons, reason)
    return replace(device, allocatable=False, reasons=reasons)
