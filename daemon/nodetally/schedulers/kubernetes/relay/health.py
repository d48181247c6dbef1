"""Which devices the kubelet must not give out. The answer outlasts the daemon and the relay."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from nodetally.api import Device, Node, Verdict
from nodetally.kubelet.ids import ids_of
from nodetally.schedulers.intentions import Intentions
from nodetally.system.files import replace_file

# The ids are limited, because those of a card that was removed while faulty are never cleared.
_MOST_IDS = 4096
_log = logging.getLogger("nodetally")


class Withdrawn:
    """The ids that are out, each with the cause, and the file that remembers them."""

    def __init__(self, file: Path) -> None:
        self._file, self._intentions, self._trouble = file, Intentions(), ""
        # The relay's threads read `out`, so it is replaced and never mutated.
        self.out: Mapping[str, str] = {}
        self._enforce = True
        try:
            stored = json.loads(file.read_bytes())
            self.out, self._enforce = dict(stored["out"]), bool(stored["enforce"])
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError) as error:
            _log.warning("%s cannot be read, so only the daemon's answers count: %r", file, error)
        self._stored: object = self._content()

    @property
    def ids(self) -> Mapping[str, str]:
        """The ids to report to the kubelet as unhealthy; none while `enforce` is false."""
        return self.out if self._enforce else {}

    def learn(self, node: Node | None) -> None:
        """Take in the daemon's answer. A device that is `unknown` or unlisted stays as it was."""
        if node:
            self.out, self._enforce = _after(self.out, node), node.enforce
            why = node.why if node.verdict.is_out and not node.enforce else None
            self._intentions.note("tell the kubelet that a device is unhealthy", why)
        if (content := self._content()) == self._stored:
            return
        try:
            replace_file(self._file, json.dumps(content))
            self._stored, self._trouble = content, ""
        except OSError as error:
            if error.strerror != self._trouble:
                _log.warning("%s cannot be written: %s", self._file, error.strerror)
            self._trouble = error.strerror or ""

    def _content(self) -> dict[str, object]:
        return {"format": 1, "out": self.out, "enforce": self._enforce}


def _after(before: Mapping[str, str], node: Node) -> dict[str, str]:
    ids = dict(before)
    for device in node.devices:
        verdict, why = _judged(device, node)
        for id in sorted(ids_of(device)):
            if verdict.is_out:
                ids.setdefault(id, f"{device.id} is {verdict}: {why}")
            elif verdict is Verdict.FINE:
                ids.pop(id, None)
    return dict(list(ids.items())[-_MOST_IDS:])


def _judged(device: Device, node: Node) -> tuple[Verdict, str]:
    """A device's verdict for the kubelet, and why.

    A card that is split, or set aside for a guest, is `held` only because nodetally does not count
    it. That is no reason to withdraw it from the kubelet.
    """
    if device.verdict is Verdict.HELD and not device.is_within_reach:
        return Verdict.FINE, ""
    if device.has_reason("partitioned"):
        # A plugin that knows nothing of the split offers the whole card, which is as good as its
        # best partition.
        parts = (part for part in node.devices if part.parent == device.id)
        device = min(parts, key=lambda part: part.verdict.gravity, default=device)
    return device.verdict, device.why
