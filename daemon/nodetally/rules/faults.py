"""The rules for what can be wrong with a device."""

from collections.abc import Mapping

from nodetally.rules.rule import (
    REBOOT,
    REPLACE,
    RESET,
    RESET_OR_REBOOT,
    SEND_IN,
    WHEN_IT_ANSWERS,
    WHEN_NOT_ASKED,
    WHEN_READ,
    WHEN_REPAIRED,
    WHEN_RESET,
    Effect,
    Ending,
    Rule,
    until_gone,
)

# Memory is left over if no process holds it, and it is above both of the first two for so long.
LEFTOVER_BYTES, LEFTOVER_SHARE, LEFTOVER_SECONDS = 2**30, 0.05, 60
# A card is a repeat offender once it was withdrawn so many times within so many days.
REPEATS, REPEAT_DAYS = 3, 30
# A card is busy from this load on. An idle one lowers its clock and its PCIe generation.
BUSY_RATIO = 0.75


def is_link_resting(readings: Mapping[str, float | None]) -> bool:
    """Whether an idle card has slowed its PCIe link. It may then have narrowed it too."""
    now, best = readings.get("pcie_link_generation"), readings.get("pcie_link_generation_max")
    return (
        bool(now and best and now < best) and (readings.get("utilization_ratio") or 0) < BUSY_RATIO
    )


