"""Prometheus metrics. A metric is one row, whose samples are taken anew from each snapshot."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.openmetrics import exposition as openmetrics

from nodetally import __version__
from nodetally.api import (
    Device,
    Health,
    KernelLogStatus,
    LogState,
    Node,
    Occupancy,
    Port,
    ProbeStatus,
    Verdict,
    Workload,
)
from nodetally.api.node import workloads_of
from nodetally.api.record import MAX_WORKLOADS, OTHER
from nodetally.rules.xids import FATAL_XIDS
from nodetally.text import printable
from nodetally_probes.api import READINGS, Process
from nodetally_probes.api.readings import Reading

# Label values, then the number. A number of None makes no series.
Sample = tuple[Sequence[object], float | None]


class Row(NamedTuple):
    """One metric family. A name that ends in `_total` is a counter."""

    name: str
    help: str
    labels: tuple[str, ...]
    samples: Callable[[Node], Iterable[Sample]]


def _per_device(name: str, help: str, value: Callable[[Device], float | None]) -> Row:
    return Row(
        f"nodetally_device_{name}",
        help,
        ("device",),
        lambda node: (((device.id,), value(device)) for device in node.devices),
    )


def _reading(reading: Reading) -> Row:
    name = f"{reading.name}_total" if reading.counter else reading.name
    return _per_device(name, reading.help, lambda device: device.readings.get(reading.name))


def _per_probe(name: str, help: str, value: Callable[[ProbeStatus], float | None]) -> Row:
    return Row(
        f"nodetally_probe_{name}",
        help,
        ("probe",),
        lambda node: (((probe.name,), value(probe)) for probe in node.probes),
    )


def _per_busy_probe(name: str, help: str, field: str) -> Row:
    return _per_probe(name, help, lambda p: getattr(p, field) if p.has_hardware else None)


def _per_type(name: str, help: str, field: str) -> Row:
    def samples(node: Node) -> Iterable[Sample]:
        totals: dict[tuple[str, ...], int] = {}
        for group in node.resources.accelerators:
            key = (group.vendor, group.resource, group.type or "")
            totals[key] = totals.get(key, 0) + getattr(group, field)
        return totals.items()

    return Row(f"nodetally_type_{name}", help, ("vendor", "resource", "type"), samples)


def _memory_held(processes: Sequence[Process]) -> int | None:
    known = [process.memory_bytes for process in processes if process.memory_bytes is not None]
    return sum(known) if known else None


def _workloads(device: Device) -> Iterable[tuple[Workload, list[Process]]]:
    """The largest workloads of a device, and the rest as one, so that the series are bounded."""
    groups = {workload: own for workload, own in workloads_of(device).items() if own}
    ranked = sorted(groups.items(), key=lambda group: -(_memory_held(group[1]) or 0))
    rest = [process for _, processes in ranked[MAX_WORKLOADS:] for process in processes]
    return [*ranked[:MAX_WORKLOADS], *([(OTHER, rest)] if rest else [])]


def _per_workload(
    name: str, help: str, values: Callable[[Device], Iterable[tuple[Workload, float | None]]]
) -> Row:
    return Row(
        f"nodetally_workload_{name}",
        help,
        ("device", "kind", "workload", "user", "namespace", "pod"),
        lambda node: (
            ((device.id, w.kind, w.id, w.user, w.namespace, w.pod), value)
            for device in node.devices
            for w, value in values(device)
        ),
    )


def _of_processes(name: str, help: str, value: Callable[[Sequence[Process]], int | None]) -> Row:
    return _per_workload(name, help, lambda d: ((w, value(own)) for w, own in _workloads(d)))


def _used(name: str, help: str) -> Row:
    return _per_workload(
        f"{name}_total", help, lambda d: ((own.workload, getattr(own, name)) for own in d.usage)
    )


def _xids(node: Node) -> Iterator[Sample]:
    for device in node.devices:
        if device.last_xid is not None:
            xids = {int(c[4:]): n for c, n in device.event_counts.items() if c.startswith("xid_")}
            fatal = sum(count for xid, count in xids.items() if xid in FATAL_XIDS)
            yield (device.id, "fatal"), fatal
            yield (device.id, "other"), sum(xids.values()) - fatal


def _of_node(name: str, help: str, value: Callable[[Node], float | None]) -> Row:
    return Row(f"nodetally_{name}", help, (), lambda node: [((), value(node))])


def _of_log(name: str, help: str, value: Callable[[KernelLogStatus], float]) -> Row:
    return _of_node(
        f"kernel_log_{name}",
        help,
        lambda node: None if node.kernel_log.state is LogState.OFF else value(node.kernel_log),
    )


def _per_port(name: str, help: str, value: Callable[[Port], float | None]) -> Row:
    return Row(
        f"nodetally_port_{name}",
        help,
        ("port", "link_layer"),
        lambda node: (((port.id, port.link_layer), value(port)) for port in node.ports),
    )


_HARDWARE = ("serial", "part_number", "firmware_version", "slot")
_OF_NODE = (Health.HEALTHY, Health.DEGRADED, Health.UNHEALTHY)
_INFO = (
    "vendor",
    "probe",
    "resource",
    "type",
    "product",
    "uuid",
    "pci_address",
    "parent",
    "numa_node",
    "driver_version",
)

ROWS = (
    Row(
        "nodetally_node_info",
        "The node's name and the daemon's version. Always 1.",
        ("node_name", "version"),
        lambda node: [((node.resources.node, __version__), 1)],
    ),
    _of_node("node_cordoned", "1 if the whole node is cordoned.", lambda n: n.resources.cordoned),
    Row(
        "nodetally_node_cordon_info",
        "Why the whole node is cordoned, while it is. Always 1.",
        ("reason",),
        lambda node: [((node.cordon_reason,), 1 if node.resources.cordoned else None)],
    ),
    Row(
        "nodetally_node_verdict",
        "1 for the node's verdict, 0 for the other three.",
        ("verdict",),
        lambda node: (((verdict.value,), node.verdict is verdict) for verdict in Verdict),
    ),
    Row(
        "nodetally_node_health",
        "1 for the node's own health, 0 for the other two.",
        ("health",),
        lambda node: (((health.value,), node.health is health) for health in _OF_NODE),
    ),
    Row(
        "nodetally_node_reason",
        "1 for each reason that the node itself carries, with its port or site check.",
        ("code", "subject"),
        lambda node: (((reason.code, reason.subject), 1) for reason in node.reasons),
    ),
    _of_node("simulated", "1 if the devices are those of --demo.", lambda n: n.resources.simulated),
    _of_node(
        "warnings", "Troubles of the daemon's own; see /v1/probes.", lambda n: len(n.warnings)
    ),
    Row(
        "nodetally_resource_capacity",
        "What belongs to the node, broken or not. Memory is in bytes.",
        ("resource",),
        lambda node: (((name,), amount) for name, amount in node.resources.capacity.items()),
    ),
    Row(
        "nodetally_resource_allocatable",
        "What the node offers now, after limits and reservations.",
        ("resource",),
        lambda node: (((name,), amount) for name, amount in node.resources.allocatable.items()),
    ),
    _per_type("capacity", "Devices of a type that belong to the node.", "capacity"),
    _per_type("allocatable", "Devices of a type that can take work.", "allocatable"),
    Row(
        "nodetally_device_info",
        "Who a device is. Always 1.",
        ("device", *_INFO),
        lambda node: (((d.id, *(getattr(d, name) for name in _INFO)), 1) for d in node.devices),
    ),
    Row(
        "nodetally_device_hardware_info",
        "What a vendor's ticket asks for. Always 1.",
        ("device", *_HARDWARE),
        lambda node: (
            ((device.id, *values), 1)
            for device in node.devices
            if not device.partition and any(values := [getattr(device, n) for n in _HARDWARE])
        ),
    ),
    Row(
        "nodetally_device_verdict",
        "1 for the device's verdict, 0 for the other three.",
        ("device", "verdict"),
        lambda node: (((d.id, v.value), d.verdict is v) for d in node.devices for v in Verdict),
    ),
    Row(
        "nodetally_device_health",
        "1 for the device's health, 0 for the other four.",
        ("device", "health"),
        lambda node: (((d.id, h.value), d.health is h) for d in node.devices for h in Health),
    ),
    _per_device("allocatable", "1 if the device can take work.", lambda d: d.allocatable),
    _per_device("in_capacity", "1 if the device counts towards capacity.", lambda d: d.in_capacity),
    Row(
        "nodetally_device_reason",
        "1 for each reason that the device carries.",
        ("device", "code"),
        lambda node: (((d.id, reason.code), 1) for d in node.devices for reason in d.reasons),
    ),
    Row(
        "nodetally_device_throttled",
        "1 for each reason that lowers the device's clocks.",
        ("device", "reason"),
        lambda node: (((d.id, r), 1) for d in node.devices for r in set(d.throttle_reasons or ())),
    ),
    Row(
        "nodetally_device_throttled_seconds_total",
        "Time for which a reason has lowered the device's clocks, as the polls saw it.",
        ("device", "reason"),
        lambda node: (((d.id, r), n) for d in node.devices for r, n in d.throttled_seconds.items()),
    ),
    Row(
        "nodetally_device_events_total",
        "Events since the daemon started, and earlier ones in the kernel log.",
        ("device", "code"),
        lambda node: (((d.id, c), n) for d in node.devices for c, n in d.event_counts.items()),
    ),
    Row(
        "nodetally_device_xids_total",
        "Xids, `fatal` or `other`. It starts at 0, so that `increase()` sees the first.",
        ("device", "severity"),
        _xids,
    ),
    _per_device(
        "recent_faults",
        "Times that the card was withdrawn for a fault in the last 30 days.",
        lambda device: None if device.partition else device.recent_faults,
    ),
    Row(
        "nodetally_device_repairs_total",
        "Times that `nodetally repair` has tried the card, by the outcome.",
        ("device", "outcome"),
        lambda node: (((d.id, o), n) for d in node.devices for o, n in d.repairs.items()),
    ),
    _per_device(
        "idle",
        "1 if no process and no leftover memory is on the device.",
        lambda d: d.occupancy is Occupancy.IDLE if d.occupancy else None,
    ),
    *map(_reading, READINGS),
    _of_processes("memory_bytes", "Device memory that a workload holds.", _memory_held),
    _of_processes("processes", "A workload's processes on the device.", len),
    _used("held_seconds", "A workload's share of the time in which it was on the device."),
    _used("busy_seconds", "Its share of the time in which the device was busy."),
    _used("memory_byte_seconds", "The memory that it held, times how long."),
    _used("energy_joules", "Its share of the device's energy."),
    _per_port("active", "1 if the port is active.", lambda p: p.is_active if p.state else None),
    _per_port(
        "speed_bytes",
        "The rate of an active port, in bytes a second.",
        lambda port: port.rate_bits_per_second and port.rate_bits_per_second / 8,
    ),
    _per_port("flaps_total", "Times that the port went down and came back.", lambda p: p.flaps),
    Row(
        "nodetally_port_errors_total",
        "The adapter's own counts of a port's errors. Only a rise means anything.",
        ("port", "link_layer", "counter"),
        lambda node: (
            ((p.id, p.link_layer, c), n) for p in node.ports for c, n in p.errors.items()
        ),
    ),
    Row(
        "nodetally_check_state",
        "1 for the state in which the site check's last run ended.",
        ("check", "state"),
        lambda node: (((check.name, check.state.value), 1) for check in node.checks),
    ),
    Row(
        "nodetally_source_up",
        "1 if the last read of a polled source, such as the host or a site check, has worked.",
        ("source",),
        lambda node: (((name,), not status.problem) for name, status in node.sources.items()),
    ),
    _of_log("up", "1 if the kernel log can be read.", lambda log: log.state is LogState.OK),
    _of_log(
        "lost_records_total",
        "Records that the kernel overwrote before they were read.",
        lambda log: log.lost_records,
    ),
    _per_probe(
        "up", "1 if the vendor's data is fresh, or it has no hardware here.", lambda p: p.can_tell
    ),
    Row(
        "nodetally_probe_state",
        "1 for the state that the probe is in.",
        ("probe", "state"),
        lambda node: (((probe.name, probe.state.value), 1) for probe in node.probes),
    ),
    _per_busy_probe(
        "last_success_timestamp_seconds", "When the vendor last answered.", "last_success_timestamp"
    ),
    _per_busy_probe("poll_duration_seconds", "How long the last poll took.", "poll_seconds"),
    _per_busy_probe("polls_total", "Polls, good and bad.", "polls"),
    _per_busy_probe("worker_starts_total", "Worker processes started.", "worker_starts"),
    _per_busy_probe("workers", "Worker processes that exist.", "workers"),
    _per_busy_probe("discarded_total", "Unreadable or impossible fields and lines.", "discarded"),
)

PROBE_ROWS = tuple(
    row for row in ROWS if row.name.startswith(("nodetally_probe_", "nodetally_simulated"))
)


class _Family(NamedTuple):
    """A Prometheus collector of one family."""

    row: Row
    samples: list[Sample]

    def collect(self) -> Iterator[Metric]:
        kind = CounterMetricFamily if self.row.name.endswith("_total") else GaugeMetricFamily
        family = kind(self.row.name, self.row.help, labels=self.row.labels)
        for labels, value in self.samples:
            texts = ["" if label is None else printable(str(label)) for label in labels]
            family.add_metric(texts, value or 0)
        yield family


class Renderer:
    """Writes metrics in one format. Most families rarely change, so their text is reused."""

    def __init__(self, open_metrics: bool) -> None:
        self._generate = (openmetrics if open_metrics else exposition).generate_latest
        self._ending = b"# EOF\n" if open_metrics else b""
        self._last: dict[str, tuple[list[Sample], bytes]] = {}

    def render(self, node: Node, rows: Sequence[Row]) -> bytes:
        """The families that have samples."""
        texts = []
        for row in rows:
            if samples := [sample for sample in row.samples(node) if sample[1] is not None]:
                known, text = self._last.get(row.name, (None, b""))
                if samples != known:
                    text = self._generate(_Family(row, samples)).removesuffix(self._ending)
                    self._last[row.name] = samples, text
                texts.append(text)
        return b"".join([*texts, self._ending])
