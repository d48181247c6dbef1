"""Simulated devices for `--demo`. The daemon marks everything that comes of them."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from nodetally_probes.api import (
    Condition,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    Notify,
    Options,
    Probe,
)


class _Cards(NamedTuple):
    product: str
    number: int
    first_bus: int
    memory_bytes: int
    watts: int


_CARDS = {
    "nvidia": _Cards("NVIDIA H100 80GB HBM3", 4, 0x18, 81559 * 2**20, 700),
    "metax": _Cards("MXC500", 2, 0x8A, 65536 * 2**20, 350),
}
SIMULATED_VENDORS = tuple(_CARDS)


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """Stand in for a vendor."""
    yield _Simulation(_CARDS[options.vendor])


class _Simulation:
    def __init__(self, cards: _Cards) -> None:
        self._cards = cards

    def listing(self) -> Listing:
        return Listing(tuple(map(str, range(self._cards.number))), driver_version="simulated")

    def identify(self, slot: str) -> Identity:
        index = int(slot)
        bus = self._cards.first_bus + 0x10 * index
        return Identity(
            uuid=f"GPU-{bus:08x}-0000-0000-0000-simulated000",
            pci_address=f"0000:{bus:02x}:00.0",
            product=self._cards.product,
            index=index,
            minor=index,
            device_files=(f"/dev/simulated{bus}",),
            serial=f"SIMULATED{bus:04d}",
        )

    def read(self, slot: str, identity: Identity) -> DeviceReport:
        cards = self._cards
        load = (1 + math.sin(time.time() / 9 + 1.3 * int(slot) + cards.first_bus)) / 2
        used = int(cards.memory_bytes * 0.8 * load)
        hot = slot == "3" and load > 0.9
        return DeviceReport(
            identity,
            readings={
                "memory_total_bytes": cards.memory_bytes,
                "memory_used_bytes": used,
                "memory_free_bytes": cards.memory_bytes - used,
                "utilization_ratio": round(load, 2),
                "temperature_celsius": round(32 + 45 * load + 12 * hot),
                "power_watts": round(cards.watts * (0.1 + 0.85 * load), 1),
                "power_limit_watts": cards.watts,
                "clock_hertz": (1200 if hot else 1600) * 10**6,
                "clock_max_hertz": 1600 * 10**6,
            },
            throttle_reasons=("software_thermal",) if hot else (),
            conditions=(Condition(Finding.THERMAL_SLOWDOWN, "simulated"),) if hot else (),
        )
