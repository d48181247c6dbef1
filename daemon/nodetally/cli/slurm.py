"""`slurm health-check`, `slurm prolog` and `slurm epilog`."""

import logging
import os
import socket
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from nodetally.cli.invocation import Url, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.outputs.check import Status
from nodetally.schedulers.slurm import conf
from nodetally.schedulers.slurm.health_check import check_health
from nodetally.schedulers.slurm.job_hooks import passes_job
from nodetally.settings import Loaded
from nodetally.system import logs

_Refusal = Annotated[
    int,
    typer.Option(min=1, max=125, help="Exit so for a refusal. A Python that cannot start exits 1."),
]
_log = logging.getLogger("nodetally")

slurm = typer.Typer(no_args_is_help=True, help="Slurm's hooks, which keep jobs off a bad GPU.")


@slurm.command("health-check")
@with_settings
def health_check(loaded: Loaded, url: Url = None) -> None:
    """For HealthCheckProgram: drain the node or hold its bad GPUs, and undo that after a repair."""
    if "SLURM_CONF" not in os.environ and (file := conf.of_slurmd()):
        os.environ["SLURM_CONF"] = file
    check_health(_daemon(loaded, url), _node_name(), os.environ)


def _job_hook(command: Callable[..., None]) -> Callable[..., None]:
    """Slurm drains the node for any status but 0, so only an objection to the job may give one."""

    @wraps(command)
    def hook(**arguments: Any) -> None:
        if not os.environ.get("SLURM_JOB_GPUS"):
            return
        try:
            command(**arguments)
        except typer.Exit as end:
            # The command has printed why it ends.
            if end.exit_code == Status.NO:
                raise typer.Exit(arguments["refusal_status"]) from None
        except Exception:
            _log.exception("the job's GPUs could not be judged")

    return hook


@slurm.command()
@_job_hook
@with_settings
def prolog(loaded: Loaded, url: Url = None, refusal_status: _Refusal = 1) -> None:
    """For Prolog: if the job's GPUs are bad or not clean, drain the node and exit 1."""
    if not passes_job(_daemon(loaded, url), _node_name(), os.environ, is_prolog=True):
        raise typer.Exit(Status.NO)


@slurm.command()
@_job_hook
@with_settings
def epilog(loaded: Loaded, url: Url = None, refusal_status: _Refusal = 1) -> None:
    """For Epilog: if the job has left its GPUs bad or not clean, drain the node and exit 1."""
    if not passes_job(_daemon(loaded, url), _node_name(), os.environ, is_prolog=False):
        raise typer.Exit(Status.NO)


def _daemon(loaded: Loaded, url: str | None) -> NodeReader:
    logs.configure(loaded.settings)
    # Slurm's variables hold its own numbers, which no runtime would read the same way.
    return NodeReader(loaded, url, masks=False)


def _node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
