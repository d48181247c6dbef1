"""What the kernel log, the network ports and the site checks report."""

from dataclasses import dataclass, field

from nodetally_probes.api.report import OpenEnum


class LogState(OpenEnum):
    """`starting` lasts until the lines that were there already have been read."""

    OK = "ok"
    STARTING = "starting"
    UNREADABLE = "unreadable"
    OFF = "off"


@dataclass(frozen=True)
class KernelLogStatus:
    """How following the kernel log is going. None of this is a fault of the node."""

    state: LogState = LogState.OFF
    # Why the log cannot be read.
    note: str = ""
    # Records that the kernel overwrote before they could be read.
    lost_records: int = 0


@dataclass(frozen=True)
class SourceStatus:
    """How polling a source, such as the host, is going. None of this is a fault of the node."""

    # Why the source's last read has failed or still blocks; empty while the source is up.
    problem: str = ""
    # While the source is down, the time of its last answer, in RFC 3339; None if it gave none.
    last_answer: str | None = None


@dataclass(frozen=True)
class Port:
    """An InfiniBand or RoCE port. The ports of virtual functions are not listed."""

    # The kernel's name for the adapter, and the port's number: `mlx5_0/1`.
    id: str
    pci_address: str | None = None
    # `InfiniBand`, or `Ethernet` for RoCE.
    link_layer: str | None = None
    # The kernel's words in lower case: `active` or `down`, say, and `linkup` or `polling`.
    state: str | None = None
    physical_state: str | None = None
    # None unless the port is active.
    rate_bits_per_second: int | None = None
    # How often the port has gone down and come back since the daemon started.
    flaps: int = 0
    # The adapter's own totals, by the kernel's names for them.
    errors: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def is_active(self) -> bool:
        """Whether the port can carry traffic. `active_defer` is a recovery of milliseconds."""
        return self.state in ("active", "active_defer")


class CheckState(OpenEnum):
    """The four states of a Nagios plugin, and `pending` for a check that has not run yet."""

    OK = "ok"
    WARNING = "warning"
    CRITICAL = "critical"
    UNKNOWN = "unknown"
    PENDING = "pending"


@dataclass(frozen=True)
class CheckResult:
    """The last run of a site check."""

    name: str
    state: CheckState = CheckState.PENDING
    message: str = ""
    # How many runs in a row have ended in this state.
    streak: int = 0
