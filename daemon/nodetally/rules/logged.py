"""The rules for the faults of a device that only the kernel log tells of."""

from collections.abc import Mapping

from nodetally.rules.rule import (
    REBOOT,
    REBOOT_AND_INSPECT,
    REPLACE,
    WHEN_CURED,
    WHEN_OVER,
    WHEN_STARTED,
    Effect,
    Ending,
    Rule,
)


def _fatal(meaning: str, remedy: str = REBOOT_AND_INSPECT) -> Rule:
    return Rule(Effect.UNHEALTHY, meaning, remedy, WHEN_CURED, True)


LOGGED: Mapping[str, Rule] = {
    "fell_off_bus": _fatal("The device has fallen off the bus"),
    "probe_failed": _fatal("The device was dead when the driver was bound to it"),
    "init_failed": Rule(
        Effect.UNHEALTHY,
        "The driver could not initialise the device",
        REBOOT_AND_INSPECT,
        WHEN_STARTED,
        True,
    ),
    "reset_failed": _fatal("The driver could not reset the device"),
    "fatal_error": _fatal(
        "The hardware has raised a fatal error",
        "Wait for the driver's reset; else reboot the node.",
    ),
    "wedged": _fatal(
        "The driver has given the device up", "Unbind and bind the driver, or reboot the node."
    ),
    "pcie_fatal": _fatal(
        "The device, or a bridge above it, has had a fatal PCIe error",
        f"{REBOOT} If it recurs, reseat the card and its riser.",
    ),
    "bad_page_limit": _fatal("It has more bad memory pages than the driver allows", f"{REPLACE}."),
    "bad_pages_tolerated": Rule(
        Effect.DEGRADED,
        "It is over the limit of bad memory pages, and the driver carries on",
        "Plan to replace the card.",
        WHEN_CURED,
        True,
    ),
    "bad_pages_near_limit": Rule(
        Effect.IGNORE,
        "It is near the limit of bad memory pages",
        "None.",
        Ending("only counted"),
        True,
    ),
    "driver_error": Rule(
        Effect.NOTE,
        "The driver has logged an error",
        "If it recurs, ask the vendor; `[policy]` can make it withdraw the device.",
        WHEN_OVER,
        True,
    ),
}
