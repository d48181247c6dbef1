"""Holding a GPU with a job that does nothing, since Slurm can drain only a whole node.

Slurm lets nobody ask for a GPU by its number. So a reservation fences the node off, one trial job
takes each free GPU, and the jobs that were given a bad GPU are kept.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace

from nodetally.api import CannotTellError
from nodetally.schedulers.slurm import control
from nodetally.schedulers.slurm.drain import Drain
from nodetally.schedulers.slurm.record import RecordKeeper

_COMMENT = "nodetally holds a GPU that must get no job"
# Slurm may delay a new job for some seconds. A placeholder that takes longer will not start.
_START_SECONDS = 10
_STEP_SECONDS = 0.25
_log = logging.getLogger("nodetally")


def is_placeholder(environ: Mapping[str, str]) -> bool:
    """Whether a prolog or an epilog runs for a placeholder. Only root's jobs can be one."""
    return (environ.get("SLURM_JOB_UID"), environ.get("SLURM_JOB_COMMENT")) == ("0", _COMMENT)


class Placeholders:
    """A node's placeholder jobs and their reservation. Each method may raise CannotTellError."""

    def __init__(self, name: str, recorder: RecordKeeper) -> None:
        self._node, self._recorder = name, recorder
        # The name of both the placeholder jobs and the reservation.
        self._name = f"nodetally-hold-{name}"
        # Every placeholder that was seen in this run, and the states of those that are not ending.
        self.made: set[str] = set()
        self.states = self._list() if recorder.record.has_placeholders else {}

    def unheld(self) -> list[int]:
        """The GPUs that are to be held, and have no placeholder."""
        holds = self._recorder.record.holds.items()
        return [n for n, hold in holds if self.states.get(hold.job) not in ("RUNNING", "SUSPENDED")]

    def make(self, drain: Drain, gpus: int) -> None:
        """Lift the drain and hold the unheld GPUs, behind a reservation that `tidy` removes."""
        self.tidy(keep_holds=True)
        self._recorder.update(has_placeholders=True)
        if not self._recorder.is_stored:
            raise CannotTellError("the state folder cannot be written")
        partition = self._partition()
        control.run(
            *("scontrol", "create", "reservation", f"ReservationName={self._name}"),
            *(f"Nodes={self._node}", "Users=root", "StartTime=now", "Duration=infinite"),
            "Flags=MAINT,IGNORE_JOBS",
        )
        drain.lift("its other GPUs can work")
        trials = {self._submit(partition) for _ in range(gpus)}
        give_up = time.monotonic() + _START_SECONDS
        while self.unheld():
            self.states = self._list()
            for job in [job for job in trials if self.states.get(job) == "RUNNING"]:
                trials.remove(job)
                self._keep_if_wanted(job)
            if self.unheld() and (not trials or time.monotonic() >= give_up):
                waits = {why for (why,) in control.squeue("%r", *self._filters(), "-t", "PENDING")}
                raise CannotTellError(
                    f"its placeholder does not start ({', '.join(sorted(waits))})"
                    if waits
                    else "no placeholder was given that GPU"
                )
            time.sleep(_STEP_SECONDS)

    def tidy(self, *, keep_holds: bool) -> None:
        """Cancel the placeholders that hold nothing, or all of them. Then remove the fence."""
        record = self._recorder.record
        if not record.has_placeholders:
            return
        kept = {
            hold.job for hold in record.holds.values() if keep_holds and hold.job in self.states
        }
        if surplus := sorted(self.states.keys() - kept):
            control.run("scancel", *surplus)
            _log.info("cancelled the placeholder(s) %s", ", ".join(surplus))
        self.states = {job: self.states[job] for job in kept}
        if f"ReservationName={self._name} " in control.run("scontrol", "show", "reservation"):
            control.run("scontrol", "delete", f"ReservationName={self._name}")
        self._recorder.update(has_placeholders=bool(kept))

    def look(self) -> None:
        """Fetch the placeholders' states from the controller again."""
        self.states = self._list()

    def _keep_if_wanted(self, job: str) -> None:
        gpus, holds = control.gpus_of(job, self._node), self._recorder.record.holds
        if len(gpus) > 1:
            raise CannotTellError("its partition gives each job the whole node")
        if gpus and gpus[0] in self.unheld():
            # The reservation cannot be removed while it has a job. Only an update of a job can
            # exceed its partition's MaxTime.
            control.run("scontrol", "update", f"JobId={job}", "ReservationName=")
            control.run("scontrol", "update", f"JobId={job}", "TimeLimit=UNLIMITED")
            self._recorder.update(holds=holds | {gpus[0]: replace(holds[gpus[0]], job=job)})
            _log.warning("job %s holds GPU %d: %s", job, gpus[0], holds[gpus[0]].why)

    def _submit(self, partition: str) -> str:
        answer = control.run(
            *("sbatch", "--parsable", f"--job-name={self._name}", f"--comment={_COMMENT}"),
            *(
                f"--reservation={self._name}",
                f"--partition={partition}",
                f"--nodelist={self._node}",
            ),
            *("-N1", "-n1", "-c1", "--mem=64M", "--gres=gpu:1", "--gres-flags=disable-binding"),
            *("--time=5", "--no-requeue", "--export=NONE", "--output=/dev/null", "--chdir=/"),
            *("--wrap", "exec /bin/sleep infinity"),
        )
        return answer.strip().partition(";")[0]

    def _partition(self) -> str:
        """Of the node's partitions, the one in which a placeholder is safest."""

        def rank(line: str) -> tuple[bool, bool, bool, int]:
            state, sharing, preemption, tier, _ = line.split("|")
            return state == "up", sharing != "EXCLUSIVE", preemption == "OFF", int(tier)

        lines = control.run("sinfo", "-h", "-n", self._node, "-o", "%a|%h|%M|%p|%R|%D").splitlines()
        if not (own := [line.rpartition("|")[0] for line in lines if not line.endswith("|0")]):
            raise CannotTellError("the node is in no partition")
        return max(own, key=rank).rpartition("|")[2]

    def _filters(self) -> tuple[str, ...]:
        return "-u", "root", "-n", self._name

    def _list(self) -> dict[str, str]:
        jobs = control.squeue("%A|%T", *self._filters())
        self.made |= {job for job, _ in jobs}
        return {job: state for job, state in jobs if state != "COMPLETING"}
