"""The one table of vendor facts. Outside it and the probes, no code knows a vendor's name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nodetally_probes import naming
from nodetally_probes.pci import Function

VGA, CONTROLLER_3D, OTHER_DISPLAY, ACCELERATOR = 0x0300, 0x0302, 0x0380, 0x1200
_GUEST_DRIVERS = ("vfio", "pci-stub")


class Model(NamedTuple):
    """What a PCI id alone says about a card."""

    product: str | None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Vendor:
    """One family of accelerators and the probe that reads it."""

    name: str
    # The module in this package.
    module: str
    resource: str
    pci_vendor: int
    # A function counts if its class is one of `classes`, or its id is a key of `models`: a
    # device id, or a device id and a subsystem device id.
    classes: tuple[int, ...] = ()
    models: Mapping[int | tuple[int, int], Model] = field(default_factory=dict)
    # Its kernel drivers, where their names are known, and patterns for its files below /dev.
    drivers: tuple[str, ...] = ()
    device_nodes: tuple[str, ...] = ()
    type_of: Callable[[str], str | None] = naming.unchanged
    # Further types that a device answers to, given its type and its memory.
    aliases: Callable[[str, int | None], tuple[str, ...]] = naming.no_aliases
    # The first that is set applies. The last is Ray's, and the one that we set.
    visibility_variables: tuple[str, ...] = ()
    reads_uuids: bool = False
    index_prefix: str = ""
    # Variables that make the runtime number devices as the probe does.
    index_order: Mapping[str, str] = field(default_factory=dict)
    # Whether a job may ask for a share of a device.
    divisible: bool = False
    # Ray finds these where there are none, so it is always told how many there are.
    ray_misdetects: bool = False
    slurm_flags: str = ""
    # The keys of the vendor's table under `[probes]`, each with the function that checks it.
    settings: Mapping[str, Callable[[object], str]] = field(default_factory=dict)
    # The probe loads a library, which may find devices that the bus does not show.
    has_library: bool = False
    # Files below the host's root, with a word in each, that prove a device which is on no bus.
    platform_signs: tuple[tuple[str, str], ...] = ()
    works_on_vfio: bool = False
    one_card_per_slot: bool = False

    @property
    def maker(self) -> str:
        """The `vendor` of its devices: `intel` for the probe `intel-gaudi`."""
        return self.name.partition("-")[0]

    def model(self, function: Function) -> Model | None:
        """The function's row in `models`."""
        exact = self.models.get((function.device, function.subsystem_device or 0))
        return exact or self.models.get(function.device)

    def claims(self, function: Function) -> bool:
        """Whether the function is one of this vendor's accelerators."""
        return function.vendor == self.pci_vendor and (
            function.kind in self.classes or self.model(function) is not None
        )

    def cards(self, functions: Iterable[Function]) -> tuple[Function, ...]:
        """This vendor's cards among a bus's functions, each once."""
        found: dict[str, Function] = {}
        for function in filter(self.claims, functions):
            key = function.address[:-2] if self.one_card_per_slot else function.address
            found.setdefault(key, function)
        return tuple(found.values())

    def is_driven(self, function: Function) -> bool:
        """Whether a driver that can compute is bound to the card."""
        return function.driver is not None and function.driver in (
            self.drivers or [function.driver]
        )

    def is_passed_through(self, function: Function) -> bool:
        """Whether the card is set aside for a virtual machine."""
        # Variant drivers such as nvgrace_gpu_vfio_pci do the same job as vfio-pci.
        for_guest = any(name in (function.driver or "") for name in _GUEST_DRIVERS)
        return for_guest and not self.works_on_vfio


def _path(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"{value!r} is not a path")
    return value


_GIB = 2**30

_TABLE = (
    Vendor(
        name="nvidia",
        module="nvidia",
        resource="GPU",
        pci_vendor=0x10DE,
        classes=(VGA, CONTROLLER_3D),
        drivers=("nvidia",),
        device_nodes=("nvidiactl", "nvidia[0-9]*"),
        type_of=naming.nvidia_type,
        aliases=naming.nvidia_aliases,
        visibility_variables=("CUDA_VISIBLE_DEVICES",),
        reads_uuids=True,
        index_order={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
        divisible=True,
        slurm_flags="nvidia_gpu_env",
        has_library=True,
        platform_signs=(("etc/nv_tegra_release", ""), ("sys/devices/soc0/family", "tegra")),
    ),
    Vendor(
        name="metax",
        module="metax",
        resource="GPU",
        pci_vendor=0x9999,
        classes=(VGA, CONTROLLER_3D, OTHER_DISPLAY, ACCELERATOR),
        device_nodes=("mxcd", "dri/renderD*"),
        visibility_variables=("MACA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        divisible=True,
        slurm_flags="nvidia_gpu_env",
        settings={"library": _path, "pymxsml": _path},
        has_library=True,
    ),
    Vendor(
        name="google",
        module="google",
        resource="TPU",
        pci_vendor=0x1AE0,
        models={
            # v2 and v3 share a device id, and sources differ on whether their memory is per core.
            0x0027: Model(None),
            (0x0027, 0x004E): Model("TPU v2"),
            (0x0027, 0x004F): Model("TPU v3"),
            0x0056: Model("TPU v4lite"),
            0x005E: Model("TPU v4", 32 * _GIB),
            0x0062: Model("TPU v5p", 95 * _GIB),
            0x0063: Model("TPU v5e", 16 * _GIB),
            0x006E: Model("TPU v6e", 32 * _GIB),
            0x006F: Model("TPU v6e", 32 * _GIB),
            0x0075: Model("TPU v7x", 192 * _GIB),
            0x0076: Model("TPU v7x", 192 * _GIB),
        },
        device_nodes=("accel[0-9]*", "vfio/*"),
        type_of=naming.tpu_type,
        visibility_variables=("TPU_VISIBLE_CHIPS",),
        ray_misdetects=True,
        works_on_vfio=True,
        # A v7x chip shows two functions.
        one_card_per_slot=True,
    ),
)

VENDORS: Mapping[str, Vendor] = {vendor.name: vendor for vendor in _TABLE}
