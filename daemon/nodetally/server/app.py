"""The routes."""

import gzip
from collections.abc import Callable, Sequence
from email.utils import formatdate
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import exposition
from prometheus_client.openmetrics import exposition as openmetrics

from nodetally import __version__
from nodetally.api import CannotTellError, Device, Node, ResourceMap, wire
from nodetally.api.responses import STARTING, Devices, Events, Fine, Probes
from nodetally.engine.assembly import MARKS
from nodetally.engine.engine import Engine
from nodetally.facts.stored import MAX_EVENTS
from nodetally.outputs import dcgm, metrics
from nodetally.outputs.history import select
from nodetally.server import problems, scheduling
from nodetally.server.access import OPEN_PATHS
from nodetally.server.cache import ResponseCache, Variant
from nodetally.server.history import HistoryBody
from nodetally.server.limits import UNSENT_BYTES
from nodetally.server.paced import PacedResponse
from nodetally.server.page import page
from nodetally.server.problems import documented
from nodetally.server.watch import MAX_WAIT_SECONDS, Topic, Watchers
from nodetally.verdicts import gaps

_Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)]
_WATCHED: dict[int | str, dict[str, Any]] = {
    304: {"description": "It is still what `If-None-Match` names."},
    **documented(e422="`wait` is wrong.", e429="Too many are waiting.", e503=STARTING),
}


