"""Our drain of the node. A record of the reason we wrote distinguishes it from other drains."""

import logging
import re
from collections.abc import Sequence

from nodetally.schedulers.slurm import control
from nodetally.schedulers.slurm.record import RecordKeeper

# Our name comes last, because `sinfo -R` shows only twenty characters.
_SIGNATURE = " (nodetally)"
# Earlier releases put our name first in the reason.
_WORDING = re.compile(rf"nodetally: (?:FAIL|PAUSED).*|.*{re.escape(_SIGNATURE)}")
# Slurm appends its own reason to an existing reason with this separator.
_JOINT = " : "
_LONGEST_REASON = 400
_LEFT_DOWN = "set down by Slurm while nodetally had it drained"
# With one of these reasons and no drain, Slurm may put the node back into service by itself.
_SLURMS_OWN = re.compile(
    "Not responding|Node unexpectedly rebooted|NO NETWORK ADDRESS FOUND|ResumeTimeout reached"
    f"|[Rr]eboot (?:ASAP|requested|issued|complete|timed out)|{_LEFT_DOWN}"
)
# With one of these flags, the node is on its way out of service, or not back yet.
_IN_MAINTENANCE = re.compile("DOWN|REBOOT_.*|POWER.*_DOWN|INVALID_REG")
_log = logging.getLogger("nodetally")


class Drain:
    """The node's state in Slurm, with our record of it. Each method may raise CannotTellError."""

    def __init__(self, name: str, recorder: RecordKeeper) -> None:
        self._name, self._recorder = name, recorder
        self.look()

    def look(self) -> None:
        """Fetch the node's state from the controller."""
        self._flags, self._reason, self._next_state = control.node_state(self._name)
        if self._recorder.is_new:
            # With no record, as after an upgrade, only the wording shows that a drain is ours.
            is_worded = _WORDING.fullmatch(self._reason) and _JOINT not in self._reason
            self._recorder.update(reasons=(self._reason,) if is_worded else ())
            self._recorder.is_new = False
        if not self.is_ours:
            self._forget()

    @property
    def is_drained(self) -> bool:
        """Whether anyone has drained the node."""
        return bool({"DRAIN", "FAIL"} & self._flags)

    @property
    def is_ours(self) -> bool:
        """Whether we have drained the node, and nobody has changed the reason since."""
        return self.is_drained and self._reason in self._recorder.record.reasons

    @property
    def is_in_maintenance(self) -> bool:
        """Whether someone else has drained the node, set it down, or asked for its reboot."""
        is_leaving = any(map(_IN_MAINTENANCE.fullmatch, self._flags))
        return is_leaving or (self.is_drained and not self.is_ours)

    def set(self, why: str, unclean: Sequence[str] = ()) -> None:
        """Drain the node, unless someone else has taken it out of service."""
        words = why.replace(_JOINT, ": ").replace('"', "'")[:_LONGEST_REASON].rstrip()
        reason, record, was_ours = words + _SIGNATURE, self._recorder.record, self.is_ours
        if not was_ours and self._stays_out():
            _log.info("%s stays as it is (%s), though %s", self._name, self._reason, why)
            return
        self._recorder.update(
            reasons=tuple(dict.fromkeys([reason, self._reason] if was_ours else [reason])),
            displaced=record.displaced if was_ours else self._reason,
            unclean=tuple(dict.fromkeys([*record.unclean, *unclean])),
        )
        if unclean:
            self._recorder.show_unclean(why)
        # When a reboot with a next state ends, Slurm drops DRAIN but keeps FAIL. Setting either
        # flag clears the other, so the first check after the reboot turns FAIL into DRAIN.
        state = "FAIL" if "REBOOT_ISSUED" in self._flags else "DRAIN"
        if reason != self._reason or state not in self._flags or not was_ours:
            control.update_node(self._name, State=state, Reason=reason)
            self._flags, self._reason = self._flags - {"DRAIN", "FAIL"} | {state}, reason
            _log.warning("drained %s: %s", self._name, why)

    def lift(self, why: str) -> None:
        """Undo only our drain. Slurm decides whether a node that is down returns to service."""
        if self.is_ours:
            self._flags, self._reason, self._next_state = control.whole_node_state(self._name)
        # `reboot ASAP` relies on a drain that it finds in place.
        if not self.is_ours or ("REBOOT_REQUESTED" in self._flags and self._next_state):
            return
        if "FAIL" in self._flags:
            # UNDRAIN leaves FAIL in place, and RESUME would undo more than we did.
            control.update_node(self._name, State="DRAIN", Reason=self._reason)
        control.update_node(self._name, State="UNDRAIN")
        if "DOWN" in self._flags:
            control.update_node(self._name, Reason=self._recorder.record.displaced or _LEFT_DOWN)
        self._flags -= {"DRAIN", "FAIL"}
        self._forget()
        _log.info("lifted the drain of %s: %s", self._name, why)

    def _forget(self) -> None:
        self._recorder.update(reasons=(), displaced="", unclean=())

    def _stays_out(self) -> bool:
        """Whether the node takes no job before a person acts, or before the check at its boot."""
        if "FAIL" in self._flags:
            return True
        if "REBOOT_ISSUED" in self._flags:
            # Whatever the reason says, Slurm returns the node as soon as it registers.
            return "DOWN" in self._next_state if self._next_state else "DRAIN" in self._flags
        parts = self._reason.split(_JOINT)
        is_slurms = all(_SLURMS_OWN.fullmatch(part) or part == "" for part in parts)
        return "DRAIN" in self._flags or ("DOWN" in self._flags and not is_slurms)
