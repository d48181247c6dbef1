"""What a card's report shows to be wrong, and what it could not look for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nodetally.api import Occupancy
from nodetally.facts.faults import Fault, Findings
from nodetally.merge.cards import Card
from nodetally.merge.occupancy import holds_much, occupancy_of
from nodetally.rules.faults import LEFTOVER_SECONDS, is_link_resting
from nodetally_probes.api import Condition, DeviceReport, Finding, Vendor

# New cards have set this flag with no error behind it, so the flag is grave only
# together with a memory error.
_UNREPAIRABLE = Finding.MEMORY_UNREPAIRABLE
_MEMORY_ERRORS = (
    *("ecc_uncorrected", "ecc_double_bit", "remap_pending", "remap_failed", "sram_worn"),
    *("xid_48", "xid_64", "xid_94", "xid_95", "xid_140"),
)


class Evidence(NamedTuple):
    """What one report shows, and what it could not look for."""

    conditions: tuple[Condition, ...]
    unchecked: frozenset[str]


class Siblings(NamedTuple):
    """What a vendor's cards say about each other's links."""

    # By product, how many links each card that has answered has up.
    links_up: Mapping[str | None, Sequence[int]]
    # Once a card is split, the other cards report their links to it as down.
    links_are_cut: bool
    # Whether every card has had its turn to answer.
    complete: bool


def siblings_among(cards: Sequence[Card], vendor: Vendor, complete: bool) -> Siblings:
    """Compare a vendor's cards."""
    reports = [card.answer.report for card in cards if card.answer]
    counts: dict[str | None, list[int]] = {}
    for report in reports:
        if (up := report.readings.get("links_up")) is not None:
            counts.setdefault(report.identity.product, []).append(up)
    split = any(card.answer and card.description.partitions is not None for card in cards)
    return Siblings(
        counts,
        split and vendor.quirks.splitting_cuts_links,
        complete,
    )


def _examine(report: DeviceReport, leftover: bool | None) -> Evidence:
    """What a report says outright or through its readings."""
    if Condition(Finding.ASLEEP) in report.conditions:
        return Evidence(report.conditions, frozenset(Finding))
    conditions, unchecked = list(report.conditions), {*report.unchecked} - {Finding.LEFTOVER_MEMORY}
    used = f"{(report.readings.get('memory_used_bytes') or 0) / 2**30:.1f} GiB"
    derived = (*_from_readings(report.readings), (Finding.LEFTOVER_MEMORY, leftover, used))
    for finding, present, detail in derived:
        if present is None:
            unchecked.add(finding)
        elif present:
            conditions.append(Condition(finding, detail))
    return Evidence(tuple(conditions), frozenset(unchecked))


def _from_readings(readings: Mapping[str, float]) -> Iterator[tuple[Finding, bool | None, str]]:
    """Each finding, whether it is present (None where the readings cannot tell), and a detail."""
    width, allowed = readings.get("pcie_link_width"), readings.get("pcie_link_width_max")
    narrow, is_resting = width < allowed if width and allowed else None, is_link_resting(readings)
    yield Finding.PCIE_NARROW, None if narrow and is_resting else narrow, f"x{width} of x{allowed}"

    now, best = readings.get("pcie_link_generation"), readings.get("pcie_link_generation_max")
    # Without the allowed width, as in a guest, the slot and its generation are unknown.
    slow = now < best if now and best and allowed else None
    yield Finding.PCIE_SLOW, None if is_resting else slow, f"generation {now} of {best}"

    errors = readings.get("ecc_uncorrected_errors")
    yield Finding.ECC_UNCORRECTED, None if errors is None else errors > 0, ""


def _is_left_over(
    report: DeviceReport, occupancy: Occupancy | None, for_seconds: float
) -> bool | None:
    if occupancy is Occupancy.LEFTOVER:
        return True if for_seconds >= LEFTOVER_SECONDS else None
    return False if occupancy or holds_much(report.readings) is False else None


def _links_down(report: DeviceReport, most_seen: int, siblings: Siblings) -> Iterator[str]:
    if (up := report.readings.get("links_up")) is None:
        return
    if report.idle_links and _has_too_few_links(report, up, siblings):
        yield f"link {', '.join(map(str, report.idle_links))}"
    if up < most_seen:
        yield f"{up} of {most_seen} are up"


def _has_too_few_links(report: DeviceReport, up: int, siblings: Siblings) -> bool:
    """Some models leave links unused on every card, so a card is judged by its siblings."""
    counts = siblings.links_up.get(report.identity.product, ())
    if report.links_may_differ:
        return siblings.complete and 2 * sum(count > up for count in counts) > len(counts)
    if len(counts) > 1:
        return up < max(counts)
    # A card with no siblings may have no links wired at all, and an H800 has only 8 of its 18.
    return siblings.complete and up > len(report.idle_links or ())


def _has_memory_errors(faults: Iterable[Fault]) -> bool:
    """Whether a card's faults back its flag of unrepairable memory, or have done so before."""
    return any(f.code in _MEMORY_ERRORS or (f.code == _UNREPAIRABLE and f.effect) for f in faults)


def findings_of(
    report: DeviceReport,
    most_links_up: int,
    leftover_for: Mapping[str | None, float],
    siblings: Siblings,
    standing: Iterable[Fault],
) -> Findings:
    """The findings of a card and its partitions. `standing` are the card's faults so far."""
    occupancy, found, unchecked = occupancy_of(report), [], set()
    reports: dict[str | None, DeviceReport] = {p.name: own for p, own in report.parts().items()}
    for name, own in {**reports, None: report}.items():
        seconds = leftover_for.get(name, 0)
        # A card that is split is judged by its partitions.
        evidence = _examine(own, name in occupancy and _is_left_over(own, occupancy[name], seconds))
        found += [Fault(c.finding.value, c.detail, name or "") for c in evidence.conditions]
        unchecked |= {(code, name or "") for code in evidence.unchecked}
    found += [Fault("link_down", detail) for detail in _links_down(report, most_links_up, siblings)]
    if report.readings.get("remapped_uncorrected_rows") or _has_memory_errors([*standing, *found]):
        found = [replace(f, effect="unhealthy") if f.code == _UNREPAIRABLE else f for f in found]
    if siblings.links_are_cut:
        found = [fault for fault in found if fault.code != Finding.LINK_DOWN]
        unchecked.discard((Finding.LINK_DOWN, ""))
    return Findings(tuple(found), frozenset(unchecked))
