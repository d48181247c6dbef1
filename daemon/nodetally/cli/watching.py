"""`show --watch`."""

import contextlib
import time

from rich.console import Group
from rich.live import Live

from nodetally.cli import tables
from nodetally.cli.source import Source
from nodetally.outputs.verdict import CannotTellError


def keep_showing(source: Source) -> None:
    """Redraw until interrupted. In a pipe, print one frame after another."""
    console = tables.console()
    # Asking the daemon is cheap; probing is not.
    pause = 1 if source.asks_daemon else source.settings.interval
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=console, screen=console.is_terminal, auto_refresh=False) as live,
    ):
        while True:
            if console.is_terminal:
                live.update(_frame(source), refresh=True)
            else:
                console.print(_frame(source))
            time.sleep(pause)


def _frame(source: Source) -> Group:
    clock = tables.text(f"{time.strftime('%H:%M:%S')}  Ctrl-C ends", "dim")
    try:
        node = source.node()
    except CannotTellError as error:
        # Better nothing than old numbers that look live.
        return Group(clock, tables.text(f"NO DATA: {error}", "bold red"))
    return Group(clock, *(tables.text(w, "yellow") for w in node.warnings), tables.overview(node))
