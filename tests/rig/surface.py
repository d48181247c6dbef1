"""Every name that a program may rely on. `python -m rig.surface` prints them, for a release."""

from types import SimpleNamespace

import typer

from nodetally import policy
from nodetally.cli import app
from nodetally.outputs import dcgm, metrics
from nodetally.settings import Settings
from nodetally.web.app import create_app


def _commands(command, words):
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            yield f"flag {words} {flag}"
    for name, below in getattr(command, "commands", {}).items():
        yield from _commands(below, f"{words} {name}")


def names():
    root = typer.main.get_command(app)
    root.make_context("nodetally", [], resilient_parsing=True)
    yield from _commands(root, "nodetally")
    yield from (f"setting {name}" for name in Settings.model_fields)
    yield from (f"reason {code}" for code in policy.RULES)
    for row in (*metrics.ROWS, *dcgm.ROWS):
        yield from (f"metric {row.name} {label}".strip() for label in ("", *row.labels))
    schema = create_app(SimpleNamespace(settings=Settings()), None).openapi()
    for path, operations in schema["paths"].items():
        parameters = (parameter["name"] for parameter in operations["get"].get("parameters", ()))
        yield from (f"route {path} {name}".strip() for name in ("", *parameters))
    for name, shape in schema["components"]["schemas"].items():
        yield from (f"json {name} {part}" for part in shape.get("properties") or shape["enum"])


def grouped():
    """One line for each owner, with its names after a colon."""
    lines = {}
    for name in names():
        owner, _, last = name.rpartition(" ")
        lines.setdefault(owner, []).append(last)
    return [f"{owner}: {' '.join(found)}" for owner, found in lines.items()]


if __name__ == "__main__":
    print(*grouped(), sep="\n")
