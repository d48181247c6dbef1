"""Running a check's command once: with no shell, a time limit, and bounded output."""

import contextlib
import os
import re
import selectors
import shutil
import threading
import time
from subprocess import PIPE
from typing import NamedTuple

from nodetally.api import CheckState
from nodetally.settings.schema import SiteCheck
from nodetally.text import printable
from nodetally_probes.linux.children import KILL_WAIT_SECONDS, Child

_STATES = {0: CheckState.OK, 1: CheckState.WARNING, 2: CheckState.CRITICAL}
_UNKNOWN_STATUS = 3
_KEPT_BYTES = 4096
_MESSAGE_CHARACTERS = 300
_STEP_SECONDS = 0.02
# Interpreters exit 2 when they cannot run a script, and that status also means "critical". Their
# own complaint on standard error tells the two apart. A file that a script fails to open is not
# among these, since that may be the very thing that it checks.
_NOT_RUN = re.compile(
    "|".join(
        (
            # dash, bash and BusyBox's ash begin with the script's name and a line number.
            r"\S+: (\S+: )?(line )?\d+: ([Ss]yntax error|unexpected EOF|Bad substitution)",
            r"\S+: (line )?\d+: (Cannot fork|can't fork|Pipe call failed|Out of space)",
            r"\S+: (line )?\d+: (exit|set): .*(Illegal|numeric argument|invalid option)",
            r"\S+: (exit|set): line \d+: [Ii]llegal",
            r"\S*sh: (0: cannot open|0: Can't open|can't open '|syntax error)",
            r"\S*python[\d.]*: can't open file",
            r"Can't open perl script",
        )
    )
)


class CheckOutcome(NamedTuple):
    """The result of one run."""

    state: CheckState
    message: str


def obstacle(check: SiteCheck) -> str | None:
    """Why the command cannot be run by this user, if it cannot."""
    name = check.command[0]
    if (program := shutil.which(name)) is None:
        return (
            f"{name} is not an executable file" if os.path.exists(name) else f"there is no {name}"
        )
    with contextlib.suppress(OSError), open(program, "rb") as file:
        start = file.readline(256)
        if start.startswith(b"#!"):
            # Only spaces and tabs end the name, so a Windows line ending becomes part of it.
            interpreter, *rest = re.split("[ \t]+", os.fsdecode(start[2:]).strip(" \t\n"))
            if interpreter.endswith("/env") and len(rest) == 1 and not rest[0].startswith("-"):
                interpreter = rest[0]
            if not shutil.which(interpreter):
                return f"{program} needs the interpreter {interpreter!r}, which is not there"
        elif not start.startswith(b"\x7fELF"):
            return f"{program} is not a binary, and its first line does not begin with #!"
    return None


class Runner:
    """Runs one check's command, one run at a time."""

    def __init__(self, check: SiteCheck) -> None:
        self._check = check
        self._child: Child | None = None
        self._starting = threading.Lock()
        # A run whose thread gets its turn only after `stop` must start nothing.
        self.is_stopped = False

    def run(self) -> CheckOutcome:
        """Run the command. Returns only once the process has gone: on a dead mount, maybe never."""
        # An interpreter's complaint is recognised in English only.
        env = {**os.environ, "LANGUAGE": "en"}
        try:
            with self._starting:
                if self.is_stopped:
                    return CheckOutcome(CheckState.UNKNOWN, "it was stopped")
                self._child = child = Child(self._check.command, env, stdout=PIPE, stderr=PIPE)
        except OSError as error:
            cause = obstacle(self._check) or f"{self._check.command[0]}: {error.strerror}"
            return CheckOutcome(CheckState.UNKNOWN, f"it cannot be run: {cause}")
        assert child.stdout and child.stderr
        with child.stdout as output, child.stderr as errors:
            try:
                texts = self._collect(child, output.fileno(), errors.fileno())
            finally:
                child.kill()
        while (status := child.status) is None:
            time.sleep(_STEP_SECONDS)
        if texts is None:
            return CheckOutcome(CheckState.UNKNOWN, f"no answer within {self._check.timeout:g}s")
        return _outcome(status, *texts)

    def stop(self) -> None:
        """End the run that is under way, and whatever it has started."""
        self.is_stopped = True
        # A start takes an instant, unless the program lies on a dead mount.
        if self._starting.acquire(timeout=KILL_WAIT_SECONDS):
            self._starting.release()
        if self._child:
            self._child.kill()

    def _collect(self, child: Child, *outputs: int) -> list[bytes] | None:
        """The start of each output. A child may keep them open, so only the exit ends the wait."""
        kept = dict.fromkeys(outputs, b"")
        give_up = time.monotonic() + self._check.timeout
        with selectors.DefaultSelector() as pipes:
            for pipe in kept:
                pipes.register(pipe, selectors.EVENT_READ)
            while True:
                is_late, has_ended = time.monotonic() >= give_up, child.has_exited
                for ready, _ in pipes.select(0 if has_ended else _STEP_SECONDS):
                    if not (chunk := os.read(ready.fd, 1 << 16)):
                        pipes.unregister(ready.fd)
                    elif len(kept[ready.fd]) >= _KEPT_BYTES:
                        # The rest is dropped, at a pace that leaves the daemon its CPU.
                        time.sleep(0.001)
                    kept[ready.fd] = (kept[ready.fd] + chunk)[:_KEPT_BYTES]
                if has_ended or is_late:
                    return list(kept.values()) if has_ended else None


def _outcome(status: int, output: bytes, errors: bytes) -> CheckOutcome:
    complaint = next(filter(_NOT_RUN.match, errors.decode(errors="replace").split("\n")), None)
    if complaint and _STATES.get(status) is CheckState.CRITICAL:
        message = f"it cannot be run: {printable(complaint)}"
        return CheckOutcome(CheckState.UNKNOWN, message[:_MESSAGE_CHARACTERS])
    lines = (output.strip() or errors.strip()).decode(errors="replace").split("\n")
    # Performance data follows the bar.
    message = printable(lines[0].partition("|")[0].strip())[:_MESSAGE_CHARACTERS]
    if status < 0:
        message = f"it was ended by signal {-status}: {message}".removesuffix(": ")
    elif status > _UNKNOWN_STATUS or (status and not message):
        message = f"exit status {status}: {message}".removesuffix(": ")
    return CheckOutcome(_STATES.get(status, CheckState.UNKNOWN), message)
