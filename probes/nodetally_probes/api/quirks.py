"""How a built-in vendor differs from the usual. The daemon acts on these, never on a name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from nodetally_probes.api.log import LogReader
from nodetally_probes.api.observation import Observation
from nodetally_probes.api.pci import Model
from nodetally_probes.api.report import Partition
from nodetally_probes.api.resets import ResetTool


class KnownDevice(Protocol):
    """What a vendor's rules may know of a device."""

    @property
    def id(self) -> str: ...
    @property
    def index(self) -> int | None: ...
    @property
    def product(self) -> str | None: ...
    @property
    def parent(self) -> str | None: ...
    @property
    def partition(self) -> Partition | None: ...
    @property
    def driver_version(self) -> str | None: ...


class Visible(NamedTuple):
    """The ids of the devices that a mask shows, and a remark if it may not do what was meant."""

    ids: list[str]
    remark: str = ""


class PartitionRule(NamedTuple):
    """A runtime's limit on which partitions one process can use together."""

    text: str
    # Given devices with the best first, the ids of those that work beside the ones before them.
    usable_together: Callable[[Sequence[KnownDevice]], list[str]]


class Containers(NamedTuple):
    """How a pod is given a device, and who else may be handing the devices out."""

    # The `kind` of the CDI files that the vendor's tools write.
    cdi_kind: str
    # Patterns for its device plugins' extended resources, and for the names of its DRA drivers.
    plugin_resources: tuple[str, ...]
    dra_drivers: tuple[str, ...]
    # The other fields are for a host with no CDI file. These files go with every
    # device, where they exist.
    control_files: tuple[str, ...]
    # A link to one more file of a whole card, with `{}` for its PCI address.
    card_link: str | None = None
    # By this variable, the vendor's container runtime adds the driver's libraries for a UUID.
    runtime_variable: str | None = None
    # An operator that writes CDI files of this `kind` does not give that runtime to plain pods.
    operators_kind: str | None = None
    # The vendor's command that writes the CDI files.
    cdi_command: str | None = None


class Service(NamedTuple):
    """A program that a vendor's cards need on some hosts."""

    # The node's reason code while the program is not running.
    code: str
    # The program's process name, and its systemd unit.
    process: str
    unit: str


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """Grouped by what they concern: finding cards, health, visibility variables, schedulers."""

    # The model of a PCI function that counts and is not in `models`.
    any_model: Model | None = None
    # Files below the host's root, with a word in each, that prove a device which is on no bus.
    platform_signs: tuple[tuple[str, str], ...] = ()
    # The probe can find devices even where sysfs shows no bus.
    found_without_bus: bool = False
    # vfio-pci is the card's ordinary driver, and does not mean that it is set aside for a guest.
    works_on_vfio: bool = False
    # All functions of one PCI slot are one card.
    one_card_per_slot: bool = False

    read_log: LogReader | None = None
    # How the drivers' log lines begin, if some of them name no card. A capture
    # keeps those lines too.
    log_starts: tuple[str, ...] = ()
    service: Service | None = None
    # The probe asks the driver whether a card needs a reset or a reboot.
    reports_recovery: bool = False
    # The driver numbers its errors as Xids.
    raises_xids: bool = False
    reset_tool: ResetTool = field(default_factory=ResetTool)
    # Given a reason's code and the product, a remedy in place of the rule's.
    remedy: Callable[[str, str], str | None] = lambda code, product: None
    # `module:function` of the vendor's `SelfTest`.
    self_test: str | None = None
    # What else `doctor` says, given the host's root and whether that is a container's.
    diagnose: Callable[[Path, bool], Iterable[Observation]] = lambda root, container: ()
    # `module:function` that finds the output of the vendor's tool in a text. It gives a
    # `ToolOutput` or None, and raises ValueError for an output that cannot be used.
    read_snapshot: str | None = None
    # The variables that its probe reads, which a capture must therefore keep.
    probe_variables: tuple[str, ...] = ()
    # Once a card is split, the other cards report their links to it as down.
    splitting_cuts_links: bool = False

    # Every variable that is set applies in turn, and numbers the devices that the one before left.
    masks_nest: bool = False
    # Another vendor's variable, which the runtime reads while the last of
    # `visibility_variables` is unset.
    fallback_variable: str | None = None
    # An entry that is given twice is passed over, where it would otherwise void the list.
    ignores_repeats: bool = False
    # Entries may be ranges, such as `0-3`.
    reads_ranges: bool = False
    # What comes before an index in an entry.
    index_prefix: str = ""
    # For an entry that names a partition by way of its card: the card's entry, and the partition.
    partition_entry: Callable[[str], tuple[str, Partition] | None] = lambda entry: None
    # A reader that replaces the mask options above. It gets the mask, the vendor's
    # devices and the environment.
    read_mask: Callable[[str, Sequence[KnownDevice], Mapping[str, str]], Visible] | None = None
    # How many devices the runtime makes of a product, unless `index_order` is set.
    tiles: Callable[[str | None], int] = lambda product: 1
    # Variables that make the runtime number devices as the probe does.
    index_order: Mapping[str, str] = field(default_factory=dict)
    # Further variables for a job that takes only so many of the host's devices.
    subset_variables: Mapping[int, Mapping[str, str]] = field(default_factory=dict)

    # Further types that a device answers to, given its type and its memory.
    aliases: Callable[[str, int | None], tuple[str, ...]] = lambda type, memory_bytes: ()
    partition_rule: PartitionRule | None = None
    # Variables that outrank the one which Ray sets for each task, and so must not reach Ray.
    unset_for_ray: tuple[str, ...] = ()
    # On a host with GPUs of several vendors, Ray sets the variable of the vendor
    # with the highest rank.
    ray_rank: int = 0
    # Ray detects these devices even where there are none, so it is always told their number.
    ray_misdetects: bool = False
    # `Flags=` in gres.conf.
    slurm_flags: str = ""
    # The prefix of the Kubernetes labels that the vendor's own tools keep.
    label_prefix: str | None = None
    # The DRA driver offers the devices of the vendors that have this.
    containers: Containers | None = None
