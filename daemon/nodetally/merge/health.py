"""Assessing one card: what its report, its past and the policy show to be wrong with it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nodetally import rules
from nodetally.api import Occupancy, ProbeStatus
from nodetally.facts.faults import EVENT, LATCH, READING
from nodetally.facts.vendors import NEVER, Answer
from nodetally.merge.cards import Card, Presence
from nodetally.merge.faults import Faults
from nodetally.merge.findings import Siblings, findings_of, needs_no_recovery
from nodetally.merge.inputs import CardState, Inputs
from nodetally.merge.occupancy import occupancy_of
from nodetally.rules import Effect
from nodetally.rules.reasons import Cause, apply_rules
from nodetally_probes.api import Condition, Finding, ProbeState

_WHILE_SUSPECTED = "Wait. It is being tested alone, and is then offered again or found faulty."


class Assessment(NamedTuple):
    """What holds for a card and its partitions."""

    # By the partition's name. What holds for all of the card is under "".
    causes: defaultdict[str, list[Cause]]
    # Whether its readings may be served.
    fresh: bool
    card_state: CardState
    expires_at: float


def assess(
    card: Card,
    probe: ProbeStatus,
    card_state: CardState,
    faults: Faults,
    siblings: Siblings,
    inputs: Inputs,
) -> Assessment:
    """Review a card's faults by its answer, gather its causes, and move its probation along."""
    settings, answer = inputs.settings, card.answer
    fresh_until = answer.read_at + settings.max_age if answer else NEVER
    answering = probe.state in (ProbeState.OK, ProbeState.STARTING)
    fresh = answer is not None and inputs.now < fresh_until and answering
    causes = defaultdict(list, {"": list(_presence_causes(card, probe, fresh))})
    if answer and fresh:
        card_state = _after_reading(card_state, answer)
        leftover_for = {part: answer.read_at - at for part, at in card_state.leftover_since.items()}
        findings = findings_of(answer.report, card_state.most_links_up, leftover_for, siblings)
        # The workers forget a conviction when slots shift, but a card that has not answered since
        # its fault is no mere suspect.
        is_still_out = card_state.outages.is_open and card_state.own_outage
        cause_of = _suspicion if answer.suspected and not is_still_out else Cause
        if not answer.failed:
            faults.review(card.key, READING, findings)
        for fault in (*findings.found, *(() if answer.failed else faults.of(card.key, READING))):
            causes[fault.part].append(cause_of(fault.code, fault.detail))

    ruling, outages, reads = (
        apply_rules(causes[""], settings.policy),
        card_state.outages,
        card_state.reads,
    )
    is_on_probation = not outages.has_been_good(reads + 1, settings.recovery_polls)
    if ruling.is_fault and probe.state is ProbeState.OK:
        card_state = replace(
            card_state, outages=outages.failing(reads), own_outage=ruling.is_own_fault
        )
    elif probe.has_failed and card_state.listed:
        is_own = is_on_probation and card_state.own_outage
        card_state = replace(card_state, outages=outages.failing(reads), own_outage=is_own)
    elif is_on_probation and answer and fresh:
        if not answer.suspected:
            card_state = replace(card_state, outages=outages.working(reads))
        if not card_state.outages.has_been_good(reads + 1, settings.recovery_polls):
            causes[""].append(Cause("recovering"))

    for fault in (*faults.of(card.key, LATCH), *faults.of(card.key, EVENT)):
        causes[""].append(faults.cause(fault, card_state.needs_no_recovery))
    return Assessment(causes, fresh, card_state, fresh_until if fresh else math.inf)


def _suspicion(code: str, detail: str) -> Cause:
    rule = rules.RULES[code]._replace(effect=Effect.UNKNOWN, remedy=_WHILE_SUSPECTED)
    return Cause(code, detail, rule=rule)


def _after_reading(card_state: CardState, answer: Answer) -> CardState:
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
        was_unreadable=answer.failed if is_named else card_state.was_unreadable,
        most_links_up=max(card_state.most_links_up, report.readings.get("links_up") or 0),
        needs_no_recovery=not answer.failed and needs_no_recovery(report),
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
        yield Cause(rules.STATE_CODES[probe.state], probe.message)
    else:
        was_read = card.answer.read_at != NEVER if card.answer else probe.state is not ProbeState.OK
        yield Cause("stale" if was_read else "starting")
