"""The rule table: every reason code, what it costs, its remedy and what ends it.

The merge applies it, `[policy]` is checked against it, and docs/health.md is generated from it.
"""

from collections.abc import Mapping

from nodetally.rules.faults import FAULTS
from nodetally.rules.logged import LOGGED
from nodetally.rules.node import OF_NODE
from nodetally.rules.offers import OFFERS
from nodetally.rules.probes import STATE_CODES, UNASKED
from nodetally.rules.rule import (
    EVENT_HOLD_INTERVALS,
    REBOOT_AND_INSPECT,
    RESET_OR_REBOOT,
    WHEN_CURED,
    By,
    Effect,
    Rule,
)
from nodetally.rules.xids import LOOK_UP, eid_rule, xid_rule

__all__ = [
    "EVENT_HOLD_INTERVALS",
    "RULES",
    "STATE_CODES",
    "By",
    "Effect",
    "Rule",
    "default_rule",
    "rule_for",
]

# By reason code.
RULES: Mapping[str, Rule] = {**FAULTS, **LOGGED, **UNASKED, **OFFERS, **OF_NODE}


def default_rule(code: str) -> Rule | None:
    """The built-in rule for a code, if it is one."""
    return RULES.get(code) or xid_rule(code) or eid_rule(code)


def rule_for(code: str, overrides: Mapping[str, str]) -> Rule:
    """The rule in force, given the `[policy]` settings."""
    # A code that another release stored is still a fault.
    rule = default_rule(code) or Rule(Effect.UNHEALTHY, code, REBOOT_AND_INSPECT, WHEN_CURED)
    if code not in overrides:
        return rule
    effect = Effect[overrides[code].upper()]
    # An Xid that a site has made fatal is ended as the fatal ones are.
    is_made_fatal = effect is Effect.UNHEALTHY and rule.remedy == LOOK_UP
    return rule._replace(effect=effect, remedy=RESET_OR_REBOOT if is_made_fatal else rule.remedy)
