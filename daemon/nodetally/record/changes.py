"""The events of a merge, found by comparison with the stored record, so a restart repeats none."""

from collections.abc import Iterator
from dataclasses import replace

from nodetally import rules
from nodetally.api import Event, Health, Node, ProbeState, Reason
from nodetally.facts.stored import History, Record, Recorded, State
from nodetally.merge.inputs import Inputs, Snapshot
from nodetally.record.acts import acts
from nodetally.record.devices import DeviceChanges, told
from nodetally.record.repairs import attempts_since


def record_changes(
    stored: State, before: Node | None, after: Snapshot, history: History, inputs: Inputs
) -> tuple[Snapshot, list[Event]]:
    """The snapshot with a `since` on each reason, and the events. `stored` is the prior state."""
    node, time = after.node, inputs.time
    record = after.state.record or _as_told_in(history, after.state, inputs)
    name, events = node.resources.node, []
    if _has_rebooted(stored, after.state):
        events.append(Event(time, "node", name, "rebooted", "The node has been rebooted"))
        doubted = {id: replace(was, is_unconfirmed=True) for id, was in record.devices.items()}
        record = replace(record, devices=doubted)
    for warning in node.warnings:
        if before is None or warning not in before.warnings:
            events.append(Event(time, "warning", name, "warning", warning))
    marks, done = acts(record.marks, node, inputs, is_start=before is None)
    probes = dict(record.probes)
    last_repair, repairs = attempts_since(record.last_repair, inputs.marks.repairs, history.events)
    events += [*done, *repairs, *_probe_changes(probes, node, time)]

    changes = DeviceChanges(record.devices, before, node, inputs)
    for card, code, line in after.announcements:
        meaning = rules.rule_for(code, {}).meaning
        events.append(changes.signal(card, code, f"{meaning} ({line})" if line else meaning))
    events += changes.events

    since = {_key(r): r.since or record.node.since.get(_key(r), time) for r in node.reasons}
    reasons = tuple(replace(reason, since=since[_key(reason)]) for reason in node.reasons)
    own = Recorded(node.health, since)
    if (own.state, since.keys()) != (record.node.state or Health.HEALTHY, record.node.since.keys()):
        codes = tuple(dict.fromkeys(reason.code for reason in reasons))
        events.append(Event(time, "node", name, node.health.value, told(reasons), codes))

    state = replace(after.state, record=Record(changes.recorded, probes, own, marks, last_repair))
    node = replace(node, devices=changes.devices, reasons=reasons)
    return replace(after, node=node, state=state), sorted(events, key=lambda event: event.time)


def _key(reason: Reason) -> str:
    return f"{reason.code} {reason.subject or ''}".strip()


def _has_rebooted(stored: State, state: State) -> bool:
    old, new = stored.machine, state.machine
    if not (old and new and old.boot_id and new.boot_id):
        return False
    return old.boot_id != new.boot_id and new.is_same(old)


def _probe_changes(recorded: dict[str, Recorded], node: Node, time: str) -> Iterator[Event]:
    """Yield an event for each change of a probe, and bring `recorded` up to date."""
    for probe in node.probes:
        was = recorded.get(probe.name)
        is_idle = not (was or probe.has_hardware or probe.has_failed)
        if is_idle or probe.state is ProbeState.STARTING:
            continue
        was = was or Recorded()
        old, new = was.driver_version, probe.driver_version or was.driver_version
        if old and old != new:
            message = f"The driver was {old}, and is now {new}"
            yield Event(time, "probe", probe.name, "driver_changed", message)
        if probe.state != was.state:
            message = ". ".join(filter(None, (probe.message, probe.remedy)))
            yield Event(time, "probe", probe.name, probe.state.value, message)
        recorded[probe.name] = Recorded(probe.state.value, driver_version=new)
        if probe.state is ProbeState.NO_HARDWARE:
            del recorded[probe.name]


def _as_told_in(history: History, state: State, inputs: Inputs) -> Record:
    """Rebuild the record from the history, for a state folder from before there was a record."""
    cards = {card.id: card for card in state.cards}
    devices: dict[str, Recorded] = {}
    probes: dict[str, Recorded] = {}
    for event in history.events:
        if event.kind == "probe" and event.state != ProbeState.NO_HARDWARE:
            probes[event.subject] = Recorded(event.state)
        elif event.kind == "device" and event.state in list(Health) and event.subject in cards:
            card, earlier = cards[event.subject], devices.get(event.subject, Recorded()).since
            since = {code: earlier.get(code, event.time) for code in event.codes}
            devices[card.id] = Recorded(event.state, since, card.uuid, probe=card.vendor)
    return Record(devices, probes, marks=inputs.marks.found if history.events else ())
