"""The outcome of looking for a fault, which tells "not there" from "could not look"."""

from collections.abc import Iterable
from typing import NamedTuple

from nodetally_probes.api import Condition, Finding


class Inspection(NamedTuple):
    """The findings that one query can show, and the conditions that it found; None if unknown."""

    findings: tuple[Finding, ...]
    conditions: list[Condition] | None


def found(finding: Finding, present: bool | None) -> Inspection:
    """The check of a single finding."""
    if present is None:
        return Inspection((finding,), None)
    return Inspection((finding,), [Condition(finding)] if present else [])


def conditions(checks: Iterable[Inspection]) -> tuple[Condition, ...]:
    """All that was found."""
    return tuple(condition for check in checks for condition in check.conditions or ())


def unchecked(checks: Iterable[Inspection]) -> tuple[Finding, ...]:
    """All that could not be looked for, whether its query failed, was denied or is unsupported."""
    return tuple(f for check in checks if check.conditions is None for f in check.findings)
