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
    # It has not been announced for `EVENT_HOLD_INTERVALS`.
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
# No reboot repairs a card that is worn out.
WHEN_REPAIRED = Ending("when the device says so, but not at a reboot", By.LOOK | By.CLEAR)

# In a remedy, these are filled in for the card: its id, and its vendor's command to reset it.
ID, RESET_STEP = "ID", "reset the card"
_IN_A_PAUSE = f"Once its jobs have ended, run `nodetally pause`, {RESET_STEP}, `nodetally resume`"
RESET = f"{_IN_A_PAUSE}."
RESET_AND_CLEAR = f"{_IN_A_PAUSE} and `nodetally clear ID`. Reboot the node if the reset fails."
RESET_AND_TEST = f"{_IN_A_PAUSE} and `nodetally self-test ID`."

# An event that degrades a device does so for this many intervals.
EVENT_HOLD_INTERVALS = 10
WHEN_OVER = Ending(f"after {EVENT_HOLD_INTERVALS} intervals", By.TIME | By.CURE | _IN_THIS_BOOT)
