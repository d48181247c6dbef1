"""Filling a remedy in for its card or port, and choosing the commands that are safe to paste."""

import re
import shlex
from dataclasses import replace

from nodetally.api import Device, Reason
from nodetally.rules.rule import CURES, ID, TO_PASTE
from nodetally_probes.vendors import quirks_of


def with_remedies(device: Device) -> Device:
    """A partition is repaired and cleared with its card."""
    if not device.reasons:
        return device
    card, quirks = device.parent if device.partition else device.id, quirks_of(device.probe)
    reasons = (
        replace(reason, remedy=quirks.remedy(reason.code, device.product or "") or reason.remedy)
        for reason in device.reasons
    )
    return replace(device, reasons=tuple(filled(reason, card) for reason in reasons))


def filled(reason: Reason, id: str | None) -> Reason:
    """`id` is that of the card or the port."""

    def named(text: str) -> str:
        return re.sub(rf"(?<= ){ID}\b", lambda _: shlex.quote(id or ID), text)

    # Whatever follows an "If" depends on a condition.
    certain = reason.remedy.partition("If ")[0]
    commands = tuple(named(command) for words, command in TO_PASTE.items() if words in certain)
    cure = next((cure for words, cure in CURES.items() if words in reason.remedy), None)
    return replace(reason, remedy=named(reason.remedy), commands=commands, cure=cure)
