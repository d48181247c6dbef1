"""Intel's discrete GPUs, from hwmon. Memory and load need Level Zero, which is not used."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from nodetally_probes.api import (
    Condition,
    DeviceReport,
    Finding,
    Identity,
    Model,
    Notify,
    Options,
    Probe,
    Vendor,
)
from nodetally_probes.api.log import ADDRESS, Signal, drm_bound, table_reader
from nodetally_probes.api.pci import DISPLAY_CLASSES, Function
from nodetally_probes.api.quirks import KnownDevice, Quirks, Visible
from nodetally_probes.api.resets import Reset, ResetTool
from nodetally_probes.api.vendor import models_named
from nodetally_probes.linux import hwmon, pci
from nodetally_probes.linux.bus import BusProbe
from nodetally_probes.linux.sysfs import exists

_ERROR = rf"(?:xe|i915) {ADDRESS}: \[drm\] \*ERROR\* (?:Tile[0-9]: )?(?:GT[0-9]: )?"
# A hang, a timed-out job and an engine's reset cost one job, and are left out.
_LOG_LINES = {
    rf"{_ERROR}CRITICAL: Xe has declared device \S+ as wedged": Signal("wedged"),
    rf"{_ERROR}Failed to reset chip": Signal("wedged"),
    # i915 goes on to bind to such a card, so this fault has a code that binding does not cure.
    rf"{_ERROR}Failed to initialize GPU, declaring it wedged": Signal("probe_failed"),
    drm_bound("(?:xe|i915)"): Signal(cures=("wedged", "pcie_fatal")),
}


def _type(product: str) -> str | None:
    """The name's last two words: `Intel-GPU-Max-1550`."""
    return "-".join(["Intel-GPU", *product.split()[-2:]])


def _tiles(product: str | None) -> int:
    two = ("Max 1550", "Max 1450", "Max 1350", "Ponte Vecchio")
    return 2 if product and product.endswith(two) else 1


def _whole_cards(mask: str, devices: Sequence[KnownDevice], environ: Mapping[str, str]) -> Visible:
    """The cards of which Level Zero shows every tile, and a remark if it shows part of another.

    Level Zero passes over an entry that names nothing, and takes an empty mask for none.
    """
    if mask in ("", "default"):
        return Visible([device.id for device in devices])
    entries = {entry.strip() for entry in mask.split(",")}
    cards = sorted((d for d in devices if d.index is not None), key=lambda d: d.index or 0)
    hierarchy = environ.get("ZE_FLAT_DEVICE_HIERARCHY")
    flat = hierarchy in ("FLAT", "COMBINED") or (
        hierarchy != "COMPOSITE" and any(_tiles(card.product) > 1 for card in cards)
    )
    shown, remark, first_tile = [], "", 0
    for card in cards:
        named = [
            str(first_tile + tile) in entries
            if flat
            else not entries.isdisjoint((f"{card.index}", f"{card.index}.{tile}"))
            for tile in range(_tiles(card.product))
        ]
        first_tile += len(named)
        if all(named):
            shown.append(card.id)
        elif any(named):
            remark = "; it names tiles, and a card is offered only with all of its tiles"
    return Visible(shown, remark)


VENDOR = Vendor(
    name="intel",
    resource="GPU",
    pci_vendor=0x8086,
    classes=DISPLAY_CLASSES,
    # The discrete families: DG1, Alchemist and Battlemage.
    id_ranges=(
        range(0x4905, 0x490A),
        range(0x4F80, 0x4F89),
        range(0x5690, 0x56C3),
        range(0xE202, 0xE224),
    ),
    models=models_named(
        "Intel Data Center GPU ",
        {
            "Max 1550": "0bd4 0bd5 0bd6",
            "Max 1450": "0b69",
            "Max 1350": "0bd7 0bd8",
            "Max 1100": "0b6e 0bd9 0bda 0bdb",
            "Flex 170": "56c0 56c2",
            "Flex 140": "56c1",
        },
    )
    | models_named("Intel Arc ", {"B580 Graphics": "e20b", "B570 Graphics": "e20c"})
    | models_named("Intel Arc Pro ", {"B50 Graphics": "e212", "B60 Graphics": "e211"})
    | models_named("Intel Arc Pro ", {"B65 Graphics": "e222", "B70 Graphics": "e223"})
    | models_named("Intel ", {"Ponte Vecchio": "0bd0"})
    # Crescent Island has no display, so it goes by its ids whatever its class.
    | dict.fromkeys(range(0x674C, 0x6751), Model(None)),
    drivers=("i915", "xe"),
    device_nodes=("dri/renderD*",),
    type_of=_type,
    visibility_variables=("ZE_AFFINITY_MASK",),
    divisible=True,
    probe=f"{__name__}:opened",
    quirks=Quirks(
        read_log=table_reader(("xe ", "i915 ", "[drm] "), _LOG_LINES),
        reset_tool=ResetTool((Reset(("xpu-smi", "config", "--reset", "-d", "{address}")),)),
        read_mask=_whole_cards,
        tiles=_tiles,
        # By default the runtime numbers tiles, not cards.
        index_order={"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"},
        ray_rank=1,
        slurm_flags="intel_gpu_env",
    ),
)


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""
    last_energy: dict[str, tuple[float, float]] = {}

    def describe(cards: Sequence[Function]) -> dict[str, Identity]:
        return {
            card.address: Identity(
                index=place, device_files=pci.render_nodes(options.root, card.address)
            )
            for place, card in enumerate(cards)
        }

    def read(card: Function, identity: Identity) -> DeviceReport:
        folder = pci.folder(options.root, card.address)
        # xe stays bound to a card whose firmware has failed. Only root may read the file.
        if exists(f"{folder}/survivability_mode"):
            failed = Condition(Finding.UNAVAILABLE, "it is in survivability mode")
            return DeviceReport(identity, conditions=(failed,))
        readings = hwmon.read(folder) if options.sensors else {}
        # The driver reports no power, so the mean since the last poll is derived from the energy.
        if (joules := readings.get("energy_joules")) is not None:
            now = time.monotonic()
            then, before = last_energy.get(card.address, (now, joules))
            last_energy[card.address] = now, joules
            if now > then and joules >= before:
                readings["power_watts"] = round((joules - before) / (now - then), 3)
        return DeviceReport(identity, readings)

    yield BusProbe(VENDOR, options, describe, read, counts_from_zero=True)
