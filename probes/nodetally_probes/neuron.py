"""AWS Inferentia and Trainium. Ray counts their cores, so each core is a partition of its chip."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nodetally_probes import pci
from nodetally_probes.bus import BusProbe
from nodetally_probes.probe import Notify, Options, Probe
from nodetally_probes.report import Condition, DeviceReport, Finding, Identity
from nodetally_probes.sysfs import list_names, read_int
from nodetally_probes.vendors import VENDORS

_CORES_WHERE_PAIRED = 8


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""
    chips = _Chips(options)
    yield BusProbe(options, chips.describe, chips.read)


def _numbers(folder: str, prefix: str) -> list[int]:
    names = (re.fullmatch(rf"{prefix}(\d+)", name) for name in list_names(folder))
    return sorted(int(name[1]) for name in names if name)


def _total(*paths: str) -> int | None:
    values = [value for path in paths if (value := read_int(path)) is not None]
    return sum(values) if values else None


class _Chips:
    def __init__(self, options: Options) -> None:
        self._class = f"{options.root}/sys/class/neuron_device"
        # NEURON_LOGICAL_NC_CONFIG is each process's own, so the operator has to tell us.
        self._pairing = int(options.settings.get("logical_nc_config", 2))

    def describe(self, cards: Sequence[pci.Function]) -> dict[str, Identity]:
        # The class devices have no link to the bus, so they are taken to run in its order.
        numbers = zip(cards, _numbers(self._class, "neuron"), strict=False)
        return dict.fromkeys((card.address for card in cards), Identity()) | {
            card.address: Identity(minor=n, device_files=(f"/dev/neuron{n}",))
            for card, n in numbers
        }

    def read(self, card: pci.Function, identity: Identity) -> DeviceReport:
        folder = f"{self._class}/neuron{identity.minor}"
        if not (physical := _numbers(folder, "neuron_core")):
            unready = (Condition(Finding.UNAVAILABLE, "the driver shows no cores for it"),)
            return DeviceReport(
                identity, {}, unready, partitions=VENDORS["aws"].nominal_parts(card)
            )
        size = self._pairing if len(physical) == _CORES_WHERE_PAIRED else 1
        groups = [physical[start : start + size] for start in range(0, len(physical), size)]
        used = "stats/memory_usage/device_mem/present"
        cores = tuple(
            DeviceReport(
                Identity(
                    index=(identity.minor or 0) * len(groups) + number, suffix=f"core{number}"
                ),
                {"memory_used_bytes": _total(*(f"{folder}/neuron_core{n}/{used}" for n in group))},
            )
            for number, group in enumerate(groups)
        )
        errors = _total(
            *(f"{folder}/stats/hardware/{kind}_ecc_uncorrected" for kind in ("mem", "sram"))
        )
        return DeviceReport(identity, {"ecc_uncorrected_errors": errors}, partitions=cores)
