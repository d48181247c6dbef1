"""Assessing one card: what its report, its past and the policy show to be wrong with it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nodetally import rules
from nodetally.api import Occupancy, ProbeStatus
from nodetally.merge.cards import Card, Presence
from nodetally.merge.events import held_events
from nodetally.merge.findings import Siblings, findings_of, lasting, needs_no_recovery
from nodetally.merge.inputs import CardState, Inputs, Probation
from nodetally.merge.latches import Latches
from nodetally.merge.occupancy import occupancy_of
from nodetally.merge.reasons import Cause, apply_rules
from nodetally.rules import Effect
from nodetally.sources.workers.report import NEVER, Answer
from nodetally.state.records import StandingFinding
from nodetally_probes.api import Condition, Finding, ProbeState

_WHILE_SUSPECTED = "Wait. It is being tested alone, and is then offered again or found faulty."


class Assessment(NamedTuple):
    """What holds for a card and all of its partitions."""

    causes: list[Cause]
    # What holds for one partition alone, by its name.
    partition_causes: dict[str, list[Cause]]
    # Whether its readings may be served.
    fresh: bool
    card_state: CardState
    standing: Sequence[StandingFinding]
    expires_at: float


def assess(
    card: Card,
    probe: ProbeStatus,
    card_state: CardState,
    latches: Latches,
    standing: Sequence[StandingFinding],
    siblings: Siblings,
    inputs: Inputs,
) -> Assessment:
    """Gather a card's causes, and move its probation along."""
    settings, answer = inputs.settings, card.answer
    fresh_until = answer.read_at + settings.max_age if answer else NEVER
    answering = probe.state in (ProbeState.OK, ProbeState.STARTING)
    fresh = answer is not None and inputs.now < fresh_until and answering
    expiries = [fresh_until] if fresh else []
    causes = list(_presence_causes(card, probe, fresh))
    partition_causes: dict[str, list[Cause]] = {}
    if answer and fresh:
        card_state = _after_reading(card_state, answer)
        leftover_for = {part: answer.read_at - at for part, at in card_state.leftover_since.items()}
        earlier = () if answer.failed else standing
        findings = findings_of(
            card.key, answer.report, earlier, card_state.most_links_up, leftover_for, siblings
        )
        # The workers forget a conviction when slots shift, but a card that has not answered since
        # its fault is no mere suspect.
        probation = card_state.probation
        is_still_out = probation is not None and probation.is_own and not probation.good_polls
        cause_of = _suspicion if answer.suspected and not is_still_out else Cause
        for finding in findings:
            own = partition_causes.setdefault(finding.part, []) if finding.part else causes
            own.append(cause_of(finding.code, finding.detail))
        # A fault that both the probe and the log have told of is over once the probe finds it gone.
        latches.cure(card.key, tuple({f.code for f in earlier} - {f.code for f in findings}))
        standing = standing if answer.failed else lasting(findings)

    ruling, probation = apply_rules(causes, settings.policy), card_state.probation
    if ruling.is_fault and probe.state is ProbeState.OK:
        card_state = replace(card_state, probation=Probation(0, NEVER, ruling.is_own_fault))
    elif probe.has_failed and card_state.listed:
        is_own = probation is not None and probation.is_own
        card_state = replace(card_state, probation=Probation(0, NEVER, is_own))
    elif probation and answer and fresh:
        is_good_poll = answer.read_at != probation.last_read_at and not answer.suspected
        probation = Probation(probation.good_polls + is_good_poll, answer.read_at, probation.is_own)
        served = probation.good_polls >= settings.recovery_polls
        card_state = replace(card_state, probation=None if served else probation)
        if not served:
            causes.append(Cause("recovering"))

    causes += latches.causes(card.key, settings.policy, card_state.needs_no_recovery)
    for cause, until in held_events(card_state, inputs):
        causes.append(cause)
        expiries.append(until)
    expires_at = min(expiries, default=math.inf)
    return Assessment(causes, partition_causes, fresh, card_state, standing, expires_at)


def _suspicion(code: str, detail: str) -> Cause:
    rule = rules.RULES[code]._replace(effect=Effect.UNKNOWN, remedy=_WHILE_SUSPECTED)
    return Cause(code, detail, rule=rule)


def _after_reading(card_state: CardState, answer: Answer) -> CardState:
    report = answer.report
    if Condition(Finding.ASLEEP) in report.conditions:
        return replace(card_state, listed=True)
    is_named = report.identity.uuid or report.identity.pci_address
    return replace(
        card_state,
        listed=True,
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
