"""Which cordons are in force, and which device each of them holds."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nodetally import rules
from nodetally.api import Cordon, Device, Reason
from nodetally.facts.marks import Mark, has_expired
from nodetally.merge.inputs import Inputs
from nodetally.rules.reasons import Cause, reason_for, withhold
from nodetally.times import epoch_timestamp


def in_force(inputs: Inputs) -> list[Mark]:
    """The cordons whose time is not up."""
    return [mark for mark in inputs.marks.of("cordon") if not is_over(mark, inputs)]


def is_over(mark: Mark, inputs: Inputs) -> bool:
    """Whether a cordon or a pause has ended by itself."""
    has_rebooted = mark.ends_with == "boot" and mark.boot_id != inputs.host.machine.boot_id
    return (
        has_rebooted or has_expired(mark, inputs.epoch) or mark.token in inputs.marks.ended_pauses
    )


def targets(cordons: Sequence[Mark], devices: Sequence[Device]) -> dict[Mark, str | None]:
    """The id that each cordon holds now; None for the whole node.

    A cordon follows its card to another address. Once the card is gone, it holds the slot.
    """
    ids = {device.uuid: device.id for device in devices if device.uuid}
    return {mark: ids.get(mark.uuid or "", mark.device) for mark in cordons}


def cordons_of(devices: Sequence[Device], inputs: Inputs) -> tuple[Cordon, ...]:
    """The cordons in force, as the API lists them."""
    return tuple(
        Cordon(id, mark.reason, mark.owner, mark.by, inputs.marks.time_of(mark), end_of(mark))
        for mark, id in targets(in_force(inputs), devices).items()
    )


def end_of(mark: Mark) -> str | None:
    """When a cordon or a pause ends by itself."""
    return None if mark.until is None else epoch_timestamp(mark.until)


def terms(reason: str, owner: str | None, until: str | None) -> str:
    """`new fans, owner ops, until 2026-01-01T00:00:00.000Z`."""
    return ", ".join(filter(None, (reason, owner and f"owner {owner}", until and f"until {until}")))


def apply_cordons(devices: Sequence[Device], cordons: Sequence[Cordon]) -> Iterator[Device]:
    """Withhold each device that is cordoned itself, or with its card or the node."""
    by_target = defaultdict(list)
    for cordon in cordons:
        by_target[cordon.device].append(cordon)
    for device in devices:
        names = dict.fromkeys((None, device.parent, device.id))
        held = [cordon for name in names for cordon in by_target.get(name, ())]
        yield withhold(device, _reason(held)) if held else device


def _reason(held: Sequence[Cordon]) -> Reason:
    detail = "; ".join(filter(None, (terms(c.reason, c.owner, c.until) for c in held)))
    since = min(filter(None, (cordon.since for cordon in held)), default=None)
    # The node's cordon is no one device's to lift.
    own = [cordon for cordon in held if cordon.device]
    # Lifting a cordon with no owner lifts all the others on its target, so it comes last.
    steps = [lifting(c) for c in sorted(own or held, key=lambda cordon: cordon.owner is None)]
    run = " and ".join(f"`{step}`" for step in steps)
    if not own:
        remedy = f"The whole node is cordoned. To offer all of it again, run {run}."
    else:
        remedy = f"Run {run}." + (" The whole node is cordoned too." if own != held else "")
    reason = reason_for(Cause("cordoned", detail, since), rules.RULES["cordoned"])
    return replace(reason, remedy=remedy, commands=tuple(steps) if own else ())


def lifting(cordon: Cordon) -> str:
    """The command that lifts a cordon."""
    words = ("nodetally", "uncordon", cordon.device, cordon.owner and f"--owner={cordon.owner}")
    return shlex.join(filter(None, words))
