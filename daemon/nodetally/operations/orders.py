"""An operator's orders: `cordon`, `uncordon`, `clear`, `pause` and `resume`."""

import math
import time

from nodetally.api import CannotTellError, Device, Node, ProbeState, RefusedError
from nodetally.facts.marks import Mark, has_expired
from nodetally.facts.repairs import REPAIR
from nodetally.merge.cordons import targets
from nodetally.operations.mark_writer import MarkWriter, new_token
from nodetally.state import marks, pauses
from nodetally.system.clock import Clock
from nodetally.text import suggest
from nodetally_probes.api.pci import parse_address

_MAX_REASON, _MAX_OWNER = 500, 64


class HeldFromAboveError(Exception):
    """A device has no cordon of its own to lift, and stays cordoned."""


def cordon(
    writer: MarkWriter, target: str | None, reason: str, owner: str | None, seconds: float | None
) -> str:
    """Returns what was done. Raises RefusedError."""
    if len(reason) > _MAX_REASON:
        raise RefusedError(f"--reason: longer than the limit of {_MAX_REASON} characters")
    _check_owner(owner)
    device, until = writer.find(target), None if seconds is None else time.time() + seconds
    if until and owner is None:
        _refuse_to_shorten(writer, device, until)
    # An argument may hold bytes that are not UTF-8, which JSON cannot.
    reason = reason.encode(errors="backslashreplace").decode()
    writer.put(Mark("cordon", new_token(), *_names(device), reason, until, owner=owner))
    return f"{device.id if device else 'the node'} is cordoned"


def uncordon(writer: MarkWriter, target: str | None, owner: str | None, *, everything: bool) -> str:
    """Returns what was done. Raises RefusedError or HeldFromAboveError."""
    _check_owner(owner)
    cordons = [mark for mark in writer.read("cordon") if not has_expired(mark, time.time())]
    # The whole node's cordon is lifted without a look at the devices, which may hang.
    devices = writer.known.devices if writer.node or (target and not everything) else ()
    held = targets(cordons, devices)
    chosen = cordons if everything else _cordons_on(target, held, writer)
    chosen = [mark for mark in chosen if owner in (None, mark.owner)]
    writer.remove(chosen)
    lifted = set(chosen)
    left = [
        (id or "the node") + (f" (owner {mark.owner})" if mark.owner else "")
        for mark, id in held.items()
        if mark not in lifted
    ]
    still = f"; still cordoned: {', '.join(left)}" if left else ""
    return f"{len(chosen)} cordon(s) lifted{still}"


def clear(writer: MarkWriter, target: str | None, *, forget: bool) -> tuple[str, list[str]]:
    """Returns what was done, and remarks on it. Raises RefusedError."""
    if target and "/" in target:
        port = _find_port(writer.known, target)
        writer.put(Mark("clear", new_token(), port))
        return f"cleared the port {port}", []
    device = writer.find(target)
    if device and device.partition:
        device = writer.find(device.parent)
    # With no daemon, a look that fails must not keep an operator from clearing everything.
    before = writer.node or (writer.known if device else writer.look())
    tests = marks.read(writer.folder).of("selftest")
    # The mark stays: if the daemon dies before it has saved its state, the next carries it out.
    after = writer.put(Mark("clear", new_token(), *_names(device), forgets=forget))
    if failed := [test for test in tests if device is None or _is_on(test, device)]:
        after = writer.remove(failed)
    after = after or (None if device else writer.look())
    remarks = []
    if before and after and device is None:
        left = _reasons(after)
        dropped = [(key[0], why) for key, why in _reasons(before).items() if key not in left]
        remarks = [f"dropped from {name}: {why}" for name, why in dropped] or [
            "nothing was dropped"
        ]
    remarks += [
        f"{other.id} is still out: {other.reasons[0].message}"
        for other in (after.devices if after else ())
        if other.in_capacity and not other.allocatable and (device is None or device.id == other.id)
    ]
    return f"cleared {device.id if device else 'every device and port'}", remarks


def _is_on(test: Mark, card: Device) -> bool:
    return (card.uuid is not None and test.card == card.uuid) or (
        test.owner == REPAIR and test.device == card.id
    )


