"""The rules for what can be wrong with the node itself."""

from collections.abc import Mapping

from nodetally.rules.rule import WHEN_CURED, Effect, Rule, until_gone

# A port is flapping once it has come back so many times within so many seconds.
FLAPS, FLAP_WINDOW_SECONDS = 3, 600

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
