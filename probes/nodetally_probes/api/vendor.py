"""What a vendor's module declares."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from nodetally_probes.api.pci import Function, Model
from nodetally_probes.api.quirks import Quirks
from nodetally_probes.api.report import DeviceReport, Identity, Partition

_BRIDGES = 0x06
_GUEST_DRIVERS = ("vfio", "pci-stub")


def models_named(prefix: str, ids: Mapping[str, str]) -> dict[int | tuple[int, int], Model]:
    """Models from their names, each with its device ids in hexadecimal."""
    return {int(id, 16): Model(prefix + name) for name, text in ids.items() for id in text.split()}


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """One family of accelerators and the probe that reads it.

    The daemon imports the module that declares this, so that module must load no vendor library.
    """

    # Lower-case letters and digits. What follows a hyphen tells two families of one maker apart.
    name: str
    # The resource that its devices count towards, such as `GPU`.
    resource: str
    pci_vendor: int
    # A PCI function counts if it fits whichever of `classes` and `id_ranges` are given, or if its
    # id is a key of `models`: a device id, or a device id and a subsystem device id.
    classes: tuple[int, ...] = ()
    id_ranges: tuple[range, ...] = ()
    models: Mapping[int | tuple[int, int], Model] = field(default_factory=dict)
    # Its kernel drivers, where their names are known, and patterns for its files below /dev.
    drivers: tuple[str, ...] = ()
    device_nodes: tuple[str, ...] = ()
    # A product's type. Jobs match on it letter for letter, so it is Ray's where Ray has one.
    type_of: Callable[[str], str | None] = str
    # The variables that hide devices from its runtime. The first that is set applies, and the
    # last is the one that `fit` and the exports set.
    visibility_variables: tuple[str, ...] = ()
    # Whether those variables may hold UUIDs as well as indexes.
    reads_uuids: bool = False
    # Whether a job may ask for a share of a device.
    divisible: bool = False
    # `module:function` that opens its `Probe` in a worker. None if the bus is all that is read.
    probe: str | None = None
    # The probe loads a library, which may find devices that the bus does not show.
    has_library: bool = False
    # The keys of the vendor's table under `[probes]`, each with a function that checks its value
    # and raises ValueError.
    settings: Mapping[str, Callable[[object], str]] = field(default_factory=dict)
    # For the built-in vendors; not public.
    quirks: Quirks = field(default_factory=Quirks)

    @property
    def maker(self) -> str:
        """The `vendor` of its devices: `intel` for the probe `intel-gaudi`."""
        return self.name.partition("-")[0]

    @property
    def mask_variables(self) -> tuple[str, ...]:
        """Every variable that can hide one of its devices."""
        return (*self.visibility_variables, *filter(None, [self.quirks.fallback_variable]))

    def _row(self, function: Function) -> Model | None:
        exact = self.models.get((function.device, function.subsystem_device or 0))
        return exact or self.models.get(function.device)

    def model(self, function: Function) -> Model | None:
        """What the card's id says about it."""
        return self._row(function) or self.quirks.any_model

    def nominal_parts(self, function: Function) -> tuple[DeviceReport, ...] | None:
        """The cores that a card has by its id, so that capacity is right without a driver."""
        model = self.model(function)
        cores = (Partition("core", number) for number in range(model.cores if model else 0))
        return tuple(DeviceReport(Identity(partition=core)) for core in cores) or None

    def claims(self, function: Function) -> bool:
        """Whether the function is one of this vendor's accelerators."""
        if function.vendor != self.pci_vendor or function.kind >> 8 == _BRIDGES:
            return False
        in_class = not self.classes or function.kind in self.classes
        in_range = not self.id_ranges or any(function.device in ids for ids in self.id_ranges)
        by_rule = bool(self.classes or self.id_ranges) and in_class and in_range
        return by_rule or self._row(function) is not None

    def cards(self, functions: Iterable[Function]) -> tuple[Function, ...]:
        """This vendor's cards among a bus's functions, each once."""
        found: dict[str, Function] = {}
        for function in filter(self.claims, functions):
            key = function.address[:-2] if self.quirks.one_card_per_slot else function.address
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
        return for_guest and not self.quirks.works_on_vfio
