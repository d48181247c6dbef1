"""Starting this package in a child process, and telling how that ended."""

import os
import signal
import sys
from collections.abc import Mapping

COMMAND = (sys.executable, "-P", "-m", "nodetally_probes")
# The exit status of a child that survived importing a plug-in. It is not 0, because the plug-in
# might exit with 0 itself.
SURVIVED = 86
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


def with_import_path(environ: Mapping[str, str]) -> dict[str, str]:
    """Add our import path, but not the working folder, which `python -m` puts on it."""
    home = os.path.dirname(os.path.dirname(__file__))
    try:
        here = os.getcwd()
    except OSError:
        here = ""
    path = [entry for entry in sys.path if entry and (entry != here or entry == home)]
    return {**environ, "PYTHONPATH": os.pathsep.join(path)}


def is_crash(status: int | None) -> bool:
    """Whether the child's own code ended it, and not an operator or the out-of-memory killer."""
    return status is not None and (status > 0 or -status in _CRASHES)