def create_app(engine: Engine, watchers: Watchers) -> FastAPI:
    """The API over one engine's store."""
    app = FastAPI(
        title="nodetally",
        version=__version__,
        summary="Which accelerators this node has, and which of them can take work right now.",
        # The interactive pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # FastAPI would otherwise export telemetry wherever OTEL_* variables point.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        generate_unique_id_function=lambda route: route.name,
    )
    problems.install(app)
    store, cache, simulated = engine.store, ResponseCache(engine.store), engine.settings.demo
    app.add_middleware(cache.middleware)
    renderers = {modern: metrics.Renderer(modern) for modern in (False, True)}
    starting = documented(e503=STARTING)
    history = HistoryBody(simulated)

    def reply(
        *parts: bytes | memoryview, media_type: str = "application/json", **headers: str
    ) -> Response:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        named |= {"nodetally-simulated": "true"} if simulated else {}
        if sum(map(len, parts)) > UNSENT_BYTES:
            return PacedResponse(parts, named, media_type)
        return Response(b"".join(parts), 200, named, media_type)

    def known(node: Node | None) -> Node:
        if node is None:
            raise CannotTellError(STARTING)
        return node

    async def watched(
        topic: Topic, request: Request, wait: float, part: Callable[[Node], object]
    ) -> Response:
        node, had = known(store.ready_node()), request.headers.get("if-none-match")
        if had and wait and topic.is_current(node, had):
            await watchers.hold(topic, request, wait)
            node = known(store.ready_node())
        etag = topic.etag(node)
        if had and topic.is_current(node, had):
            return Response(status_code=304, headers={"etag": etag})
        return cache.get(
            node,
            request,
            lambda _: reply(wire.dump(part(node)), etag=etag, cache_control="no-cache"),
        )

    @app.get("/v1/resources", response_model=ResourceMap, responses=_WATCHED)
    async def resources(request: Request, wait: _Wait = 0) -> Response:
        """The resource map. With `If-None-Match`, `wait` holds the request until it changes."""
        return await watched(watchers.map, request, wait, lambda node: node.resources)

    def scrape(request: Request, node: Node, rows: Sequence[metrics.Row]) -> Response:
        def render(variant: Variant) -> Response:
            _, modern, zipped = variant
            text = renderers[modern].render(node, rows)
            return reply(
                gzip.compress(text, compresslevel=1) if zipped else text,
                media_type=openmetrics.CONTENT_TYPE_LATEST
                if modern
                else exposition.CONTENT_TYPE_PLAIN_0_0_4,
                vary="Accept, Accept-Encoding",
                **({"content_encoding": "gzip"} if zipped else {}),
            )

        return cache.get(node, request, render)

    @app.get("/metrics", response_class=PlainTextResponse, responses=starting)
    async def prometheus_metrics(request: Request) -> Response:
        """Metrics, as Prometheus text or OpenMetrics. Until the first poll, only the probes'."""
        node = known(store.node())
        return scrape(request, node, metrics.ROWS if store.is_ready else metrics.PROBE_ROWS)

    @app.get("/metrics/dcgm", response_class=PlainTextResponse, responses=starting)
    async def dcgm_metrics(request: Request) -> Response:
        """The readings under dcgm-exporter's names, for every vendor."""
        return scrape(request, known(store.ready_node()), dcgm.ROWS)

    @app.get("/", response_class=HTMLResponse)
    async def status_page() -> Response:
        """The status page."""
        return page()

    @app.get("/v1/devices", response_model=Devices, responses=starting)
    async def devices(request: Request) -> Response:
        """Every device, with its health, reasons and readings."""
        node = known(store.ready_node())
        return cache.get(
            node, request, lambda _: reply(wire.dump(Devices(node.devices, simulated)))
        )

    @app.get(
        "/v1/devices/{id}",
        response_model=Device,
        responses=documented(
            e404="No such device.", e414="Far too long.", e422="Not an id.", e503=STARTING
        ),
    )
    async def device(id: str) -> Response:
        """One device, by id, UUID, PCI address or serial."""
        if (found := known(store.ready_node()).find(id)) is None:
            raise HTTPException(404, f"no device has the id, UUID, PCI address or serial {id!r}")
        return reply(wire.dump(found))

    @app.get("/v1/probes", response_model=Probes, responses=starting)
    async def probes() -> Response:
        """How asking each vendor, and following the kernel log, is going."""
        node = known(store.node())
        status = Probes(node.probes, node.warnings, len(watchers), simulated, node.kernel_log)
        return reply(wire.dump(status))

    @app.get("/v1/node", response_model=Node, responses=_WATCHED)
    async def whole_node(request: Request, wait: _Wait = 0) -> Response:
        """The map, the devices and the probes of one instant, with operators' latest marks.

        With `If-None-Match`, `wait` holds the request until the map, a health or a reason changes.
        """
        await engine.poll(MARKS)
        return await watched(watchers.node, request, wait, lambda node: node)

    @app.get(
        "/v1/events",
        response_model=Events,
        responses=documented(e414="The query is too long.", e422="A filter is wrong."),
    )
    async def events(
        limit: Annotated[int, Query(ge=1, le=MAX_EVENTS)] = MAX_EVENTS,
        device: Annotated[str | None, Query(description="An id, UUID or serial.")] = None,
        since: Annotated[str | None, Query(description="A time, or a duration: 2h.")] = None,
        job: Annotated[str | None, Query(description="A job's id, or a pod's name.")] = None,
    ) -> Response:
        """The last changes of state, oldest first."""
        everything = store.events()
        chosen = select(everything, store.node(), device, since, engine.clock.wall(), job)
        # The status page counts ages from this, since a browser's own clock may be wrong.
        date = formatdate(engine.clock.wall().timestamp(), usegmt=True)
        parts = history.parts(everything, chosen[-limit:])
        return reply(*parts, date=date, nodetally_history=history.digest)

    scheduling.add_routes(app, lambda: known(store.ready_node()), reply)

    @app.get("/healthz", response_model=Fine, responses=documented(e503="The loop has stalled."))
    async def healthz() -> Response:
        """Whether the daemon's loop is alive. No device can fail this."""
        if not engine.is_alive():
            raise CannotTellError("the poll loop has stalled")
        return reply(wire.dump(Fine("ok", simulated)))

    @app.get("/readyz", response_model=Fine, responses=documented(e503="A probe cannot tell."))
    async def readyz() -> Response:
        """Whether every probe that has hardware has fresh data."""
        if missing := gaps(known(store.ready_node())):
            raise CannotTellError(", ".join(missing))
        return reply(wire.dump(Fine("ok", simulated)))

    if engine.settings.token_file:
        _document_token(app)
    return app


def _document_token(app: FastAPI) -> None:
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in schema["paths"].items():
        if path not in OPEN_PATHS:
            operations["get"]["security"] = [{"token": []}]
            operations["get"]["responses"]["401"] = documented(e401="No valid token.")[401]
