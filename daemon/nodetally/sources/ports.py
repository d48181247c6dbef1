"""InfiniBand and RoCE ports, read from sysfs."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from nodetally.api import Port
from nodetally.facts.ports import PortScan, SeenPort
from nodetally.facts.stored import KnownPort
from nodetally.flaps import Flaps
from nodetally.rules.node import FLAP_WINDOW_SECONDS, FLAPS, PORT_ERRORS
from nodetally.settings import Settings
from nodetally.sources.port_errors import ErrorCounters
from nodetally.system.clock import Clock
from nodetally_probes.api.pci import parse_address
from nodetally_probes.linux import pci, pcie
from nodetally_probes.linux.sysfs import (
    exists,
    link_name,
    list_names,
    numeric_order,
    read_int,
    read_text,
)

# Virtual functions and sub-functions come and go with the guests and pods that are given them.
_VIRTUAL = ("device/physfn", "device/sfnum")
# The adapter's firmware answers for each counter, so those are read only in one scan of so many.
_COUNTER_SCANS = 4
_LONGEST_WINDOW = max(seconds for _, seconds in PORT_ERRORS.values())
_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) Gb/sec")


@dataclass
class _Past:
    """One port's returns to the active state, and what else is remembered of it."""

    was_active: bool = True
    # The adapter's count of times that the link went down.
    downed: int | None = None
    # On a port that firmware owns, each read of that count fails and is logged by the kernel.
    has_counter: bool = True
    total: int = 0
    recent: Flaps = field(default_factory=Flaps)
    errors: ErrorCounters = field(default_factory=ErrorCounters)
    # The count of flaps when the error counters were last read; None until they have been.
    total_then: int | None = None
    pcie: str | None = None

    def note_active(self, folder: str, now: float) -> None:
        downed = read_int(f"{folder}/counters/link_downed") if self.has_counter else None
        # The count sees flaps between two polls. It stops at 255, and then polling still sees some.
        counted = 0 if downed is None or self.downed is None else downed - self.downed
        new = max(counted, not self.was_active)
        self.total += new
        for _ in range(min(new, FLAPS)):
            self.recent = self.recent.failing(now).working(now)
        self.was_active, self.downed, self.has_counter = True, downed, downed is not None


class PortScanner:
    """Scans the ports again and again, and counts their flaps."""

    def __init__(
        self, settings: Settings, clock: Clock, known: Callable[[], Iterable[KnownPort]]
    ) -> None:
        """`known` gives the ports that have been active in this boot."""
        self._settings, self._clock, self._known = settings, clock, known
        self._started_at, self._scans = clock.now(), 0
        # The past of each port that has been active.
        self._pasts: dict[str, _Past] = {}
        self.folder = settings.host_root / "sys/class/infiniband"

    def scan(self) -> PortScan:
        """This blocks if sysfs does."""
        ports = tuple(
            self._read(adapter, number)
            for adapter in sorted(list_names(self.folder), key=numeric_order)
            if not any(exists(f"{self.folder}/{adapter}/{sign}") for sign in _VIRTUAL)
            for number in list_names(f"{self.folder}/{adapter}/ports")
        )
        self._scans += 1
        gone = {port.pci_address for port in self._known()} - {s.port.pci_address for s in ports}
        return PortScan(ports, frozenset(filter(self._is_lent, filter(None, gone))))

    def _is_lent(self, address: str) -> bool:
        """Unless RDMA devices are shared, one that is given to a pod leaves our namespace."""
        root = self._settings.host_root
        is_shared = read_text(f"{root}/sys/module/ib_core/parameters/netns_mode") == "Y"
        return not is_shared and link_name(f"{pci.folder(root, address)}/driver") is not None

    def _read(self, adapter: str, number: str) -> SeenPort:
        folder = f"{self.folder}/{adapter}/ports/{number}"
        address = parse_address(link_name(f"{self.folder}/{adapter}/device") or "")
        key = f"{address or adapter}/{number}"
        port = Port(
            id=f"{adapter}/{number}",
            pci_address=address,
            link_layer=read_text(f"{folder}/link_layer"),
            state=_word(f"{folder}/state"),
            physical_state=_word(f"{folder}/phys_state"),
        )
        if port.link_layer not in ("InfiniBand", "Ethernet") and self._has_no_carrier(adapter):
            # An EFA's port says that it is active whatever its link does.
            port = replace(port, state="down", physical_state="no carrier")
        now = self._clock.now()
        if port.is_active:
            # A port that is down shows a rate too, which means nothing.
            rate = _RATE.match(read_text(f"{folder}/rate") or "")
            port = replace(port, rate_bits_per_second=round(float(rate[1]) * 1e9) if rate else None)
            past = self._pasts.setdefault(key, _Past())
            if address not in self._settings.exclude:
                past.note_active(folder, now)
                self._look_closer(past, folder, address, now)
        elif port.state and key in self._pasts:
            self._pasts[key].was_active = False
        past, watched = self._pasts.get(key) or _Past(), now - self._started_at
        # Until a whole window has been watched, an earlier daemon's finding may still be true.
        can_tell = past.errors.has_risen or watched >= _LONGEST_WINDOW
        errors = ", ".join(past.errors.too_many(now)) or ("" if can_tell else None)
        port = replace(port, flaps=past.total, errors=past.errors.totals)
        return SeenPort(key, port, past.recent, watched >= FLAP_WINDOW_SECONDS, errors, past.pcie)

    def _look_closer(self, past: _Past, folder: str, address: str | None, now: float) -> None:
        if past.total_then is None or self._scans % _COUNTER_SCANS == 0:
            past.errors.read(folder, now, has_flapped=past.total != past.total_then)
            past.total_then = past.total
            past.pcie = _pcie_trouble(pcie.link(self._settings.host_root, address))

    def _has_no_carrier(self, adapter: str) -> bool:
        interfaces = f"{self.folder}/{adapter}/device/net"
        return {read_text(f"{interfaces}/{name}/carrier") for name in list_names(interfaces)} == {
            "0"
        }


def _pcie_trouble(link: pcie.Link) -> str | None:
    """Empty if there is none, and None where the slot is not known, as in a guest."""
    if not (link.allowed and (width := link.width_on_bus())):
        return None
    now, best = (
        link.generation("current_link_speed"),
        link.fastest(link.generation("max_link_speed")),
    )
    is_slow = now and best and now < best and link.generation("../max_link_speed")
    troubles = [f"x{width} of x{link.allowed}"] if width < link.allowed else []
    if is_slow:
        troubles.append(f"generation {now} of {best}")
    return ", ".join(troubles)


def _word(file: str) -> str | None:
    """`4: ACTIVE` is `active`."""
    return (read_text(file) or "").partition(": ")[2].lower() or None
