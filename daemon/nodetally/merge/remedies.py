"""Filling a remedy in for its card or port, and choosing the commands that are safe to paste."""

import re
import shlex
from dataclasses import replace

from nodetally import rules
from nodetally.api import Device, Reason
from nodetally.rules.rule import ID, ITS_JOBS, RESET_STEP, TO_PASTE, WHEN_REPAIRED
from nodetally_probes.api.quirks import Reset
from nodetally_probes.vendors import quirks_of


def with_remedies(device: Device) -> Device:
    """A partition is reset and cleared with its card."""
    if not device.reasons:
        return device
    card, quirks = device.parent if device.partition else device.id, quirks_of(device.probe)
    request = " ".join(r.message for r in device.reasons if r.code == "reset_required")
    reset = next((reset for reset in quirks.resets if re.search(reset.sign, request)), None)
    reasons = (
        replace(reason, remedy=quirks.remedy(reason.code, device.product or "") or reason.remedy)
        for reason in device.reasons
    )
    done = [filled(reason, card, reset, device.pci_address) for reason in reasons]
    if any(rules.rule_for(reason.code, {}).ends == WHEN_REPAIRED for reason in done):
        # A `clear` would drop the wear too, which the card may be unable to show again.
        done = [replace(r, commands=()) if "clear" in "".join(r.commands) else r for r in done]
    return replace(device, reasons=tuple(done))


def filled(
    reason: Reason, id: str | None, reset: Reset | None = None, address: str | None = None
) -> Reason:
    """`id` is that of the card or the port."""
    remedy, command = reason.remedy, f"{reset.command} {address}" if reset and address else None
    # Whatever follows an "If" depends on a condition.
    steps = next(
        (steps for words, steps in TO_PASTE.items() if words in remedy.partition("If ")[0]), ()
    )
    is_shared = reset is not None and reset.is_shared
    if RESET_STEP in remedy and (command is None or is_shared):
        # Nothing would stop a pasted reset from ending the jobs of other cards.
        steps = ()
    if is_shared:
        remedy = remedy.replace(ITS_JOBS, "all jobs on the node")
    remedy = remedy.replace(
        RESET_STEP, f"`{command}`" if command else f"{RESET_STEP} with its own tool"
    )

    def named(text: str) -> str:
        return re.sub(rf"(?<= ){ID}\b", lambda _: shlex.quote(id or ID), text)

    commands = (named(step.replace(RESET_STEP, command or "")) for step in steps)
    return replace(reason, remedy=named(remedy), commands=tuple(commands))
