"""`nodetally kubernetes`: watch the Node object and the daemon, and write what differs."""

import json
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from nodetally.api import CannotTellError, Node, Verdict
from nodetally.api.node import LABEL_PREFIX
from nodetally.outputs import kubernetes
from nodetally.outputs.unenforced import as_enforced
from nodetally.schedulers.feed import Feed
from nodetally.schedulers.intentions import Intentions
from nodetally.schedulers.kubernetes import patches
from nodetally.schedulers.kubernetes.cluster import Cluster
from nodetally.schedulers.kubernetes.damper import Damper
from nodetally.schedulers.kubernetes.dra.publisher import Publisher
from nodetally.schedulers.kubernetes.errors import ClusterError
from nodetally.schedulers.kubernetes.goal import Goal, Goals
from nodetally.schedulers.kubernetes.outbox import Outbox
from nodetally.schedulers.kubernetes.patches import Json
from nodetally.schedulers.kubernetes.retries import Retries, Rewrites

# Some goals change with time alone. While there is no watch, each look is also a request.
_LOOK_SECONDS = 10
_GPU_MILLI = f"{LABEL_PREFIX}gpu-milli"
_log = logging.getLogger("nodetally")


class Adapter:
    """Keeps the Node object current. Its writes outlast it, so that a restart changes nothing."""

    def __init__(
        self, feed: Feed, cluster: Cluster, taint_key: str | None, dra: Publisher | None
    ) -> None:
        """With no `taint_key`, the adapter adds no taint and removes that of an earlier run."""
        self._feed, self._cluster, self._taint_key, self._dra = feed, cluster, taint_key, dra
        self._goals, self._damper, self._intentions = Goals(), Damper(), Intentions()
        self._outbox = Outbox(cluster)
        self._taints, self._statuses = Rewrites(_LOOK_SECONDS), Rewrites(_LOOK_SECONDS)
        # The last known goal, for a Node object that is recreated while the node's
        # state is unknown.
        self._last_goal = Goal()
        # The Node object that we last brought up to date, and the causes in its condition.
        self._uid: str | None = None
        self._causes: frozenset[str] | None = None

    def run(self) -> None:
        """Run until a signal arrives. Raises RefusedError."""
        self._cluster.watch_node(self._feed.wake)
        if self._dra:
            self._cluster.watch_slices(self._feed.wake)
        retries, trouble = Retries(_LOOK_SECONDS), ""
        while not self._feed.is_stopping:
            goal = self._decide(node := self._feed.node())
            try:
                if not retries.seconds_left():
                    self._write(node, goal)
                    retries.succeeded()
                    trouble = ""
            except ClusterError as error:
                if str(error) != trouble and not error.is_conflict:
                    _log.warning("the API server: %s; trying again", trouble := str(error))
                # A missing Node causes no backoff: the watch reports its creation, and it should
                # then get its taint at once.
                if not error.is_not_found:
                    retries.failed(error.retry_after)
            self._feed.wait(min(retries.seconds_left() or _LOOK_SECONDS, _LOOK_SECONDS))

    def run_once(self) -> None:
        """One pass. Raises CannotTellError or RefusedError."""
        if (node := self._feed.node()) is None:
            raise CannotTellError(self._feed.trouble)
        try:
            self._write(node, self._decide(node))
        except ClusterError as error:
            raise CannotTellError(f"the API server: {error}") from None

    def _decide(self, node: Node | None) -> Goal:
        if self._dra:
            self._dra.learn(node)
        node = node and self._damper.next(node, time.monotonic())
        goal = self._goals.next(node, self._feed.trouble, time.monotonic())
        if node and not node.enforce:
            goal = self._taking_nothing_out(goal, node)
        self._last_goal = goal.completed_by(self._last_goal)
        return goal

    def _taking_nothing_out(self, goal: Goal, node: Node) -> Goal:
        """The goal while `enforce` is false, in which only the condition reports a fault.

        An existing taint stays as it is until the node is fine.
        """
        if self._taint_key:
            self._intentions.note("taint the node", node.why if goal.is_closed else None)
        else:
            self._intentions.note("offer less", node.why if node.verdict.is_out else None)
        everything = goal.node and as_enforced(goal.node, Verdict.UNKNOWN)
        self._last_goal = self._last_goal._replace(is_closed=None)
        return goal._replace(node=everything, is_closed=None if goal.is_closed else goal.is_closed)

    def _write(self, node: Node | None, goal: Goal) -> None:
        found, now = self._cluster.watched_node(), datetime.now(UTC)
        # The watched copy may lack our own last write, so it only decides whether
        # to fetch the Node.
        if found is None or self._differs(found, goal, now):
            found = self._cluster.node()
        if self._uid not in (None, found["metadata"]["uid"]):
            goal = self._last_goal
        # The taint is written first, because it holds pods back, and because a write of the status
        # would outdate the resource version in the taint's patch.
        steps: tuple[Callable[[], None], ...] = (
            lambda: self._write_taint(found, goal, now),
            lambda: self._write_status(found, goal, now),
            lambda: self._write_slice(found, node, now),
        )
        failures = []
        for step in steps:
            try:
                step()
            except ClusterError as error:
                if error.is_overload:
                    raise
                failures.append(error)
        # An Event has few tries, which must not be spent on a server that is away.
        if all(failure.status for failure in failures):
            self._outbox.send()
        if failures:
            raise failures[0]
        self._uid = found["metadata"]["uid"]

    def _differs(self, found: Json, goal: Goal, now: datetime) -> bool:
        is_new = found["metadata"]["uid"] != self._uid
        return is_new or bool(
            self._taint_patch(found, goal) or self._status_patch(found, goal, now)
        )

    def _taint_patch(self, found: Json, goal: Goal) -> Json:
        if self._taint_key is None:
            return patches.taint_patch(found, False)
        if goal.is_closed is None:
            return {}
        return patches.taint_patch(found, goal.is_closed, self._taint_key)

    def _write_taint(self, found: Json, goal: Goal, now: datetime) -> None:
        wanted = found["metadata"]["uid"], self._taint_key and goal.is_closed
        if not (patch := self._taint_patch(found, goal)):
            self._taints.forget_unless(wanted)
            return
        if self._taints.must_wait(wanted):
            return
        self._cluster.patch_node(patch)
        if self._taints.wrote(wanted):
            _log.warning("someone else has changed our taint, so it was written again")
            return
        why = goal.condition.message if goal.condition else "the node is paused"
        if self._taint_key and goal.is_closed:
            self._tell(found, "NodeTainted", f"Added the taint {self._taint_key}: {why}", True, now)
            return
        if not self._taint_key:
            why = "--taint is off"
        elif goal.condition and goal.condition.status != "False":
            why = f"the driver is absent, and its pod must be let in; {why}"
        text = f"Removed the taint {patches.our_taint(found)}: {why}"
        self._tell(found, "NodeUntainted", text, False, now)

    def _status_patch(self, found: Json, goal: Goal, now: datetime) -> Json:
        node = goal.node
        labels = kubernetes.labels(node) if node else None
        resources = kubernetes.extended_resources(node) if node else None
        amounts = patches.current_resources(found) if resources is None else resources
        if self._dra and _GPU_MILLI in amounts:
            # The scheduler would count these GPUs beside those of the slice.
            resources = amounts | {_GPU_MILLI: "0"}
        has_new_causes = goal.causes != self._causes
        return patches.status_patch(found, labels, resources, goal.condition, now, has_new_causes)

    def _write_status(self, found: Json, goal: Goal, now: datetime) -> None:
        if patch := self._status_patch(found, goal, now):
            amounts = goal.node and kubernetes.extended_resources(goal.node)
            labels = goal.node and kubernetes.labels(goal.node)
            state = goal.condition and goal.condition[:2]
            content = found["metadata"]["uid"], amounts, labels, state, goal.causes
            if self._statuses.must_wait(content):
                return
            self._cluster.patch_status(patch)
            if self._statuses.wrote(content):
                return
        changed = patch.get("metadata", {}).get("labels", {})
        if changed := changed | patch.get("status", {}).get("capacity", {}):
            _log.info("as the map has changed, set %s", json.dumps(changed))
        if wanted := goal.condition:
            if patches.is_news(found, wanted, goal.causes != self._causes):
                self._tell(found, wanted.reason, wanted.message, wanted.status != "False", now)
            self._causes = goal.causes

    def _write_slice(self, found: Json, node: Node | None, now: datetime) -> None:
        for reason, text in self._dra.publish(found, node) if self._dra else ():
            self._tell(found, reason, text, True, now)

    def _tell(self, found: Json, reason: str, text: str, is_warning: bool, now: datetime) -> None:
        _log.log(logging.WARNING if is_warning else logging.INFO, "%s: %s", reason, text)
        self._outbox.add(patches.event(found, reason, text, is_warning, now))
