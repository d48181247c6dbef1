"""A library's arguments and answers as plain data, and back."""

import ctypes
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

_BY_REFERENCE = type(ctypes.byref(ctypes.c_int()))
_RECORDS = (ctypes.Structure, ctypes.Union)


class Handle(NamedTuple):
    """Stands for a device's handle in a replay."""

    name: str


# Gives the name of the handle at an address.
Naming = Callable[[int | None], str]


def plain(value: Any, name_of: Naming) -> Any:
    """Numbers, text, lists and dictionaries. An address becomes `{"handle": name}`."""
    if isinstance(value, Handle):
        return {"handle": value.name}
    if isinstance(value, ctypes._Pointer | ctypes.c_void_p):
        return {"handle": name_of(ctypes.cast(value, ctypes.c_void_p).value)}
    if isinstance(value, _BY_REFERENCE):
        return plain(getattr(value, "_obj", None), name_of)
    if isinstance(value, ctypes._SimpleCData | ctypes.Array) and hasattr(value, "value"):
        return plain(value.value, name_of)
    if isinstance(value, ctypes.Array):
        # Most of a buffer is never filled in.
        used = math.ceil(len(bytes(value).rstrip(b"\0")) / ctypes.sizeof(value._type_))
        return plain(value[:used], name_of)
    if isinstance(value, _RECORDS):
        return {name: plain(_member(value, name), name_of) for name, *_ in value._fields_}
    if isinstance(value, list | tuple):
        return [plain(item, name_of) for item in value]
    if isinstance(value, bytes):
        text = value.decode(errors="replace")
        return text if text.encode() == value else {"hex": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, int | float | str):
        return value
    return {name: plain(part, name_of) for name, part in getattr(value, "__dict__", {}).items()}


def is_output(argument: object) -> bool:
    """Whether the library is to fill the argument in."""
    return isinstance(argument, (_BY_REFERENCE, ctypes.Array, *_RECORDS))


def question(argument: Any, name_of: Naming) -> Any:
    """What of an argument tells one call from another. For an output, that is only a size."""
    if not is_output(argument):
        return plain(argument, name_of)
    target = getattr(argument, "_obj", argument)
    return {"out": target.value if isinstance(target, ctypes._SimpleCData) else None}


def answer(data: Any) -> Any:
    """An object that a probe can use as it would use the binding's."""
    match data:
        case {"handle": str(name)}:
            return Handle(name)
        case {"hex": str(digits)}:
            return bytes.fromhex(digits)
        case dict():
            return SimpleNamespace(**{name: answer(part) for name, part in data.items()})
        case list():
            return [answer(item) for item in data]
    return data


def fill(argument: Any, data: Any) -> None:
    """Fill in an output. Only ctypes' own setters are used, so no data can write past its end."""
    target = getattr(argument, "_obj", argument)
    if isinstance(target, _RECORDS):
        for name in (name for name, *_ in target._fields_ if name in data):
            if is_output(member := _member(target, name)):
                fill(member, data[name])
            else:
                setattr(target, name, _scalar(data[name]))
    elif hasattr(target, "value"):
        target.value = _scalar(data)
    else:
        ctypes.memset(target, 0, ctypes.sizeof(target))
        for place, item in enumerate(data[: len(target)]):
            if is_output(target[place]):
                fill(target[place], item)
            else:
                target[place] = _scalar(item)


def _scalar(data: Any) -> Any:
    return data.encode() if isinstance(data, str) else answer(data) or 0


def _member(record: Any, name: str) -> Any:
    """A field, read without the binding's getter, which raises for bytes that are not text."""
    return getattr(type(record), name).__get__(record)
