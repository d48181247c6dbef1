"""The child processes: `python -m nodetally_probes ARGUMENTS`.

`VENDOR` is a worker, `VENDOR UUID ADDRESS` is a device's self-test, `--replay` runs the probes on a
recording, and `--import NAME` finds out whether a plug-in can be imported safely.
"""

import os
import resource
import sys


def main() -> None:
    # Native code prints to stdout, so the protocol moves aside before anything is imported.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # A probe that crashes is retried until it is repaired, so its core files would fill a disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    if sys.argv[1] == "--import":
        _try_importing(sys.argv[2])
    elif sys.argv[1] == "--replay":
        from nodetally_probes.worker import replay

        replay.run(output)
    elif sys.argv[2:]:
        from nodetally_probes.worker.self_test import run_self_test

        run_self_test(sys.argv[1], sys.argv[2], sys.argv[3], output)
    else:
        from nodetally_probes.worker.main import run

        run(sys.argv[1], output)
    # Not sys.exit: a library's exit handlers may wait for a thread that is hung in it.
    os._exit(0)


def _try_importing(name: str) -> None:
    from nodetally_probes import launch
    from nodetally_probes.vendors.plugins import load_plugin

    try:
        load_plugin(name)
    finally:
        # An exception does no harm. The parent meets it too, and reports it.
        os._exit(launch.SURVIVED)


if __name__ == "__main__":
    main()
