"""What a vendor's self-test can say. For the built-in vendors; not public."""

from collections.abc import Callable
from typing import Literal, NamedTuple


class SelfTestResult(NamedTuple):
    """Only `faulty` is the device's own fault. `unknown` says nothing about the device.

    `aborted` is a crash or a failed launch after the runtime had started. The device may have
    caused that, and so may the runtime.
    """

    outcome: Literal["passed", "faulty", "aborted", "unknown"]
    message: str


# Called before each call into the runtime, with the call's name and whether a hang in it would be
# the device's own fault.
Step = Callable[[str, bool], None]
# Takes the device's UUID, and its PCI address unless it is a partition.
SelfTest = Callable[[str, str | None, Step], SelfTestResult]
