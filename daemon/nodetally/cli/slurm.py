"""`slurm health-check`, `slurm prolog` and `slurm epilog`."""

import logging
import os
from collections.abc import Callable
from functools import wraps

import typer

from nodetally.cli.invocation import Url, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.outputs.check import Status
from nodetally.schedulers.slurm import hooks
from nodetally.settings import Loaded
from nodetally.system import logs

_log = logging.getLogger("nodetally")

slurm = typer.Typer(no_args_is_help=True, help="Slurm's hooks, which keep jobs off a bad GPU.")


@slurm.command("health-check")
@with_settings
def health_check(loaded: Loaded, url: Url = None) -> None:
    """For HealthCheckProgram: drain the node with our reason, or lift our own drain."""
    logs.configure(loaded.settings)
    hooks.check_health(_daemon(loaded, url))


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
    if not hooks.passes_job(_daemon(loaded, url), os.environ, is_prolog=is_prolog):
        raise typer.Exit(Status.NO)


def _daemon(loaded: Loaded, url: str | None) -> NodeReader:
    # Slurm's variables hold its own numbers, which no runtime would read the same way.
    return NodeReader(loaded, url, masks=False)
