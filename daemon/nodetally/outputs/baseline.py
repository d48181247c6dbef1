"""How a node is built: the values that `nodetally baseline` prints, and that the merge compares."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from nodetally.api import Device, Health, Node, Port
from nodetally.rules.faults import is_link_resting

Value = str | float | bool


def cards_by_product(devices: Iterable[Device]) -> dict[str, list[Device]]:
    """The cards that are in the node, including excluded and split cards."""
    found = defaultdict(list)
    for device in devices:
        is_here = device.health is not Health.MISSING and device.is_within_reach
        if device.product and not device.partition and is_here:
            found[device.product].append(device)
    return found


def build_of(card: Device, devices: Sequence[Device]) -> dict[str, Value | None]:
    """A card's values by the keys of `CardBaseline`; None if unknown. No value depends on load."""
    reading = card.readings.get

    def mode(name: str) -> bool | None:
        return None if reading(name) is None else bool(reading(name))

    watts = reading("power_limit_watts")
    # On some boards, splitting one card cuts the others' links to it.
    has_links = not any(d.partition and d.probe == card.probe for d in devices)
    width = "pcie_link_width_max" if is_link_resting(card.readings) else "pcie_link_width"
    return {
        "memory_mib": card.memory_bytes and card.memory_bytes // 2**20,
        "driver": card.driver_version,
        "firmware": card.firmware_version,
        "links": reading("links_up") if has_links else None,
        "pcie_width": reading(width),
        "pcie_generation": reading("pcie_link_generation_max"),
        "power_limit_watts": watts and round(watts),
        "ecc": mode("ecc_mode"),
        "persistence": mode("persistence_mode"),
    }


def port_kind(link_layer: str | None, rate: int | None) -> str:
    """A kind such as `InfiniBand 400 Gb/s`. Identical nodes may differ in their ports' names."""
    return f"{link_layer or 'Unknown'} {(rate or 0) / 1e9:g} Gb/s"


def as_toml(node: Node) -> str:
    """Each line below the heading stands by itself, so that any of them can be deleted."""
    heading = "# What this kind of node should be. Delete a line to stop checking it."
    return "\n".join(["", heading, "[baseline]", *_of_cards(node.devices), *_of_ports(node.ports)])


def _of_cards(devices: Sequence[Device]) -> Iterator[str]:
    for product, cards in sorted(cards_by_product(devices).items()):
        table = f"cards.{_toml(product)}"
        yield f"{table}.count = {len(cards)}"
        builds = [build_of(card, devices) for card in cards if not card.has_reason("excluded")]
        for key in builds[0] if builds else ():
            if found := sorted({value for build in builds if (value := build[key]) is not None}):
                yield f"{table}.{key} = {_toml(found if found[1:] else found[0])}"


def _of_ports(ports: Sequence[Port]) -> Iterator[str]:
    kinds = Counter(port_kind(p.link_layer, p.rate_bits_per_second) for p in ports if p.is_active)
    return (f"ports.{_toml(kind)} = {count}" for kind, count in sorted(kinds.items()))


def _toml(value: object) -> str:
    """JSON's strings, numbers and lists are valid TOML, except that TOML must escape DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
