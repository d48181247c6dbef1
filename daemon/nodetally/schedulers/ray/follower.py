"""`ray-start --follow`: one Ray node after another, each with the devices that can take work."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from nodetally.api import CannotTellError, Node, RefusedError, Verdict
from nodetally.outputs.ray import RayNode
from nodetally.outputs.unenforced import as_enforced
from nodetally.schedulers.feed import Feed
from nodetally.schedulers.intentions import Intentions
from nodetally.schedulers.ray.command import absorb, beside_head, environment, start_command
from nodetally.schedulers.ray.launcher import Launcher
from nodetally.schedulers.ray.policy import Departure, Planner, cause_to_leave
from nodetally.verdicts import judge_node_itself
from nodetally_probes.vendors import all_vendors

_TICK_SECONDS = 0.25
# Each request to Ray is a process that runs for most of a second, so the requests get rarer.
_FIRST_REQUEST_SECONDS, _LAST_REQUEST_SECONDS = 2, 30
_LONGEST_RETRY_SECONDS = 60
_USAGE_STATUS = 2
_log = logging.getLogger("nodetally")


@dataclass
class _Running:
    launcher: Launcher
    plan: RayNode
    # Why the node drains, and when its tasks are ended.
    leaving: str = ""
    deadline: float = math.inf
    # When the node was first asked to leave, or to leave once idle.
    asked_at: float = math.inf

    def request_every(self, now: float) -> float:
        self.asked_at = min(self.asked_at, now)
        return min(_FIRST_REQUEST_SECONDS + (now - self.asked_at) / 4, _LAST_REQUEST_SECONDS)


class Follower:
    """Runs the node that owns the devices, and with `--head` a head beside it."""

    def __init__(
        self,
        feed: Feed,
        plan: Callable[[Node], RayNode],
        ray: str,
        arguments: list[str],
        drain_seconds: float,
    ) -> None:
        """`ray` is the user's command, and `arguments` are passed to it. Raises RefusedError."""
        self._feed, self._ray, self._drain_seconds = feed, ray, drain_seconds
        self._intentions = Intentions()
        theirs = RayNode()
        self._arguments = absorb(theirs, arguments)
        self._planner = Planner(plan, theirs)
        self._head: Launcher | None = None
        self._running: _Running | None = None
        self._has_planned = False
        self._retry_seconds, self._retry_at = 1.0, -math.inf
        self._said = ""

    def run(self) -> None:
        """Run until a signal arrives, and then until the node has drained. Raises RefusedError."""
        try:
            while self._running or not self._feed.is_stopping:
                node, now = self._feed.node(), time.monotonic()
                if node and node.enforce:
                    self._planner.observe(node, now)
                if "--head" in self._arguments:
                    self._keep_head(now)
                if self._running:
                    self._steer(self._running, node, now)
                elif node and now >= self._retry_at and self._plan_to_join(node, now):
                    self._join(now)
                self._feed.wait(_TICK_SECONDS)
        finally:
            for launcher in (self._running and self._running.launcher, self._head):
                if launcher:
                    launcher.end()
        _log.info("stopped")

    def _keep_head(self, now: float) -> None:
        """Keep the head running. It has no devices and runs no tasks, so no fault affects it."""
        if self._head and self._head.has_ended:
            head, self._head = self._head, None
            self._after_failure("the head", head, now)
        if self._head is None and now >= self._retry_at and not self._feed.is_stopping:
            nothing = ["CPU", *(vendor.resource for vendor in all_vendors().values())]
            plan = RayNode(dict.fromkeys(nothing, 0))
            command = start_command(self._ray, plan, self._arguments, detect_type=False)
            _log.info("starting the head, with no devices and no CPUs")
            self._head = Launcher(self._ray, command, environment(plan), is_head=True)

    def _plan(self, node: Node, now: float) -> RayNode | None:
        try:
            plan = self._planner.plan(node, now)
        except (CannotTellError, RefusedError) as error:
            if isinstance(error, RefusedError) and not self._has_planned:
                raise
            self._say(str(error))
            return None
        self._has_planned = True
        return plan

    def _plan_to_join(self, node: Node, now: float) -> RayNode | None:
        if not node.enforce:
            self._intentions.note("offer less", node.why if node.verdict.is_out else None)
            node = as_enforced(node)
        if (own := judge_node_itself(node)).verdict.is_out:
            self._say(f"waiting: {own.why}")
        elif plan := self._plan(node, now):
            if plan.devices or not self._planner.wants_devices(node):
                return plan
            self._say(f"waiting, with nothing to offer: {'; '.join(plan.notes)}")
        return None

    def _join(self, now: float) -> None:
        arguments = self._arguments
        if "--head" in arguments:
            if not (raylet := self._head and self._head.raylet):
                return
            arguments = [*beside_head(arguments), f"--address={raylet.flag('gcs-address')}"]
        # The daemon may have gone since it was last asked.
        if (node := self._feed.node(fresh=True)) and (plan := self._plan_to_join(node, now)):
            command = start_command(self._ray, plan, arguments)
            ids = ", ".join(device.id for device in plan.devices) or "no accelerator"
            self._say("; ".join([f"joining with {ids}", *plan.notes]))
            launcher = Launcher(self._ray, command, environment(plan), is_head=False)
            self._running = _Running(launcher, plan)

    def _steer(self, running: _Running, node: Node | None, now: float) -> None:
        launcher = running.launcher
        cause = cause_to_leave(node, running.plan) if node else Departure(Verdict.UNKNOWN)
        if node and not node.enforce:
            self._intentions.note("drain the node", cause.why if cause.verdict.is_out else None)
            cause = cause if cause.verdict is Verdict.FINE else Departure(Verdict.UNKNOWN)
        if self._feed.is_stopping:
            cause = Departure(Verdict.HELD, "told to stop", ends_tasks=True)
        if launcher.has_ended or (cause.ends_tasks and now >= running.deadline):
            self._end(running, now)
            return
        if cause.verdict.is_out and not running.leaving:
            launcher.signal_drain()
            launcher.cancel_request()
            running.leaving, running.asked_at = cause.why, now
            if not cause.ends_tasks:
                self._say(f"draining, with no time limit: {cause.why}")
        self._keep_time_limit(running, cause, now)
        if running.leaving:
            # The signal is not enough for an older Ray, or for a node that had not yet registered.
            every = running.request_every(now)
            launcher.request_drain("PREEMPTION", running.leaving, every, running.deadline)
        elif node and cause.verdict is Verdict.FINE and self._is_outdated(running.plan, node, now):
            self._say("the map has changed; the node joins anew once it is idle")
            every = running.request_every(now)
            launcher.request_drain("IDLE_TERMINATION", "the map has changed", every)
        else:
            running.asked_at = math.inf

    def _is_outdated(self, running: RayNode, node: Node, now: float) -> bool:
        """Whether the resources or labels have changed. A mere swap of devices does not count."""
        plan = self._plan(as_enforced(node), now)
        return bool(plan and (plan.resources, plan.labels) != (running.resources, running.labels))

    def _keep_time_limit(self, running: _Running, cause: Departure, now: float) -> None:
        if cause.ends_tasks and running.deadline == math.inf:
            running.deadline = now + self._drain_seconds
            self._say(f"draining, for at most {self._drain_seconds:g}s: {cause.why}")
        elif (
            running.deadline < math.inf
            and not cause.ends_tasks
            and cause.verdict is not Verdict.UNKNOWN
        ):
            running.deadline = math.inf
            running.launcher.cancel_request()
            self._say("draining, with no time limit any more: the fault has gone")

    def _end(self, running: _Running, now: float) -> None:
        self._running = None
        if running.asked_at == math.inf:
            self._after_failure("the node", running.launcher, now)
            return
        is_done = running.launcher.has_ended
        self._say("the node has left" if is_done else "the time is up; ending the node's tasks")
        running.launcher.end()

    def _after_failure(self, name: str, launcher: Launcher, now: float) -> None:
        if (status := launcher.end()) == _USAGE_STATUS:
            raise RefusedError("Ray has refused its arguments")
        has_worked = now - launcher.started_at > _LONGEST_RETRY_SECONDS
        seconds = 1 if has_worked else min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        self._retry_seconds, self._retry_at = seconds, time.monotonic() + seconds
        self._say(f"{name} has ended by itself (status {status}); starting it in {seconds:g}s")

    def _say(self, message: str) -> None:
        if message != self._said:
            _log.info("%s", message)
        self._said = message
