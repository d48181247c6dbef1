"""Keeping the node's ResourceSlice equal to the map."""

import contextlib
import logging
import time
from typing import NamedTuple

from nodetally.api import Node, RefusedError, Verdict
from nodetally.outputs.unenforced import as_enforced
from nodetally.schedulers.kubernetes.cluster import Cluster
from nodetally.schedulers.kubernetes.dra import rivals, slices
from nodetally.schedulers.kubernetes.dra.gpus import Gpus, is_listing, last_known
from nodetally.schedulers.kubernetes.dra.prepared import Holding, Prepared, outdated
from nodetally.schedulers.kubernetes.dra.slices import attribute
from nodetally.schedulers.kubernetes.patches import Json

_log = logging.getLogger("nodetally")


class Notice(NamedTuple):
    """Why less is offered than the node has. It becomes an Event."""

    reason: str
    message: str


class Publisher:
    """Writes the node's ResourceSlice. It runs in the adapter's main thread."""

    def __init__(self, cluster: Cluster, prepared: Prepared, shards: int) -> None:
        self._cluster, self._prepared, self.shards = cluster, prepared, shards
        self.rivals = rivals.Rivals()
        # The plugin's threads read `gpus` and `taken`, so both are replaced and never mutated.
        self.gpus: Gpus = {}
        self.taken: rivals.Taken | None = None
        # What the slice last held, for when it is deleted while the daemon cannot tell.
        self._published: list[Json] = []
        self._generation = 0
        self._has_fitted = False
        self._noticed: list[Notice] = []

    def learn(self, node: Node | None) -> None:
        """Raises RefusedError if the node, as it is first seen, does not fit into a slice."""
        self.gpus = last_known(self.gpus, node and as_enforced(node))
        if node and not is_listing(node) and not self._has_fitted:
            # Running pods need the plugin in order to end, so it carries on if any claim is held.
            if (why := slices.overflow(node, self.shards)) and not self._held():
                raise RefusedError(why)
            self._has_fitted = True

    def publish(self, owner: Json, node: Node | None) -> list[Notice]:
        """Write the slice if it differs, and return the new notices. Raises ClusterError."""
        found, name = self._cluster.slices(), slices.slice_name(self._cluster.node_name)
        if self.taken is None:
            self.rivals.next(rivals.recorded(owner), time.monotonic())
        self.taken = self.rivals.next(rivals.taken(owner, found), time.monotonic())
        ours = next((each for each in found if each["metadata"]["name"] == name), None)
        if ours:
            if not self._generation:
                _log.info("the ResourceSlice has %d devices", len(ours["spec"].get("devices", ())))
            self._published = ours["spec"].get("devices", [])
            self._generation = ours["spec"]["pool"]["generation"]
        # With `enforce` off, a device that is out stays as the slice has it. If there has been no
        # slice yet, the device is offered.
        node = node and as_enforced(node, Verdict.UNKNOWN if self._generation else Verdict.FINE)
        devices, notices = self._offer(node, self.taken)
        if devices != (self._published if ours else []):
            self._generation += 1
            self._cluster.write_slice(slices.resource_slice(owner, devices, self._generation), ours)
            _log.info("the ResourceSlice now has %d devices", len(devices))
        self._published = devices
        if self.taken != rivals.recorded(owner):
            self._cluster.patch_node(rivals.record(self.taken))
        news = [notice for notice in notices if notice not in self._noticed]
        self._noticed = notices if node else self._noticed + news
        return news

    def _held(self) -> list[Holding]:
        """What the claims hold; nothing if a claim's file cannot be read.

        Such a file must not keep a faulty GPU in the slice. `Preparer` refuses new pods meanwhile.
        """
        with contextlib.suppress(OSError):
            return self._prepared.held()
        return []

    def _offer(self, node: Node | None, taken: rivals.Taken) -> tuple[list[Json], list[Notice]]:
        held, is_sure = self._held(), node is not None and not is_listing(node)
        waiting = outdated(held, self.gpus, self.shards) if is_sure else {}
        free: list[Json] = []
        refused: dict[Notice, dict[str, None]] = {}
        for entry in slices.usable(node, self._published, self.shards):
            rival = rivals.rival_of_entry(entry, taken)
            if why := obstacle(rival, waiting.get(attribute(entry, "card"))):
                refused.setdefault(why, {})[attribute(entry, "id")] = None
            else:
                free.append(entry)
        notices = [
            Notice(why.reason, f"Not offering {', '.join(ids)}: {why.message}")
            for why, ids in refused.items()
        ]
        if node and is_sure:
            if text := slices.overflow(node, self.shards):
                notices.append(Notice("TooManyDevices", text))
            if text := slices.rounding(node, self.shards):
                notices.append(Notice("LimitRounded", text))
        published, at_work = {e["name"] for e in self._published}, {h.name for h in held}
        return slices.within_limits(free, node, self.shards, published, at_work), notices


def obstacle(rival: str | None, older_claim: str | None) -> Notice | None:
    """Why a working GPU must not be offered, because it might go to two pods; else None."""
    if rival:
        return Notice("OfferedElsewhere", f"already offered by {rival}")
    if older_claim:
        return Notice(
            "HeldByOlderClaim", f"the claim {older_claim} holds the card by an older name"
        )
    return None
