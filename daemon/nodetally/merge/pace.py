"""Judging how fast a card runs: by its own maximum, against its peers, and over time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nodetally.facts.faults import Fault, Findings
from nodetally.facts.pace import Pace, Slowdown, Spell, continued
from nodetally.facts.vendors import Answer
from nodetally.merge.cards import Card
from nodetally.merge.inputs import Inputs
from nodetally.rules.faults import BUSY_RATIO
from nodetally_probes.api import DeviceReport, Finding

# Shares of the maximum clock. Sound cards with no reason given run as low as 0.7 of it.
_CRIPPLED, _FAR_BELOW = 0.5, 0.6
# The share of the fastest peer's clock. Sound cards under one load differ by up to a tenth.
_CLEARLY_SLOWER = 0.85
# Shares of the power limit. The draw is a mean, so a cap on its peaks can hold well below it.
_FULL_DRAW, _DRAW_UNDER_CAP, _LOWER_LIMIT = 0.9, 0.5, 0.97
# Some idle cards give heat as a reason while they are cool.
_HOT_CELSIUS = 75
_FLEETING = frozenset((Finding.POWER_BRAKE, Finding.THERMAL_SLOWDOWN, Finding.HARDWARE_SLOWDOWN))
_BY_POWER_LIMIT = "its power limit is"
_UNEXPLAINED = Slowdown("unexplained", "the driver gives no cause")


class Sample(NamedTuple):
    """What one reading says of a card's speed. A reading that it lacks is 0."""

    clock: float
    reasons: frozenset[str]
    is_busy: bool
    power: float
    limit: float
    temperature: float

    @classmethod
    def of(cls, report: DeviceReport) -> "Sample | None":
        """None unless the report has both the clock and the reasons for lowering it."""
        if not (clock := report.readings.get("clock_hertz")) or report.throttle_reasons is None:
            return None
        names = ("utilization_ratio", "power_watts", "power_limit_watts", "temperature_celsius")
        load, *others = (report.readings.get(name) or 0 for name in names)
        return cls(clock, frozenset(report.throttle_reasons), load >= BUSY_RATIO, *others)

    @property
    def is_at_its_limit(self) -> bool:
        """Whether its power limit is what holds its clock down."""
        if not (self.power and self.limit):
            return "power_cap" in self.reasons
        return self.power >= self.limit * (
            _DRAW_UNDER_CAP if "power_cap" in self.reasons else _FULL_DRAW
        )


def samples_of(cards: Iterable[Card], inputs: Inputs) -> dict[str, tuple[str | None, Sample]]:
    """The product and the fresh sample of each card that has one, by its key."""
    fresh_from = inputs.now - inputs.settings.max_age
    return {
        card.key: (card.answer.report.identity.product, sample)
        for card in cards
        if card.answer and card.answer.read_at > fresh_from
        if (sample := Sample.of(card.answer.report))
    }


def peers_of(card: Card, samples: dict[str, tuple[str | None, Sample]]) -> Iterator[Sample]:
    """The samples of the other cards of its model."""
    product = card.description.identity.product
    return (sample for key, (of, sample) in samples.items() if of == product and key != card.key)


def with_standing(pace: Pace, standing: Sequence[Fault], now: float) -> Pace:
    """A fault outlasts a restart, and a spell does not. `clear` ends a fault, and not a spell."""
    details = {fault.code: fault.detail for fault in standing}

    def agreed(code: str, spell: Spell | None) -> Spell | None:
        if spell and spell.is_lasting:
            return spell if code in details else None
        if code in details:
            return Spell(Slowdown("", details[code]), now, now, is_now=False, is_lasting=True)
        return spell

    spells = agreed("crippled", pace.crippled), agreed("slow", pace.slow)
    if spells == (pace.crippled, pace.slow):
        return pace
    return replace(pace, crippled=spells[0], slow=spells[1])


