"""Turning assessed cards into the devices of the API."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from nodetally.api import Device, Health, ProbeStatus, Verdict
from nodetally.facts.marks import Mark
from nodetally.facts.pods import Assignments
from nodetally.facts.repairs import REPAIR
from nodetally.kubelet.ids import ids_of
from nodetally.merge.cards import Card, memory_of
from nodetally.merge.health import Assessment
from nodetally.merge.inputs import Inputs
from nodetally.merge.occupancy import occupancy_of
from nodetally.rules import Effect
from nodetally.rules.reasons import Cause, apply_rules
from nodetally.settings import Settings
from nodetally.verdicts import CAN_TAKE_WORK
from nodetally_probes.api import READINGS, DeviceReport, Identity, Partition, Vendor
from nodetally_probes.api.pci import Function

_NO_READINGS = dict.fromkeys(reading.name for reading in READINGS)
_UNREAD = DeviceReport(Identity())


def devices_of(
    card: Card, vendor: Vendor, probe: ProbeStatus, assessment: Assessment, inputs: Inputs
) -> Iterator[Device]:
    """The card, then its partitions."""
    report, settings = card.description, inputs.settings
    identity, function = report.identity, card.function
    model = vendor.model(function) if function else None
    live = card.answer.report if card.answer and assessment.fresh else _UNREAD
    occupancy = occupancy_of(live)
    is_recovering = Cause("recovering") in assessment.causes[""]
    whole = Device(
        id=card.id,
        vendor=vendor.maker,
        probe=vendor.name,
        resource=vendor.resource,
        health=Health.HEALTHY if card.answer else Health.UNKNOWN,
        allocatable=True,
        in_capacity=True,
        type=_type(identity.product, vendor, settings),
        product=identity.product,
        uuid=identity.uuid,
        pci_address=identity.pci_address,
        index=card.index,
        minor=identity.minor,
        socket_id=identity.socket_id,
        parent=card.parent,
        memory_bytes=memory_of(report) or (model.memory_bytes if model else None),
        driver_version=probe.driver_version,
        runtime_version=probe.runtime_version,
        compute_capability=identity.compute_capability,
        numa_node=function.numa_node if function else None,
        local_cpus=function.local_cpus if function else None,
        link_peers=live.link_peers,
        fabric_clique=live.fabric_clique,
        device_files=identity.device_files,
        readings={**_NO_READINGS, **live.readings},
        throttle_reasons=live.throttle_reasons,
        throttled_seconds={**assessment.card_state.pace.throttled_seconds},
        processes=live.processes,
        occupancy=occupancy.get(None),
        event_counts={code: count.total for code, count in assessment.card_state.events.items()},
        serial=identity.serial,
        part_number=identity.part_number,
        firmware_version=identity.firmware_version,
        inforom_version=identity.inforom_version,
        slot=card.slot,
        last_xid=_last_xid(assessment) if vendor.quirks.raises_xids else None,
        verdict=Verdict.FINE,
        why=CAN_TAKE_WORK,
        own_fault=is_recovering and assessment.card_state.own_outage,
        repairs=inputs.marks.repairs.totals.get(card.key, {}),
    )
    shared = [*assessment.causes[""], *_exclusion(settings, whole.id, whole.uuid, whole.parent)]
    # A partition's failure passes to its card when the card is split anew.
    parts = {part.identity.uuid for part in report.partitions or ()}
    tests = [mark for mark in inputs.marks.of("selftest") if mark.owner != REPAIR]
    of_card = [m for m in tests if m.card and m.card == whole.uuid and m.uuid not in parts]
    shared += [*_failed_self_tests(of_card, inputs), *_failed_repairs(whole, inputs)]
    if report.partitions is None:
        yield _apply_rules(whole, shared, settings.policy)
        return
    own = Cause("partitioned" if report.partitions else "no_partitions")
    yield _apply_rules(whole, [*shared, own], settings.policy)
    read = {partition.name: part for partition, part in live.parts().items()}
    for partition, part in {p.name: (p, part) for p, part in report.parts().items()}.values():
        device = _partition(whole, partition, part, read.get(partition.name, _UNREAD), settings)
        own_causes = assessment.causes[partition.name]
        causes = [*shared, *own_causes, *_exclusion(settings, device.id, device.uuid)]
        causes += _failed_self_tests([m for m in tests if m.uuid == device.uuid], inputs)
        device = replace(device, occupancy=occupancy.get(partition.name))
        yield _apply_rules(device, causes, settings.policy)


def _partition(
    whole: Device, partition: Partition, part: DeviceReport, live: DeviceReport, settings: Settings
) -> Device:
    who = part.identity
    # A fraction of a card must never pass for the card.
    derived = (
        f"{whole.type}-{partition.profile}" if partition.profile and whole.type else whole.type
    )
    return replace(
        whole,
        id=f"{whole.id}-{partition.name}",
        parent=whole.id,
        partition=partition,
        type=settings.types.get(who.product or "", derived),
        product=who.product or whole.product,
        uuid=who.uuid,
        index=live.identity.index,
        memory_bytes=memory_of(part),
        link_peers=() if partition.profile else whole.link_peers,
        device_files=who.device_files,
        readings={**_NO_READINGS, **live.readings},
        throttle_reasons=None,
        throttled_seconds={},
        processes=live.processes,
        event_counts={},
        repairs={},
        last_xid=None,
    )


def with_pods(device: Device, assignments: Assignments) -> Device:
    """The device with the pods that were given it."""
    if not assignments.pods:
        return device
    pods = {pod for id in ids_of(device) for pod in assignments.pods.get(id, ())}
    return replace(device, pods=tuple(sorted(pods)))


def unknown_accelerator(function: Function) -> Device:
    """A processing accelerator that no probe knows: listed, never counted."""
    device = Device(
        id=function.address,
        vendor="unknown",
        resource=None,
        health=Health.UNKNOWN,
        allocatable=False,
        in_capacity=False,
        pci_address=function.address,
        numa_node=function.numa_node,
        local_cpus=function.local_cpus,
        readings=dict(_NO_READINGS),
    )
    ids = f"PCI id {function.vendor:04x}:{function.device:04x}"
    return _apply_rules(device, [Cause("unknown_accelerator", ids)], {})


def _last_xid(assessment: Assessment) -> int:
    # Events are in the order of their last one. A latch outlasts them, across a restart.
    standing = (code for code, count in assessment.card_state.events.items() if count.stands)
    codes = [*(cause.code for cause in assessment.causes[""]), *standing]
    return next((int(code[4:]) for code in reversed(codes) if code.startswith("xid_")), 0)


def _type(product: str | None, vendor: Vendor, settings: Settings) -> str | None:
    return None if product is None else settings.types.get(product) or vendor.type_of(product)


def _exclusion(settings: Settings, *names: str | None) -> list[Cause]:
    excluded = any(name and name.lower() in settings.exclude for name in names)
    return [Cause("excluded")] if excluded else []


def _failed_self_tests(marks: Iterable[Mark], inputs: Inputs) -> list[Cause]:
    return [
        Cause("self_test_failed", mark.reason, inputs.marks.time_of(mark))
        for mark in marks
        if mark.boot_id == inputs.host.machine.boot_id
    ]


def _failed_repairs(card: Device, inputs: Inputs) -> Iterator[Cause]:
    """A repair leaves this mark before it resets a card, and takes it away once that is proven."""
    marks = inputs.marks
    held = {m.uuid or m.device for m in marks.of("cordon") if m.ends_with == "repair"}
    for mark in (mark for mark in marks.of("selftest") if mark.owner == REPAIR):
        is_its = mark.uuid is not None and mark.uuid == card.uuid
        # A card that has come up under another UUID is in the same slot, and is not proven either.
        is_this_boot = mark.boot_id == inputs.host.machine.boot_id
        stands = (is_its and mark.outlasts_boot) or (
            is_this_boot and (is_its or mark.device == card.id)
        )
        # Nothing has failed while the repair still runs, so the card has no fault for that.
        is_under_way = not mark.reason and (mark.uuid or mark.device) in held
        if stands and not is_under_way:
            detail = mark.reason or "the repair did not get to its end"
            yield Cause("repair_failed", detail, marks.time_of(mark))


def _apply_rules(device: Device, causes: Iterable[Cause], overrides: Mapping[str, str]) -> Device:
    first_of_each: dict[str, Cause] = {}
    for cause in causes:
        # The probe and the log may both report a fault. Keep the one that says when it began.
        if cause.since and not first_of_each.get(cause.code, cause).since:
            first_of_each[cause.code] = cause
        first_of_each.setdefault(cause.code, cause)
    if not first_of_each:
        return device
    ruling = apply_rules(first_of_each.values(), overrides)
    return replace(
        device,
        health=ruling.health or device.health,
        allocatable=max(ruling.effects, default=Effect.NOTE) <= Effect.DEGRADED,
        in_capacity=Effect.UNCOUNTED not in ruling.effects,
        reasons=ruling.reasons,
        own_fault=device.own_fault or ruling.is_own_fault,
    )
