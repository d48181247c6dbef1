"""The rules for a sound device that is not counted, not offered, or merely worth a note."""

from collections.abc import Mapping

from nodetally.rules.rule import WHEN_READ, Effect, Ending, Rule, until_gone

OFFERS: Mapping[str, Rule] = {
    "excluded": Rule(
        Effect.UNCOUNTED,
        "The settings exclude the device",
        "Take it out of `exclude`.",
        Ending("with the setting"),
    ),
    "passed_through": Rule(
        Effect.UNCOUNTED,
        "The card is set aside for a virtual machine",
        "To use it here, bind the vendor's driver.",
        Ending("when it is rebound"),
    ),
    "vgpu_host": Rule(
        Effect.UNCOUNTED,
        "The card serves virtual GPUs to guests, and runs no CUDA on this host",
        "Run nodetally in the guests.",
        until_gone("with another driver"),
    ),
    "not_given": Rule(
        Effect.UNCOUNTED,
        "The card was not given to this container",
        "Give it to the container, or set `container = false` if this is none.",
        Ending("when it is listed"),
    ),
    "never_listed": Rule(
        Effect.UNCOUNTED,
        "The vendor's library has never listed this display card or virtual function",
        "To compute on it, bind a driver that supports it.",
        Ending("when it is listed"),
    ),
    "partitioned": Rule(
        Effect.UNCOUNTED,
        "The card is split, and its partitions count instead",
        "Use a partition.",
        Ending("when it is whole"),
    ),
    "unknown_accelerator": Rule(
        Effect.UNCOUNTED,
        "This is an accelerator of a kind that nodetally does not know",
        "To offer it, add it under `[resources]`.",
        Ending("never"),
    ),
    "no_partitions": Rule(
        Effect.WITHHELD,
        "The card is set to be split, but no partition can be seen",
        "Run `nodetally pause`, create partitions or turn the mode off, then `nodetally resume`.",
        Ending(WHEN_READ.words),
    ),
    "cordoned": Rule(
        Effect.WITHHELD,
        "Cordoned",
        "Run `nodetally uncordon ID`.",
        Ending("with `nodetally uncordon`, or at its expiry"),
    ),
    "node_unhealthy": Rule(
        Effect.WITHHELD,
        "The node itself is unhealthy",
        "See the node's own reasons, in `nodetally show`.",
        Ending("when the node is repaired"),
    ),
    "masked": Rule(
        Effect.WITHHELD,
        "A visibility variable hides the device",
        "Unset the variable, or add the device to it.",
        Ending("with the variable"),
    ),
    "exclusive_process": Rule(
        Effect.NOTE,
        "Its compute mode admits one process at a time, so it cannot be shared",
        'To share it, run `nvidia-smi -c DEFAULT -i ID`; under MPS, set this code to `"ignore"`.',
        WHEN_READ,
        True,
    ),
    "exclusive_in_use": Rule(
        Effect.NOTE,
        "Its compute mode admits one process at a time, and one is running",
        'Wait for that process; under MPS, set this code to `"ignore"`.',
        Ending("when the process ends"),
        True,
    ),
    "permission_limited": Rule(
        Effect.NOTE,
        "Some queries need more privileges",
        "Grant them if the missing fields matter.",
        Ending("once granted"),
    ),
    "processes_hidden": Rule(
        Effect.NOTE,
        "The owners of its processes cannot be read from /proc",
        "Set `ProtectProc=default` in the unit; in a container, use the host's /proc.",
        Ending("once they can"),
    ),
    "bus_only": Rule(
        Effect.NOTE,
        "It is known from the bus alone: its driver is bound, and nothing more can be read",
        "Use the vendor's own tool for its health.",
        Ending("never"),
    ),
    "asleep": Rule(
        Effect.NOTE,
        "The device is powered down, and is not woken",
        "None.",
        Ending("when it wakes"),
    ),
}
