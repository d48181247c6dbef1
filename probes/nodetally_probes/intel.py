"""Intel's discrete GPUs, from hwmon. Memory and load need Level Zero, which is not used."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nodetally_probes import hwmon, pci
from nodetally_probes.bus import BusProbe
from nodetally_probes.probe import Notify, Options, Probe
from nodetally_probes.report import Condition, DeviceReport, Finding, Identity


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""
    last_energy: dict[str, tuple[float, float]] = {}

    def describe(cards: Sequence[pci.Function]) -> dict[str, Identity]:
        return {
            card.address: Identity(
                index=place, device_files=pci.render_nodes(options.root, card.address)
            )
            for place, card in enumerate(cards)
        }

    def read(card: pci.Function, identity: Identity) -> DeviceReport:
        folder = pci.folder(options.root, card.address)
        # xe stays bound to a card whose firmware has failed. Only root may read the file.
        if os.path.exists(f"{folder}/survivability_mode"):
            failed = Condition(Finding.UNAVAILABLE, "it is in survivability mode")
            return DeviceReport(identity, conditions=(failed,))
        readings = hwmon.read(folder) if options.sensors else {}
        # The driver gives no power, so it is the mean since the last poll.
        if (joules := readings.get("energy_joules")) is not None:
            now = time.monotonic()
            then, before = last_energy.get(card.address, (now, joules))
            last_energy[card.address] = now, joules
            if now > then and joules >= before:
                readings["power_watts"] = round((joules - before) / (now - then), 3)
        return DeviceReport(identity, readings)

    yield BusProbe(options, describe, read, counts_from_zero=True)
