"""Testing a device in a throwaway process, and putting the result into the map."""

import json
import os
import select
import subprocess
from collections.abc import Callable
from dataclasses import replace

from nodetally.api import Device, Node, Occupancy
from nodetally.facts.marks import Mark
from nodetally.facts.repairs import REPAIR
from nodetally.operations.mark_writer import MarkWriter, new_token
from nodetally.settings import Loaded
from nodetally.sources.host.machine import identify
from nodetally.state import marks
from nodetally_probes import launch
from nodetally_probes.api.self_test import SelfTestResult
from nodetally_probes.linux.children import KILL_WAIT_SECONDS, Child
from nodetally_probes.vendors import quirks_of

_EXIT_SECONDS = 5
# Opening a context takes far longer than any query does.
DEADLINES_PER_STEP = 6


class Tester:
    """Tests the devices of one node, and tells a card that aborts from a runtime that does."""

    def __init__(
        self, look: Callable[[], Node], node: Node, start_seconds: float, step_seconds: float
    ) -> None:
        """`node` is what `look` has given just now."""
        self._look, self._node, self._seconds = look, node, (start_seconds, step_seconds)
        # The outcome of each device that was tested, by its id.
        self._outcomes: dict[str, str] = {}

    def judge(self, device: Device) -> SelfTestResult:
        """A test that aborts twice is `faulty` if another card passes, and `unknown` if not.

        It stays `aborted` if no other card could be tested.
        """
        if not quirks_of(device.probe).self_test:
            return SelfTestResult(
                "unknown", f"there is no self-test for {device.vendor} devices yet"
            )
        for _ in range(2):
            if (result := self._test(device)).outcome != "aborted":
                return result
        card = device.parent if device.partition else device.id
        alike = (d for d in self._node.devices if d.probe == device.probe and d.allocatable)
        others = [d for d in alike if card not in (d.id, d.parent)]
        for other in sorted(others, key=lambda other: other.id not in self._outcomes):
            if other.id not in self._outcomes:
                self._test(other)
            if self._outcomes[other.id] == "passed":
                return SelfTestResult("faulty", f"{result.message}, twice, while {other.id} passes")
        is_runtimes = any(self._outcomes[other.id] == "aborted" for other in others)
        message = f"{result.message}, twice, and no other card passes"
        return SelfTestResult("unknown" if is_runtimes else "aborted", message)

    def _test(self, device: Device) -> SelfTestResult:
        # A job may have started since the last look.
        fresh = self._look().find(device.id) if self._outcomes else device
        result = _run(fresh, *self._seconds) if fresh else SelfTestResult("unknown", "it has gone")
        self._outcomes[device.id] = result.outcome
        return result


def record(
    result: SelfTestResult, device: Device, node: Node, loaded: Loaded, url: str | None
) -> str | None:
    """Withdraw a device that has failed, or lift an earlier failure. Returns what was done."""
    card = (node.find(device.parent or device.id) or device).uuid
    earlier = [
        mark
        for mark in marks.read(loaded.settings.state_folder).of("selftest")
        if mark.owner != REPAIR
        if mark.uuid == device.uuid or (mark.card == card and not node.find(mark.uuid or ""))
    ]
    if result.outcome == "faulty":
        boot_id = identify(loaded.settings.host_root).boot_id
        mark = Mark("selftest", new_token(), device.id, device.uuid, result.message)
        (writer := MarkWriter(loaded, url)).put(replace(mark, boot_id=boot_id, card=card))
        return writer.confirmed(f"{device.id} has the reason self_test_failed")
    if result.outcome == "passed" and earlier:
        (writer := MarkWriter(loaded, url)).remove(earlier)
        return writer.confirmed(f"the earlier failure of {device.id} is lifted")
    return None


def _run(device: Device, start_seconds: float, step_seconds: float) -> SelfTestResult:
    if device.occupancy is Occupancy.IN_USE:
        return SelfTestResult("unknown", "it is in use")
    if device.occupancy is None or device.uuid is None:
        why = device.reasons[0].message if device.reasons else "its processes cannot be listed"
        return SelfTestResult("unknown", f"it may be in use ({why})")
    address = "" if device.partition else device.pci_address or ""
    command = [*launch.COMMAND, device.probe, device.uuid, address]
    child = Child(command, launch.with_import_path(os.environ), stdout=subprocess.PIPE)
    try:
        return _follow(child, start_seconds, step_seconds)
    finally:
        child.kill()
        child.wait(KILL_WAIT_SECONDS)


def _follow(child: Child, start_seconds: float, step_seconds: float) -> SelfTestResult:
    assert child.stdout
    step, is_own, seconds = "loading the library", False, start_seconds
    with child.stdout as lines:
        while select.select([lines], [], [], seconds)[0]:
            message = json.loads(lines.readline() or "{}")
            if "step" in message:
                step, is_own = message["step"], message["own"]
                seconds = step_seconds if is_own else start_seconds
                continue
            # Killing a process that is leaving the driver has wedged drivers.
            status = child.wait(_EXIT_SECONDS)
            if message:
                return SelfTestResult(**message)
            why = f"the test ended with status {status} in {step}"
            has_aborted = is_own and launch.is_crash(status)
            return SelfTestResult("aborted" if has_aborted else "unknown", why)
    return SelfTestResult("faulty" if is_own else "unknown", f"{step} hung for {seconds:g}s")
