"""The rules for what can be wrong with the node itself."""

from collections.abc import Mapping

from nodetally.rules.rule import WHEN_CURED, Effect, Rule, until_gone

# A port is flapping once it has come back so many times within so many seconds.
FLAPS, FLAP_WINDOW_SECONDS = 3, 600
# By how much each of a port's error counters may rise, and within how many seconds. The figures
# are those of NVIDIA's NVSentinel, which sets no time for the two that must not rise at all.
PORT_ERRORS = {
    "symbol_error": (120, 3600),
    "link_error_recovery": (5, 60),
    "excessive_buffer_overrun_errors": (0, 600),
    "local_link_integrity_errors": (0, 600),
}

_CABLE = "Check its cable, its transceiver and the switch."
_ON_PURPOSE = "If that is on purpose, run `nodetally clear ID`."
_SEE_CHECK = "Repair what the check names."
_WHEN_IT_PASSES = until_gone("when the check says otherwise")

OF_NODE: Mapping[str, Rule] = {
    "nvswitch_fatal": Rule(
        Effect.DEGRADED,
        "An NVSwitch has had a fatal error",
        "Look for a GPU that has failed, and see the log of Fabric Manager. Then reboot the node.",
        WHEN_CURED,
        True,
    ),
    "fabric_manager_down": Rule(
        Effect.DEGRADED,
        "Fabric Manager was running, and has ended",
        "See its log, and start nvidia-fabricmanager.",
        until_gone("when it runs again"),
        True,
    ),
    "off_baseline": Rule(
        Effect.DEGRADED,
        "The node differs from `[baseline]`",
        "Mend what differs. If it is meant to differ, change or delete that line of `[baseline]`.",
        until_gone("when it no longer differs"),
        True,
    ),
    "adapter_failed": Rule(
        Effect.DEGRADED,
        "A network adapter's firmware has failed",
        "Reboot the node; if it recurs, update the adapter's firmware or replace it.",
        WHEN_CURED,
        True,
    ),
    "adapter_pcie": Rule(
        Effect.DEGRADED,
        "A network adapter's PCIe link is narrower or slower than it and its slot allow",
        "Reseat the adapter and its riser.",
        until_gone("when the link is whole"),
        True,
    ),
    "port_errors": Rule(
        Effect.DEGRADED,
        "A network port's error counters are rising",
        _CABLE,
        until_gone("when they have risen no faster than they may"),
        True,
    ),
    "port_down": Rule(
        Effect.DEGRADED,
        "A network port that was active is down",
        f"{_CABLE} {_ON_PURPOSE}",
        until_gone("when it is active, at a reboot, or with `nodetally clear ID`"),
        True,
    ),
    "port_slow": Rule(
        Effect.DEGRADED,
        "A network port is slower than it was",
        f"{_CABLE} {_ON_PURPOSE}",
        until_gone("when it is as fast again, at a reboot, or with `nodetally clear ID`"),
        True,
    ),
    "port_flapping": Rule(
        Effect.DEGRADED,
        "A network port keeps going down and coming back",
        _CABLE,
        until_gone(f"with fewer than {FLAPS} flaps in {FLAP_WINDOW_SECONDS // 60} minutes"),
        True,
    ),
    "ports_expected": Rule(
        Effect.DEGRADED,
        "Fewer network ports are active than `[expect]` says",
        "Check the cables and the subnet manager, or correct `[expect]`.",
        until_gone("when the count is met"),
        True,
    ),
    "left_unclean": Rule(
        Effect.NOTE,
        "Slurm has the node drained, because a GPU is not clean",
        "End the process that is on it. The next health check then lifts the drain.",
        until_gone("when that drain is lifted"),
    ),
    "drained": Rule(
        Effect.NOTE,
        "The hooks have drained the node in Slurm",
        "See `sinfo -R`. The health check lifts the drain once its cause is gone.",
        until_gone("when that drain is lifted"),
    ),
    "check_critical": Rule(
        Effect.UNHEALTHY,
        "A site check has failed twice in a row",
        _SEE_CHECK,
        _WHEN_IT_PASSES,
        True,
    ),
    "check_warning": Rule(
        Effect.DEGRADED, "A site check warns, or has failed once", _SEE_CHECK, _WHEN_IT_PASSES, True
    ),
    "check_unknown": Rule(
        Effect.NOTE,
        "A site check could not tell",
        "Try it with `nodetally run-checks`, in the service's sandbox.",
        until_gone("when it answers"),
        True,
    ),
}
