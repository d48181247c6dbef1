"""Starting Ray on this node, with our arguments merged into the user's."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

from nodetally.api import RefusedError
from nodetally.outputs import ray

# Ray adds the type of the first card that it finds to whatever it is given, and no flag stops
# it. On a mixed host that would draw H100 jobs to a node of L4s, and if that card is lost, Ray
# does not start at all. This runs Ray's own launcher with that one guess switched off; the
# processes that the launcher starts are not affected.
_WITHOUT_TYPE_DETECTION = """
import runpy, sys
try:
    from ray._private.accelerators import get_all_accelerator_managers
    for manager in get_all_accelerator_managers():
        manager.get_current_node_accelerator_type = staticmethod(lambda: None)
except ImportError:
    print("nodetally: this Ray may add a type of its own finding", file=sys.stderr)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Flags with a value that only a head takes, or that name a port which the head then holds.
_OF_HEAD = (
    "--address",
    "--autoscaling-config",
    "--dashboard-agent-grpc-port",
    "--dashboard-agent-listen-port",
    "--dashboard-host",
    "--dashboard-port",
    "--include-dashboard",
    "--metrics-export-port",
    "--node-manager-port",
    "--node-name",
    "--object-manager-port",
    "--port",
    "--ray-client-server-port",
    "--redis-shard-ports",
    "--runtime-env-agent-port",
    "--system-config",
)


def find_launcher() -> str:
    """The user's own `ray`. Raises RefusedError."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if (launcher := shutil.which("ray", path=path)) is None:
        raise RefusedError("there is no `ray` on PATH")
    return launcher


def start_command(
    launcher: str, node: ray.RayNode, arguments: list[str], *, detect_type: bool = True
) -> list[str]:
    """The whole command. What the user should know about it is added to the node's notes."""
    command = [launcher, "start", *arguments, *node.arguments()]
    if node.has_foreign_type or node.env or not detect_type:
        if python := _interpreter(launcher):
            command = [python, "-c", _WITHOUT_TYPE_DETECTION, *command]
        else:
            node.notes.append("Ray may add the type of another card; select by label")
    return command


def execute(command: list[str], node: ray.RayNode) -> NoReturn:
    """Replace this process with the command, under the node's variables. Raises RefusedError."""
    try:
        os.execve(command[0], command, environment(node))
    except OSError as error:
        raise RefusedError(f"{command[0]} cannot be run: {error.strerror}") from None


def environment(node: ray.RayNode) -> dict[str, str]:
    """This process's environment, with the variables that show Ray the node's devices."""
    return {name: v for name, v in os.environ.items() if name not in node.unset} | node.env


def beside_head(arguments: list[str]) -> list[str]:
    """A head's arguments, less those that a second node on its host must not have."""
    kept, remaining = ["--dashboard-agent-listen-port=0"], iter(arguments)
    for argument in remaining:
        flag, equals, _ = argument.partition("=")
        if flag in _OF_HEAD and not equals:
            next(remaining, None)
        elif flag not in (*_OF_HEAD, "--head", "--no-monitor"):
            kept.append(argument)
    return kept


def absorb(node: ray.RayNode, arguments: list[str]) -> list[str]:
    """Move the user's resources and labels into `node`, and return their other arguments."""
    sizes = {f"--{flag}": name for name, flag in ray.FLAGS.items()}
    rest, remaining = [], iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag not in (*sizes, "--resources", "--labels"):
            rest.append(argument)
            continue
        value = value if equals else next(remaining, "")
        try:
            if flag == "--resources":
                node.resources |= _mapping(value, (int, float))
            elif flag == "--labels" and value.lstrip().startswith("{"):
                node.labels |= _mapping(value, (str,))
            elif flag == "--labels":
                node.labels |= dict(pair.strip().split("=") for pair in value.split(",") if pair)
            else:
                node.resources[sizes[flag]] = int(value)
        except ValueError:
            raise RefusedError(f"{flag}: Ray cannot read {value!r}") from None
    return rest


def _mapping(text: str, kinds: tuple[type, ...]) -> dict[str, Any]:
    found = json.loads(text)
    if not isinstance(found, dict) or not all(isinstance(v, kinds) for v in found.values()):
        raise ValueError(text)
    return found


def _interpreter(launcher: str) -> str | None:
    """The Python that a console script runs under, if its first line says."""
    with open(launcher, "rb") as file:
        words = os.fsdecode(file.readline(4096)).removeprefix("#!").split()
    return shutil.which(words[-1]) if words and Path(words[-1]).name.startswith("python") else None
