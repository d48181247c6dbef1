"""Which GPUs an allocated ResourceClaim means, and whether a pod may have them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from nodetally.api import Verdict
from nodetally.schedulers.kubernetes.dra.gpus import DRIVER, Gpus, OfferedGpu, gpu_named
from nodetally.schedulers.kubernetes.patches import Json


class ClaimError(Exception):
    """The kubelet shows this in an Event of the pod, and asks again later."""


class Grant(NamedTuple):
    """One device of the slice, as the scheduler has given it to one request of a claim."""

    request: str
    name: str
    gpu: OfferedGpu
    # A claim with admin access, such as a monitor's, may use a device without holding it.
    is_admin: bool


def grants(claim: Json, node_name: str, gpus: Gpus, shards: int) -> list[Grant]:
    """Raises ClaimError unless all of the claim's GPUs can take work."""
    allocation = claim.get("status", {}).get("allocation", {})
    results = [r for r in allocation.get("devices", {}).get("results", ()) if r["driver"] == DRIVER]
    if not results:
        raise ClaimError(f"the claim has been allocated no device of {DRIVER}")
    found = []
    for result in results:
        name = result["device"]
        if result["pool"] != node_name or not (gpu := gpu_named(gpus, name, shards)):
            raise ClaimError(
                f"{node_name} has no device {name}: its card has gone or was split anew, or "
                "--shards has changed; delete the pod, so that it is allocated another"
            )
        if gpu.device.verdict is not Verdict.FINE:
            raise _refusal(gpu)
        # Of `request/alternative`, a container names only the request.
        request = result["request"].partition("/")[0]
        found.append(Grant(request, name, gpu, bool(result.get("adminAccess"))))
    own = [grant for grant in found if not grant.is_admin]
    _refuse_split(own, shards)
    for name, share in shares(own, shards).items():
        if share < 1 and not gpus[name].is_shareable:
            raise ClaimError(
                f"{gpus[name].device.id} admits one process at a time, so it cannot be shared; "
                "have the claim select `shareable` devices"
            )
    return found


def refuse_withdrawn(names: Iterable[str], gpus: Gpus, shards: int) -> None:
    """Raises ClaimError if one of these devices of the slice is known to take no work."""
    for name in names:
        if (gpu := gpu_named(gpus, name, shards)) and gpu.device.verdict.is_out:
            raise _refusal(gpu)


def shares(granted: Iterable[Grant], shards: int) -> dict[str, Fraction]:
    """The share of each GPU that is granted, by the GPU's name."""
    counts = Counter(grant.gpu.name for grant in {g.name: g for g in granted}.values())
    return {name: Fraction(count, shards) for name, count in counts.items()}


def _refusal(gpu: OfferedGpu) -> ClaimError:
    codes = ", ".join(reason.code for reason in gpu.device.reasons)
    doubt = "" if gpu.device.verdict.is_out else "cannot tell: "
    return ClaimError(f"{doubt}{gpu.device.id}: {gpu.device.why} ({codes})")


def _refuse_split(granted: Sequence[Grant], shards: int) -> None:
    """Refuse a request whose shards lie on several GPUs, unless it gets each GPU whole.

    Only a constraint in the claim keeps shards together; a device class cannot hold constraints.
    """
    for request in dict.fromkeys(grant.request for grant in granted):
        own = shares((grant for grant in granted if grant.request == request), shards)
        if len(own) > 1 and min(own.values()) < 1:
            raise ClaimError(
                f"the request {request} is split over {len(own)} GPUs; give the claim "
                f"`constraints: [{{matchAttribute: {DRIVER}/uuid}}]`"
            )
