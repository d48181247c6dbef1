"""The health check: it drains the node or holds its bad GPUs, and undoes that after a repair."""

import contextlib
import logging
import time
from collections.abc import Mapping
from functools import cached_property

from nodetally.api import CannotTellError, Node, Occupancy, ProbeState, Verdict
from nodetally.client.client import StartingError
from nodetally.outputs.asking import ANSWER_SECONDS, Asker
from nodetally.schedulers.intentions import Intentions
from nodetally.schedulers.slurm import causes, jobs, record
from nodetally.schedulers.slurm.drain import Drain
from nodetally.schedulers.slurm.gres import Gres, read_gres
from nodetally.schedulers.slurm.placeholders import Placeholders
from nodetally.schedulers.slurm.record import Hold, HookRecord, RecordKeeper, Setback
from nodetally.text import listed
from nodetally.verdicts import is_hidden
from nodetally_probes.linux.sysfs import read_text

# At boot, slurmd runs the health check before the node takes jobs, so a short wait pays.
_START_SECONDS = 15
# Each try at a hold submits jobs, so after a failure the next try is delayed.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 5, 300
_log = logging.getLogger("nodetally")


def check_health(daemon: Asker, name: str, environ: Mapping[str, str]) -> None:
    """Raises CannotTellError if Slurm cannot be asked or told."""
    settings, node = daemon.settings, None
    _wait_for_start(daemon)
    with record.opened(name, settings) as recorder:
        try:
            # The daemon is asked under the lock, or we might lift a drain that
            # another hook has just set.
            node = daemon.node(ANSWER_SECONDS)
        except CannotTellError as error:
            _log.info("the daemon cannot tell: %s", error)
        gres = read_gres(node, name, environ) if node else Gres([], [])
        boot_id = read_text(settings.host_root / "proc/sys/kernel/random/boot_id")
        is_out = node is not None and causes.why_out(node, gres)
        if not is_out and boot_id and recorder.record == HookRecord(boot_id=boot_id):
            return
        isolates, enforces = settings.slurm.isolate == "gpu", (node or settings).enforce
        if recorder.record.boot_id != boot_id:
            # The record may have been lost, so placeholders may exist that it does not list.
            may_have_some = recorder.record.has_placeholders or isolates
            recorder.update(boot_id=None, setback=Setback(), has_placeholders=may_have_some)
        recorder.update(holds=_holds(gres, recorder.record, adds=enforces) if isolates else {})
        _Check(name, recorder, node, gres).run(isolates=isolates, enforces=enforces)
        recorder.update(boot_id=boot_id)


def _holds(gres: Gres, before: HookRecord, *, adds: bool) -> dict[int, Hold]:
    """A GPU is held from when it is barred until it is known to be fine."""
    holds = dict(before.holds)
    for number, gpu in enumerate(gres.row):
        if gpu and causes.is_barred(gpu):
            is_own = gpu.own_fault or gpu.has_reason("cordoned", "excluded")
            if number in holds or (adds and is_own):
                earlier = holds.get(number, Hold(""))
                holds[number] = Hold(causes.of_device(gpu) if is_own else earlier.why, earlier.job)
        elif gpu and (gpu.verdict is Verdict.FINE or is_hidden(gpu)):
            holds.pop(number, None)
    is_complete = bool(gres.row) and not gres.nameless
    return {n: hold for n, hold in holds.items() if n < len(gres.row) or not is_complete}


