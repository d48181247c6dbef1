"""The rules for a device that cannot be asked."""

from collections.abc import Mapping

from nodetally.rules.rule import RESUME, WHEN_IT_ANSWERS, Effect, Ending, Rule
from nodetally_probes.api import ProbeState

_RETRIED = Ending("by itself, once repaired")

UNASKED: Mapping[str, Rule] = {
    "starting": Rule(
        Effect.UNKNOWN, "The device has not been read yet", "Wait.", Ending("once read")
    ),
    "paused": Rule(
        Effect.UNKNOWN,
        "Polling is paused",
        RESUME,
        Ending("when the pause ends"),
    ),
    "let_go": Rule(
        Effect.UNKNOWN,
        "The daemon has let go of the driver",
        "Wait.",
        Ending("when the reset is over"),
    ),
    "stale": Rule(
        Effect.UNKNOWN,
        "The last answer is older than `max_age`",
        "Look for a hung driver or an overloaded host.",
        Ending(WHEN_IT_ANSWERS.words),
    ),
    "no_library": Rule(
        Effect.UNKNOWN,
        "The vendor's library is not installed",
        "Install the vendor's driver; in a container, have the runtime mount its libraries.",
        _RETRIED,
    ),
    "driver_not_loaded": Rule(
        Effect.UNKNOWN,
        "The kernel driver is not loaded",
        "Load the kernel module; if that fails, see the kernel log.",
        _RETRIED,
    ),
    "version_mismatch": Rule(
        Effect.UNKNOWN,
        "The library and the kernel driver differ in version, as after an upgrade",
        "Reboot; or run `nodetally pause`, reload the kernel module, then `nodetally resume`.",
        _RETRIED,
    ),
    "access_denied": Rule(
        Effect.UNKNOWN,
        "Access to the device files is denied",
        "Check their permissions and the device cgroup. Recreate a container that lost access.",
        _RETRIED,
    ),
    "library_timed_out": Rule(
        Effect.UNKNOWN,
        "The vendor's library does not answer",
        "See the kernel log; reboot if it lasts.",
        _RETRIED,
    ),
    "library_crashed": Rule(
        Effect.UNKNOWN,
        "The vendor's library crashes",
        "See the kernel log; reinstall the driver if it lasts.",
        _RETRIED,
    ),
    "library_failed": Rule(
        Effect.UNKNOWN,
        "The vendor's library reports an error",
        "See the kernel log, and try the vendor's own tool.",
        _RETRIED,
    ),
    "no_worker": Rule(
        Effect.UNKNOWN,
        "The daemon cannot keep a worker process running, which is no fault of the device",
        "Look for what kills or stops its processes, and at its limits on memory, tasks and files.",
        _RETRIED,
    ),
    "not_recorded": Rule(
        Effect.UNKNOWN,
        "The recording holds no answer from the driver",
        "Replay the host's `nvidia-smi -q` with this log as --dmesg, or a capture of it.",
        Ending("never; only `nodetally replay` gives it"),
    ),
    "stuck": Rule(
        Effect.UNKNOWN,
        "Workers are stuck in the driver and cannot be killed, so no more are started",
        "Reboot the node.",
        Ending("when they end"),
    ),
}

# The reason that a device carries while its probe is in a state.
STATE_CODES: Mapping[ProbeState, str] = {
    **{state: state.value for state in ProbeState if state.value in UNASKED},
    ProbeState.TIMED_OUT: "library_timed_out",
    ProbeState.SILENT: "library_timed_out",
    ProbeState.CRASHED: "library_crashed",
    ProbeState.FAILED: "library_failed",
}
