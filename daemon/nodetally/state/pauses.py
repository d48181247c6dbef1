"""Timing a pause on the clock that counts from the boot, which no one can set."""

from nodetally.facts.marks import Mark
from nodetally.system.clock import Clock
from nodetally_probes.linux.sysfs import read_text


def begin(token: str, seconds: float, clock: Clock) -> Mark:
    """A pause from now. It holds the wall time too, which is all that earlier releases read."""
    until, until_uptime = clock.wall().timestamp() + seconds, clock.uptime() + seconds
    return Mark("pause", token, until=until, boot_id=_boot_id(), until_uptime=until_uptime)


def end_of(mark: Mark, clock: Clock) -> float:
    """The uptime at which a pause ends. Ask once, as the answer may rest on the wall clock."""
    boot_id = _boot_id()
    if mark.until_uptime is None or None in (mark.boot_id, boot_id):
        return clock.uptime() + (mark.until or 0) - clock.wall().timestamp()
    return mark.until_uptime if mark.boot_id == boot_id else 0


def _boot_id() -> str | None:
    # The clock is that of the kernel that runs us, so `host_root` does not apply.
    return read_text("/proc/sys/kernel/random/boot_id")
