"""InfiniBand and RoCE ports as a source, read from sysfs on a thread."""

import asyncio
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nodetally.api import Port
from nodetally.rules.node import FLAP_WINDOW_SECONDS, FLAPS
from nodetally.settings import Settings
from nodetally.system.clock import Clock
from nodetally.system.threads import in_thread
from nodetally_probes.api.pci import parse_address
from nodetally_probes.linux.sysfs import link_name, list_names, numeric_order, read_int, read_text

# Virtual functions and sub-functions come and go with the guests and pods that are given them.
_VIRTUAL = ("device/physfn", "device/sfnum")
_RATE = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) Gb/sec")


class SeenPort(NamedTuple):
    """A port as it is now."""

    # See `KnownPort.key`.
    key: str
    port: Port
    # Its last flaps, on the monotonic clock.
    flapped_at: tuple[float, ...] = ()
    # Whether it has been watched for so long that no flaps mean that it is calm.
    is_long_watched: bool = True


@dataclass(frozen=True)
class PortReport:
    """Every port, and what went wrong if they are those of an earlier scan."""

    ports: tuple[SeenPort, ...] = ()
    problems: tuple[str, ...] = ()


@dataclass
class _Flaps:
    """One port's returns to the active state."""

    was_active: bool = True
    # The adapter's count of times that the link went down.
    downed: int | None = None
    # On a port that firmware owns, each read of that count fails and is logged by the kernel.
    has_counter: bool = True
    total: int = 0
    times: list[float] = field(default_factory=list)

    def note_active(self, folder: str, now: float) -> None:
        downed = read_int(f"{folder}/counters/link_downed") if self.has_counter else None
        # The count sees flaps between two polls. It stops at 255, and then polling still sees some.
        counted = 0 if downed is None or self.downed is None else downed - self.downed
        new = max(counted, not self.was_active)
        self.total += new
        self.times = [*self.times, *[now] * min(new, FLAPS)][-FLAPS:]
        self.was_active, self.downed, self.has_counter = True, downed, downed is not None


class PortSource:
    """Scans once in each interval. While a scan blocks, no second one is started."""

    def __init__(
        self, settings: Settings, clock: Clock, publish: Callable[[PortReport], None]
    ) -> None:
        self._settings = settings
        self._folder = settings.host_root / "sys/class/infiniband"
        self._clock = clock
        self._publish = publish
        self._pending: asyncio.Future[tuple[SeenPort, ...]] | None = None
        self._last: PortReport | None = None
        self._started_at = clock.now()
        # Of the ports that have been active.
        self._flaps: dict[str, _Flaps] = {}

    async def poll(self) -> None:
        """Scan, or keep the last facts and say why."""
        if self._pending is None or self._pending.done():
            self._pending = in_thread(self._scan)
        await asyncio.wait([scan := self._pending], timeout=self._settings.deadline)
        if scan.done() and not isinstance(scan.exception(), OSError):
            self._publish(report := PortReport(scan.result()))
            self._last = report
        elif self._last:
            cause = f"fails: {scan.exception()}" if scan.done() else "blocks"
            self._publish(replace(self._last, problems=(f"reading {self._folder} {cause}",)))

    async def run(self) -> None:
        """Scan until cancelled."""
        while True:
            await self.poll()
            await self._clock.sleep(self._settings.interval)

    def _scan(self) -> tuple[SeenPort, ...]:
        return tuple(
            self._read(adapter, number)
            for adapter in sorted(list_names(self._folder), key=numeric_order)
            if not any(os.path.lexists(f"{self._folder}/{adapter}/{sign}") for sign in _VIRTUAL)
            for number in list_names(f"{self._folder}/{adapter}/ports")
        )

    def _read(self, adapter: str, number: str) -> SeenPort:
        folder = f"{self._folder}/{adapter}/ports/{number}"
        address = parse_address(link_name(f"{self._folder}/{adapter}/device") or "")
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
            flaps = self._flaps.setdefault(key, _Flaps())
            if address not in self._settings.exclude:
                flaps.note_active(folder, self._clock.now())
        elif port.state and key in self._flaps:
            self._flaps[key].was_active = False
        flaps = self._flaps.get(key) or _Flaps()
        is_long_watched = self._clock.now() >= self._started_at + FLAP_WINDOW_SECONDS
        return SeenPort(key, replace(port, flaps=flaps.total), tuple(flaps.times), is_long_watched)


def _word(file: str) -> str | None:
    """`4: ACTIVE` is `active`."""
    return (read_text(file) or "").partition(": ")[2].lower() or None
