"""What each hook decides. Where the daemon cannot tell, none changes anything."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from nodetally.api import CannotTellError, Device, Node, Occupancy, ProbeState, Verdict
from nodetally.client.client import StartingError
from nodetally.outputs.asking import ANSWER_SECONDS, Asker
from nodetally.outputs.check import check_node, is_unclean, line_for_schedulers
from nodetally.outputs.settling import IDLE_SECONDS, once_settled
from nodetally.schedulers.intentions import Intentions
from nodetally.schedulers.slurm import control
from nodetally.schedulers.slurm.drain import Drain, locked_drain
from nodetally.schedulers.slurm.gres import job_devices
from nodetally.verdicts import is_hidden, is_suspect, with_devices

_ASK_SECONDS = 0.25
# At boot, slurmd runs the health check before the node takes jobs, so a short wait pays.
_START_SECONDS = 15
_log = logging.getLogger("nodetally")


class Objection(NamedTuple):
    """Why a job's GPUs are not fit, and the ids of those that are not clean."""

    why: str
    unclean: Sequence[str] = ()


def check_health(daemon: Asker) -> None:
    """The health check."""
    try:
        _wait_for_start(daemon)
    except CannotTellError as error:
        _log.info("changing nothing: %s", error)
        return
    with locked_drain(_node_name(), daemon.settings.state_folder) as drain:
        # Asked under the lock, or we might lift a drain that another hook has just set.
        _follow_verdict(daemon.node(ANSWER_SECONDS), drain)


def passes_job(daemon: Asker, environ: Mapping[str, str], *, is_prolog: bool) -> bool:
    """The prolog or the epilog. For a job that it does not pass, it drains the node."""
    name, job, objection = _node_name(), environ.get("SLURM_JOB_ID"), None
    ask = partial(daemon.node, ANSWER_SECONDS)

    def settle(ids: list[str]) -> Node:
        return node if is_prolog and not node.enforce else once_settled(daemon, ids, IDLE_SECONDS)

    try:
        # Only a daemon can clear or convict a suspect.
        waits, seconds = is_prolog and daemon.asks_daemon, 2 * daemon.settings.grace
        node = _once_cleared(ask, name, environ, seconds) if waits else ask()
        objection = object_to_job(node, name, environ, settle)
        if objection and not node.enforce:
            Intentions().note(f"drain the node over job {job}", objection.why)
            return True
        if objection:
            # Before we exit, so that the reason is ours and not Slurm's "Prolog error".
            with locked_drain(name, daemon.settings.state_folder) as drain:
                drain.set(*objection)
    except CannotTellError as error:
        _log.warning("%s", error)
    if objection:
        _log.warning("job %s: %s", job, objection.why)
    return objection is None


def _wait_for_start(daemon: Asker) -> None:
    give_up = time.monotonic() + _START_SECONDS
    while daemon.asks_daemon and time.monotonic() < give_up:
        with contextlib.suppress(StartingError):
            if all(p.state is not ProbeState.STARTING for p in daemon.node(ANSWER_SECONDS).probes):
                return
        time.sleep(0.1)


def _node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def _follow_verdict(node: Node, drain: Drain) -> None:
    """Drain for a fault, a cordon or a pause, and lift our drain once its cause has gone."""
    why = line_for_schedulers(node)
    devices = filter(None, map(node.find, drain.unclean))
    if node.verdict.is_out and not node.enforce:
        Intentions().note("drain the node", why)
    elif node.verdict.is_out:
        drain.set(why)
    elif node.verdict is not Verdict.FINE:
        _log.info("changing nothing: %s", why)
    elif all(device.occupancy is Occupancy.IDLE or not device.in_capacity for device in devices):
        drain.lift(why)


def _once_cleared(
    ask: Callable[[], Node], name: str, environ: Mapping[str, str], seconds: float
) -> Node:
    """The node, once no GPU of the job is a suspect or the time is up. Raises CannotTellError."""
    node, give_up = ask(), time.monotonic() + seconds
    suspects = {d.id for d in job_devices(node, name, environ) if node.enforce and is_suspect(d)}
    if suspects:
        _log.info("waiting up to %gs for %s", seconds, ", ".join(sorted(suspects)))
    while time.monotonic() < give_up and any(
        device.id in suspects and device.verdict is Verdict.UNKNOWN for device in node.devices
    ):
        time.sleep(_ASK_SECONDS)
        node = ask()
    return node


def object_to_job(
    node: Node, name: str, environ: Mapping[str, str], settle: Callable[[list[str]], Node]
) -> Objection | None:
    """`settle` waits for a fresh reading of some devices. Raises CannotTellError."""
    devices = job_devices(node, name, environ)
    # A device that is only hidden from the daemon is no cause: the next check would lift the drain.
    if any(d.in_capacity and d.verdict.is_out and not is_hidden(d) for d in devices):
        return Objection(line_for_schedulers(node))
    # Slurm is asked only now, so that a clean start costs its controller nothing.
    if not any(map(is_unclean, devices)) or control.shares_its_gpus(_job(environ)):
        return None
    node = settle([device.id for device in devices])
    unclean = [d for given in devices if (d := node.find(given.id)) and is_unclean(d)]
    return Objection(_line(node, unclean), [device.id for device in unclean]) if unclean else None


def _job(environ: Mapping[str, str]) -> str:
    if not (job := environ.get("SLURM_JOB_ID", "")).isdecimal():
        raise CannotTellError("SLURM_JOB_ID is not set")
    return job


def _line(node: Node, unclean: Sequence[Device]) -> str:
    return check_node(with_devices(node, unclean), unclean).line
