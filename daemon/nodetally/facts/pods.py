"""What the kubelet says of the devices that it has given out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nodetally.api import Pod


@dataclass(frozen=True)
class Assignments:
    """The pods that have each device, by its canonical id."""

    pods: Mapping[str, tuple[Pod, ...]] = field(default_factory=dict)
