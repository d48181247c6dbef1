"""The node's verdict as one line and one exit status."""

from collections.abc import Sequence
from dataclasses import asdict
from enum import IntEnum
from typing import NamedTuple

from nodetally.api import Device, Node, Occupancy, Verdict
from nodetally.text import listed
from nodetally.verdicts import gravest_first

_MOST_PIDS = 4
_UNSEEN = "may be in use: its processes or its memory cannot be seen"


class Status(IntEnum):
    """Exit statuses."""

    FINE = 0
    NO = 1
    USAGE = 2
    CANNOT_TELL = 3


_WORDS = {Status.FINE: "OK", Status.NO: "FAIL", Status.CANNOT_TELL: "UNKNOWN"}


class Check(NamedTuple):
    """Only `NO` should drain a node."""

    status: Status
    line: str


def check_node(node: Node, clean: Sequence[Device] = ()) -> Check:
    """Whether the node is fit for work, and whether nothing is on the devices in `clean`."""
    status, items = _status(node), [node.why]
    if unclean := [_occupied(device) for device in clean if is_unclean(device)]:
        status, items = Status.NO, [*items, *unclean] if status is Status.NO else unclean
    elif clean and status is Status.FINE:
        unseen = [f"{d.id} {_UNSEEN}" for d in clean if d.occupancy is not Occupancy.IDLE]
        status = Status.CANNOT_TELL if unseen else Status.FINE
        items = unseen or [*items, f"{len(clean)} idle"]
    simulated = " (simulated)" if node.resources.simulated else ""
    return Check(status, f"{_WORDS[status]}{simulated}: {listed(items)}")


def line_for_schedulers(node: Node) -> str:
    """The reason that an adapter gives for what it does: the line of `check`, unless paused."""
    status, line = check_node(node)
    is_paused = node.verdict is Verdict.HELD and status is Status.CANNOT_TELL
    return "PAUSED: the drivers are let go for maintenance" if is_paused else line


def is_unclean(device: Device) -> bool:
    """Whether a process or leftover memory is known to be on a device."""
    return device.occupancy in (Occupancy.IN_USE, Occupancy.LEFTOVER)


def as_data(check: Check, node: Node | None) -> dict[str, object]:
    """What `check --json` prints. `node` is None if there was no answer."""
    devices = gravest_first(d for d in node.devices if d.in_capacity) if node else []
    fields = ("id", "uuid", "health", "occupancy", "verdict", "why", "own_fault")
    return {
        "status": _WORDS[check.status].lower(),
        "exit_status": check.status,
        "summary": check.line,
        "verdict": node.verdict if node else Verdict.UNKNOWN,
        "why": node.why if node else check.line.partition(": ")[2],
        "node": node and node.resources.node,
        "health": node and node.health,
        "reasons": [asdict(reason) for reason in node.reasons] if node else [],
        "devices": [
            {name: getattr(device, name) for name in fields}
            | {"reasons": list(map(asdict, device.reasons))}
            for device in devices
        ],
    }


def _status(node: Node) -> Status:
    if node.verdict is Verdict.HELD:
        # A cordon or a pause can hold a node, and a pause says nothing about its health.
        has_cordon = any(d.in_capacity and d.has_reason("cordoned") for d in node.devices)
        return Status.NO if has_cordon or node.resources.cordoned else Status.CANNOT_TELL
    statuses = {Verdict.FINE: Status.FINE, Verdict.FAULTY: Status.NO}
    return statuses.get(node.verdict, Status.CANNOT_TELL)


def _occupied(device: Device) -> str:
    if device.occupancy is Occupancy.IN_USE:
        pids = ", ".join(str(process.pid) for process in (device.processes or ())[:_MOST_PIDS])
        return f"{device.id} in use" + (f" (pid {pids})" if pids else "")
    used = (device.readings.get("memory_used_bytes") or 0) / 2**30
    return f"{device.id} holds {used:.1f} GiB with no process (leftover_memory)"
