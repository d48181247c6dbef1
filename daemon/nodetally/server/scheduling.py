"""The routes of `fit` and the exports."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Depends, FastAPI, Query, Request, Response

from nodetally.api import Fit, Node, RefusedError, wire
from nodetally.outputs import kubernetes, ray, slurm
from nodetally.outputs.export import Export
from nodetally.outputs.fit import Demand, fit
from nodetally.outputs.variables import Ids
from nodetally.server.parameters import meant_by
from nodetally.server.problems import documented

_ERRORS = documented(
    e414="The query is too long.", e422="No node could answer this.", e503="A probe cannot tell."
)
_TEXT_OR_JSON: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/plain": {}, "application/json": {"schema": {"type": "object"}}}},
    **_ERRORS,
}
_Name = Annotated[str | None, Query(max_length=200)]


async def _unknown_parameters(request: Request) -> list[str]:
    """Refuse a near miss such as `vram=500Gi`, and return the names that are like none of ours."""
    known = [parameter.name for parameter in request.scope["route"].dependant.query_params]
    unknown = [name for name in request.query_params if name not in known]
    for name in unknown:
        if meant := meant_by(name, known):
            raise RefusedError(f"{name}: unknown parameter; did you mean {meant}?")
    return unknown


_Ignored = Annotated[list[str], Depends(_unknown_parameters)]


def add_routes(app: FastAPI, node: Callable[[], Node], reply: Callable[..., Response]) -> None:
    """`node` gives the current node, or raises; `reply` makes a response of bytes."""

    def answer(body: bytes, is_json: bool, ignored: list[str]) -> Response:
        # An export's body is in its scheduler's format, so only a header can name
        # ignored parameters.
        named = {"nodetally_ignored": ",".join(quote(name, safe="") for name in ignored)}
        media_type = "application/json" if is_json else "text/plain"
        return reply(body, media_type=media_type, **(named if ignored else {}))

    def send(export: Export, ignored: list[str]) -> Response:
        return answer(export.text.encode(), export.is_json, ignored)

    @app.get("/v1/fit", response_model=Fit, responses=_ERRORS)
    async def fit_job(
        ignored: _Ignored,
        count: Annotated[str, Query(description="Devices, or a share of one: 2, 0.4, 400m.")] = "1",
        type: Annotated[list[str], Query(description="Any of these.", max_length=64)] = [],  # noqa: B006
        vendor: _Name = None,
        memory: Annotated[str | None, Query(description="Free on each device: 20Gi.")] = None,
        resource: Annotated[str, Query(max_length=200)] = "GPU",
        ids: Ids = Ids.UUID,
    ) -> Response:
        """Whether the node can take a job, and on which devices. Nothing is reserved."""
        demand = Demand.parse(count, resource, type, vendor, memory)
        notes = (*demand.notes, *(f"{name}: unknown parameter, ignored" for name in ignored))
        return answer(wire.dump(fit(node(), replace(demand, notes=notes), ids)), True, ignored)

    @app.get("/v1/exports/ray", responses=_TEXT_OR_JSON)
    async def export_ray(
        ignored: _Ignored,
        format: ray.Format = ray.Format.SHELL,
        vendor: _Name = None,
        type: _Name = None,
        ids: Ids = Ids.UUID,
    ) -> Response:
        """What `nodetally export ray` prints."""
        return send(ray.render(ray.plan(node(), vendor, type, ids), format), ignored)

    @app.get("/v1/exports/kubernetes", responses=_TEXT_OR_JSON)
    async def export_kubernetes(
        ignored: _Ignored, format: kubernetes.Format = kubernetes.Format.NFD
    ) -> Response:
        """What `nodetally export kubernetes` prints."""
        return send(kubernetes.render(node(), format, datetime.now(UTC)), ignored)

    @app.get("/v1/exports/slurm", responses=_TEXT_OR_JSON)
    async def export_slurm(
        ignored: _Ignored,
        format: slurm.Format = slurm.Format.CONF,
        vendor: _Name = None,
        shards: Annotated[int, Query(ge=0, le=slurm.MAX_SHARDS)] = 0,
        node_name: str | None = None,
    ) -> Response:
        """What `nodetally export slurm` prints."""
        return send(slurm.render(node(), format, vendor, shards, node_name), ignored)
