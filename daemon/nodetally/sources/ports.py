"""InfiniBand and RoCE ports, read from sysfs."""

import re
from dataclasses import dataclass, field, replace

from nodetally.api import Port
from nodetally.facts.ports import PortScan, SeenPort
from nodetally.flaps import Flaps
from nodetally.rules.node import FLAP_WINDOW_SECONDS, FLAPS
from nodetally.settings import Settings
from nodetally.system.clock import Clock
from nodetally_probes.api.pci import parse_address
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
_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) Gb/sec")


@dataclass
class _Returns:
    """One port's returns to the active state."""

    was_active: bool = True
    # The adapter's count of times that the link went down.
    downed: int | None = None
    # On a port that firmware owns, each read of that count fails and is logged by the kernel.
    has_counter: bool = True
    total: int = 0
    recent: Flaps = field(default_factory=Flaps)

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

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self._started_at = clock.now()
        # Of the ports that have been active.
        self._flaps: dict[str, _Returns] = {}
        self.folder = settings.host_root / "sys/class/infiniband"

    def scan(self) -> PortScan:
        """This blocks if sysfs does."""
        ports = (
            self._read(adapter, number)
            for adapter in sorted(list_names(self.folder), key=numeric_order)
            if not any(exists(f"{self.folder}/{adapter}/{sign}") for sign in _VIRTUAL)
            for number in list_names(f"{self.folder}/{adapter}/ports")
        )
        return PortScan(tuple(ports))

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
        if port.is_active:
            # A port that is down shows a rate too, which means nothing.
            rate = _RATE.match(read_text(f"{folder}/rate") or "")
            port = replace(port, rate_bits_per_second=round(float(rate[1]) * 1e9) if rate else None)
            flaps = self._flaps.setdefault(key, _Returns())
            if address not in self._settings.exclude:
                flaps.note_active(folder, self._clock.now())
        elif port.state and key in self._flaps:
            self._flaps[key].was_active = False
        flaps = self._flaps.get(key) or _Returns()
        is_long_watched = self._clock.now() >= self._started_at + FLAP_WINDOW_SECONDS
        return SeenPort(key, replace(port, flaps=flaps.total), flaps.recent, is_long_watched)


def _word(file: str) -> str | None:
    """`4: ACTIVE` is `active`."""
    return (read_text(file) or "").partition(": ")[2].lower() or None
