"""Many nodes, rebuilt from their series in Prometheus so that the same `fit` judges them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nodetally.api import Device, Health, Node, Reason, ResourceMap
from nodetally.api.node import with_partition
from nodetally.outputs import fit

_READINGS = ("memory_total_bytes", "memory_free_bytes", "memory_reserved_bytes")
METRICS = (
    "node_info",
    "simulated",
    *(f"node_{name}" for name in ("cordoned", "cordon_info", "health", "reason")),
    "resource_allocatable",
    "probe_state",
    *(f"device_{name}" for name in ("info", "health", "allocatable", "in_capacity", "reason")),
    *(f"device_{name}" for name in _READINGS),
)


class Series(NamedTuple):
    """One row of an instant query."""

    labels: Mapping[str, str]
    value: float


@dataclass(frozen=True)
class Total:
    """Devices of one type, on the nodes that answer."""

    vendor: str
    type: str | None
    capacity: int
    allocatable: int


@dataclass(frozen=True)
class Out:
    """A device in capacity, or a whole node if `device` is "all", and what is wrong with it."""

    node: str
    device: str
    health: str
    reasons: tuple[str, ...]
    # For a node that is cordoned: the reason that was given.
    note: str = ""


@dataclass(frozen=True)
class Driver:
    """One version of a vendor's driver, and the nodes that have it."""

    vendor: str
    version: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Silent:
    """A node that is down, or whose probe cannot tell."""

    node: str
    state: str


@dataclass(frozen=True)
class Candidate:
    """A node that fits."""

    node: str
    instance: str
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Fleet:
    """What `nodetally fleet` prints. `fits` is null unless a job was described."""

    nodes: int
    totals: tuple[Total, ...]
    out: tuple[Out, ...]
    down_or_stale: tuple[Silent, ...]
    fits: tuple[Candidate, ...] | None
    degraded: tuple[Out, ...] = ()
    drivers: tuple[Driver, ...] = ()


def survey(series: Iterable[Series], down: Iterable[Series], demand: fit.Demand | None) -> Fleet:
    """`series` are those of METRICS; `down` are the targets that do not answer."""
    by_instance: dict[str, dict[str, list[Series]]] = defaultdict(lambda: defaultdict(list))
    for row in series:
        name = row.labels.get("__name__", "").removeprefix("nodetally_")
        by_instance[row.labels.get("instance", "")][name].append(row)
    silent = {
        row.labels.get("instance", ""): row.labels.get("node_name")
        or row.labels.get("instance", "")
        for row in down
    }
    states = [Silent(name, "down") for name in silent.values()]
    capacity: Counter[tuple[str, str | None]] = Counter()
    allocatable: Counter[tuple[str, str | None]] = Counter()
    drivers: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    out: list[Out] = []
    degraded: list[Out] = []
    fits = []
    for instance in sorted(by_instance.keys() - silent.keys()):
        rows = by_instance[instance]
        node = _node(instance, rows)
        name = node.resources.node
        states += [
            Silent(name, f"{row.labels.get('probe')} {row.labels.get('state')}")
            for row in rows["probe_state"]
            if row.labels.get("state") not in ("ok", "no_hardware")
        ]
        for device in node.devices:
            capacity[device.vendor, device.type] += 1
            allocatable[device.vendor, device.type] += device.allocatable
            if device.driver_version:
                drivers[device.vendor, device.driver_version][name] = None
        out += _out(node)
        degraded += _degraded(node)
        if demand and (chosen := fit.select(node, demand)):
            fits.append(Candidate(name, instance, tuple(device.id for device in chosen)))
    return Fleet(
        nodes=len(by_instance.keys() | silent.keys()),
        totals=tuple(
            Total(*key, capacity[key], allocatable[key]) for key in sorted(capacity, key=str)
        ),
        out=tuple(out),
        down_or_stale=tuple(dict.fromkeys(states)),
        fits=tuple(fits) if demand else None,
        degraded=tuple(degraded),
        drivers=tuple(Driver(*key, tuple(nodes)) for key, nodes in sorted(drivers.items())),
    )


