"""`slurm health-check`, `slurm prolog` and `slurm epilog`."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable
from functools import partial, wraps

import typer

from nodetally.api import CannotTellError, Node, ProbeState
from nodetally.cli.invocation import Url, with_settings
from nodetally.cli.reader import ANSWER_SECONDS, NodeReader
from nodetally.cli.settling import IDLE_SECONDS, once_settled
from nodetally.client.client import StartingError
from nodetally.outputs.check import Status
from nodetally.schedulers.intentions import Intentions
from nodetally.schedulers.slurm import hooks
from nodetally.schedulers.slurm.drain import locked_drain
from nodetally.settings import Loaded
from nodetally.system import logs

# At boot, slurmd runs the health check before the node takes jobs, so a short wait pays.
_START_SECONDS = 15
_log = logging.getLogger("nodetally")

slurm = typer.Typer(no_args_is_help=True, help="Slurm's hooks, which keep jobs off a bad GPU.")


@slurm.command("health-check")
@with_settings
def health_check(loaded: Loaded, url: Url = None) -> None:
    """For HealthCheckProgram: drain the node with our reason, or lift our own drain."""
    logs.configure(loaded.settings)
    reader = NodeReader(loaded, url, masks=False)
    try:
        _wait_for_start(reader)
    except CannotTellError as error:
        _log.info("changing nothing: %s", error)
        return
    with locked_drain(_node_name(), reader.settings.state_folder) as drain:
        # Asked under the lock, or we might lift a drain that another hook has just set.
        hooks.check_health(reader.node(ANSWER_SECONDS), drain)


def _job_hook(command: Callable[..., None]) -> Callable[..., None]:
    """Slurm drains the node for any status but 0, so only an objection to the job may give one."""

    @wraps(command)
    def hook(**arguments: object) -> None:
        if not os.environ.get("SLURM_JOB_GPUS"):
            return
        try:
            command(**arguments)
        except typer.Exit as end:
            # Its cause has been printed.
            if end.exit_code == Status.NO:
                raise
        except Exception:
            _log.exception("the job's GPUs could not be judged")

    return hook


@slurm.command()
@_job_hook
@with_settings
def prolog(loaded: Loaded, url: Url = None) -> None:
    """For Prolog: if the job's GPUs are bad or not clean, drain the node and exit 1."""
    _judge_job(loaded, url, is_prolog=True)


@slurm.command()
@_job_hook
@with_settings
def epilog(loaded: Loaded, url: Url = None) -> None:
    """For Epilog: if the job has left its GPUs bad or not clean, drain the node and exit 1."""
    _judge_job(loaded, url, is_prolog=False)


def _judge_job(loaded: Loaded, url: str | None, is_prolog: bool) -> None:
    logs.configure(loaded.settings)
    # Slurm's variables hold its own numbers, which no runtime would read the same way.
    reader, name, objection = NodeReader(loaded, url, masks=False), _node_name(), None
    ask, job = partial(reader.node, ANSWER_SECONDS), os.environ.get("SLURM_JOB_ID")

    def settle(ids: list[str]) -> Node:
        return node if is_prolog and not node.enforce else once_settled(reader, ids, IDLE_SECONDS)

    try:
        # Only a daemon can clear or convict a suspect.
        waits, seconds = is_prolog and reader.asks_daemon, 2 * loaded.settings.grace
        node = hooks.once_cleared(ask, name, os.environ, seconds) if waits else ask()
        objection = hooks.object_to_job(node, name, os.environ, settle)
        if objection and not node.enforce:
            Intentions().note(f"drain the node over job {job}", objection.why)
            return
        if objection:
            # Before we exit, so that the reason is ours and not Slurm's "Prolog error".
            with locked_drain(name, reader.settings.state_folder) as drain:
                drain.set(*objection)
    except CannotTellError as error:
        _log.warning("%s", error)
    if objection:
        _log.warning("job %s: %s", job, objection.why)
        raise typer.Exit(Status.NO)


def _wait_for_start(reader: NodeReader) -> None:
    def is_starting(node: Node) -> bool:
        return any(probe.state is ProbeState.STARTING for probe in node.probes)

    give_up = time.monotonic() + _START_SECONDS
    while reader.asks_daemon and time.monotonic() < give_up:
        with contextlib.suppress(StartingError):
            if not is_starting(reader.ask()):
                return
        time.sleep(0.1)


def _node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
