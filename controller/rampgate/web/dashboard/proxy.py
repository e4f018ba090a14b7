"""The dashboard on loopback, with the rights of the user who started it.

Whoever can reach this port could act as that user, so a browser must first bring the key that only
the user was given. It gets a cookie for a path that is as secret as the key: browsers send cookies
to every port of a host, and another local user's server must not receive this one.
"""

import asyncio
import hmac
import secrets

import httpx
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from rampgate.errors import UserError
from rampgate.web.dashboard.browsers import HEADERS
from rampgate.web.dependencies import read_body, refuse_other_sites

COOKIE = "rampgate-dashboard"
MAX_BODY_BYTES = 65_536

_SENT = ("accept", "content-type", "if-none-match")
_RETURNED = (*HEADERS, "content-type", "etag")


def proxy(admin: httpx.Client) -> tuple[FastAPI, str]:
    """The application, and the path and query by which a browser enters it."""
    key, prefix = secrets.token_urlsafe(32), f"/{secrets.token_hex(12)}"
    app = FastAPI(openapi_url=None)

    def check(given: str) -> None:
        if not hmac.compare_digest(given.encode(), key.encode()):
            raise HTTPException(403, "Open the link that `rampgate dashboard` printed.")

    @app.get("/enter")
    async def enter(request: Request) -> Response:
        check(request.query_params.get("key", ""))
        answer = RedirectResponse(f"{prefix}/{request.query_params.get('then', '')}", 303, HEADERS)
        answer.set_cookie(COOKIE, key, path=f"{prefix}/", httponly=True, samesite="lax")
        return answer

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def forward(request: Request) -> Response:
        path = request.scope["raw_path"]
        inside = path.startswith(f"{prefix}/".encode())
        check(request.cookies.get(COOKIE, "") if inside else "")
        refuse_other_sites(request)
        query = request.scope["query_string"]
        target = path[len(prefix) :] + (b"?" + query if query else b"")
        body = await read_body(request, MAX_BODY_BYTES)
        return await asyncio.to_thread(_relay, admin, request, target, body)

    return app, f"/enter?key={key}"


def _relay(admin: httpx.Client, request: Request, target: bytes, body: bytes) -> Response:
    headers = {name: request.headers[name] for name in _SENT if name in request.headers}
    try:
        url = admin.base_url.copy_with(raw_path=admin.base_url.raw_path.rstrip(b"/") + target)
        answer = admin.request(request.method, url, headers=headers, content=body)
    except (httpx.HTTPError, httpx.InvalidURL, UserError) as error:
        detail = f"The controller does not answer ({error}). `rampgate rollback` needs none."
        return JSONResponse({"detail": detail}, 502, HEADERS)
    if answer.status_code == 401:
        detail = "Your credentials are no longer accepted. Start `rampgate dashboard` again."
        return JSONResponse({"detail": detail}, 403, HEADERS)
    kept = {name: answer.headers[name] for name in _RETURNED if name in answer.headers}
    return Response(answer.content, answer.status_code, HEADERS | kept)
