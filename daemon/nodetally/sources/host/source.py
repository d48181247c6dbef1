"""The host as a source: its size and its bus."""

import asyncio
from collections.abc import Callable

from nodetally.api.sources import SourceStatus
from nodetally.facts.host import HostFacts
from nodetally.settings import Settings
from nodetally.sources.host.scanner import HostScanner, simulated_host
from nodetally.sources.polled import Polled
from nodetally.sources.source import Publish
from nodetally.system.clock import Clock


class HostSource:
    """Scans once in each interval, and tells the vendors' sources when their cards change."""

    def __init__(self, settings: Settings, clock: Clock, publish: Publish) -> None:
        polled = Polled(
            f"reading sysfs and procfs below {settings.host_root}",
            simulated_host if settings.demo else HostScanner(settings, clock).scan,
            clock,
            self._take,
            interval=settings.interval,
            deadline=settings.deadline,
        )
        self.poll, self.run, self._publish = polled.poll, polled.run, publish
        self._on_cards_changed: dict[str, Callable[[], None]] = {}
        self.facts: HostFacts | None = None
        self.status = SourceStatus()
        self.scanned = asyncio.Event()

    def watch_cards(self, vendor: str, callback: Callable[[], None]) -> None:
        """Call back whenever a vendor's cards on the bus have changed."""
        self._on_cards_changed[vendor] = callback

    def _take(self, status: SourceStatus, facts: HostFacts | None = None) -> None:
        before, self.facts, self.status = self.facts, facts or self.facts, status
        if facts is None:
            self._publish(status)
            return
        self.scanned.set()
        self._publish(status, facts)
        for vendor, callback in self._on_cards_changed.items():
            if before and facts.cards.get(vendor) != before.cards.get(vendor):
                callback()
