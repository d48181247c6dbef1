"""`nodetally kubernetes`: read the Node object, write what differs, and wait."""

import json
import logging
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime

from nodetally.api import CannotTellError, Node, Verdict
from nodetally.api.node import LABEL_PREFIX
from nodetally.outputs import kubernetes
from nodetally.outputs.unenforced import as_enforced
from nodetally.schedulers.feed import Feed
from nodetally.schedulers.intentions import Intentions
from nodetally.schedulers.kubernetes import patches
from nodetally.schedulers.kubernetes.cluster import Cluster, ClusterError, ConflictError
from nodetally.schedulers.kubernetes.dra.publisher import Publisher
from nodetally.schedulers.kubernetes.goal import Goal, Goals
from nodetally.schedulers.kubernetes.patches import Json

# Others change the node too: a kubelet that registers anew resets the extended resources.
_RESYNC_SECONDS = 10
_FIRST_RETRY_SECONDS = 0.25
_MOST_UNSENT_EVENTS = 32
_GPU_MILLI = f"{LABEL_PREFIX}gpu-milli"
_log = logging.getLogger("nodetally")


class Adapter:
    """What it wrote stays when it ends, so that its restart changes nothing."""

    def __init__(self, feed: Feed, cluster: Cluster, taints: bool, dra: Publisher | None) -> None:
        self._feed, self._cluster, self._taints, self._dra = feed, cluster, taints, dra
        self._goals, self._intentions = Goals(), Intentions()
        self._unsent: deque[Json] = deque(maxlen=_MOST_UNSENT_EVENTS)

    def run(self) -> None:
        """Until a signal. Raises RefusedError."""
        retry_seconds, trouble = _FIRST_RETRY_SECONDS, ""
        while not self._feed.is_stopping:
            try:
                self._write(self._feed.node())
            except ClusterError as error:
                if str(error) != trouble and not isinstance(error, ConflictError):
                    _log.warning("the API server: %s; trying again", trouble := str(error))
                self._feed.wait(retry_seconds)
                retry_seconds = min(2 * retry_seconds, _RESYNC_SECONDS)
            else:
                retry_seconds, trouble = _FIRST_RETRY_SECONDS, ""
                self._feed.wait(_RESYNC_SECONDS)

    def run_once(self) -> None:
        """One pass. Raises CannotTellError or RefusedError."""
        if (node := self._feed.node()) is None:
            raise CannotTellError(self._feed.trouble)
        try:
            self._write(node)
        except ClusterError as error:
            raise CannotTellError(f"the API server: {error}") from None

    def _write(self, node: Node | None) -> None:
        goal = self._goals.next(node, self._feed.trouble, time.monotonic())
        if self._dra:
            self._dra.learn(node)
        found, now = self._cluster.node(), datetime.now(UTC)
        if node and not node.enforce:
            goal = self._taking_nothing_out(goal, node)
        # The taint is first, as it holds pods back, and as the status would outdate its version.
        steps: tuple[Callable[[], None], ...] = (
            lambda: self._write_taint(found, goal, now),
            lambda: self._write_status(found, goal, now),
            lambda: self._write_slice(found, node, now),
            self._send_events,
        )
        failures = []
        for step in steps:
            try:
                step()
            except ClusterError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _taking_nothing_out(self, goal: Goal, node: Node) -> Goal:
        """Only the condition tells of a fault. A taint stays as it is until the node is fine."""
        act = "taint the node" if self._taints else "offer less"
        self._intentions.note(act, node.why if goal.is_closed else None)
        everything = goal.node and as_enforced(goal.node, Verdict.UNKNOWN)
        return Goal(everything, goal.condition, None if goal.is_closed else goal.is_closed)

    def _send_events(self) -> None:
        while self._unsent:
            # An event that fails goes to the back, so one that is always refused blocks no other.
            self._unsent.rotate(-1)
            self._cluster.create_event(self._unsent[-1])
            self._unsent.pop()

    def _write_slice(self, found: Json, node: Node | None, now: datetime) -> None:
        for reason, text in self._dra.publish(found, node) if self._dra else ():
            self._tell(found, reason, text, True, now)

    def _write_taint(self, found: Json, goal: Goal, now: datetime) -> None:
        wanted = goal.is_closed if self._taints else False
        if wanted is not None and (patch := patches.taint_patch(found, wanted)):
            self._cluster.patch_node(patch)
            reason, act = ("NodeTainted", "Added") if wanted else ("NodeUntainted", "Removed")
            why = goal.condition.message if goal.condition else "the node is paused"
            why = why if self._taints else "--taint is off"
            self._tell(found, reason, f"{act} the taint {patches.TAINT['key']}: {why}", wanted, now)

    def _write_status(self, found: Json, goal: Goal, now: datetime) -> None:
        node, condition = goal.node, goal.condition
        labels = kubernetes.labels(node) if node else None
        resources = kubernetes.extended_resources(node) if node else None
        amounts = patches.current_resources(found) if resources is None else resources
        if self._dra and _GPU_MILLI in amounts:
            # The scheduler would count these GPUs beside those of the slice.
            resources = amounts | {_GPU_MILLI: "0"}
        if not (patch := patches.status_patch(found, labels, resources, condition, now)):
            return
        self._cluster.patch_status(patch)
        changed = patch.get("metadata", {}).get("labels", {})
        if changed := changed | patch.get("status", {}).get("capacity", {}):
            _log.info("as the map has changed, set %s", json.dumps(changed))
        if condition and patches.is_change(found, condition):
            self._tell(found, condition.reason, condition.message, condition.status != "False", now)

    def _tell(self, found: Json, reason: str, text: str, is_warning: bool, now: datetime) -> None:
        _log.log(logging.WARNING if is_warning else logging.INFO, "%s: %s", reason, text)
        self._unsent.append(patches.event(found, reason, text, is_warning, now))
