"""`serve` and `check-config`."""

import json
from collections.abc import Iterator
from decimal import Decimal

from pydantic import BaseModel

from nodetally.api.quantity import plain
from nodetally.cli.invocation import say, with_settings
from nodetally.settings import Loaded, SettingsError
from nodetally.settings.values import Address
from nodetally.system import credentials
from nodetally.text import printable


@with_settings
def serve(loaded: Loaded) -> None:
    """Run the daemon: poll the accelerators, and serve the map and the metrics over HTTP."""
    from nodetally import service

    for remark in loaded.remarks:
        say(remark)
    service.serve(loaded.settings)


@with_settings
def check_config(loaded: Loaded) -> None:
    """Check the settings, and print each value with where it came from."""
    from nodetally.sources.checks.command import obstacle

    credentials.for_server(loaded.settings)
    if unrunnable := [
        f"{loaded.origins['checks', name, 'command']}: checks.{name}.command: {cause}"
        for name, check in loaded.settings.checks.items()
        if (cause := obstacle(check))
    ]:
        raise SettingsError(*unrunnable)
    lines = [(_assignment(keys, value), keys) for keys, value in _leaves(dict(loaded.settings))]
    width = min(max(len(line) for line, _ in lines), 60)
    for line, keys in lines:
        print(printable(f"{line:{width}}  # {loaded.origins.get(keys, 'default')}"))
    for remark in loaded.remarks:
        say(remark)
    say(f"the settings are valid ({loaded.file or 'no file'})")


def _leaves(
    table: dict[str, object], above: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], object]]:
    for key, value in table.items():
        if isinstance(value, dict | BaseModel):
            yield from _leaves(dict(value), (*above, key))
        else:
            yield (*above, key), value


def _assignment(keys: tuple[str, ...], value: object) -> str:
    """A line of TOML; for a setting that has no value, a comment."""
    name = ".".join(key if key.isidentifier() else json.dumps(key) for key in keys)
    if value is None or (keys[0] == "repair" and not value):
        return f"# {name} is not set"
    if isinstance(value, float):
        value = f"{value:g}s"
    elif isinstance(value, Decimal):
        value = plain(value)
    elif isinstance(value, Address):
        value = str(value)
    return f"{name} = {json.dumps(value, default=str)}"
