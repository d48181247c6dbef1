"""`kubernetes` and `device-plugin`."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from nodetally.api import RefusedError
from nodetally.cli.following import feed_from
from nodetally.cli.invocation import Url, with_settings
from nodetally.schedulers.kubernetes.patches import TAINT_KEY
from nodetally.settings import Loaded
from nodetally.text import is_dns_name, is_label_key

_KUBELET_DIR = Path("/var/lib/kubelet")


@with_settings
def kubernetes(
    loaded: Loaded,
    node_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Node; else `node`, or the host's name.")
    ] = None,
    taint: Annotated[
        bool, typer.Option("--taint", help="Close the node to new pods while it has a fault.")
    ] = False,
    taint_key: Annotated[
        str | None, typer.Option(metavar="KEY", help=f"With --taint, in place of {TAINT_KEY}.")
    ] = None,
    dra: Annotated[
        bool, typer.Option("--dra", help="Experimental: hand out the GPUs, as a DRA driver.")
    ] = False,
    shards: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10**6, help="With --dra, offer each GPU as N shares."),
    ] = None,
    kubelet_dir: Annotated[
        Path, typer.Option(metavar="FOLDER", help="With --dra, the kubelet's, below `host_root`.")
    ] = _KUBELET_DIR,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would be written now, and exit.")
    ] = False,
    url: Url = None,
) -> None:
    """Keep the Node's labels, extended resources and condition equal to the map."""
    if shards and not dra:
        raise RefusedError("--shards needs --dra")
    if taint_key is not None and not taint:
        raise RefusedError("--taint-key needs --taint")
    if taint_key is not None and not is_label_key(taint_key):
        raise RefusedError(
            f"--taint-key: {taint_key!r} is not a key, like example.com/gpu-unhealthy"
        )
    with _needing_the_extra():
        from nodetally.schedulers.kubernetes.adapter import Adapter
        from nodetally.schedulers.kubernetes.cluster import Cluster
        from nodetally.schedulers.kubernetes.dra.prepared import Prepared
        from nodetally.schedulers.kubernetes.dra.preparer import Preparer
        from nodetally.schedulers.kubernetes.dra.publisher import Publisher

        if dra:  # Only this loads gRPC.
            from nodetally.schedulers.kubernetes.dra import plugin

    feed = feed_from(loaded, url)
    # The library's HTTP client would log every request.
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("nodetally").setLevel(logging.WARNING if dry_run else logging.INFO)
    if node_name is None:
        # A kubelet takes the host's name in lower case.
        node = feed.node()
        node_name = loaded.settings.node or (node.resources.node if node else socket.gethostname())
        node_name = node_name.lower()
    if not is_dns_name(node_name):
        raise RefusedError(f"--node-name: {node_name!r} cannot be the name of a Node")
    cluster, root = Cluster(node_name, dry_run), loaded.settings.host_root
    publisher = Publisher(cluster, Prepared(root), shards or 1) if dra else None
    adapter = Adapter(feed, cluster, (taint_key or TAINT_KEY) if taint else None, publisher)
    if dry_run:
        adapter.run_once()
    elif publisher:
        preparer = Preparer(feed, cluster.another(), publisher, root)
        with plugin.serving(root / str(kubelet_dir).lstrip("/") / "plugins_registry", preparer):
            adapter.run()
    else:
        adapter.run()


@with_settings
def device_plugin(
    loaded: Loaded,
    kubelet_dir: Annotated[
        Path, typer.Option(metavar="FOLDER", help="The kubelet's, below `host_root`.")
    ] = _KUBELET_DIR,
    url: Url = None,
) -> None:
    """Relay a vendor's device plugin to the kubelet, with our verdict as each device's health.

    Start NVIDIA's plugin with
    `KUBELET_SOCKET=/var/lib/kubelet/device-plugins/nodetally/kubelet.sock`.
    """
    with _needing_the_extra():
        from nodetally.schedulers.kubernetes.relay import relay

    folder = loaded.settings.host_root / str(kubelet_dir).lstrip("/") / "device-plugins"
    relay.run(feed_from(loaded, url), folder)


@contextlib.contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise RefusedError(
            f"this needs the extra nodetally[kubernetes]: {error}",
            "the .deb, the .rpm and the tarball lack it: use the container image, "
            "or install the wheel with that extra in a virtual environment",
        ) from None
