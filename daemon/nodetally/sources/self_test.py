"""Testing a device in a throwaway process, with a deadline for each step."""

import contextlib
import json
import os
import select
import signal
import subprocess
from collections.abc import Callable

from nodetally.api import Device, Node, Occupancy
from nodetally.sources.workers.process import KILL_WAIT_SECONDS
from nodetally.system.systemd import child_environment
from nodetally_probes import launch
from nodetally_probes.api.self_test import SelfTestResult
from nodetally_probes.vendors import quirks_of

_EXIT_SECONDS = 5


class Tester:
    """Tests the devices of one node, and tells a card that aborts from a runtime that does."""

    def __init__(
        self, look: Callable[[], Node], node: Node, start_seconds: float, step_seconds: float
    ) -> None:
        """`node` is what `look` has given just now."""
        self._look, self._node, self._seconds = look, node, (start_seconds, step_seconds)
        # Whether each device that was tested has passed, by its id.
        self._has_passed: dict[str, bool] = {}

    def judge(self, device: Device) -> SelfTestResult:
        """The outcome is never `aborted`: it is a fault if it recurs while another passes."""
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
        for other in sorted(others, key=lambda other: other.id not in self._has_passed):
            if other.id not in self._has_passed:
                self._test(other)
            if self._has_passed[other.id]:
                return SelfTestResult("faulty", f"{result.message}, twice, while {other.id} passes")
        return SelfTestResult("unknown", f"{result.message}, twice, and no other card passes")

    def _test(self, device: Device) -> SelfTestResult:
        # A job may have started since the last look.
        fresh = self._look().find(device.id) if self._has_passed else device
        result = _run(fresh, *self._seconds) if fresh else SelfTestResult("unknown", "it has gone")
        self._has_passed[device.id] = result.outcome == "passed"
        return result


def _run(device: Device, start_seconds: float, step_seconds: float) -> SelfTestResult:
    if device.occupancy is Occupancy.IN_USE:
        return SelfTestResult("unknown", "it is in use")
    if device.occupancy is None or device.uuid is None:
        why = device.reasons[0].message if device.reasons else "its processes cannot be listed"
        return SelfTestResult("unknown", f"it may be in use ({why})")
    address = "" if device.partition else device.pci_address or ""
    process = subprocess.Popen(
        [*launch.COMMAND, device.probe, device.uuid, address],
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        # Not ours: a process that cannot be killed would hold our caller's pipe open.
        stderr=subprocess.DEVNULL,
        env=launch.with_import_path(child_environment()),
        start_new_session=True,
    )
    try:
        return _follow(process, start_seconds, step_seconds)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(KILL_WAIT_SECONDS)


def _follow(
    process: subprocess.Popen[bytes], start_seconds: float, step_seconds: float
) -> SelfTestResult:
    assert process.stdout
    step, is_own = "loading the library", False
    with process.stdout as lines:
        while select.select([lines], [], [], seconds := step_seconds if is_own else start_seconds)[
            0
        ]:
            message = json.loads(lines.readline() or "{}")
            if "step" in message:
                step, is_own = message["step"], message["own"]
                continue
            # Killing a process that is leaving the driver has wedged drivers.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            if message:
                return SelfTestResult(**message)
            why = f"the test ended with status {process.returncode} in {step}"
            has_aborted = is_own and launch.is_crash(process.returncode)
            return SelfTestResult("aborted" if has_aborted else "unknown", why)
    return SelfTestResult("faulty" if is_own else "unknown", f"{step} hung for {seconds:g}s")
