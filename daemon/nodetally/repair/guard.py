"""Running a repair's command from a process that outlives the repair.

A repair may be killed at any moment. This process then still ends the command, and undoes what was
done around it. It shares the repair's lock, so the daemon keeps off the driver until it has ended.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

from nodetally_probes import launch
from nodetally_probes.linux.children import KILL_WAIT_SECONDS, Child

_KEPT_BYTES = 4096
_STEP_SECONDS = 0.02
_TOGGLE_SECONDS = 30


class Command(NamedTuple):
    """A command, and how long it may take."""

    command: Sequence[str]
    seconds: float = _TOGGLE_SECONDS
    # How much longer it may take once the repair has gone. A reset should not be cut short.
    grace: float = 0
    # Commands to run first, and commands to run last whatever happens.
    before: Sequence[Sequence[str]] = ()
    after: Sequence[Sequence[str]] = ()


class Result(NamedTuple):
    """How a command has ended."""

    # None if the command could not be started, or did not end in time.
    status: int | None
    # The end of what the command printed, or else why there is no status.
    output: str
    was_started: bool = True
    # Whether all of `after` have worked.
    is_undone: bool = False

    @property
    def told(self) -> str:
        """One line for a command that has failed."""
        words = " ".join(self.output.split())
        words = words if len(words) <= 400 else f"{words[:150]} … {words[-250:]}"
        return words if self.status is None else f"exit status {self.status}: {words}".rstrip(": ")


def run_guarded(job: Command, lock: int) -> Result:
    """Run the job in a guard. This returns or raises only once the guard has ended."""
    guard = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(job)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=launch.with_import_path(os.environ),
        pass_fds=[lock],
        start_new_session=True,
    )
    assert guard.stdin and guard.stdout
    try:
        answer = guard.stdout.read()
    finally:
        guard.stdin.close()
        guard.wait()
        guard.stdout.close()
    return Result(*json.loads(answer)) if answer else Result(None, "it was killed")


def run(job: Command, *, is_guard: bool = False) -> Result:
    """Run the job's command alone. A guard's standard input ends as its repair does."""
    with tempfile.TemporaryFile() as output:
        try:
            child = Child(job.command, os.environ, stdout=output, stderr=output)
        except OSError as error:
            return Result(None, f"{job.command[0]} cannot be run: {error.strerror}", False)
        give_up, watched = time.monotonic() + job.seconds, [sys.stdin] if is_guard else []
        try:
            while not child.has_exited and time.monotonic() < give_up:
                if select.select(watched, [], [], _STEP_SECONDS)[0]:
                    give_up, watched = min(give_up, time.monotonic() + job.grace), []
            has_ended = child.has_exited
        finally:
            child.kill()
        status = child.wait(KILL_WAIT_SECONDS)
        if not has_ended:
            return Result(None, f"it did not end within {job.seconds:g} s")
        output.seek(max(output.seek(0, os.SEEK_END) - _KEPT_BYTES, 0))
        return Result(status, output.read().decode(errors="replace"))


def _main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # A handler, unlike SIG_IGN, is not inherited by the command.
        signal.signal(number, lambda *_: None)
    job = Command(*json.loads(sys.argv[1]))
    try:
        for command in job.before:
            run(Command(command))
        is_abandoned = select.select([sys.stdin], [], [], 0)[0]
        result = Result(None, "", False) if is_abandoned else run(job, is_guard=True)
    finally:
        statuses = {run(Command(command)).status for command in job.after}
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(result._replace(is_undone=statuses <= {0})), flush=True)


if __name__ == "__main__":
    _main()
