"""What every route checks first: who calls, from which site, and with how much."""

import asyncio
import ipaddress
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Query, Request

from rampgate.control.access import Authorizer, Right
from rampgate.control.loop import ControlLoop
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry, State
from rampgate.spec.status import Status
from rampgate.store.runs import RunRecord

ROLLOUT = "/v1/rollouts/{namespace}/{name}"
IDLE_SECONDS = 60
"""The longest wait for the next part of a request's body."""
_SCOPES: tuple[Callable[[Key], Key], ...] = (
    lambda key: Key("", ""),
    lambda key: Key(key.namespace, ""),
    lambda key: key,
)
"""What a right to a rollout may be given for: the cluster, its namespace, or itself."""


@dataclass(frozen=True, slots=True)
class AdminContext:
    """What the routes have of the controller."""

    loop: ControlLoop
    authorizer: Authorizer
    loopback_only: bool
    """Callers need no token, so only requests addressed to this machine are answered."""
    faults: Callable[[], list[str]] = list
    """What is wrong though it serves, for anyone to read."""


@dataclass(frozen=True, slots=True)
class AuthorizedRollout:
    """A rollout that exists, and that the caller has the route's right to."""

    key: Key
    status: Status
    loop: ControlLoop

    @property
    def state(self) -> State:
        if self.status.state is None:
            raise HTTPException(503, f"{self.key} has not started yet: {self.status.message}")
        return self.status.state

    async def history(self, run: int | None, limit: int) -> list[HistoryEntry]:
        """With the lines that status has and the database has not had yet."""
        stored = await asyncio.to_thread(self.loop.store.history.read, self.key, run, limit)
        journal = self.status.state.journal if self.status.state else ()
        latest = stored[-1].id if stored else ""
        return [*stored, *(e for e in journal if e.id > latest and run in (None, e.run))][-limit:]

    async def run_record(self, number: int | None = None) -> RunRecord:
        """By default the latest run's."""
        number = number or self.status.run
        record = await asyncio.to_thread(self.loop.store.runs.get, self.key, number)
        if record is None:
            raise HTTPException(404, f"{self.key} has had no run{f' {number}' if number else ''}.")
        return record


async def _admin(request: Request) -> AdminContext:
    admin: AdminContext = request.app.state.admin
    return admin


Admin = Annotated[AdminContext, Depends(_admin)]


def token_of(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return None
    return token.strip() or None


def needs(right: Right) -> Callable[..., Awaitable[AuthorizedRollout]]:
    """A dependency for a route whose path has a namespace and a name."""

    async def check(namespace: str, name: str, request: Request, admin: Admin) -> AuthorizedRollout:
        key = Key(namespace, name)
        if not await admin.authorizer.allows(token_of(request), right, key):
            raise HTTPException(403, f"You may not {right} for {key}.")
        status = admin.loop.source.status(key)
        if status is None:
            raise HTTPException(404, f"There is no rollout {name} in namespace {namespace}.")
        return AuthorizedRollout(key, status, admin.loop)

    return check


async def visible_rollouts(request: Request, admin: Admin) -> dict[Key, Status]:
    """The rollouts that the caller may view."""
    token = token_of(request)
    await admin.authorizer.identify(token)
    keys = sorted(admin.loop.source.keys())
    hidden = set(keys)
    # Most callers may view a whole cluster or namespace, which takes one question and not many.
    for scope_of in _SCOPES:
        scopes = list({scope_of(key) for key in hidden})
        answers = (admin.authorizer.allows(token, Right.VIEW, scope) for scope in scopes)
        allowed = set(itertools.compress(scopes, await asyncio.gather(*answers)))
        hidden = {key for key in hidden if scope_of(key) not in allowed}
    statuses = {key: admin.loop.source.status(key) for key in keys if key not in hidden}
    return {key: status for key, status in statuses.items() if status}


Viewed = Annotated[AuthorizedRollout, Depends(needs(Right.VIEW))]
Readable = Annotated[AuthorizedRollout, Depends(needs(Right.READ_TEXT))]
VisibleRollouts = Annotated[dict[Key, Status], Depends(visible_rollouts)]
RunNumber = Annotated[int | None, Query(ge=1, lt=2**31, description="Default: the latest run.")]


async def same_site(request: Request, admin: Admin) -> None:
    """A page on another site can make a browser send requests here, and by pointing its own name
    at 127.0.0.1 it could read the answers."""
    if admin.loopback_only and not is_loopback(_hostname(request.headers.get("host", ""))):
        raise HTTPException(403, "With no token, this address answers only to localhost.")
    refuse_other_sites(request)


def refuse_other_sites(request: Request) -> None:
    if request.method in ("GET", "HEAD"):
        return
    site = request.headers.get("sec-fetch-site")
    origin = request.headers.get("origin")
    if site:
        foreign = site not in ("same-origin", "none")
    else:
        foreign = origin is not None and origin.partition("://")[2] != request.headers.get("host")
    if foreign:
        raise HTTPException(403, "A request from another site cannot change anything.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def read_body(
    request: Request, limit: int, grown_to: Callable[[int], None] = lambda size: None
) -> bytes:
    too_large = HTTPException(413, f"The body is larger than the limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(IDLE_SECONDS) as idle:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
                grown_to(len(body))
                idle.reschedule(asyncio.get_running_loop().time() + IDLE_SECONDS)
        return bytes(body)
    except TimeoutError:
        raise HTTPException(408, f"No more of the body came for {IDLE_SECONDS} s.") from None
    finally:
        body.clear()  # An exception's traceback would keep it until the next garbage collection.


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""
