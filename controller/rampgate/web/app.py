"""The admin application: its routes, how it refuses a request, its health and its metrics."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rampgate.control.access import Unauthenticated
from rampgate.control.intake import OutcomeQueue
from rampgate.errors import Unreachable, UserError
from rampgate.store.database import StoreUnavailable
from rampgate.store.store import Store
from rampgate.web import api
from rampgate.web.backpressure import BodyBudget, in_turn
from rampgate.web.dashboard import browser_access, pages
from rampgate.web.dashboard.rendering import STATIC, page
from rampgate.web.dependencies import Admin, AdminContext, same_site, token_of, visible_rollouts
from rampgate.web.telemetry import Telemetry

PING_SECONDS = 2.0

_REFUSALS: dict[type[Exception], tuple[int, dict[str, str]]] = {
    UserError: (400, {}),
    ClientDisconnect: (400, {}),
    Unauthenticated: (401, {"www-authenticate": "Bearer"}),
    Unreachable: (503, {"retry-after": "1"}),
    StoreUnavailable: (503, {"retry-after": "1"}),
}

_metrics = APIRouter()


def create_app(admin: AdminContext) -> FastAPI:
    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(title="Rampgate", version=version("rampgate"), docs_url=None, redoc_url=None)
    app.state.admin = admin
    app.state.read_turn = asyncio.Lock()
    app.state.outcome_bodies = BodyBudget()
    app.state.outcome_queue = OutcomeQueue(admin.loop)
    app.add_middleware(browser_access.BrowserMiddleware)
    app.add_exception_handler(HTTPException, _refuse_as_raised)
    for kind, (code, headers) in _REFUSALS.items():
        app.add_exception_handler(kind, partial(_refuse_error, code, headers))
    app.include_router(api.router, dependencies=[Depends(same_site)])
    for router in (pages.report_router, _metrics, pages.router):
        app.include_router(router, dependencies=[Depends(same_site), Depends(in_turn)])
    app.include_router(browser_access.router, dependencies=[Depends(same_site)])
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.get("/healthz", response_class=PlainTextResponse)
    async def healthy() -> str:
        return "ok\n"

    @app.get("/readyz", response_class=PlainTextResponse)
    async def ready() -> str:
        """The server listens only once the rollouts are listed. It stays ready through a fault,
        and names it, since clients are still served and a rollback must still arrive."""
        return "".join(f"serving, but {fault}\n" for fault in admin.faults()) or "ok\n"

    return app


async def _refuse_error(
    code: int, headers: dict[str, str], request: Request, error: Exception
) -> Response:
    return _refusal(request, code, str(error) or "A valid token is needed.", headers)


async def _refuse_as_raised(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _refusal(request, error.status_code, error.detail, error.headers)


def _refusal(
    request: Request, code: int, detail: str, headers: Mapping[str, str] | None
) -> Response:
    """A page for a browser that is navigating, and JSON for everything else."""
    if "text/html" not in request.headers.get("accept", ""):
        return JSONResponse({"detail": detail}, code, headers)
    if code == 401:
        query = f"?{request.url.query}" if request.url.query else ""
        return browser_access.sign_in_page(request, request.url.path + query)
    return page(request, "error.html", code, detail=detail)


@dataclass(frozen=True, slots=True)
class _CollectedMetrics(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


@_metrics.get("/metrics")
async def get_metrics(request: Request, admin: Admin) -> Response:
    """Totals for anyone. With a token, also the series of the rollouts that it may view."""
    loop = admin.loop
    telemetry = next(e for e in loop.extensions if isinstance(e, Telemetry))
    rollouts = {}
    if token_of(request) or admin.loopback_only:
        # An API server that is away must not look like a controller that is down.
        with contextlib.suppress(Unreachable):
            rollouts = await visible_rollouts(request, admin)
    families = [
        *PROCESS_COLLECTOR.collect(),
        *telemetry.totals(loop.source, await _database_is_up(loop.store)),
        *telemetry.details(rollouts),
    ]
    text = await asyncio.to_thread(generate_latest, _CollectedMetrics(families))
    return Response(text, media_type="text/plain; version=0.0.4")


async def _database_is_up(store: Store) -> bool:
    try:
        await asyncio.wait_for(asyncio.to_thread(store.ping), PING_SECONDS)
    except (StoreUnavailable, TimeoutError):
        return False
    return True
