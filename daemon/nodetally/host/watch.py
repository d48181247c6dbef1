"""Scanning the host from the event loop, with a deadline."""

import asyncio

from nodetally.host.facts import HostFacts, HostScanner, simulated_host
from nodetally.settings import Settings
from nodetally.threads import in_thread


class HostWatch:
    """The latest facts about the host. A scan that blocks is waited out, never repeated."""

    def __init__(self, settings: Settings) -> None:
        self._scan = simulated_host if settings.demo else HostScanner(settings).scan
        self._deadline = settings.deadline
        self._root = settings.host_root
        self._pending: asyncio.Future[HostFacts] | None = None
        self.facts: HostFacts | None = None
        self.problems: list[str] = []

    async def refresh(self) -> None:
        """Scan, or keep the last facts and say why."""
        if self._pending is None or self._pending.done():
            self._pending = in_thread(self._scan)
        scan = self._pending
        await asyncio.wait([scan], timeout=self._deadline)
        if not scan.done():
            self.problems = [f"reading sysfs and procfs below {self._root} blocks"]
            return
        try:
            self.facts = scan.result()
        except OSError as error:
            self.problems = [f"the host cannot be scanned: {error.strerror}"]
            return
        unread = {"CPUs": self.facts.cpus, "memory": self.facts.memory_bytes}
        self.problems = [
            f"the host's {name} cannot be read below {self._root}"
            for name, amount in unread.items()
            if amount is None
        ]
