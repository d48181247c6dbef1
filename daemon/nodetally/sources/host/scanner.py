"""One look at the host: its name, its size and the accelerators on its bus."""

import socket
from dataclasses import replace
from decimal import Decimal

from nodetally.facts.host import HostFacts, Machine
from nodetally.settings import Settings
from nodetally.sources.host import capacity, machine
from nodetally.system.clock import Clock
from nodetally_probes.api.pci import ACCELERATOR, COPROCESSOR, Function
from nodetally_probes.linux import pci
from nodetally_probes.linux.sysfs import exists, read_text
from nodetally_probes.vendors import all_vendors

_FULL_SCAN_SECONDS = 60


def simulated_host() -> HostFacts:
    """The host of `--demo`."""
    return HostFacts("simulated-node", Machine({}, None, None, None), Decimal(64), 512 * 2**30)


class HostScanner:
    """Scans the host again and again, reading the whole bus only when it has changed."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._clock = clock
        self._settings = settings
        self._root = settings.host_root
        self._fixed: HostFacts | None = None
        self._addresses: list[str] = []
        self._relevant: list[Function] = []
        self._functions: list[Function] | None = None
        self._full_scan_at = 0.0

    def scan(self) -> HostFacts:
        """Read what can change. This blocks if sysfs does, so it belongs on a thread."""
        self._fixed = self._fixed or self._read_fixed()
        cpus = [Decimal(n)] if (n := capacity.host_cpus(self._root)) else []
        memory = [size] if (size := capacity.host_memory(self._root)) else []
        if self._settings.scope == "cgroup":
            cpus += capacity.cgroup_cpus(self._root)
            memory += capacity.cgroup_memory(self._root)
        functions = self._read_bus()
        if functions != self._functions:
            self._functions = functions
            self._fixed = replace(
                self._fixed,
                cards={name: vendor.cards(functions) for name, vendor in all_vendors().items()},
                unknown_accelerators=tuple(filter(_is_unknown_accelerator, functions)),
            )
        unread = [name for name, found in (("CPUs", cpus), ("memory", memory)) if not found]
        return replace(
            self._fixed,
            problems=tuple(f"the host's {n} cannot be read below {self._root}" for n in unread),
            cpus=min(cpus, default=None),
            memory_bytes=min(memory, default=None),
            bus_readable=bool(self._addresses),
        )

    def _read_fixed(self) -> HostFacts:
        root, settings = self._root, self._settings
        name = settings.node or read_text(root / "proc/sys/kernel/hostname") or socket.gethostname()
        container = machine.in_container(root) if settings.container is None else settings.container
        return HostFacts(
            name=name,
            machine=machine.identify(root),
            container=container,
            bus_hides_cards=exists(root / "dev/dxg"),
            platforms=frozenset(
                vendor.name
                for vendor in all_vendors().values()
                for file, word in vendor.quirks.platform_signs
                if (text := read_text(root / file)) is not None and word in text.lower()
            ),
        )

    def _read_bus(self) -> list[Function]:
        addresses, now = pci.addresses(self._root), self._clock.now()
        if addresses == self._addresses and now < self._full_scan_at:
            return [pci.with_current_driver(self._root, function) for function in self._relevant]
        # After a change look twice, as a function's files do not all appear at once.
        self._full_scan_at = now + _FULL_SCAN_SECONDS if addresses == self._addresses else now
        functions = filter(None, (pci.read_function(self._root, address) for address in addresses))
        relevant = (f for f in functions if _may_compute(f) or _is_claimed(f))
        self._relevant = pci.with_slots(self._root, relevant)
        self._addresses = addresses
        return self._relevant


def _is_claimed(function: Function) -> bool:
    return any(vendor.claims(function) for vendor in all_vendors().values())


def _may_compute(function: Function) -> bool:
    # Crypto engines are co-processors too, and each can have dozens of virtual functions.
    return function.kind == ACCELERATOR or (function.kind == COPROCESSOR and not function.parent)


def _is_unknown_accelerator(function: Function) -> bool:
    return _may_compute(function) and not _is_claimed(function)
