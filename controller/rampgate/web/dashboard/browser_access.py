"""How a browser gets a user's rights: by signing in with a token, or through the proxy that
`rampgate dashboard` runs. Either way, its responses have strict headers."""

import asyncio
import hmac
import secrets
from typing import Annotated
from urllib.parse import parse_qs, quote

import httpx
from fastapi import APIRouter, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rampgate.control.access import SharedToken, Unauthenticated
from rampgate.errors import UserError
from rampgate.web.dashboard.rendering import page, root_of
from rampgate.web.dependencies import Admin, read_body, refuse_other_sites

TOKEN_COOKIE = "rampgate-token"
PROXY_COOKIE = "rampgate-dashboard"
MAX_BODY_BYTES = 65_536
SESSION_SECONDS = 12 * 3600
LONGEST_TOKEN = 4000
"""Browsers drop a larger cookie without a word."""

HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    # With no-referrer, a form's Origin would be "null", and so look like another site's.
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
_PROXY_SENDS = ("accept", "content-type", "if-none-match")
_PROXY_RETURNS = (*HEADERS, "content-type", "etag")

router = APIRouter(include_in_schema=False)


class BrowserMiddleware:
    """Lets the sign-in cookie stand for a bearer token, and gives every response HEADERS."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        token = connection.cookies.get(TOKEN_COOKIE)
        if token and "authorization" not in connection.headers:
            header = (b"authorization", f"Bearer {token}".encode())
            scope = {**scope, "headers": [*scope["headers"], header], "signed_in": True}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if "etag" in headers:  # A static file may be kept, if it is checked at each use.
                    headers["cache-control"] = "no-cache"
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers)


def sign_in_page(request: Request, then: str, problem: str | None = None) -> Response:
    """`then` is the page that was asked for, so that a link in an alert still leads there."""
    shared = isinstance(request.app.state.admin.authorizer, SharedToken)
    response = page(request, "sign_in.html", 401, then=then, problem=problem, shared=shared)
    response.headers["www-authenticate"] = "Bearer"
    return response


@router.post("/sign-in")
async def sign_in(
    request: Request, admin: Admin, then: Annotated[str, Query(max_length=1024)] = ""
) -> Response:
    form = parse_qs((await read_body(request, MAX_BODY_BYTES)).decode(errors="replace"))
    token = form.get("token", [""])[0].strip().removeprefix("Bearer ")
    if len(token) > LONGEST_TOKEN or not (token.isascii() and token.isprintable()):
        return sign_in_page(request, then, "A cookie cannot hold that. Use rampgate dashboard.")
    try:
        await admin.authorizer.identify(token)
    except Unauthenticated:
        return sign_in_page(request, then, "That token was not accepted. It may have expired.")
    # Being relative to this address, the place cannot be on another site.
    response = RedirectResponse(root_of(request) + quote(then.lstrip("/"), safe="/?="), 303)
    secure = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        TOKEN_COOKIE, token, SESSION_SECONDS, secure=secure, httponly=True, samesite="lax"
    )
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    response = RedirectResponse(root_of(request), 303)
    response.delete_cookie(TOKEN_COOKIE)
    return response


def create_proxy(admin: httpx.Client) -> tuple[FastAPI, str]:
    """The dashboard with one user's rights, and the path and query by which a browser enters it.

    Whoever can reach its port could act as that user, so a browser must first bring the key that
    only the user was given. It gets a cookie for a path that is as secret as the key: browsers send
    cookies to every port of a host, and another local user's server must not receive this one.
    """
    key = secrets.token_urlsafe(32)
    prefix = f"/{secrets.token_hex(12)}"
    app = FastAPI(openapi_url=None)

    def check(given: str) -> None:
        if not hmac.compare_digest(given.encode(), key.encode()):
            raise HTTPException(403, "Open the link that `rampgate dashboard` printed.")

    @app.get("/enter")
    async def enter(request: Request) -> Response:
        check(request.query_params.get("key", ""))
        then = request.query_params.get("then", "")
        response = RedirectResponse(f"{prefix}/{then}", 303, HEADERS)
        response.set_cookie(PROXY_COOKIE, key, path=f"{prefix}/", httponly=True, samesite="lax")
        return response

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def forward(request: Request) -> Response:
        path = request.scope["raw_path"]
        inside = path.startswith(f"{prefix}/".encode())
        check(request.cookies.get(PROXY_COOKIE, "") if inside else "")
        refuse_other_sites(request)
        query = request.scope["query_string"]
        target = path[len(prefix) :] + (b"?" + query if query else b"")
        body = await read_body(request, MAX_BODY_BYTES)
        return await asyncio.to_thread(_relay, admin, request, target, body)

    return app, f"/enter?key={key}"


def _relay(admin: httpx.Client, request: Request, target: bytes, body: bytes) -> Response:
    headers = {name: request.headers[name] for name in _PROXY_SENDS if name in request.headers}
    try:
        url = admin.base_url.copy_with(raw_path=admin.base_url.raw_path.rstrip(b"/") + target)
        response = admin.request(request.method, url, headers=headers, content=body)
    except (httpx.HTTPError, httpx.InvalidURL, UserError) as error:
        detail = f"The controller does not answer ({error}). `rampgate rollback` needs none."
        return JSONResponse({"detail": detail}, 502, HEADERS)
    if response.status_code == 401:
        detail = "Your credentials are no longer accepted. Start `rampgate dashboard` again."
        return JSONResponse({"detail": detail}, 403, HEADERS)
    kept = {name: response.headers[name] for name in _PROXY_RETURNS if name in response.headers}
    return Response(response.content, response.status_code, HEADERS | kept)
