"""Comparing each device with what the history last said of it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nodetally import rules
from nodetally.api import Device, Event, Health, LogState, Node, ProbeState, Reason, Workload
from nodetally.api.node import workloads_of
from nodetally.api.record import MAX_WORKLOADS
from nodetally.facts.stored import Recorded
from nodetally.merge.inputs import Inputs
from nodetally.rules import Effect

# While a device has one of these reasons, the absence of another reason proves nothing.
_WAITING = ("starting", "paused", "let_go", "stale")
# These reasons are not stored, because they come and go all day or have an event of their own.
_UNRECORDED = (
    *_WAITING,
    *("asleep", "processes_hidden", "exclusive_in_use"),
    *("cordoned", "node_unhealthy", "unknown_accelerator"),
)
# A card that shares a budget with its CPU has a limit that moves a little all the time.
_LIMIT_DRIFT = 0.03


def told(reasons: Sequence[Reason]) -> str:
    """The message of an event."""
    return " ".join(f"{reason.message}. {reason.remedy}" for reason in reasons)


class DeviceChanges:
    """The events of one merge, its devices with a `since` on each reason, and what to store."""

    def __init__(
        self, recorded: Mapping[str, Recorded], before: Node | None, node: Node, inputs: Inputs
    ) -> None:
        self._inputs, self._node = inputs, node
        self._earlier = {device.id: device for device in before.devices} if before else {}
        self._were_answering = {
            p.name for p in (before.probes if before else ()) if p.state is ProbeState.OK
        }
        self._unclaimed = dict(recorded)
        self._ids = {entry.uuid: id for id, entry in recorded.items() if entry.uuid}
        self._uuids = {device.uuid for device in node.devices}
        self._families: defaultdict[str | None, list[Device]] = defaultdict(list)
        for device in node.devices:
            self._families[device.parent if device.partition else None].append(device)
        self.events: list[Event] = []
        self.recorded: dict[str, Recorded] = {}
        # The codes in each card's event. A partition gets an event of its own only if it has a code
        # that its card's event lacks.
        self._told_for: dict[str | None, set[str]] = {}
        self.devices = tuple(map(self._follow, node.devices))
        self._note_removals()

    def signal(self, card: str, code: str, message: str) -> Event:
        """The event for what a card has announced. `card` is its UUID or its id."""
        if device := self._node.find(card):
            event = self._event(device, "signal", code, message, (code,))
            is_unconfirmed = self.recorded[device.id].is_unconfirmed
            return replace(event, uuid=None, serial=None) if is_unconfirmed else event
        name = card or self._node.resources.node
        return Event(self._inputs.time, "signal", name, code, message, (code,))

    def _follow(self, device: Device) -> Device:
        was = self._claim(device)
        old = {c: at for c, at in was.since.items() if c not in _UNRECORDED} if was else {}
        if device.reasons:
            device = self._with_since(device, old)
        if was and was.is_unconfirmed and device.has_reason("starting"):
            # Another card may be in this slot now, so events wait until the card
            # has been identified.
            self.recorded[device.id] = was
            return device
        reasons = [reason for reason in device.reasons if reason.code not in _UNRECORDED]
        since = {reason.code: str(reason.since) for reason in reasons}
        state = was.state if was else ""
        if device.has_reason(*_WAITING) or self._inputs.kernel_log.state is LogState.STARTING:
            is_news, since = bool(since.keys() - old.keys()), old | since
        else:
            if device.health is Health.UNKNOWN:
                # A failed driver hides a card's faults, but does not end them.
                since = {c: at for c, at in old.items() if _is_the_cards(c)} | since
            is_news = since.keys() != old.keys() or state not in ("", device.health)
            # At a clean start the probe gets one event, and its devices get none.
            is_news = is_news or (was is None and device.probe in self._were_answering)
            state = device.health.value
        if is_news:
            state = device.health.value
            self._tell(device, reasons, was.state if was else "")
        who, limit = (device.uuid, device.serial, device.probe), self._follow_limit(device, was)
        self.recorded[device.id] = Recorded(state, since, *who, power_limit_watts=limit)
        return device

    def _follow_limit(self, device: Device, was: Recorded | None) -> float | None:
        """The power limit as the history last told it."""
        old, new = was.power_limit_watts if was else None, device.readings.get("power_limit_watts")
        if not (old and new) or math.isclose(old, new, rel_tol=_LIMIT_DRIFT):
            return old or new
        message = f"Its power limit was {old:.0f} W, and is now {new:.0f} W"
        event = self._event(device, "device", "power_limit_changed", message)
        self.events.append(replace(event, workloads=self._workloads(device)))
        return new

    def _claim(self, device: Device) -> Recorded | None:
        """The record of this card, in whichever slot; else the record of the card it replaces."""
        if was := self._unclaimed.pop(self._ids.get(device.uuid or "", ""), None):
            return was
        was = self._unclaimed.get(device.id)
        if was is None or (was.uuid and was.uuid in self._uuids):
            return None
        del self._unclaimed[device.id]
        if was.uuid and device.uuid and not device.partition:
            old, new = (f"{c.uuid} ({c.serial})" if c.serial else c.uuid for c in (was, device))
            self.events.append(self._event(device, "device", "replaced", f"{old} is now {new}"))
            return replace(was, since={}, power_limit_watts=None)
        return was

    def _with_since(self, device: Device, old: Mapping[str, str]) -> Device:
        earlier = self._earlier.get(device.id)
        known = {r.code: r.since for r in (earlier.reasons if earlier else ())} | dict(old)
        reasons = (
            r if r.since else replace(r, since=known.get(r.code) or self._inputs.time)
            for r in device.reasons
        )
        return replace(device, reasons=tuple(reasons))

    def _tell(self, device: Device, reasons: Sequence[Reason], earlier_state: str) -> None:
        codes = tuple(reason.code for reason in reasons)
        of_card = self._told_for.get(device.parent) if device.partition else None
        if of_card is None or not of_card.issuperset(codes):
            is_recovery = (
                earlier_state not in ("", Health.HEALTHY) and device.health is Health.HEALTHY
            )
            message = f"It has recovered. {told(reasons)}".strip() if is_recovery else told(reasons)
            self.events.append(self._event(device, "device", device.health.value, message, codes))
            self._told_for[device.id] = set(codes)

    def _event(
        self, device: Device, kind: str, state: str, message: str, codes: tuple[str, ...] = ()
    ) -> Event:
        hit = self._workloads(device) if codes and state != Health.HEALTHY else ()
        who = device.uuid, device.serial
        return Event(self._inputs.time, kind, device.id, state, message, codes, *who, hit)

    def _workloads(self, card: Device) -> tuple[Workload, ...]:
        """The workloads on a card and its partitions.

        A device that has just failed may list no processes, so its previous ones stand in.
        """
        workloads = (
            workload
            for device in (card, *self._families[card.id])
            for workload in workloads_of(device)
            or workloads_of(self._earlier.get(device.id, device))
        )
        return tuple(dict.fromkeys(workloads))[:MAX_WORKLOADS]

    def _note_removals(self) -> None:
        silent = {probe.name for probe in self._node.probes if not probe.can_tell}
        for id, was in self._unclaimed.items():
            if was.probe in silent:
                self.recorded.setdefault(id, was)
            elif was.probe:
                time = self._inputs.time
                self.events.append(
                    Event(time, "device", id, "removed", "", (), was.uuid, was.serial)
                )


def _is_the_cards(code: str) -> bool:
    return rules.rule_for(code, {}).effect is not Effect.UNKNOWN
