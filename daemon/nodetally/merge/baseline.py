"""Comparing the node with `[baseline]`. Each line that it is off from is one fault of the node."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from nodetally.api import Device, ProbeStatus
from nodetally.facts.faults import Fault, Findings
from nodetally.merge.ports import PortAssessment
from nodetally.outputs.baseline import Value, build_of, cards_by_product, port_kind
from nodetally.settings.baseline import Baseline, CardBaseline
from nodetally.text import listed

BASELINE = "baseline"
# A driver keeps a little more or less of the memory, and a power limit is rounded.
_TOLERANCE = 0.02

# A line's name; and how the node differs, which is empty if it does not and None if not known.
_Comparison = tuple[str, str | None]


def compare(
    baseline: Baseline,
    devices: Sequence[Device],
    probes: Sequence[ProbeStatus],
    ports: PortAssessment,
) -> Findings:
    """What cannot be read now is neither off nor right."""
    cards = cards_by_product(devices) if baseline.cards else {}
    can_count = all(probe.can_tell for probe in probes) and not any(
        device.has_reason("starting") for device in devices
    )
    comparisons = [*_of_ports(baseline, ports)]
    for product, wanted in baseline.cards.items():
        comparisons += _of_cards(product, wanted, cards.get(product, []), devices)
        if wanted.count is not None:
            others = [
                f"{len(own)} of {name}" for name, own in cards.items() if name not in baseline.cards
            ]
            off = _off_count(wanted.count, len(cards.get(product, [])), others)
            comparisons.append((f"{product} count", off if can_count else None))
    return Findings(
        tuple(Fault("off_baseline", f"{line}: {off}", line) for line, off in comparisons if off),
        frozenset(("off_baseline", line) for line, off in comparisons if off is None),
    )


def _of_cards(
    product: str, wanted: CardBaseline, cards: Sequence[Device], devices: Sequence[Device]
) -> Iterator[_Comparison]:
    builds = {c.id: build_of(c, devices) for c in cards if not c.has_reason("excluded")}
    for key, allowed in wanted:
        if key == "count" or not allowed:
            continue
        wrong: dict[str, list[str]] = {}
        for id, build in builds.items():
            if (value := build[key]) is not None and not any(_fits(value, a) for a in allowed):
                wrong.setdefault(_spelt(value), []).append(id)
        if wrong:
            found = [f"{value} on {', '.join(ids)}" for value, ids in wrong.items()]
            off = f"expected {' or '.join(map(_spelt, allowed))}, found {listed(found)}"
            yield f"{product} {key}", off
        elif not builds or any(build[key] is None for build in builds.values()):
            yield f"{product} {key}", None


def _of_ports(baseline: Baseline, ports: PortAssessment) -> Iterator[_Comparison]:
    """More ports than the baseline has do no harm."""
    if not baseline.ports:
        return
    kinds = {
        port.id: port_kind(port.link_layer, port.rate_bits_per_second) if port.is_active else "down"
        for port in ports.ports
    } | {port.id: port_kind(port.link_layer, port.rate_bits_per_second) for port in ports.lent}
    others = [f"{id} is {kind}" for id, kind in kinds.items() if kind not in baseline.ports]
    counts = Counter(kinds.values())
    for kind, count in baseline.ports.items():
        off = _off_count(count, min(counts[kind], count), others)
        yield f"{kind} ports", None if ports.findings is None else off


def _off_count(wanted: int, found: int, others: Sequence[str]) -> str:
    return "" if found == wanted else listed([f"expected {wanted}, found {found}", *others], 6)


def _fits(value: Value, allowed: Value) -> bool:
    if isinstance(allowed, float) and not isinstance(value, str):
        return math.isclose(value, allowed, rel_tol=_TOLERANCE)
    return value == allowed


def _spelt(value: Value) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    return value if isinstance(value, str) else f"{value:.10g}"