FAULTS: Mapping[str, Rule] = {
    "missing": Rule(
        Effect.MISSING,
        "The card has disappeared",
        "Check its seating and power. If it was removed on purpose, run `nodetally clear ID`.",
        Ending("when it is back, or with `nodetally clear`"),
    ),
    "not_listed": Rule(
        Effect.MISSING,
        "The card is on the bus, but the vendor's library does not list it",
        "Look for its address in the kernel log; bind the vendor's driver, or reboot.",
        until_gone("when it is listed"),
    ),
    "expected": Rule(
        Effect.MISSING,
        "The node has fewer cards than `[expect]` says",
        "Check the cards' seating and power, or correct `[expect]`.",
        Ending("when the count is met"),
    ),
    "lost": Rule(
        Effect.UNHEALTHY,
        "The driver has lost the device",
        f"{RESET_OR_REBOOT} If it recurs, check seating and power.",
        WHEN_IT_ANSWERS,
    ),
    "timed_out": Rule(Effect.UNHEALTHY, "The device does not answer", RESET, WHEN_IT_ANSWERS),
    "crashed": Rule(
        Effect.UNHEALTHY, "Reading the device crashes the library", RESET, WHEN_IT_ANSWERS
    ),
    "read_failed": Rule(Effect.UNHEALTHY, "The device cannot be read", RESET, WHEN_IT_ANSWERS),
    "driver_not_bound": Rule(
        Effect.UNHEALTHY,
        "The vendor's driver is not bound to the device",
        "Load the driver and bind it to the device.",
        until_gone("when it is bound"),
    ),
    "recovering": Rule(
        Effect.UNHEALTHY,
        "The device is back after a fault, and on probation",
        "Wait.",
        Ending("after `recovery_polls` good polls"),
    ),
    "unavailable": Rule(
        Effect.UNHEALTHY, "The driver reports the device as unavailable", RESET, WHEN_READ, True
    ),
    "reset_required": Rule(
        Effect.UNHEALTHY, "The device needs a reset", RESET, WHEN_NOT_ASKED, True
    ),
    "reboot_required": Rule(Effect.UNHEALTHY, "The device needs a reboot", REBOOT, WHEN_READ, True),
    "remap_failed": Rule(
        Effect.UNHEALTHY,
        "A bad memory row could not be remapped",
        f"{REPLACE}.",
        WHEN_REPAIRED,
        True,
    ),
    "sram_worn": Rule(
        Effect.UNHEALTHY,
        "Its on-chip memory has passed the vendor's limit of uncorrected errors",
        f"{REPLACE}.",
        WHEN_REPAIRED,
        True,
    ),
    "memory_unrepairable": Rule(
        Effect.DEGRADED,
        "It has faulty memory that cannot be repaired",
        f"{REPLACE} if it has had a memory error; it is then withdrawn. "
        "If it has had none, ask the vendor, as the driver may be wrong.",
        WHEN_REPAIRED,
        True,
    ),
    "compute_prohibited": Rule(
        Effect.UNHEALTHY,
        "Its compute mode is prohibited, so CUDA cannot start",
        "Run `nvidia-smi -c DEFAULT -i ID`; if the card is meant to stay out, add it to `exclude`.",
        WHEN_READ,
        True,
    ),
    "confidential_not_ready": Rule(
        Effect.UNHEALTHY,
        "Confidential computing is on and the GPUs are not set ready, so CUDA cannot start",
        "Attest the GPUs, or run `nvidia-smi conf-compute -srs 1`.",
        WHEN_READ,
        True,
    ),
    "fabric_not_ready": Rule(
        Effect.UNHEALTHY,
        "The NVSwitch fabric is not ready, so CUDA cannot start",
        "Start nvidia-fabricmanager (Fabric Manager), of the same version as the driver.",
        WHEN_READ,
        True,
    ),
    "ecc_double_bit": Rule(
        Effect.UNHEALTHY,
        "The device announced a double-bit memory error",
        RESET_OR_REBOOT,
        WHEN_RESET,
        True,
    ),
    "self_test_failed": Rule(
        Effect.UNHEALTHY,
        "The device has failed its self-test",
        RESET,
        Ending("when it passes, at a reboot, or with `nodetally clear`"),
        True,
    ),
    "repair_failed": Rule(
        Effect.UNHEALTHY,
        "A repair has not shown that the card works",
        f"{RESET} If that fails too, reboot the node or have the card replaced.",
        Ending("with a good repair or `nodetally clear`; at a reboot, unless a test has failed"),
    ),
    "crippled": Rule(
        Effect.UNHEALTHY,
        "The hardware holds its clock at half the maximum or less",
        "Check the power supplies, the cables and the cooling, also those of the rack.",
        until_gone("when that has been over for `slow_after`"),
        True,
    ),
    "slow": Rule(
        Effect.DEGRADED,
        "Under load, its clock is well below that of its peers, or far below its maximum",
        "Undo the cause that is named. If there is none, check the card's power cables.",
        until_gone("when it has worked at full speed for `slow_after`"),
        True,
    ),
    "ecc_single_bit": Rule(
        Effect.IGNORE, "The device corrected a memory error", "None.", Ending("only counted"), True
    ),
    "repeat_faults": Rule(
        Effect.DEGRADED,
        "The card keeps failing",
        f"{SEND_IN} If the cause lay elsewhere, clear it with --forget to count anew.",
        Ending(f"with fewer than {REPEATS} faults in {REPEAT_DAYS} days, or with `clear --forget`"),
        True,
    ),
    "recovery_advised": Rule(
        Effect.DEGRADED,
        "The driver advises a recovery step",
        "Let multi-GPU jobs end, then take the step.",
        WHEN_NOT_ASKED,
        True,
    ),
    "remap_pending": Rule(
        Effect.DEGRADED, "A memory row is remapped at the next reset", RESET, WHEN_READ, True
    ),
    "repair_pending": Rule(
        Effect.DEGRADED,
        "A memory channel or a compute unit is swapped for a spare at the next reset",
        RESET,
        WHEN_READ,
        True,
    ),
    "unlicensed": Rule(
        Effect.DEGRADED,
        "The virtual GPU has no licence, so its driver slows it down",
        "See the log of nvidia-gridd, and check its token and the licence server.",
        WHEN_READ,
        True,
    ),
    "ecc_uncorrected": Rule(
        Effect.DEGRADED, "The device has counted uncorrected memory errors", RESET, WHEN_READ, True
    ),
    "ras_uncorrected": Rule(
        Effect.DEGRADED,
        "The device has counted uncorrected errors outside its memory",
        RESET,
        WHEN_READ,
        True,
    ),
    "retirement_failed": Rule(
        Effect.DEGRADED,
        "A bad memory page could not be retired",
        f"{RESET} If it stays, replace the card.",
        WHEN_READ,
        True,
    ),
    "thermal_slowdown": Rule(
        Effect.DEGRADED, "Heat is slowing the device", "Check fans and airflow.", WHEN_READ, True
    ),
    "power_brake": Rule(
        Effect.DEGRADED,
        "The power brake is slowing the device",
        "Check the power supplies and cables.",
        WHEN_READ,
        True,
    ),
    "hardware_slowdown": Rule(
        Effect.DEGRADED,
        "The hardware has cut the clocks to half or less",
        "Check the power supplies, the cables and the cooling.",
        WHEN_READ,
        True,
    ),
    "pcie_slow": Rule(
        Effect.DEGRADED,
        "Under load, the PCIe link runs at a lower generation than card and slot allow",
        "Reseat the card and its riser, and check the slot's generation in the firmware.",
        until_gone("when the link runs at full speed"),
        True,
    ),
    "pcie_narrow": Rule(
        Effect.DEGRADED,
        "The PCIe link is narrower than card and slot allow",
        "Reseat the card and its riser.",
        WHEN_READ,
        True,
    ),
    "link_down": Rule(
        Effect.DEGRADED,
        "A link to other devices is down",
        f"Check the bridge or switch. {RESET}",
        WHEN_READ,
        True,
    ),
    "fabric_degraded": Rule(
        Effect.DEGRADED,
        "The NVSwitch fabric reports trouble",
        "See the log of Fabric Manager, and check the switches.",
        WHEN_READ,
        True,
    ),
    "leftover_memory": Rule(
        Effect.DEGRADED,
        "Memory is in use, and no process holds it",
        f"Look for a process that cannot end, with `fuser` on the device's files. {RESET}",
        until_gone("when the memory is free, or a process is on the device"),
        True,
    ),
    "no_device_file": Rule(
        Effect.DEGRADED,
        "Its driver is bound, but its device file is not there",
        "See the kernel log, and the driver's udev rules.",
        until_gone("when it is there"),
        True,
    ),
}