def _find_port(node: Node, name: str) -> str:
    # A port that has gone is known only by its reason.
    gone = (reason.subject for reason in node.reasons if reason.code.startswith("port_"))
    ids = list(dict.fromkeys([*(port.id for port in node.ports), *filter(None, gone)]))
    if name.strip() not in ids:
        raise RefusedError(f"there is no port {name!r}; {suggest(name, ids)}")
    return name.strip()


def _reasons(node: Node) -> dict[tuple[str, str], str]:
    """The message of each reason of a card or of the node, by its owner and its code."""
    cards = (device for device in node.devices if not device.partition)
    return {
        **{(r.subject or "the node", r.code): f"{r.code}: {r.message}" for r in node.reasons},
        **{(card.id, r.code): f"{r.code}: {r.message}" for card in cards for r in card.reasons},
    }


def pause(writer: MarkWriter, length: float) -> None:
    """Returns once no worker holds a driver. Raises CannotTellError."""
    clock = Clock()

    def is_over() -> bool:
        found = marks.read(writer.folder).of("pause")
        return all(pauses.end_of(mark, clock) <= clock.uptime() for mark in found)

    if writer.put(pauses.begin(new_token(), length, clock)):
        node = writer.wait_for(lambda node: not holding(node) or is_over())
        if names := holding(node):
            raise CannotTellError(f"paused, but a worker may still hold: {', '.join(names)}")


def holding(node: Node) -> list[str]:
    """The probes that have not let go of their driver."""
    idle = (ProbeState.PAUSED, ProbeState.NO_HARDWARE)
    return [probe.name for probe in node.probes if probe.state not in idle or probe.workers]


def resume(writer: MarkWriter) -> None:
    """Returns once the daemon polls again. Raises CannotTellError."""
    found = writer.read("pause")
    writer.remove([mark for mark in found if not mark.ends_with])
    if any(mark.ends_with for mark in found):
        raise CannotTellError("a card is being reset; polling resumes as soon as that is over")
    if writer.node:
        writer.wait_for(lambda node: all(p.state is not ProbeState.PAUSED for p in node.probes))


def _refuse_to_shorten(writer: MarkWriter, device: Device | None, until: float) -> None:
    """Cordons with no owner replace each other, and the standing one may be someone else's."""
    held = targets(writer.read("cordon"), [device] if device else [])
    for mark, id in held.items():
        if (id, mark.owner) == (device and device.id, None) and (mark.until or math.inf) > until:
            raise RefusedError(
                f"{id or 'the node'} is cordoned for longer already"
                f"{f' ({mark.reason})' if mark.reason else ''}; give --owner to add a cordon"
            )


def _check_owner(owner: str | None) -> None:
    # An empty one, as from a variable that is not set, must not pass for "every owner".
    if owner is not None and not (0 < len(owner) <= _MAX_OWNER and owner.isprintable()):
        raise RefusedError(f"--owner: give 1 to {_MAX_OWNER} printable characters")
    if owner and "`" in owner:
        raise RefusedError("--owner: a backtick cannot stand in a remedy's command")


def _cordons_on(target: str | None, held: dict[Mark, str | None], writer: MarkWriter) -> list[Mark]:
    """The cordons that hold what an operator names now, wherever they were made."""
    if target and not writer.known.find(target):
        # The device that a cordon names may be long gone.
        name = parse_address(target) or target.strip().lower()
        present = {None, *(device.id for device in writer.known.devices)}
        if orphans := [
            mark
            for mark, id in held.items()
            if (mark.uuid and name == mark.uuid.lower())
            or (id not in present and name == str(id).lower())
        ]:
            return orphans
    device = writer.find(target)
    chosen = [mark for mark, id in held.items() if id == (device and device.id)]
    if device and not chosen and not {None, device.parent}.isdisjoint(held.values()):
        raise HeldFromAboveError(f"{device.id} is cordoned along with the node or its card")
    return chosen


def _names(device: Device | None) -> tuple[str | None, str | None]:
    return (device.id, device.uuid) if device else (None, None)
