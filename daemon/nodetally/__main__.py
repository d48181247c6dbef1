"""The entry point, and `python -m nodetally`."""

import io
import signal
import sys


def main() -> None:
    """Run a command."""
    if sys.argv[1:2] == ["serve"]:
        # Until the daemon has its handler, SIGHUP would end it. So hold the signal back.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A device's name or a log's line must not end a command where the locale is ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    from nodetally.cli import app

    app(prog_name="nodetally")


if __name__ == "__main__":
    main()
