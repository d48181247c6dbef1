"""The host: which machine and boot it is, its size, and the accelerators on its bus."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from nodetally_probes.api.pci import Function

# Kernel updates and firmware move MemTotal a little; resizing a VM moves it a lot.
_MEMORY_TOLERANCE = 0.1


@dataclass(frozen=True)
class Machine:
    """A machine and its boot. It is stored with the state."""

    # Digests by file name, as systemd asks that the machine id not be passed around.
    ids: dict[str, str]
    boot_id: str | None
    cpus: int | None
    memory_bytes: int | None

    def is_same(self, other: "Machine") -> bool:
        """False for a clone, and for a VM that came back in another size."""
        # Some ids are for root alone, so only those that both sides could read are compared.
        if any(other.ids.get(name, digest) != digest for name, digest in self.ids.items()):
            return False
        if self.boot_id is not None and self.boot_id == other.boot_id:
            return True
        ours, theirs = self.memory_bytes or 0, other.memory_bytes or 0
        return self.cpus == other.cpus and abs(ours - theirs) <= _MEMORY_TOLERANCE * ours


@dataclass(frozen=True)
class HostFacts:
    """What the merge needs to know of the host."""

    name: str
    machine: Machine
    cpus: Decimal | None = None
    memory_bytes: int | None = None
    container: bool = False
    # False where sysfs shows no bus at all, which is not the same as no cards.
    bus_readable: bool = False
    # WSL2: the GPU is behind a paravirtual device.
    bus_hides_cards: bool = False
    cards: Mapping[str, tuple[Function, ...]] = field(default_factory=dict)
    # Vendors with a device that is part of the system on a chip.
    platforms: frozenset[str] = frozenset()
    unknown_accelerators: tuple[Function, ...] = ()
    # What could not be read.
    problems: tuple[str, ...] = ()

    @property
    def bus_is_complete(self) -> bool:
        """Whether a vendor with nothing on the bus surely has nothing."""
        return self.bus_readable and not (self.bus_hides_cards or self.container or self.platforms)
