"""Operators' acts, from the marks that have come and gone."""

from collections.abc import Sequence
from dataclasses import replace

from nodetally.api import Event, Node
from nodetally.facts.marks import Mark
from nodetally.merge.cordons import end_of, is_over, targets, terms
from nodetally.merge.inputs import Inputs

_STATES = {"cordon": "cordoned", "pause": "paused", "clear": "cleared"}


def acts(
    recorded: Sequence[Mark], node: Node, inputs: Inputs, *, is_start: bool
) -> tuple[tuple[Mark, ...], list[Event]]:
    """The marks to remember, and an event for each that is new, was lifted or has expired."""
    marks = tuple(m for m in inputs.marks.found if m.action in _STATES and not is_over(m, inputs))
    if marks == recorded:
        return marks, []
    old, new = ({mark.token for mark in some} for some in (recorded, marks))
    ids = targets([*recorded, *marks], node.devices)
    devices = {device.id: device for device in node.devices}

    def event(mark: Mark, state: str, message: str, by: str | None) -> Event:
        target = None if mark.is_for_port else ids[mark]
        kind, subject = ("device", target) if target else ("node", node.resources.node)
        serial = devices[subject].serial if subject in devices else None
        codes = ("cordoned",) if target and state == "cordoned" else ()
        return Event(inputs.time, kind, subject, state, message, codes, mark.uuid, serial, by=by)

    events = []
    lifters = {receipt.token: receipt.by for receipt in inputs.marks.receipts.values()}
    renewed = {(mark.action, ids[mark], mark.owner) for mark in marks}
    for mark in recorded:
        if mark.token in new or (mark.action, ids[mark], mark.owner) in renewed:
            continue
        by = lifters.get(mark.token)
        if mark.action == "pause":
            events.append(event(mark, "resumed", "Expired" if is_over(mark, inputs) else "", by))
        elif mark.action == "cordon":
            state = "uncordoned" if ids[mark] or node.resources.cordoned else "open"
            how = "Expired" if is_over(mark, inputs) else "Lifted"
            what = terms(mark.reason, mark.owner, None)
            events.append(event(mark, state, f"{how}: {what}" if what else how, by))
    for mark in marks:
        if mark.token not in old:
            reason = "its count of faults too" if mark.forgets else mark.reason
            reason = f"port {mark.device}" if mark.is_for_port else reason
            message = terms(reason, mark.owner, end_of(mark))
            made = event(mark, _STATES[mark.action], message, mark.by)
            # The mark may have been made while no daemon ran.
            time = inputs.marks.time_of(mark) if is_start else None
            events.append(replace(made, time=min(time or made.time, made.time)))
    return marks, events