def _out(node: Node) -> Iterator[Out]:
    """A cordoned node is one row, and only its broken devices have rows of their own."""
    name, is_cordoned = node.resources.node, node.resources.cordoned
    if is_cordoned:
        yield Out(name, "all", node.health, ("cordoned",), node.cordon_reason)
    for device in node.devices:
        is_broken = device.health in (Health.UNHEALTHY, Health.MISSING)
        if not device.allocatable and (is_broken or not is_cordoned):
            yield Out(name, device.id, device.health, tuple(r.code for r in device.reasons))


def _degraded(node: Node) -> Iterator[Out]:
    name = node.resources.node
    if node.health is Health.DEGRADED:
        yield Out(name, "all", node.health, tuple(reason.message for reason in node.reasons))
    for device in node.devices:
        if device.health is Health.DEGRADED:
            yield Out(name, device.id, device.health, tuple(r.code for r in device.reasons))


def _node(instance: str, rows: Mapping[str, Sequence[Series]]) -> Node:
    """As much of a node as we need: its totals, its own state, and its devices in capacity."""
    name = next((row.labels.get("node_name") for row in rows["node_info"]), None) or instance
    if any(row.value for row in rows["simulated"]):
        name += " (simulated)"

    def by_device(metric: str) -> dict[str | None, float]:
        return {row.labels.get("device"): row.value for row in rows[f"device_{metric}"]}

    def sets_of(metric: str, label: str) -> dict[str | None, set[str]]:
        found: dict[str | None, set[str]] = defaultdict(set)
        for row in rows[f"device_{metric}"]:
            if row.value:
                found[row.labels.get("device")].add(row.labels.get(label, ""))
        return found

    healths, codes = sets_of("health", "health"), sets_of("reason", "code")
    counted, offered = by_device("in_capacity"), by_device("allocatable")
    readings = {reading: by_device(reading) for reading in _READINGS}
    # The rows are keyed by id, since two Prometheus jobs may scrape one daemon.
    infos = {row.labels.get("device", ""): row.labels for row in rows["device_info"]}
    devices = tuple(
        Device(
            id=id,
            vendor=info.get("vendor", ""),
            resource=info.get("resource"),
            health=next((h for h in Health if h in healths[id]), Health.UNKNOWN),
            allocatable=bool(offered.get(id)),
            in_capacity=True,
            probe=info.get("probe", ""),
            type=info.get("type"),
            parent=info.get("parent"),
            driver_version=info.get("driver_version"),
            numa_node=int(numa) if (numa := info.get("numa_node", "")).isdecimal() else None,
            memory_bytes=int(readings["memory_total_bytes"].get(id, 0)) or None,
            reasons=tuple(Reason(code, code, "") for code in sorted(codes[id])),
            readings={reading: values.get(id) for reading, values in readings.items()},
        )
        for id, info in sorted(infos.items())
        if counted.get(id)
    )
    amounts = {row.labels.get("resource", ""): row.value for row in rows["resource_allocatable"]}
    own = {row.labels.get("health") for row in rows["node_health"] if row.value}
    reasons = {(r.labels.get("code", ""), r.labels.get("subject")) for r in rows["node_reason"]}
    return Node(
        ResourceMap(name, {}, amounts, (), {}, any(row.value for row in rows["node_cordoned"])),
        tuple(map(with_partition, devices)),
        probes=(),
        cordon_reason=next((row.labels.get("reason", "") for row in rows["node_cordon_info"]), ""),
        health=next((health for health in Health if health in own), Health.HEALTHY),
        reasons=tuple(
            Reason(code, f"{code} ({subject})" if subject else code, "")
            for code, subject in sorted(reasons, key=str)
        ),
    )
