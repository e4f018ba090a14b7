"""What every route checks first: who calls, from which site, and with how much."""

import asyncio
import ipaddress
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request

from rampgate.control.access import Authorizer, Right
from rampgate.control.loop import ControlLoop
from rampgate.spec.config import Config
from rampgate.spec.resources import Key
from rampgate.spec.state import State
from rampgate.spec.status import Status

ROLLOUT = "/v1/rollouts/{namespace}/{name}"


@dataclass(frozen=True, slots=True)
class AdminContext:
    loop: ControlLoop
    authorizer: Authorizer
    config: Config
    loopback_only: bool
    """Callers need no token, so only requests addressed to this machine are answered."""


@dataclass(frozen=True, slots=True)
class AuthorizedRollout:
    """A rollout that exists, and that the caller has the route's right to."""

    key: Key
    status: Status

    @property
    def state(self) -> State:
        if self.status.state is None:
            raise HTTPException(503, f"{self.key} has not started yet: {self.status.message}")
        return self.status.state


async def _services(request: Request) -> AdminContext:
    services: AdminContext = request.app.state.services
    return services


Admin = Annotated[AdminContext, Depends(_services)]


def token_of(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


def needs(right: Right) -> Callable[..., Awaitable[AuthorizedRollout]]:
    """A dependency for a route whose path has a namespace and a name."""

    async def allowed(namespace: str, name: str, request: Request) -> AuthorizedRollout:
        key, services = Key(namespace, name), await _services(request)
        if not await services.authorizer.allows(token_of(request), right, key):
            raise HTTPException(403, f"You may not {right} for {key}.")
        if (status := services.loop.source.status(key)) is None:
            raise HTTPException(404, f"There is no rollout {name} in namespace {namespace}.")
        return AuthorizedRollout(key, status)

    return allowed


async def visible(request: Request) -> list[AuthorizedRollout]:
    """The rollouts that the caller may view."""
    services, token = await _services(request), token_of(request)
    await services.authorizer.identify(token)
    source = services.loop.source
    hidden = set(keys := sorted(source.keys()))
    # Most callers may view a whole cluster or namespace, which takes one question and not many.
    for depth in range(3):
        scope = {key: Key(*(*key[:depth], "", "")[:2]) for key in hidden}
        scopes = list(set(scope.values()))
        asked = (services.authorizer.allows(token, Right.VIEW, each) for each in scopes)
        allowed = set(itertools.compress(scopes, await asyncio.gather(*asked)))
        hidden = {key for key in hidden if scope[key] not in allowed}
    return [
        AuthorizedRollout(k, status)
        for k in keys
        if k not in hidden and (status := source.status(k))
    ]


async def same_site(request: Request) -> None:
    """A page on another site can make a browser send requests here, and by pointing its own name
    at 127.0.0.1 it could read the answers."""
    host = request.headers.get("host", "")
    if (await _services(request)).loopback_only and not is_loopback(_hostname(host)):
        raise HTTPException(403, "With no token, this address answers only to localhost.")
    refuse_other_sites(request)


def refuse_other_sites(request: Request) -> None:
    if request.method in ("GET", "HEAD"):
        return
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    foreign = origin is not None and origin.partition("://")[2] != request.headers.get("host")
    if site not in ("same-origin", "none") if site else foreign:
        raise HTTPException(403, "A request from another site cannot change anything.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body is larger than the limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""
