"""Writing down each call into a vendor's library, with its answer or error and its duration."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nodetally_probes.taps import plain
from nodetally_probes.taps.files import FileRecorder


class Recorder(FileRecorder):
    """A worker's tap. It also notes each call beforehand, since the call may hang or crash."""

    def __init__(self, folder: Path, root: Path, vendor: str) -> None:
        super().__init__(folder / f"{vendor}-{os.getpid()}", root)
        self._vendor, self._numbers = vendor, itertools.count()
        self._handles: dict[int | None, str] = {}

    def library(self, real: Any, error: type[Exception] | None = None) -> Any:
        return real and _Tapped(real, self._call)

    def _call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        asked = [plain.question(argument, self._name_of) for argument in arguments]
        note = partial(
            self.write, number=next(self._numbers), vendor=self._vendor, name=name, arguments=asked
        )
        note()
        began = time.monotonic()
        try:
            answer = function(*arguments)
        except Exception as error:
            code = getattr(error, "value", None)
            cause = code if isinstance(code, int) else type(error).__name__
            note(seconds=round(time.monotonic() - began, 6), error=cause)
            raise
        seconds = round(time.monotonic() - began, 6)

        def name_anew(address: int | None) -> str:
            """Name a handle by the call that made it, as its address differs by process."""
            origin = (part.get("handle") if isinstance(part, dict) else part for part in asked)
            self._handles[address] = "/".join(map(str, origin))
            return self._handles[address]

        filled = [plain.plain(a, self._name_of) for a in arguments if plain.is_output(a)]
        note(seconds=seconds, answer=plain.plain(answer, name_anew), filled=filled)
        return answer

    def _name_of(self, address: int | None) -> str:
        return self._handles.get(address, "?")


class _Tapped:
    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        self._real, self._call = real, call

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name, getattr(self._real, name))
