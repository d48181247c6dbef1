"""Damping a GPU or site check that keeps failing, so that not every flap causes a write."""

import logging

from nodetally.api import Health, Node, Verdict
from nodetally.flaps import Flaps

_WINDOW_SECONDS = 3600
# How long a recovery must last before it is reported, by the number of faults within the window.
_HOLD_SECONDS = (0, 0, 0, 10, 20, 40, 80, 160, 300)
_THE_NODE = "the node"
_log = logging.getLogger("nodetally")


class Damper:
    """Passes a failure on at once, and delays the recovery of whatever keeps failing."""

    def __init__(self) -> None:
        self._flaps: dict[str, Flaps] = {}
        self._told: Node | None = None
        self._waiting: set[str] = set()

    def next(self, node: Node, now: float) -> Node:
        """The node; or the node as last passed on, while a recovery is too recent to trust."""
        self._count(node, now)
        told, out = self._told or node, _out(node)
        waiting = {name for name in _out(told) - out if self._is_unsteady(name, now)}
        for name in sorted(waiting - self._waiting):
            _log.info("%s keeps failing, so its recovery is told only once it has lasted", name)
        self._waiting = waiting
        if not waiting or out - _out(told) or node.enforce != told.enforce:
            self._told = told = node
        return told

    def _count(self, node: Node, now: float) -> None:
        verdicts = {device.id: device.verdict for device in node.devices}
        verdicts[_THE_NODE] = Verdict.FAULTY if node.health is Health.UNHEALTHY else Verdict.FINE
        # A device that has left the map is forgotten, and so holds nothing back.
        self._flaps = {name: self._flaps.get(name, Flaps()) for name in verdicts}
        for name, verdict in verdicts.items():
            if verdict is Verdict.FAULTY:
                self._flaps[name] = self._flaps[name].failing(now)
            elif verdict is not Verdict.UNKNOWN:
                self._flaps[name] = self._flaps[name].working(now)

    def _is_unsteady(self, name: str, now: float) -> bool:
        flaps = self._flaps.get(name, Flaps())
        hold = _HOLD_SECONDS[min(flaps.count(now, _WINDOW_SECONDS), len(_HOLD_SECONDS) - 1)]
        return hold > 0 and not flaps.is_open and not flaps.has_been_good(now, hold)


def _out(node: Node) -> set[str]:
    is_node_out = node.health is Health.UNHEALTHY or node.resources.cordoned
    devices = {device.id for device in node.devices if device.verdict.is_out}
    return devices | ({_THE_NODE} if is_node_out else set())
