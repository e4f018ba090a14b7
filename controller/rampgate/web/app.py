"""The admin application."""

from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rampgate.control.access import Unauthenticated
from rampgate.errors import Unreachable, UserError
from rampgate.store.database import StoreUnavailable
from rampgate.web import answers_api, api, metrics
from rampgate.web.dashboard import browsers, pages, report
from rampgate.web.dashboard.rendering import STATIC, page
from rampgate.web.dependencies import AdminContext, same_site

_REFUSALS: dict[type[Exception], tuple[int, dict[str, str]]] = {
    UserError: (400, {}),
    ClientDisconnect: (400, {}),
    Unauthenticated: (401, {"www-authenticate": "Bearer"}),
    Unreachable: (503, {"retry-after": "1"}),
    StoreUnavailable: (503, {"retry-after": "1"}),
}


def create_app(services: AdminContext) -> FastAPI:
    # FastAPI's own documentation pages load scripts from the internet.
    app = FastAPI(title="Rampgate", version=version("rampgate"), docs_url=None, redoc_url=None)
    app.state.services = services
    app.add_middleware(browsers.BrowserMiddleware)
    app.add_exception_handler(HTTPException, _refuse_as_raised)
    for kind, (code, headers) in _REFUSALS.items():
        app.add_exception_handler(kind, _refusal(code, headers))
    for module in (api, answers_api, report, metrics, pages, browsers):
        app.include_router(module.router, dependencies=[Depends(same_site)])
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.get("/healthz", response_class=PlainTextResponse)
    @app.get("/readyz", response_class=PlainTextResponse)
    async def healthy() -> str:
        """The server listens only once the rollouts are listed. It stays ready with the database
        down, since status and commands do not need that."""
        return "ok\n"

    return app


def _refusal(
    code: int, headers: dict[str, str]
) -> Callable[[Request, Exception], Awaitable[Response]]:
    async def refuse(request: Request, error: Exception) -> Response:
        return _answer(request, code, str(error) or "A valid token is needed.", headers)

    return refuse


async def _refuse_as_raised(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _answer(request, error.status_code, error.detail, error.headers)


def _answer(
    request: Request, code: int, detail: str, headers: Mapping[str, str] | None
) -> Response:
    """A page for a browser that is navigating, and JSON for everything else."""
    if "text/html" not in request.headers.get("accept", ""):
        return JSONResponse({"detail": detail}, code, headers)
    if code == 401:
        query = f"?{request.url.query}" if request.url.query else ""
        return browsers.sign_in_page(request, request.url.path + query)
    return page(request, "error.html", code, detail=detail)
