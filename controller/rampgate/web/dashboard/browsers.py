"""What browsers need of the admin address: a way to send a token, and strict headers."""

from typing import Annotated
from urllib.parse import parse_qs, quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rampgate.control.access import SharedToken, Unauthenticated
from rampgate.web.dashboard.rendering import page, root_of
from rampgate.web.dependencies import Admin, read_body

COOKIE = "rampgate-token"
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

router = APIRouter(include_in_schema=False)


class BrowserMiddleware:
    """Lets the sign-in cookie stand for a bearer token, and gives every answer HEADERS."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        token = connection.cookies.get(COOKIE)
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
    shared = isinstance(request.app.state.services.authorizer, SharedToken)
    answer = page(request, "sign_in.html", 401, then=then, problem=problem, shared=shared)
    answer.headers["www-authenticate"] = "Bearer"
    return answer


@router.post("/sign-in")
async def sign_in(
    request: Request, services: Admin, then: Annotated[str, Query(max_length=1024)] = ""
) -> Response:
    form = parse_qs((await read_body(request, 65_536)).decode(errors="replace"))
    token = form.get("token", [""])[0].strip().removeprefix("Bearer ")
    if len(token) > LONGEST_TOKEN or not (token.isascii() and token.isprintable()):
        return sign_in_page(request, then, "A cookie cannot hold that. Use rampgate dashboard.")
    try:
        await services.authorizer.identify(token)
    except Unauthenticated:
        return sign_in_page(request, then, "That token was not accepted. It may have expired.")
    # Being relative to this address, the place cannot be on another site.
    answer = RedirectResponse(root_of(request) + quote(then.lstrip("/"), safe="/?="), 303)
    secure = request.headers.get("origin", "").startswith("https:")
    answer.set_cookie(COOKIE, token, SESSION_SECONDS, secure=secure, httponly=True, samesite="lax")
    return answer


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    answer = RedirectResponse(root_of(request), 303)
    answer.delete_cookie(COOKIE)
    return answer
