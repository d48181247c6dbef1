"""Assessing one card: what its report, its past and the policy show to be wrong with it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nodetally import rules
from nodetally.api import Occupancy, ProbeStatus
from nodetally.facts.faults import EVENT, FAILURE, LATCH, READING, Fault, Findings
from nodetally.facts.pace import Pace
from nodetally.facts.vendors import NEVER, Answer
from nodetally.flaps import Flaps
from nodetally.merge import pace
from nodetally.merge.cards import Card, Presence
from nodetally.merge.evidence import asks_for_recovery, latch_cause, weigh
from nodetally.merge.faults import Faults
from nodetally.merge.findings import Siblings, findings_of
from nodetally.merge.inputs import CardState, Inputs
from nodetally.merge.occupancy import occupancy_of
from nodetally.merge.probes import code_of
from nodetally.rules import By, Effect
from nodetally.rules.reasons import Cause, apply_rules
from nodetally.settings import Settings
from nodetally_probes.api import Condition, Finding, ProbeState

_WHILE_SUSPECTED = "Wait. It is being tested alone, and is then offered again or found faulty."


class Assessment(NamedTuple):
    """What holds for a card and its partitions."""

    # By the partition's name. What holds for all of the card is under "".
    causes: defaultdict[str, list[Cause]]
    # Whether the card's readings may be served.
    fresh: bool
    card_state: CardState
    expires_at: float


def assess(
    card: Card,
    probe: ProbeStatus,
    card_state: CardState,
    faults: Faults,
    most_links_up: int,
    siblings: Siblings,
    peers: Iterable[pace.Sample],
    inputs: Inputs,
) -> Assessment:
    """Review a card's faults by its answer, gather its causes, and move its probation along."""
    settings, answer, key = inputs.settings, card.answer, card.key
    fresh_until = answer.read_at + settings.max_age if answer else NEVER
    answering = probe.state in (ProbeState.OK, ProbeState.STARTING)
    fresh = answer is not None and inputs.now < fresh_until and answering
    causes = defaultdict(list, {"": list(_presence_causes(card, probe, fresh))})
    found: Sequence[Fault] = ()
    if answer and fresh:
        is_new, standing = answer.read_at != card_state.read_at, faults.of(key, READING)
        own_pace = pace.with_standing(card_state.pace, standing, inputs.now)
        if is_new and not answer.failed:
            own_pace = pace.after_reading(own_pace, answer, [*peers], card_state.read_at, inputs)
        card_state = _after_reading(card_state, answer, own_pace)
        leftover_for = {part: answer.read_at - at for part, at in card_state.leftover_since.items()}
        findings = findings_of(answer.report, most_links_up, leftover_for, siblings, faults.of(key))
        if not answer.failed:
            findings = pace.with_pace(findings, own_pace, standing, inputs)
        if not answer.suspected:
            card_state = _review(faults, key, answer, findings, card_state, is_new)
            found = findings.found
        elif not faults.of(key, FAILURE):
            causes[""] += map(_suspicion, findings.found)
    elif card.presence not in (Presence.LISTED, Presence.UNASKED):
        unlisted = (Fault(c.code, c.detail) for c in causes[""] if c.code == "not_listed")
        faults.review(key, FAILURE, Findings(tuple(unlisted)))
    if card.presence in (Presence.LISTED, Presence.UNASKED):
        # A library that fails as a whole may be why the card could not be read.
        failures = () if probe.has_failed else faults.of(key, FAILURE)
        for fault in (*failures, *faults.of(key, READING), *found):
            causes[fault.part].append(faults.cause(fault))

    card_state, is_recovering = _probation(card_state, causes[""], card, probe, fresh, settings)
    if is_recovering:
        causes[""].append(Cause("recovering"))
    # No driver has vouched for a card that is missing.
    is_asked = card.presence in (Presence.GONE, Presence.NOT_LISTED) or card_state.asks_for_recovery
    causes[""] += (latch_cause(faults, latch, is_asked) for latch in faults.of(key, LATCH))
    causes[""] += map(faults.cause, faults.of(key, EVENT))
    return Assessment(causes, fresh, card_state, fresh_until if fresh else math.inf)


