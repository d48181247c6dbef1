"""The jobs on the node, and telling a job's owner that one of its GPUs has failed."""

import contextlib
import logging
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodetally.api import CannotTellError, Device
from nodetally.schedulers.slurm import control
from nodetally.schedulers.slurm.gres import Gres
from nodetally.schedulers.slurm.record import RecordKeeper

# The job's files may be on a mount that hangs.
_WRITE_SECONDS = 5
_log = logging.getLogger("nodetally")


class Job(NamedTuple):
    """A job that has resources on the node."""

    id: str
    is_ending: bool
    # The job's GPUs by Slurm's numbers; empty once the job is ending.
    gpus: tuple[int, ...]


def jobs_on(name: str, recorder: RecordKeeper) -> list[Job]:
    """Raises CannotTellError."""
    jobs, known, gpus_of = [], recorder.record.gpus_of, {}
    for id, state, start in control.squeue("%A|%T|%S", "-w", name):
        # A job that was requeued keeps its id, and may have other GPUs now.
        run, is_ending = f"{id} {start}", state == "COMPLETING"
        if not is_ending:
            gpus_of[run] = known[run] if run in known else control.gpus_of(id, name)
        jobs.append(Job(id, is_ending, gpus_of.get(run, ())))
    told = tuple(job.id for job in jobs if job.id in recorder.record.told)
    recorder.update(gpus_of=gpus_of, told=told)
    return jobs


def tell_running(jobs: Sequence[Job], gres: Gres, name: str, recorder: RecordKeeper) -> None:
    """Tell each job that has a GPU with a fault of its own, once."""
    for job in jobs:
        given = (gpu for number, gpu in enumerate(gres.row) if gpu and number in job.gpus)
        if job.id in recorder.record.told or not (failed := [g for g in given if g.own_fault]):
            continue
        try:
            control.run("scontrol", "notify", job.id, text := _notice(failed, name))
            recorder.update(told=(*recorder.record.told, job.id))
            control.run("scontrol", "update", f"JobId={job.id}", _comment(job.id, text))
        except CannotTellError as error:
            _log.warning("job %s could not be told of the fault: %s", job.id, error)


def tell_ended(job: str, failed: Sequence[Device], name: str, environ: Mapping[str, str]) -> None:
    """Report a fault to a job that has ended, as most jobs do before any health check runs.

    Slurm takes no more notes for such a job. So the notice is appended to the job's output file,
    with its owner's rights, and to its comment in accounting.
    """
    text = _notice(failed, name)
    with contextlib.suppress(CannotTellError, OSError, subprocess.SubprocessError, KeyError):
        # From Slurm 26.05 on, StdErr is empty if it goes to the same file as StdOut.
        if file := control.of_job(job, "StdErr") or control.of_job(job, "StdOut"):
            subprocess.run(
                ["/bin/sh", "-c", '[ -f "$1" ] && printf "%s\\n" "$2" >>"$1"', "sh", file, text],
                user=int(environ["SLURM_JOB_UID"]),
                group=int(environ["SLURM_JOB_GID"]),
                extra_groups=[],
                env={},
                timeout=_WRITE_SECONDS,
            )
    # A cluster may keep no accounts.
    with contextlib.suppress(CannotTellError):
        control.run("sacctmgr", "-i", "modify", "job", f"jobid={job}", "set", _comment(job, text))


def _comment(job: str, text: str) -> str:
    """The job's AdminComment with `text` appended, since a site may keep its own notes there."""
    return "AdminComment=" + f"{control.of_job(job, 'AdminComment')} {text}".strip()


def _notice(failed: Sequence[Device], name: str) -> str:
    faults = " and ".join(f"GPU {gpu.id} ({gpu.reasons[0].code})" for gpu in failed)
    return f"nodetally: {faults} failed on {name}. The hardware was at fault and not this job."
