"""The smallest patches that make a Node object hold what it should.

Annotations on the node record what is ours, so that nothing else is ever changed or removed.
"""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from nodetally.api import parse_quantity
from nodetally.api.node import LABEL_PREFIX

CONDITION = "AcceleratorUnhealthy"
TAINT_KEY = f"{LABEL_PREFIX}unhealthy"
_EFFECT = "NoSchedule"
_OUR_LABELS, _OUR_RESOURCES, _OUR_TAINT = (
    f"{LABEL_PREFIX}managed-{name}" for name in ("labels", "resources", "taint")
)
_HEARTBEAT = timedelta(minutes=5)

Json = dict[str, Any]


class NodeCondition(NamedTuple):
    """A condition, with Kubernetes's field names. Ours names a problem, so `True` is bad."""

    status: str
    reason: str
    message: str


def current_condition(found: Json) -> Json:
    """Our condition on the Node; empty if the Node does not have it."""
    conditions = found.get("status", {}).get("conditions", ())
    return next((condition for condition in conditions if condition["type"] == CONDITION), {})


def current_resources(found: Json) -> dict[str, str]:
    """The extended resources that we have put on the Node."""
    present = found.get("status", {}).get("capacity", {})
    return {name: present.get(name, "0") for name in _recorded(found, _OUR_RESOURCES)}


def is_news(found: Json, wanted: NodeCondition, has_new_causes: bool) -> bool:
    """Whether the condition is worth an Event. A site check's words may change at every run."""
    old = NodeCondition(*(current_condition(found).get(name, "") for name in NodeCondition._fields))
    return wanted != old if has_new_causes else wanted[:2] != old[:2]


def status_patch(
    found: Json,
    labels: Mapping[str, str] | None,
    resources: Mapping[str, str] | None,
    condition: NodeCondition | None,
    now: datetime,
    has_new_causes: bool = True,
) -> Json:
    """A strategic merge patch; empty if all is as it should be. None leaves a part alone."""
    metadata: Json = {"labels": {}, "annotations": {}}
    status: Json = {}
    if labels is not None:
        present, ours = found["metadata"].get("labels", {}), _recorded(found, _OUR_LABELS)
        wanted = {
            key: value
            for key, value in labels.items()
            if key in ours or key not in present or key.startswith(LABEL_PREFIX)
        }
        metadata["labels"] = dict.fromkeys(sorted(ours & present.keys() - wanted.keys())) | {
            key: value for key, value in wanted.items() if present.get(key) != value
        }
        metadata["annotations"] |= _record(found, _OUR_LABELS, set(wanted))
    if resources is not None:
        # The kubelet copies capacity over allocatable, so both hold what is on offer.
        for part in ("capacity", "allocatable"):
            present = found.get("status", {}).get(part, {})
            gone = _recorded(found, _OUR_RESOURCES) & present.keys() - resources.keys()
            status[part] = dict.fromkeys(sorted(gone)) | {
                name: amount
                for name, amount in resources.items()
                if name not in present or not _is_same_amount(present[name], amount)
            }
        metadata["annotations"] |= _record(found, _OUR_RESOURCES, set(resources))
    if condition and (is_news(found, condition, has_new_causes) or _needs_heartbeat(found, now)):
        status["conditions"] = [_condition(found, condition, now)]
    return _without_empty({"metadata": _without_empty(metadata), "status": _without_empty(status)})


def taint_patch(found: Json, wanted: bool, key: str = TAINT_KEY) -> Json:
    """A merge patch; empty if nothing must change. Our taint under any other key is removed."""
    taints, ours = found.get("spec", {}).get("taints", []), _recorded(found, _OUR_TAINT)
    present = {taint["key"] for taint in taints if taint["effect"] == _EFFECT}
    must_add = wanted and key not in present
    outdated = ours - {key} if wanted else ours
    if not (must_add or outdated):
        return {}
    kept = [taint for taint in taints if taint["effect"] != _EFFECT or taint["key"] not in outdated]
    added = [{"key": key, "effect": _EFFECT}] if must_add else []
    # The list of taints can only be replaced whole. `resourceVersion` makes the patch fail if the
    # Node has changed meanwhile.
    metadata = {
        "resourceVersion": found["metadata"]["resourceVersion"],
        "annotations": {_OUR_TAINT: key if must_add else None},
    }
    return {"metadata": metadata, "spec": {"taints": [*kept, *added]}}


def our_taint(found: Json) -> str:
    """The key of the taint that we have put on a node; empty if there is none."""
    return ",".join(sorted(_recorded(found, _OUR_TAINT)))


def event(found: Json, reason: str, message: str, is_warning: bool, now: datetime) -> Json:
    """An Event about the node."""
    name = found["metadata"]["name"]
    return {
        "metadata": {"generateName": f"{name[:200]}-nodetally-"},
        "involvedObject": {"kind": "Node", "name": name, "uid": found["metadata"]["uid"]},
        "type": "Warning" if is_warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "nodetally", "host": name},
        "firstTimestamp": _time(now),
        "lastTimestamp": _time(now),
        "count": 1,
    }


def _needs_heartbeat(found: Json, now: datetime) -> bool:
    beaten = current_condition(found).get("lastHeartbeatTime", "1970-01-01T00:00:00Z")
    return abs(now - datetime.fromisoformat(beaten)) >= _HEARTBEAT


def _condition(found: Json, wanted: NodeCondition, now: datetime) -> Json:
    new = {"type": CONDITION, **wanted._asdict(), "lastHeartbeatTime": _time(now)}
    is_transition = current_condition(found).get("status") != wanted.status
    return new | {"lastTransitionTime": _time(now)} if is_transition else new


def _recorded(found: Json, annotation: str) -> set[str]:
    return set(found["metadata"].get("annotations", {}).get(annotation, "").split(",")) - {""}


def _record(found: Json, annotation: str, names: set[str]) -> Json:
    return {} if names == _recorded(found, annotation) else {annotation: ",".join(sorted(names))}


def _is_same_amount(theirs: str, ours: str) -> bool:
    """The server respells 8000 as `8k`."""
    try:
        return parse_quantity(theirs) == parse_quantity(ours)
    except ValueError:
        return False


def _without_empty(parts: Json) -> Json:
    return {name: part for name, part in parts.items() if part}


def _time(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
