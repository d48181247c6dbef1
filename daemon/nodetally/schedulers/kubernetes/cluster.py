"""The requests to the API server, with objects as plain JSON."""

import contextlib
import json
import os
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

from lightkube import ApiError, Client, KubeConfig
from lightkube.resources.core_v1 import Event, Node
from lightkube.resources.resource_v1 import ResourceClaim, ResourceSlice
from lightkube.types import PatchType

from nodetally.api import RefusedError
from nodetally.schedulers.kubernetes.errors import ClusterError
from nodetally.schedulers.kubernetes.mirror import Mirror
from nodetally.schedulers.kubernetes.patches import Json

# A watch is renewed after a time in this range, so that a fleet's are spread out.
_WATCH_SECONDS = (300, 600)
_LONGEST_RETRY_AFTER_SECONDS = 600


class Cluster:
    """One node's objects. With `dry_run`, a write is printed and not sent."""

    def __init__(self, node_name: str, dry_run: bool) -> None:
        """Raises RefusedError."""
        self.node_name = node_name
        self.dry_run = dry_run
        self._client: Client | None = _connect()
        self._nodes, self._slices = Mirror(), Mirror()

    def another(self) -> "Cluster":
        """A `Cluster` for another thread, since a request that fails closes the connection."""
        return Cluster(self.node_name, self.dry_run)

    def watch_node(self, changed: Callable[[], None]) -> None:
        """From now on, keep a copy of the Node object, and call `changed` at each change."""
        watch = partial(self.another()._watch, Node, {"metadata.name": self.node_name})
        self._nodes.follow(watch, changed)

    def watch_slices(self, changed: Callable[[], None]) -> None:
        """Keep a copy of the node's ResourceSlices, since the kubelet deletes ours at times."""
        watch = partial(self.another()._watch, ResourceSlice, {"spec.nodeName": self.node_name})
        self._slices.follow(watch, changed)

    def watched_node(self) -> Json | None:
        """The copy of the Node object, which may be a moment old; None if there is none."""
        return next(iter(self._nodes.objects or ()), None)

    def node(self) -> Json:
        """The Node object, as the server has it now."""
        with self._asking() as client:
            return client.get(Node, self.node_name).to_dict()

    def patch_status(self, patch: Json) -> None:
        """Patch the labels, annotations and status. Conditions are merged by their type."""
        if self._is_for_real("patch status", patch):
            self._nodes.distrust()
            with self._asking() as client:
                client.patch(Node.Status, self.node_name, patch, patch_type=PatchType.STRATEGIC)

    def patch_node(self, patch: Json) -> None:
        """Patch the Node object. A list in the patch replaces the Node's whole list."""
        if self._is_for_real("patch node", patch):
            self._nodes.distrust()
            with self._asking() as client:
                client.patch(Node, self.node_name, patch, patch_type=PatchType.MERGE)

    def create_event(self, event: Json) -> None:
        """Create an Event in the namespace `default`, where a node's Events belong."""
        if self._is_for_real("create event", event):
            with self._asking() as client:
                client.create(cast(Event, Event.from_dict(event)), namespace="default")

    def slices(self) -> list[Json]:
        """The node's ResourceSlices, of all drivers."""
        if (watched := self._slices.objects) is not None:
            return watched
        with self._asking() as client:
            found = client.list(ResourceSlice, fields={"spec.nodeName": self.node_name})
            return [each.to_dict() for each in found]

    def write_slice(self, wanted: Json, old: Json | None) -> None:
        """Create the slice, or replace `old` if that has not changed since it was read."""
        if old:
            wanted = wanted | {"metadata": old["metadata"] | wanted["metadata"]}
        if self._is_for_real("replace slice" if old else "create slice", wanted):
            self._slices.distrust()
            with self._asking() as client:
                body = cast(ResourceSlice, ResourceSlice.from_dict(wanted))
                client.replace(body) if old else client.create(body)

    def claim(self, namespace: str, name: str) -> Json:
        """A ResourceClaim."""
        with self._asking() as client:
            return client.get(ResourceClaim, name, namespace=namespace).to_dict()

    def _watch(self, kind: Any, fields: Json) -> Iterator[list[Json]]:
        """Yield the objects as they are, and again after each change, until the watch fails."""
        with self._asking() as client:
            listing = client.list(kind, fields=fields)
            found = {each.metadata.name: each.to_dict() for each in listing}
            yield list(found.values())
            changes = client.watch(
                kind,
                fields=fields,
                resource_version=listing.resourceVersion,
                server_timeout=random.randint(*_WATCH_SECONDS),
            )
            for change, each in changes:
                found[each.metadata.name] = each.to_dict()
                if change == "DELETED":
                    del found[each.metadata.name]
                yield list(found.values())

    def _is_for_real(self, action: str, body: Json) -> bool:
        if self.dry_run:
            print(json.dumps({"action": action, "node": self.node_name, "body": body}), flush=True)
        return not self.dry_run

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Client]:
        try:
            self._client = self._client or _connect()
            yield self._client
        except Exception as error:  # The library lets HTTP, TLS, YAML and file errors through.
            failure = _failure(error)
            # A new connection would only add to a busy server's load.
            if self._client and not (failure.is_conflict or failure.is_overload):
                self._client.close()
                # The next request reads the credentials anew, which may have been rotated.
                self._client = None
            raise failure from None


def _failure(error: Exception) -> ClusterError:
    message = str(error).partition("\n")[0] or repr(error)
    if (response := getattr(error, "response", None)) is None:
        return ClusterError(message, error.status.code if isinstance(error, ApiError) else None)
    header = response.headers.get("Retry-After", "")
    retry_after = min(float(header), _LONGEST_RETRY_AFTER_SECONDS) if header.isdecimal() else 0
    return ClusterError(message, response.status_code, retry_after)


def _connect() -> Client:
    paths = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    if len(paths) > 1:
        raise RefusedError("KUBECONFIG must name one file")
    source = paths[0] if paths else "KUBECONFIG is not set, and the pod's service account"
    try:
        config = KubeConfig.from_file(paths[0]) if paths else KubeConfig.from_service_account()
        return Client(config, field_manager="nodetally")
    # The library raises many kinds of error. Only the first line of the message is kept, because a
    # parser's message may quote a line with a token.
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise RefusedError(f"{source} cannot be used: {type(error).__name__}: {cause}") from None
