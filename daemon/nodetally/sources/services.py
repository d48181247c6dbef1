"""The programs that a vendor's cards need beside their driver, such as NVIDIA's Fabric Manager."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from nodetally.facts.faults import Fault, Findings
from nodetally_probes.api.quirks import Service
from nodetally_probes.linux.sysfs import read_text

# Searching every process is dear, so a service that was never seen is looked for only so often.
_SEARCH_POLLS = 12
# One look may catch a restart, or a service that starts only to find that it is not needed.
_IN_A_ROW = 2


class ServiceWatch:
    """A service is missed only if it was seen running, as many hosts have no need of it."""

    def __init__(self, root: Path, service: Service, has_cards: Callable[[], bool]) -> None:
        self._root, self._service, self._has_cards = root, service, has_cards
        self._pid: str | None = None
        self._polls = self._seen = self._missed = 0

    def look(self) -> Findings:
        """Until it is seen, a fault that an earlier daemon has raised stands."""
        if self._has_cards():
            if self._runs():
                self._seen, self._missed = self._seen + 1, 0
                return Findings()
            self._seen = self._seen if self._seen >= _IN_A_ROW else 0
            self._missed += 1
        if self._seen and self._missed >= _IN_A_ROW:
            return Findings((Fault(self._service.code),))
        return Findings(unchecked=frozenset([(self._service.code, "")]))

    def _runs(self) -> bool:
        # Our unit hides other users' processes, and not their cgroups.
        groups = (f"{self._root}/sys/fs/cgroup/{v}system.slice" for v in ("", "systemd/"))
        if any(read_text(f"{group}/{self._service.unit}/cgroup.procs") for group in groups):
            return True
        if self._is_it(self._pid):
            return True
        is_due, self._polls = self._seen or self._polls % _SEARCH_POLLS == 0, self._polls + 1
        self._pid = self._search() if is_due else None
        return self._is_it(self._pid)

    def _is_it(self, pid: str | None) -> bool:
        return bool(pid) and read_text(f"{self._root}/proc/{pid}/comm") == self._service.process

    def _search(self) -> str | None:
        """The search is not recorded, since a capture must not name every process of the host."""
        wanted = f"{self._service.process}\n".encode()
        with contextlib.suppress(FileNotFoundError):
            for pid in filter(str.isdecimal, os.listdir(f"{self._root}/proc")):
                with (
                    contextlib.suppress(OSError),
                    open(f"{self._root}/proc/{pid}/comm", "rb") as file,
                ):
                    if file.read() in (wanted, wanted.strip()):
                        return pid
        return None
