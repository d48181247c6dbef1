"""One round of a worker: read each device, and let none hold up the rest."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from nodetally_probes import pci, protocol
from nodetally_probes.probe import Probe
from nodetally_probes.report import (
    Condition,
    DeviceError,
    DeviceReport,
    Finding,
    Identity,
    ProbeError,
)

# How long a device may stall before another thread carries on with the next one. Several hung
# devices then cost one deadline between them, not one each.
_PATIENCE_SECONDS = 0.05


class Rounds:
    """Answers polls from one open probe."""

    def __init__(
        self,
        probe: Probe,
        root: Path,
        send: Callable[[protocol.Message], None],
        stopping: threading.Event,
    ) -> None:
        self._probe = probe
        self._root = root
        self._send = send
        self._stopping = stopping
        self._slots: tuple[str, ...] = ()
        self._identities: dict[str, Identity] = {}
        self._answered: list[str] = []
        self._failure: ProbeError | None = None

    def run(self, poll: protocol.Poll) -> None:
        """Send one whole report."""
        listing = self._probe.listing()
        self._send(protocol.Listed(listing))
        if listing.slots != self._slots:
            self._slots, self._identities = listing.slots, {}
        same = tuple(poll.slots) == listing.slots
        if poll.only is not None:
            wanted = list(poll.only) if same else []
        else:
            wanted = [slot for slot in listing.slots if not (same and slot in poll.skip)]
        self._read_all(deque(wanted), poll.overlap)
        if self._failure:
            raise self._failure
        if not self._stopping.is_set():
            self._send(protocol.Ended())

    def _read_all(self, pending: deque[str], overlap: bool) -> None:
        self._answered = []
        readers = [self._start_reader(pending)]
        witnessed = False
        while busy := [reader for reader in readers if reader.is_alive()]:
            waiting = len(pending)
            busy[-1].join(_PATIENCE_SECONDS)
            if not busy[-1].is_alive() or len(pending) != waiting:
                continue
            if self._stopping.is_set():
                return
            if not pending and len(busy) > 1 and self._answered and not witnessed:
                # Are the stalled devices all hung, or queued behind one that holds the library's
                # lock? Reading a good device once more tells the daemon which.
                witnessed = True
                pending.append(self._answered[0])
            if pending and overlap:
                readers.append(self._start_reader(pending))

    def _start_reader(self, pending: deque[str]) -> threading.Thread:
        thread = threading.Thread(target=self._drain, args=(pending,), daemon=True)
        thread.start()
        return thread

    def _drain(self, pending: deque[str]) -> None:
        while not self._stopping.is_set() and not self._failure:
            try:
                slot = pending.popleft()
            except IndexError:
                return
            self._send(protocol.Began(slot))
            try:
                self._send(protocol.Answered(slot, self._read(slot)))
                self._answered.append(slot)
            except ProbeError as error:
                self._failure = error
            except DeviceError as error:
                self._send_failure(slot, Condition(error.finding, str(error)))
            except Exception as error:  # The isolation boundary: it costs this device alone.
                detail = f"{type(error).__name__}: {error}"
                self._send_failure(slot, Condition(Finding.READ_FAILED, detail))

    def _send_failure(self, slot: str, condition: Condition) -> None:
        report = DeviceReport(self._identities.get(slot, Identity()), conditions=(condition,))
        self._send(protocol.Answered(slot, report, failed=True))

    def _read(self, slot: str) -> DeviceReport:
        identity = self._identities.get(slot)
        if identity is None or not self._asleep(identity):
            known, identity = identity, self._probe.identify(slot)
            if identity != known:
                self._identities[slot] = identity
                self._send(protocol.Identified(slot, identity))
            if not self._asleep(identity):
                return self._probe.read(slot, identity)
        return DeviceReport(identity, conditions=(Condition(Finding.ASLEEP),))

    def _asleep(self, identity: Identity) -> bool:
        return identity.pci_address is not None and pci.is_asleep(self._root, identity.pci_address)