def _review(
    faults: Faults,
    key: str,
    answer: Answer,
    findings: Findings,
    card_state: CardState,
    is_new: bool,
) -> CardState:
    """Update a card's faults. An answer of `asleep` or `access_denied` ends only `not_listed`."""
    if any(fault.code in (Finding.ASLEEP, Finding.ACCESS_DENIED) for fault in findings.found):
        faults.end(By.LOOK, key, lambda fault: fault.code == "not_listed")
        return card_state
    faults.review(key, FAILURE, Findings(findings.found if answer.failed else ()))
    if not answer.failed:
        faults.review(key, READING, findings)
    # An answer from before a latch was raised says nothing about that latch.
    if is_new:
        weigh(faults, key, answer, findings)
    return replace(card_state, asks_for_recovery=answer.failed or asks_for_recovery(findings))


def _probation(
    state: CardState,
    causes: list[Cause],
    card: Card,
    probe: ProbeStatus,
    fresh: bool,
    settings: Settings,
) -> tuple[CardState, bool]:
    """The card's new state, and whether it still owes good polls after an outage."""

    def is_due(outages: Flaps) -> bool:
        return not outages.has_been_good(state.reads + 1, settings.recovery_polls)

    ruling, failing = apply_rules(causes, settings.policy), state.outages.failing(state.reads)
    if ruling.is_fault and probe.state is ProbeState.OK:
        return replace(state, outages=failing, own_outage=ruling.is_own_fault), False
    if probe.has_failed and state.listed:
        is_own = state.own_outage and is_due(state.outages)
        return replace(state, outages=failing, own_outage=is_own), False
    if ruling.is_fault or not fresh:
        return state, False
    if state.outages.is_open and card.answer and not card.answer.suspected:
        state = replace(state, outages=state.outages.working(state.reads))
    return state, is_due(state.outages)


def _suspicion(fault: Fault) -> Cause:
    rule = rules.RULES[fault.code]._replace(effect=Effect.UNKNOWN, remedy=_WHILE_SUSPECTED)
    return Cause(fault.code, fault.detail, rule=rule)


def _after_reading(card_state: CardState, answer: Answer, own_pace: Pace) -> CardState:
    report = answer.report
    reads = card_state.reads + (answer.read_at != card_state.read_at and not answer.suspected)
    if Condition(Finding.ASLEEP) in report.conditions:
        return replace(card_state, listed=True, reads=reads, read_at=answer.read_at)
    is_named = report.identity.uuid or report.identity.pci_address
    return replace(
        card_state,
        listed=True,
        reads=reads,
        read_at=answer.read_at,
        pace=own_pace,
        was_unreadable=answer.failed if is_named else card_state.was_unreadable,
        leftover_since={
            part: card_state.leftover_since.get(part, answer.read_at)
            for part, occupancy in occupancy_of(report).items()
            if occupancy is Occupancy.LEFTOVER
        },
    )


def _presence_causes(card: Card, probe: ProbeStatus, fresh: bool) -> Iterator[Cause]:
    if card.presence is Presence.NOT_LISTED and card.function:
        driver = card.function.driver
        yield Cause(card.presence.value, f"its driver is {driver}" if driver else "no driver")
    elif card.presence is Presence.GONE:
        yield Cause(card.presence.value, f"last at {card.known and card.known.id}")
    elif card.presence not in (Presence.LISTED, Presence.UNASKED):
        yield Cause(card.presence.value)
    elif fresh:
        return
    elif not probe.can_tell:
        yield Cause(str(code_of(probe.state, probe.message)), probe.message)
    else:
        was_read = card.answer.read_at != NEVER if card.answer else probe.state is not ProbeState.OK
        yield Cause("stale" if was_read else "starting")
