"""Starting the command by a fork from a process that has done its imports, which take a second."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path


class Forked:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, arguments, env, log_file):
        self._status_file = log_file.with_suffix(".status")
        order = [arguments, env, str(log_file), str(self._status_file)]
        print(json.dumps(order), file=_server().stdin, flush=True)
        self.pid = int(_server().stdout.readline())

    @property
    def returncode(self):
        status = self._status_file.exists() and self._status_file.read_text()
        return int(status) if status else None

    def poll(self):
        return self.returncode

    def wait(self, timeout):
        give_up = time.monotonic() + timeout
        while self.returncode is None:
            if time.monotonic() > give_up:
                raise subprocess.TimeoutExpired("nodetally", timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server():
    """It ends when its input does, with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes)


def _run(arguments, env, log_file):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log_file, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    sys.modules["nodetally.__main__"].main()


def _serve():
    for module in ("__main__", "cli.serving", "service", "server.serving"):
        __import__(f"nodetally.{module}")
    # Or each child would copy all of these pages to collect them, above all as it exits.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        *order, status_file = json.loads(line)
        if os.fork():
            continue
        # This process stays as the parent, to tell the exit status.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if (pid := os.fork()) == 0:
            return _run(*order)
        print(pid, flush=True)
        status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        sign = 1 if status.si_code == os.CLD_EXITED else -1
        Path(status_file).write_text(str(sign * status.si_status))
        # Only now is its id free for another process.
        os.waitpid(pid, 0)
        os._exit(0)
    return None


if __name__ == "__main__":
    _serve()
