"""The table `[baseline]`: what this kind of node should be. What it leaves out is not checked."""

import re
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from nodetally.settings import values

_T = TypeVar("_T")
# Where the cards of a good node differ, any of several values will do.
_Any = Annotated[
    tuple[_T, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])
]
_Count = Annotated[int, PlainValidator(values.count)]
_Number = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _port_kind(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w+ [0-9.]+ Gb/s", value):
        raise ValueError('a kind of port is a link layer and a rate, like "InfiniBand 400 Gb/s"')
    return value


class CardBaseline(BaseModel):
    """What the cards of one model should be."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    count: _Count | None = None
    memory_mib: _Any[_Number] = ()
    driver: _Any[str] = ()
    firmware: _Any[str] = ()
    links: _Any[_Count] = ()
    pcie_width: _Any[_Count] = ()
    pcie_generation: _Any[_Count] = ()
    power_limit_watts: _Any[_Number] = ()
    ecc: _Any[bool] = ()
    persistence: _Any[bool] = ()


class Baseline(BaseModel):
    """Cards by their product's name, and how many ports of each kind are active."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    cards: dict[str, CardBaseline] = Field(default_factory=dict, max_length=64)
    ports: dict[Annotated[str, PlainValidator(_port_kind)], _Count] = Field(
        default_factory=dict, max_length=64
    )
