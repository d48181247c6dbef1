"""Asking Slurm, and telling it, through its own commands. Each call may raise CannotTellError."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from nodetally.api import CannotTellError
from nodetally.schedulers.slurm.conf import expand

# Hooks get no PATH.
_FOLDERS = ("/usr/local/bin", "/usr/bin", "/opt/slurm/bin", "/opt/slurm/current/bin")
# Slurm gives a health check 60 s in all.
_TIMEOUT_SECONDS = 12
# The states for which sinfo's one word hides no flag that matters, except DOWN behind a drain.
_OPEN, _DRAINED = ("idle", "mixed", "allocated", "completing", "planned"), ("drained", "draining")


class NodeState(NamedTuple):
    """A node as slurmctld sees it."""

    # Such as DOWN, DRAIN and NOT_RESPONDING.
    flags: frozenset[str]
    reason: str
    # What a reboot is to end in, such as RESUME or DOWN; empty if none was named.
    next_state: str = ""


def node_state(name: str) -> NodeState:
    """The cheap way to ask: sinfo loads one node, where scontrol loads the whole cluster."""
    state, _, reason = (
        run("sinfo", "-h", "-n", name, "-o", "%T|%E").partition("\n")[0].partition("|")
    )
    # A hyphen marks a node that the scheduler has plans for.
    if state.removesuffix("-") in _OPEN and reason == "none":
        return NodeState(frozenset(), "")
    return NodeState(frozenset({"DRAIN"}), reason) if state in _DRAINED else whole_node_state(name)


def whole_node_state(name: str) -> NodeState:
    """The node's state with every flag, from scontrol."""
    text = run("scontrol", "show", "node", name)
    if not (state := re.search(r"^\s+State=(\S+)", text, re.MULTILINE)):
        raise CannotTellError(f"scontrol does not know the node {name}")
    # Who set the reason, and when, follows it in brackets. Only its first line is read.
    reason = re.search(r"^\s+Reason=(.*?)(?: \[[^\[\]]*@[^\[\]]*\])?$", text, re.MULTILINE)
    flags = frozenset(re.findall(r"[A-Z_]+", state[1]))
    next_state = re.search(r"^\s+NextState=(\S+)", text, re.MULTILINE)
    return NodeState(flags, reason[1] if reason else "", next_state[1] if next_state else "")


def update_node(name: str, **values: str) -> None:
    """Set a node's `State` or `Reason`."""
    run("scontrol", "update", f"NodeName={name}", *(f"{k}={value}" for k, value in values.items()))


def squeue(format: str, *filters: str) -> list[list[str]]:
    """The fields of each job. `format` must separate them with `|`."""
    return [line.split("|") for line in run("squeue", "-h", "-o", format, *filters).splitlines()]


def of_job(job: str, field: str) -> str:
    """A field that has a line of its own, such as `StdErr`; empty if the job has none."""
    found = re.search(rf"^\s+{field}=(.*)", run("scontrol", "show", "job", job), re.MULTILINE)
    return found[1].rstrip() if found else ""


def shares_its_gpus(job: str) -> bool:
    """Whether a job asked for shards or MPS, and not for whole GPUs."""
    text = run("scontrol", "show", "job", job)
    return bool(re.search(r"^\s+TresPer\w+=.*\bgres[:/](?:shard|mps)\b", text, re.MULTILINE))


def gpus_of(job: str, name: str) -> tuple[int, ...]:
    """The numbers of the GPUs that a job has on a node, whole or in part."""
    text, numbers = run("scontrol", "-d", "show", "job", job), set()
    for nodes, gres in re.findall(r"^\s+Nodes=(\S+) .*\bGRES=(\S*)", text, re.MULTILINE):
        for places in re.findall(r"\b(?:gpu|shard|mps)\b[^(),]*\(([^)]*)\)", gres):
            if name not in expand(nodes):
                continue
            if places.startswith("IDX:"):
                numbers |= set(map(int, expand(f"[{places}]")))
            else:
                # Shares are listed for each GPU, as in `0/5,2/5`.
                numbers |= {n for n, share in enumerate(places.split(",")) if share[:2] != "0/"}
    return tuple(sorted(numbers))


def run(command: str, *arguments: str) -> str:
    """What one of Slurm's commands prints."""
    path = os.pathsep.join(filter(None, (os.environ.get("PATH"), *_FOLDERS)))
    if (program := shutil.which(command, path=path)) is None:
        raise CannotTellError(f"there is no {command} in {path}; set PATH")
    try:
        done = subprocess.run(
            [program, *arguments], capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotTellError(f"{command}: {error}") from None
    if done.returncode:
        complaint = " ".join((done.stderr or done.stdout).split()).removeprefix(f"{command}: ")
        raise CannotTellError(f"{command}: {complaint}")
    return done.stdout
