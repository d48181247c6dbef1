"""What each workload has had of each device, summed from one merge to the next."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from nodetally.api import Device, Node, Usage, Workload
from nodetally.api.node import workloads_of
from nodetally.api.record import MAX_WORKLOADS, OTHER

# A workload's totals stay this long after it has ended, so that a scrape sees the last of them.
_LINGER_SECONDS = 300


class Account(NamedTuple):
    """A workload's totals, and the monotonic time at which it was last on the device."""

    usage: Usage
    seen_at: float


# By the device's id.
Accounts = Mapping[str, Mapping[Workload, Account]]


def account(
    accounts: Accounts, before: Node | None, after: Node, seconds: float, now: float
) -> tuple[Accounts, Node]:
    """Charge the `seconds` since `before`. Returns the accounts, and `after` with their totals."""
    if not accounts and not any(device.processes or device.pods for device in after.devices):
        return accounts, after
    earlier = {device.id: device for device in before.devices} if before else {}
    updated, devices = {}, []
    for device in after.devices:
        own = {
            workload: entry
            for workload, entry in accounts.get(device.id, {}).items()
            if now < entry.seen_at + _LINGER_SECONDS
        }
        if was := earlier.get(device.id):
            _charge(own, was, seconds, _joules(was, device, seconds), now)
        # A new workload begins at 0, so that `increase()` sees all that it uses.
        _charge(own, device, 0, _joules(device, device, 0), now)
        if own:
            updated[device.id] = own
            device = replace(device, usage=tuple(entry.usage for entry in own.values()))
        devices.append(device)
    return updated, replace(after, devices=tuple(devices))


def _joules(was: Device, device: Device, seconds: float) -> float | None:
    first, last = was.readings.get("energy_joules"), device.readings.get("energy_joules")
    if first is not None and last is not None and last >= first:
        return last - first
    watts = was.readings.get("power_watts")
    return None if watts is None else watts * seconds


def _charge(
    own: dict[Workload, Account], device: Device, seconds: float, joules: float | None, now: float
) -> None:
    """Split the load among workloads by their memory, as no driver says whose load it is."""
    held = {w: [p.memory_bytes for p in own] for w, own in workloads_of(device).items()}
    memory = {workload: sum(filter(None, sizes)) for workload, sizes in held.items()}
    in_all, load = sum(memory.values()), device.readings.get("utilization_ratio")
    load = device.readings.get("engine_active_ratio") if load is None else load
    for workload, size in memory.items():
        share = size / in_all if in_all else 1 / len(memory)
        key = _place_for(workload, own, memory)
        usage = own[key].usage if key in own else Usage(key)
        usage = Usage(
            key,
            usage.held_seconds + share * seconds,
            _plus(usage.busy_seconds, load, share * seconds),
            _plus(usage.memory_byte_seconds, size if any(held[workload]) else None, seconds),
            _plus(usage.energy_joules, joules, share),
        )
        own[key] = Account(usage, now)


def _place_for(
    workload: Workload, own: dict[Workload, Account], present: Mapping[Workload, int]
) -> Workload:
    """The key to charge. At the limit, an ended workload is evicted, or else `other` is used."""
    if workload in own or len(own.keys() - {OTHER}) < MAX_WORKLOADS:
        return workload
    if ended := own.keys() - present.keys() - {OTHER}:
        del own[min(ended, key=lambda other: own[other].seen_at)]
        return workload
    return OTHER


def _plus(total: float | None, amount: float | None, factor: float) -> float | None:
    return total if amount is None else (total or 0) + amount * factor
