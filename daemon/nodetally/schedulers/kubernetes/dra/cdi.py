"""What gives a container a GPU, in the terms of the Container Device Interface."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import yaml

from nodetally.schedulers.kubernetes.dra.claims import ClaimError
from nodetally.schedulers.kubernetes.dra.gpus import OfferedGpu
from nodetally.schedulers.kubernetes.patches import Json
from nodetally_probes.linux.sysfs import list_names

# Both folders are below the host's root. Runtimes know `run/cdi` as /var/run/cdi, and let it
# override `etc/cdi`.
STATIC_FOLDER, RUNTIME_FOLDER = "etc/cdi", "run/cdi"
_log = logging.getLogger("nodetally")


class Access(NamedTuple):
    """The edits that give a container one GPU.

    A vendor's edits are copied, never referred to by id. The kubelet keeps an id across a reboot,
    after which `amd.com/gpu=1` may be another card.
    """

    edits: Json
    # From the vendor's file: the device's id, the edits for all of its devices, and its version.
    vendor_id: str | None = None
    common: Mapping[str, Any] = MappingProxyType({})
    version: tuple[int, ...] = ()


# By id, as `vendor.example/gpu=0`: each CDI device's files, and its edits.
Catalogue = dict[str, tuple[frozenset[str], Access]]


def read_catalogue(root: Path, kinds: Collection[str]) -> Catalogue:
    """The devices of these kinds in the host's CDI files."""
    found: Catalogue = {}
    for folder in (root / STATIC_FOLDER, root / RUNTIME_FOLDER):
        for name in list_names(folder):
            if name.endswith((".json", ".yaml")):
                try:
                    found |= _devices((folder / name).read_text(), kinds)
                except (OSError, ValueError, yaml.YAMLError, LookupError, TypeError) as error:
                    # The runtime passes over such a file too.
                    _log.warning("%s is not a CDI file: %r", folder / name, error)
    return found


def access(gpu: OfferedGpu, all_files: Collection[str], catalogue: Catalogue, root: Path) -> Access:
    """`all_files` are the device files of all the node's GPUs. Raises ClaimError."""
    if vendor_id := _vendor_id(gpu, all_files, catalogue):
        return catalogue[vendor_id][1]
    device, containers = gpu.device, gpu.containers
    if not device.device_files:
        raise ClaimError(
            f"{device.id}: its device file is unknown, and the host has no CDI device "
            f"{containers.cdi_kind}={gpu.uuid}"
        )
    controls = [file for file in containers.control_files if (root / file[1:]).exists()]
    has_files = controls or (root / device.device_files[0][1:]).exists()
    # If the host's /dev is not visible here, only the runtime can tell whether the file exists.
    if not has_files and (root / "dev").is_dir():
        raise _without_cdi(gpu, f"the host has no {device.device_files[0]}")
    if any(id.startswith(f"{containers.operators_kind}=") for id in catalogue):
        raise _without_cdi(gpu, "no runtime here would add the driver's libraries")
    files = [*device.device_files, *_linked_files(gpu, root), *controls]
    edits: Json = {"deviceNodes": [{"path": file} for file in files]}
    if containers.runtime_variable:
        # An image may set this variable to `all`, which the vendor's runtime would obey.
        edits["env"] = [f"{containers.runtime_variable}={device.uuid or 'void'}"]
    return Access(edits)


def _without_cdi(gpu: OfferedGpu, obstacle: str) -> ClaimError:
    containers = gpu.containers
    remedy = f"`{containers.cdi_command}`" if containers.cdi_command else "the vendor's tool"
    return ClaimError(
        f"{gpu.device.id} would not work in the pod: {obstacle}, and no CDI device of the kind "
        f"{containers.cdi_kind} fits it; write those with {remedy}"
    )


def _devices(text: str, kinds: Collection[str]) -> Catalogue:
    if not any(kind in text for kind in kinds):
        return {}
    # A YAML parser reads JSON too, once the tabs are gone.
    spec, found = yaml.safe_load(text.expandtabs(1)), {}
    if spec["kind"] in kinds:
        version = tuple(map(int, re.findall(r"[0-9]+", spec["cdiVersion"])))
        common = _lists(spec.get("containerEdits") or {})
        for device in spec["devices"]:
            id, edits = f"{spec['kind']}={device['name']}", _lists(device["containerEdits"])
            files = frozenset(node["path"] for node in edits.get("deviceNodes", ()))
            found[id] = files, Access(edits, id, common, version)
    return found


def _lists(edits: Json) -> Json:
    """The edits that are lists. Only `intelRdt` is not a list, and no GPU needs it."""
    return {kind: items for kind, items in dict(edits).items() if isinstance(items, list)}


def _vendor_id(gpu: OfferedGpu, all_files: Collection[str], catalogue: Catalogue) -> str | None:
    """The vendor's CDI device that has exactly this GPU's device files.

    A matching name proves nothing, because the CDI file may predate the present device numbers.
    """
    kind, own = gpu.containers.cdi_kind, set(gpu.device.device_files)
    by_uuid = f"{kind}={gpu.uuid}"
    if not own:
        return by_uuid if by_uuid in catalogue else None
    fitting = [
        id
        for id, (files, _) in catalogue.items()
        if id.startswith(f"{kind}=")
        and id != f"{kind}=all"
        and files.intersection(all_files) == own
    ]
    return by_uuid if by_uuid in fitting else min(fitting, default=None)


def _linked_files(gpu: OfferedGpu, root: Path) -> list[str]:
    if not gpu.containers.card_link or gpu.device.partition:
        return []
    link = Path(gpu.containers.card_link.format(gpu.device.pci_address))
    try:
        return [os.path.normpath(link.parent / (root / link.relative_to("/")).readlink())]
    except OSError:
        return []
