"""Preparing the claims that the scheduler has allocated from the slice."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from nodetally.outputs.unenforced import as_enforced
from nodetally.schedulers.feed import Feed
from nodetally.schedulers.kubernetes.cluster import Cluster
from nodetally.schedulers.kubernetes.dra import cdi, claims, rivals
from nodetally.schedulers.kubernetes.dra.claims import ClaimError, Grant
from nodetally.schedulers.kubernetes.dra.gpus import Gpus, last_known
from nodetally.schedulers.kubernetes.dra.prepared import Holding, Prepared, cdi_spec, outdated
from nodetally.schedulers.kubernetes.dra.publisher import Publisher, obstacle

_log = logging.getLogger("nodetally")


class Preparer:
    """Prepares claims. It runs in the plugin's threads, and so needs a `cluster` of its own."""

    def __init__(self, feed: Feed, cluster: Cluster, publisher: Publisher, root: Path) -> None:
        self._feed, self._cluster, self._publisher, self._root = feed, cluster, publisher, root
        self.node_name, self._shards = cluster.node_name, publisher.shards
        self._prepared = Prepared(root)
        self._turn = threading.Lock()

    def registered(self) -> None:
        """Note a registration: the kubelet may just have started, and deleted the node's slices."""
        self._publisher.rivals.kubelet_started_at = time.monotonic()
        self._feed.wake()

    def prepare(self, namespace: str, name: str, uid: str) -> Sequence[Holding]:
        """Raises ClaimError, ClusterError or OSError."""
        # The main thread may be waiting for the API server, and not have heard of a fault.
        node = self._feed.ask()
        gpus = last_known(self._publisher.gpus, node and as_enforced(node))
        with self._turn:
            if held := self._prepared.read(uid):
                # The kubelet asks only for a starting pod. A refusal keeps the
                # file, which running pods need.
                claims.refuse_withdrawn((holding.name for holding in held), gpus, self._shards)
                return held
            if not gpus:
                raise ClaimError("cannot tell: the daemon has not listed any GPU")
            claim = self._cluster.claim(namespace, name)
            if claim["metadata"]["uid"] != uid:
                raise ClaimError("the claim has been replaced by another of its name")
            granted = claims.grants(claim, self.node_name, gpus, self._shards)
            self._refuse_taken(granted, gpus)
            shares, accesses = claims.shares(granted, self._shards), self._accesses(granted, gpus)
            spec = cdi_spec(uid, f"{namespace}/{name}", granted, shares, accesses)
            self._prepared.write(uid, spec)
            return self._prepared.read(uid)

    def unprepare(self, uid: str) -> None:
        """Raises ClaimError or OSError."""
        with self._turn:
            self._prepared.remove(uid)
        # A card may have been withheld until this claim ended.
        self._feed.wake()

    def _refuse_taken(self, granted: Sequence[Grant], gpus: Gpus) -> None:
        if (taken := self._publisher.taken) is None:
            raise ClaimError("cannot tell yet whether another driver offers the GPUs")
        held = self._prepared.held()
        waiting, holders = outdated(held, gpus, self._shards), {h.name: h.claim for h in held}
        for _, name, gpu, is_admin in granted:
            if why := obstacle(rivals.rival_of(gpu, taken), waiting.get(gpu.card)):
                raise ClaimError(f"{gpu.device.id}: {why.message}")
            # A pod that is deleted by force frees its claim before its containers have ended.
            if name in holders and not is_admin:
                raise ClaimError(f"{gpu.device.id}: the claim {holders[name]} has not let go yet")

    def _accesses(self, granted: Sequence[Grant], gpus: Gpus) -> dict[str, cdi.Access]:
        wanted = {grant.gpu.name: grant.gpu for grant in granted}
        vendors = [gpu.containers for gpu in wanted.values()]
        kinds = {kind for each in vendors for kind in (each.cdi_kind, each.operators_kind) if kind}
        catalogue = cdi.read_catalogue(self._root, kinds)
        files = {file for gpu in gpus.values() for file in gpu.device.device_files}
        found = {name: cdi.access(g, files, catalogue, self._root) for name, g in wanted.items()}
        for name, gpu in wanted.items():
            lacking = f"its device files, as no CDI device {gpu.containers.cdi_kind} fits"
            _log.info("a claim gets %s by %s", gpu.device.id, found[name].vendor_id or lacking)
        return found
