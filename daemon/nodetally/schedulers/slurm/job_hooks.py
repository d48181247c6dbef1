"""The prolog and the epilog. The prolog is the guard: no job starts on a GPU that is out."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodetally.api import CannotTellError, Device, Node, Verdict, Workload
from nodetally.outputs.asking import ANSWER_SECONDS, Asker
from nodetally.outputs.check import is_unclean
from nodetally.outputs.settling import IDLE_SECONDS, once_settled
from nodetally.schedulers.intentions import Intentions
from nodetally.schedulers.slurm import causes, control, jobs, record
from nodetally.schedulers.slurm.drain import Drain
from nodetally.schedulers.slurm.gres import job_numbers, read_gres
from nodetally.schedulers.slurm.placeholders import is_placeholder
from nodetally.text import listed
from nodetally.verdicts import is_suspect

_ASK_SECONDS = 0.25
_log = logging.getLogger("nodetally")


class _Objection(NamedTuple):
    why: str
    # The ids of the job's GPUs that are not clean, and those GPUs that have a fault of their own.
    unclean: Sequence[str] = ()
    failed: Sequence[Device] = ()


def passes_job(daemon: Asker, name: str, environ: Mapping[str, str], *, is_prolog: bool) -> bool:
    """Whether the job passes its prolog or epilog. If it does not, the node is drained."""
    if is_placeholder(environ):
        return True
    job, node, objection = environ.get("SLURM_JOB_ID", ""), None, None
    try:
        node = _once_cleared(daemon, name, environ) if is_prolog else daemon.node(ANSWER_SECONDS)
        objection = _object(daemon, node, name, environ, is_prolog=is_prolog)
    except CannotTellError as error:
        _log.warning("%s", error)
    if is_prolog and objection is None:
        objection = _recorded_hold(daemon, node, name, environ)
    if objection is None:
        return True
    if not (node or daemon.settings).enforce:
        Intentions().note(f"drain the node over job {job}", objection.why)
        return True
    _log.warning("job %s: %s", job, objection.why)
    with record.opened(name, daemon.settings) as recorder:
        try:
            drain = Drain(name, recorder)
            # A job that was refused over a leftover has an epilog too, which must not blame the job
            # for that leftover.
            if not objection.unclean or {*objection.unclean} - {*recorder.record.unclean}:
                # The drain is set before the hook exits, so that its reason is ours
                # and not Slurm's "Prolog error".
                drain.set(objection.why, objection.unclean)
        except CannotTellError as error:
            _log.warning("%s", error)
        # A job that the prolog has refused has lost nothing, so its epilog tells it nothing.
        was_told, others = job in recorder.record.told, {*recorder.record.told} - {job}
        recorder.update(told=(*others, job) if is_prolog else tuple(others))
    if objection.failed and not (is_prolog or was_told) and job.isdecimal():
        jobs.tell_ended(job, objection.failed, name, environ)
    return False


def _once_cleared(daemon: Asker, name: str, environ: Mapping[str, str]) -> Node:
    """The node, once no GPU of the job is a suspect or the time is up. Waits only with a daemon."""
    node, seconds = daemon.node(ANSWER_SECONDS), 2 * daemon.settings.grace
    given = read_gres(node, name, environ).of_job(environ)
    suspects = {d.id for d in given if is_suspect(d) and node.enforce and daemon.asks_daemon}
    if suspects:
        _log.info("waiting up to %gs for %s", seconds, ", ".join(sorted(suspects)))
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up and any(
        device.id in suspects and device.verdict is Verdict.UNKNOWN for device in node.devices
    ):
        time.sleep(_ASK_SECONDS)
        node = daemon.node(ANSWER_SECONDS)
    return node


def _object(
    daemon: Asker, node: Node, name: str, environ: Mapping[str, str], *, is_prolog: bool
) -> _Objection | None:
    gres, job = read_gres(node, name, environ), environ.get("SLURM_JOB_ID", "")
    given = gres.of_job(environ)
    if any(map(causes.is_barred, given)):
        return _Objection(causes.why_out(node, gres), failed=[d for d in given if d.own_fault])
    if not any(map(is_unclean, given)):
        return None
    if not job.isdecimal():
        raise CannotTellError("SLURM_JOB_ID is not set")
    # Slurm is asked only now, so that a clean start costs its controller nothing.
    if control.shares_its_gpus(job):
        return None
    if node.enforce or not is_prolog:
        node = once_settled(daemon, [device.id for device in given], IDLE_SECONDS)
    unclean = [d for device in given if (d := node.find(device.id)) and is_unclean(d)]
    last_job = None if is_prolog else Workload("slurm", job, environ.get("SLURM_JOB_USER"))
    why = causes.of_unclean(unclean, last_job)
    return _Objection(why, [device.id for device in unclean]) if unclean else None


def _recorded_hold(
    daemon: Asker, node: Node | None, name: str, environ: Mapping[str, str]
) -> _Objection | None:
    """A GPU that is held stays refused until the daemon says that it is fine."""
    with record.opened(name, daemon.settings, lock=False) as recorder:
        holds = recorder.record.holds
    row = read_gres(node, name, environ).row if node and holds else []
    fine = {number for number, gpu in enumerate(row) if gpu and gpu.verdict is Verdict.FINE}
    whys = [holds[n].why for n in job_numbers(environ) if n in holds and n not in fine]
    return _Objection(listed(whys)) if whys else None