def after_reading(
    pace: Pace, answer: Answer, peers: Sequence[Sample], last_read_at: float, inputs: Inputs
) -> Pace:
    """Take in a new answer. `peers` are the other cards of its model."""
    report, at, window = answer.report, answer.read_at, inputs.settings.slow_after
    # Time in which the card was not watched counts neither way, and ends an entry of the history.
    is_watched = at - last_read_at <= inputs.settings.max_age
    seconds = at - last_read_at if is_watched else 0
    counted = {**pace.throttled_seconds}
    for reason in {*(report.throttle_reasons or ())} - {"idle"}:
        counted[reason] = counted.get(reason, 0) + seconds
    findings = pace.findings[1], _FLEETING.intersection(c.finding for c in report.conditions)
    if (own := Sample.of(report)) is None:
        return replace(pace, throttled_seconds=counted, findings=findings)

    best_clock, best_limit = max(pace.best_clock, own.clock), max(pace.best_limit, own.limit)
    top = report.readings.get("clock_max_hertz") or max([best_clock, *(p.clock for p in peers)])
    # Cards that are all capped alike have that cap as their usual limit. One alone has the default.
    default = 0 if peers else report.readings.get("power_limit_default_watts") or 0
    usual_limit = max([best_limit, default, *(peer.limit for peer in peers)])
    by_hardware = _by_hardware(own)
    crippled = _with_clocks(by_hardware, own, top) if own.clock <= _CRIPPLED * top else None
    slow = None if crippled else _slow(own, peers, top)
    cause = by_hardware or _by_limit(own, usual_limit)
    throttled = (_with_clocks(cause, own, top) if own.clock < top else None) or slow
    has_doubt = (
        pace.slow and pace.slow.is_lasting and not _could_show_speed(own, peers, top, pace.slow)
    )
    return Pace(
        crippled=continued(pace.crippled, crippled, at, seconds, window),
        slow=pace.slow if has_doubt else continued(pace.slow, slow, at, seconds, window),
        throttled=continued(pace.throttled if is_watched else None, throttled, at, seconds, window),
        best_clock=best_clock,
        best_limit=best_limit,
        throttled_seconds=counted,
        findings=findings,
    )


def with_pace(
    findings: Findings, pace: Pace, standing: Sequence[Fault], inputs: Inputs
) -> Findings:
    """Add the lasting slowdowns, and leave out a slowdown bit that only one reading has shown."""
    believed = pace.findings[0].union(fault.code for fault in standing)
    found = [
        fault
        for fault in findings.found
        if fault.code not in _FLEETING or fault.code in believed or inputs.is_one_look
    ]
    for code, spell in (("crippled", pace.crippled), ("slow", pace.slow)):
        if spell and spell.is_lasting:
            found.append(Fault(code, spell.slowdown.words))
    return findings._replace(found=tuple(found))


def _by_hardware(own: Sample) -> Slowdown | None:
    if "power_brake" in own.reasons:
        return Slowdown("power_brake", "the power brake is on")
    is_hot = own.is_busy or ("idle" not in own.reasons and own.temperature >= _HOT_CELSIUS)
    gives_heat = any(reason.endswith("_thermal") for reason in own.reasons)
    if "hardware_thermal" in own.reasons or (gives_heat and is_hot):
        return Slowdown("heat", "it is too hot")
    if "hardware_slowdown" in own.reasons:
        return Slowdown("hardware", "the hardware has cut its clock")
    return None


def _by_limit(own: Sample, usual: float) -> Slowdown | None:
    if own.is_busy and own.is_at_its_limit and 0 < own.limit < _LOWER_LIMIT * usual:
        return Slowdown("power_limit", f"{_BY_POWER_LIMIT} {own.limit:.0f} W, not {usual:.0f} W")
    return None


def _slow(own: Sample, peers: Sequence[Sample], top: float) -> Slowdown | None:
    if not own.is_busy:
        return None
    # A power cap that holds while the card draws little explains nothing.
    is_explained = own.is_at_its_limit or bool(own.reasons - {"idle", "power_cap"})
    fastest = max((peer for peer in peers if peer.is_busy), default=None)
    if fastest and own.clock < _CLEARLY_SLOWER * fastest.clock:
        cause = _by_hardware(own) or _by_limit(own, fastest.limit)
        if not cause and "application_clocks" in own.reasons and not own.is_at_its_limit:
            cause = Slowdown("locked_clocks", "its clocks are locked")
        if cause := cause or (None if is_explained else _UNEXPLAINED):
            clocks = f"{own.clock / 1e6:.0f} MHz, where a peer has {fastest.clock / 1e6:.0f} MHz"
            return cause._replace(words=f"{cause.words}: {clocks}")
    if own.clock < _FAR_BELOW * top and not is_explained:
        return _with_clocks(_UNEXPLAINED, own, top)
    return None


def _could_show_speed(own: Sample, peers: Sequence[Sample], top: float, spell: Spell) -> bool:
    """Whether this reading could show that a slow card is no longer slow."""
    if spell.slowdown.words.startswith(_BY_POWER_LIMIT):
        return own.limit >= _LOWER_LIMIT * max((peer.limit for peer in peers), default=0) or (
            own.is_busy and any(peer.is_busy for peer in peers)
        )
    # Beside idle peers, a card shows its speed only by coming near its maximum clock or power.
    has_measure = not peers or any(peer.is_busy for peer in peers)
    is_flat_out = own.clock >= _CLEARLY_SLOWER * top or own.is_at_its_limit
    return own.is_busy and (has_measure or is_flat_out)


def _with_clocks(cause: Slowdown | None, own: Sample, top: float) -> Slowdown | None:
    clocks = f"{own.clock / 1e6:.0f} of {top / 1e6:.0f} MHz"
    return cause and cause._replace(words=f"{cause.words}: {clocks}")
