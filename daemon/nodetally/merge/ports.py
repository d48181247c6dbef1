"""Judging network ports by their past, since sysfs shows unused and failed ports alike."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nodetally.api import Port
from nodetally.facts.faults import Fault, Findings
from nodetally.facts.ports import SeenPort
from nodetally.facts.stored import KnownPort
from nodetally.merge.inputs import Inputs
from nodetally.rules.node import FLAP_WINDOW_SECONDS, FLAPS

PORTS = "network ports"
_MOST_NAMED = 8
_CODES = ("port_down", "port_slow", "port_flapping", "port_errors", "adapter_pcie")


class PortAssessment(NamedTuple):
    """The ports as the API lists them, what to remember of them, and what is wrong."""

    ports: tuple[Port, ...]
    known: tuple[KnownPort, ...]
    findings: Findings | None = None
    expires_at: float = math.inf
    # The ports that a pod has taken, as they were last seen.
    lent: tuple[KnownPort, ...] = ()


def assess_ports(stored: Sequence[KnownPort], inputs: Inputs) -> PortAssessment:
    """Judge the ports that have been active in this boot."""
    # The ports of an old scan must not pass for fresh. Their faults stand.
    if inputs.ports is None or inputs.sources[PORTS].problem:
        return PortAssessment((), tuple(stored))
    exclude = inputs.settings.exclude
    present = {s.key: s for s in inputs.ports.ports if s.port.pci_address not in exclude}
    # Bonding replaces the adapters of one card with a single new one.
    bonded = {s.key.partition(".")[0] for s in present.values() if "bond" in s.port.id}
    known = {
        port.key: port
        for port in stored
        if port.pci_address not in exclude
        and (port.key in present or port.key.partition(".")[0] not in bonded)
    }
    active = [seen for seen in present.values() if seen.port.is_active]
    for key, port, *_ in active:
        rates = port.rate_bits_per_second, key in known and known[key].rate_bits_per_second
        best = max(filter(None, rates), default=None)
        known[key] = KnownPort(key, port.id, port.pci_address, best, port.link_layer)
    lent = tuple(
        p for k, p in known.items() if k not in present and p.pci_address in inputs.ports.lent
    )

    found, unchecked = [], set()
    for key, past in known.items():
        looks = _look_at(past, present.get(key), inputs.now)
        for code, is_so, words in [(code, None, "") for code in _CODES] if past in lent else looks:
            if is_so is None:
                unchecked.add((code, past.id))
            elif is_so:
                found.append(Fault(code, f"{past.id} {words}".strip(), past.id))
    found += _too_few(inputs.settings.expect.get("infiniband", 0), present, known)
    calm_at = (seen.flaps.falls_at(inputs.now, FLAP_WINDOW_SECONDS) for seen in present.values())
    return PortAssessment(
        tuple(seen.port for seen in inputs.ports.ports),
        tuple(known.values()),
        Findings(tuple(found), frozenset(unchecked)),
        min(calm_at, default=math.inf),
        lent,
    )


def _too_few(
    expected: int, present: Mapping[str, SeenPort], known: Mapping[str, KnownPort]
) -> Iterator[Fault]:
    """Find a shortage of ports. A once active port counts while down: it has its own reason."""
    # Where the InfiniBand ports could make up the number, a RoCE port for storage must not.
    roce = {key for key, seen in present.items() if seen.port.link_layer == "Ethernet"}
    others = roce if len((present.keys() | known.keys()) - roce) >= expected else set()
    if len(known.keys() - others) < expected:
        ports = {key: seen.port for key, seen in present.items() if key not in others}
        idle = [port.id for key, port in ports.items() if key not in known][:_MOST_NAMED]
        never = f"; never active: {', '.join(idle)}" if idle else ""
        active = sum(port.is_active for port in ports.values())
        yield Fault("ports_expected", f"{active} of {expected}{never}")


def _look_at(
    past: KnownPort, seen: SeenPort | None, now: float
) -> Iterator[tuple[str, bool | None, str]]:
    """Each code, whether the port has that fault (None if unknown), and a detail."""
    if seen is None:
        yield from (("port_down", True, "has gone"), ("port_slow", None, ""))
        return
    if seen.flaps.count(now, FLAP_WINDOW_SECONDS) >= FLAPS:
        yield "port_flapping", True, ""
    elif not seen.is_long_watched:
        yield "port_flapping", None, ""
    for code, trouble in (("port_errors", seen.errors), ("adapter_pcie", seen.pcie)):
        yield code, None if trouble is None else bool(trouble), f"has {trouble}"
    port = seen.port
    is_down = None if port.state is None else not port.is_active
    yield "port_down", is_down, f"is {port.state}, {port.physical_state}"
    if (rate := port.rate_bits_per_second) and (best := past.rate_bits_per_second):
        yield "port_slow", rate < best, f"has {rate / 1e9:g} of {best / 1e9:g} Gb/s"
    else:
        yield "port_slow", None, ""
