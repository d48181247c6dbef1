"""Answering a probe from recorded calls, in the place of a vendor's library."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from nodetally_probes.taps import Tap, plain

# NVML's codes, which MetaX's library shares. With either code, a probe loses only that one field.
_NOT_SUPPORTED, _FUNCTION_NOT_FOUND = 3, 13

Call = Mapping[str, Any]


class Player(Tap):
    """Gives each call its latest recorded answer, so that a probe may ask in any order."""

    is_replay = True

    def __init__(self) -> None:
        self._latest: dict[str, Call] = {}
        self._names: set[str] = set()

    def learn(self, calls: Iterable[Call]) -> None:
        """Take in further calls, oldest first."""
        for call in calls:
            self._names.add(call["name"])
            for arguments, part in _one_by_one(call):
                self._latest[json.dumps([call["name"], arguments])] = part

    def library(self, real: Any, error: type[Exception] | None = None) -> Any:
        return _StandIn(self, error)

    def knows(self, name: str) -> bool:
        """Whether a function of that name was ever called."""
        return name in self._names

    def call(self, name: str, error: type[Exception] | None, *arguments: Any) -> Any:
        """Repeat what the library did. A call that was not recorded counts as unsupported."""
        asked = [plain.question(argument, str) for argument in arguments]
        if _is_batch(asked):
            items = ([*asked[:-1], item] for item in asked[-1])
            found = (self._latest.get(json.dumps([name, item])) for item in items)
            return [call and _outcome(call, error) for call in found]
        if (call := self._latest.get(json.dumps([name, asked]))) is None:
            if error is None:
                return _NOT_SUPPORTED
            raise error(_FUNCTION_NOT_FOUND)
        outputs = filter(plain.is_output, arguments)
        for output, data in zip(outputs, call.get("filled", ()), strict=False):
            plain.fill(output, data)
        return _outcome(call, error)


class _StandIn:
    def __init__(self, player: Player, error: type[Exception] | None) -> None:
        self._player, self._error = player, error

    def __getattr__(self, name: str) -> Any:
        # A C library that lacks a function says so by having no such name.
        if self._error is None and not self._player.knows(name):
            raise AttributeError(name)
        return partial(self._player.call, name, self._error)


def _is_batch(arguments: list[Any]) -> bool:
    """A call that asks for a list of things, which differs from one poll to the next."""
    return bool(arguments) and isinstance(arguments[-1], list)


def _one_by_one(call: Call) -> Iterator[tuple[list[Any], Call]]:
    if not _is_batch(arguments := call["arguments"]):
        yield arguments, call
        return
    answers = iter(call.get("answer") or ())
    for item in arguments[-1]:
        yield [*arguments[:-1], item], {**call, "answer": next(answers, None)}


def _outcome(call: Call, error: type[Exception] | None) -> Any:
    match call.get("error"):
        case None:
            return plain.answer(call.get("answer"))
        case int(code) if error:
            raise error(code)
        case "UnicodeDecodeError":
            raise UnicodeDecodeError("utf-8", b"", 0, 0, "the library's answer was no text")
        case other:
            raise RuntimeError(other)
