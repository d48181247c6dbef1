"""The shape of a row of the rule table."""

from enum import Flag, IntEnum, auto
from typing import NamedTuple


class Effect(IntEnum):
    """What a reason does to a device or to the node, mildest first."""

    IGNORE = 0
    NOTE = 1
    DEGRADED = 2
    WITHHELD = 3
    UNCOUNTED = 4
    UNKNOWN = 5
    UNHEALTHY = 6
    MISSING = 7


class By(Flag):
    """What can end a fault."""

    # Whoever found it has looked again, and it is gone.
    LOOK = auto()
    # A line of the kernel log names it as cured.
    CURE = auto()
    # The card has been read well since it was announced.
    READ = auto()
    # The driver has asked for a reset or a reboot, and no longer does.
    RECOVERY = auto()
    # Links that were seen down are up again, and the driver asks for no recovery.
    LINKS = auto()
    # The event has not been announced for `EVENT_HOLD_INTERVALS`.
    TIME = auto()
    REBOOT = auto()
    CLEAR = auto()


class Ending(NamedTuple):
    """What ends a reason, for the manual and for the merge.

    With nothing in `by`, the reason is no fault that could stand: each merge works it out anew.
    """

    words: str
    by: By = By(0)


class Rule(NamedTuple):
    """What a reason code costs and means. `adjustable` lets `[policy]` set its effect."""

    effect: Effect
    meaning: str
    remedy: str
    ends: Ending
    adjustable: bool = False


_IN_THIS_BOOT = By.REBOOT | By.CLEAR


def until_gone(words: str) -> Ending:
    """The ending of a fault that can be looked for."""
    return Ending(words, By.LOOK | By.CURE | _IN_THIS_BOOT)


WHEN_READ = until_gone("when the device says so")
WHEN_IT_ANSWERS = until_gone("when it answers again")
WHEN_CURED = Ending(
    "when the kernel log shows a cure, at a reboot, or with `nodetally clear`",
    By.CURE | _IN_THIS_BOOT,
)
WHEN_STARTED = Ending(f"with a good read, {WHEN_CURED.words}", By.READ | WHEN_CURED.by)
WHEN_RESET = Ending(
    f"when the driver no longer asks for a reset, {WHEN_CURED.words}", By.RECOVERY | WHEN_CURED.by
)
WHEN_LINKED = Ending(f"when its links are up again, {WHEN_RESET.words}", By.LINKS | WHEN_RESET.by)
# The driver's own request, whether the probe has read it or the kernel log has told of it.
WHEN_NOT_ASKED = Ending(WHEN_READ.words, By.RECOVERY | WHEN_READ.by)
# No reboot repairs a card that is worn out.
WHEN_REPAIRED = Ending("when the device says so, but not at a reboot", By.LOOK | By.CLEAR)

# In a remedy, this is filled in with the id of the card or the port.
ID = "ID"
RESET = "Run `nodetally repair ID`, which waits for the card's jobs, resets it and tests it."
RESET_OR_REBOOT = f"{RESET} Reboot the node if the reset fails."
REBOOT = "Drain and reboot the node. `nodetally repair ID` does both, given a reboot command."
REBOOT_AND_INSPECT = f"{REBOOT} If it recurs, check the card's seating, power and cooling."
REPLACE = "Replace the card"
RESUME = "Run `nodetally resume`."
SEND_IN = "Have it repaired or replaced; `nodetally show ID` prints what the vendor will ask for."

# What `nodetally repair` does for a remedy that has one of these sentences. It goes by the words,
# so that it can never do other than an operator is told.
CURES = {REPLACE: "replace", SEND_IN: "replace", REBOOT: "reboot", RESET: "reset"}
# The command to paste for a remedy that has one of these sentences. No other command is ever among
# them, since it depends on something that only the operator knows.
TO_PASTE = {RESET: "nodetally repair ID", RESUME: "nodetally resume", SEND_IN: "nodetally show ID"}

# An event that degrades a device does so for this many intervals.
EVENT_HOLD_INTERVALS = 10
WHEN_OVER = Ending(f"after {EVENT_HOLD_INTERVALS} intervals", By.TIME | By.CURE | _IN_THIS_BOOT)
