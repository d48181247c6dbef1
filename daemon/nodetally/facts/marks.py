"""Operators' orders. Each is stored as a file of its own: add only optional fields."""

from dataclasses import dataclass, field
from typing import Literal

from nodetally.facts.repairs import Repairs


@dataclass(frozen=True)
class Mark:
    """`<action>-<target>.json`: an operator's order, or a self-test that a device has failed."""

    action: Literal["cordon", "pause", "clear", "selftest"]
    # Tells this order from an earlier one for the same target.
    token: str
    # A device's id, or for a `clear` a port's; None for the whole node.
    device: str | None = None
    uuid: str | None = None
    reason: str = ""
    # When a pause or a cordon ends, in seconds since the epoch.
    until: float | None = None
    # The boot in which it was made, and the end of a pause in seconds since then.
    boot_id: str | None = None
    until_uptime: float | None = None
    # The UUID of the card that has failed a self-test, or whose partition has.
    card: str | None = None
    # Each owner's cordon stands by itself.
    owner: str | None = None
    # The user who gave the order.
    by: str | None = None
    # For a `clear`: forget the card's episodes too.
    forgets: bool = False
    # For a repair's cordon or pause: it ends with that repair's process, or else with the boot.
    ends_with: Literal["repair", "boot"] | None = None
    # For a repair's `clear`: end only what was announced before this time on the monotonic clock.
    before: float | None = None
    # For a repair's `selftest`: a test has failed, and no reboot is evidence against that.
    outlasts_boot: bool = False

    @property
    def is_for_port(self) -> bool:
        """A port's id has a slash, as in `mlx5_1/1`. To an earlier release it names no device."""
        return self.action == "clear" and self.uuid is None and "/" in (self.device or "")


@dataclass(frozen=True)
class Receipt:
    """`lifted-<the mark's name>`: who has taken a mark away, until the daemon has recorded that."""

    token: str
    by: str


@dataclass(frozen=True)
class Marks:
    """The marks in a folder, and what was wrong with the others."""

    found: tuple[Mark, ...] = ()
    problems: tuple[str, ...] = ()
    # File names by token.
    files: dict[str, str] = field(default_factory=dict)
    # When each file was written, by its name.
    times: dict[str, str] = field(default_factory=dict)
    # By the name of the file.
    receipts: dict[str, Receipt] = field(default_factory=dict)
    # The tokens of the pauses whose time is up. Only the daemon, which times them, fills this in.
    ended_pauses: frozenset[str] = frozenset()
    repairs: Repairs = field(default_factory=Repairs)

    def time_of(self, mark: Mark) -> str | None:
        """When a mark was made."""
        return self.times.get(self.files.get(mark.token, ""))

    def of(self, action: str) -> list[Mark]:
        """The marks of one kind."""
        return [mark for mark in self.found if mark.action == action]


def has_expired(mark: Mark, now: float) -> bool:
    """Whether a cordon's time is up. It outlasts a reboot, so it goes by the wall clock."""
    return mark.action == "cordon" and mark.until is not None and mark.until <= now