class _Check:
    """One run that has to ask the controller. `node` is None while the daemon is away."""

    def __init__(self, name: str, recorder: RecordKeeper, node: Node | None, gres: Gres) -> None:
        self._name, self._recorder, self._node, self._gres = name, recorder, node, gres
        self._drain, self._placeholders = Drain(name, recorder), Placeholders(name, recorder)
        held = [hold.why for hold in recorder.record.holds.values()]
        self._why = (node and causes.why_out(node, gres)) or listed(held)

    def run(self, *, isolates: bool, enforces: bool) -> None:
        node, drain, why = self._node, self._drain, self._why
        if why and not enforces:
            Intentions().note("hold a GPU" if isolates else "drain the node", why)
        elif why and not (isolates and self._can_be_held()):
            drain.set(why)
        elif any(map(causes.is_barred, self._gres.nameless)):
            drain.set(f"{why}; not held: its number in Slurm is unknown")
        elif self._placeholders.unheld():
            self._hold()
        elif doubts := self._doubts():
            _log.info("changing nothing: %s", doubts)
        else:
            drain.lift(f"{why}, which is held" if why else "nothing is out")
        self._placeholders.tidy(keep_holds=not (drain.is_drained or drain.is_in_maintenance))
        if enforces and node and any(device.own_fault for device in node.devices):
            jobs.tell_running(self._jobs, self._gres, self._name, self._recorder)
        elif not self._doubts():
            self._recorder.update(gpus_of={}, told=())
        if not self._placeholders.unheld():
            self._recorder.update(setback=Setback())

    def _can_be_held(self) -> bool:
        if self._drain.is_in_maintenance:
            return False
        return self._node is None or causes.is_of_single_gpus(self._node, self._gres)

    def _doubts(self) -> str:
        """What keeps us from lifting the drain; empty if nothing does."""
        if self._node is None:
            return "the daemon does not answer"
        found = filter(None, map(self._node.find, self._recorder.record.unclean))
        # A GPU that is barred gets no job, so it need not be clean until it is back.
        usable = (d for d in found if d.in_capacity and not causes.is_barred(d))
        unclean = (d for d in usable if d.occupancy is not Occupancy.IDLE)
        return listed([*causes.doubts(self._node), *(f"{d.id} is not clean" for d in unclean)])

    @cached_property
    def _jobs(self) -> list[jobs.Job]:
        """The node's jobs, except our placeholders."""
        ours = self._placeholders.made
        return [job for job in jobs.jobs_on(self._name, self._recorder) if job.id not in ours]

    def _obstacle(self) -> str:
        if doubts := self._doubts():
            return doubts
        if len(self._recorder.record.holds) >= len(self._gres.row):
            return "no GPU would be left"
        for job in self._jobs:
            # The job's epilog may be about to fail, and Slurm would then drain the node for good.
            if job.is_ending:
                return f"job {job.id} is ending"
            if {*job.gpus} & {*self._placeholders.unheld()}:
                return f"job {job.id} is on it"
        setback = self._recorder.record.setback
        is_due = time.monotonic() >= setback.until or setback.jobs != tuple(
            j.id for j in self._jobs
        )
        return "" if is_due else setback.why

    def _hold(self) -> None:
        if obstacle := self._obstacle():
            self._drain.set(f"{self._why}; not held: {obstacle}")
            return
        self._drain.set(self._why)
        try:
            self._placeholders.make(self._drain, len(self._gres.row))
        except CannotTellError as error:
            # The node must be drained again before the reservation that fences it is removed.
            self._drain.look()
            self._drain.set(f"{self._why}; not held: {error}")
            self._placeholders.look()
            earlier, ids = self._recorder.record.setback, tuple(job.id for job in self._jobs)
            seconds = min(2 * earlier.seconds or _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
            self._recorder.update(
                setback=Setback(str(error), ids, seconds, time.monotonic() + seconds)
            )


def _wait_for_start(daemon: Asker) -> None:
    give_up = time.monotonic() + _START_SECONDS
    with contextlib.suppress(CannotTellError):
        while daemon.asks_daemon and time.monotonic() < give_up:
            with contextlib.suppress(StartingError):
                probes = daemon.node(ANSWER_SECONDS).probes
                if all(probe.state is not ProbeState.STARTING for probe in probes):
                    return
            time.sleep(0.1)
