"""Kubernetes RBAC as the admin API's only permission system.

The API server is asked who holds a token, and what they may do.
"""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from rampgate.control.access import Right, Unauthenticated
from rampgate.errors import Unreachable
from rampgate.kube import certificate_tokens
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUTS, ApiRefused, Kind, Object, dig
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key

AUDIENCE = "rampgate"
"""A token for this audience is of no use against the API server, so it is the one to send."""
_PERMISSIONS = {
    Right.VIEW: ("get", ""),
    Right.READ_TEXT: ("get", "captures"),
    Right.REVIEW: ("create", "labels"),
    Right.REPORT: ("create", "outcomes"),
    Right.SHIP: ("create", "evidence"),
    Right.COMMAND: ("patch", "status"),
}
"""An RBAC verb on modelrollouts, and a subresource, which need not exist."""
_TOKEN_REVIEWS = Kind("authentication.k8s.io/v1", "TokenReview", "tokenreviews")
_ACCESS_REVIEWS = Kind("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews")
_LONGEST_TOKEN = 32_768
_KEEP_YES = 30
_KEEP_NO = 2
_KEEP_IN_OUTAGE = 600
"""While the API server is away, a yes stands this long, so that evidence is not lost."""
_MOST_ANSWERS = 20_000
_MOST_WAITING = 2048
T = TypeVar("T")


class ClusterAuthorizer:
    """Raises Unreachable where the API server must be asked and does not answer."""

    def __init__(self, api: AsyncKubeClient) -> None:
        self._api = api
        self._users = _ReviewCache[Object | None]()
        self._grants = _ReviewCache[bool]()

    async def identify(self, token: str | None) -> str:
        return str((await self._user(token))["username"])

    async def allows(self, token: str | None, right: Right, key: Key) -> bool:
        user = await self._user(token)
        question = (repr(user), right, key)
        return await self._grants.get(question, lambda: self._review_access(user, right, key))

    async def _user(self, token: str | None) -> Object:
        """The holder's username, uid, groups and extra."""
        if not token:
            raise Unauthenticated("send a Kubernetes token as `Authorization: Bearer TOKEN`")
        if len(token) <= _LONGEST_TOKEN:
            hashed = hashlib.sha256(token.encode()).digest()
            if user := await self._users.get(hashed, lambda: self._review_token(token)):
                return user
        raise Unauthenticated("the cluster does not accept this token; it may have expired")

    async def _review_token(self, token: str) -> Object | None:
        if token.startswith(certificate_tokens.PREFIX):
            call = certificate_tokens.SIGNING_REQUESTS.get(certificate_tokens.request_key(token))
            return certificate_tokens.requester_of(await self._api.send(call))
        for audiences in ([AUDIENCE], []):  # None at all means the API server's own.
            status = await self._review(_TOKEN_REVIEWS, {"token": token, "audiences": audiences})
            if status.get("authenticated") and set(audiences) <= set(status.get("audiences", ())):
                user: Object = status["user"]
                return user
        return None

    async def _review_access(self, user: Object, right: Right, key: Key) -> bool:
        verb, subresource = _PERMISSIONS[right]
        target = {"group": GROUP, "resource": ROLLOUTS.plural, "subresource": subresource}
        spec = {field: user.get(field) for field in ("uid", "groups", "extra")}
        spec["user"] = user["username"]
        spec["resourceAttributes"] = target | key._asdict() | {"verb": verb}
        return bool((await self._review(_ACCESS_REVIEWS, spec)).get("allowed"))

    async def _review(self, kind: Kind, spec: Object) -> Object:
        answer = await self._api.send(kind.create(kind.new(Key("", ""), spec=spec)), timeout=5)
        status: Object = dig(answer, "status", default={})
        return status


class _ReviewCache(Generic[T]):
    """Recent answers. Callers with the same question share one call."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[float, T]] = {}
        self._asking: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, question: Hashable, ask: Callable[[], Awaitable[T]]) -> T:
        known = self._known.get(question)
        age = time.monotonic() - known[0] if known else 0
        if known and age < (_KEEP_YES if known[1] else _KEEP_NO):
            return known[1]
        try:
            return await asyncio.shield(self._asking.get(question) or self._begin(question, ask))
        except Unreachable:
            if known and known[1] and age < _KEEP_IN_OUTAGE:
                return known[1]
            raise

    def _begin(self, question: Hashable, ask: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        if len(self._asking) >= _MOST_WAITING:
            raise Unreachable("too many tokens are waiting to be checked; try again")
        self._asking[question] = asyncio.create_task(self._learn(question, ask))
        return self._asking[question]

    async def _learn(self, question: Hashable, ask: Callable[[], Awaitable[T]]) -> T:
        try:
            answer = await ask()
        except ApiRefused as error:
            # No fault of the caller's: an API server that has just started refuses everyone.
            raise Unreachable(f"the controller cannot check tokens: {error}") from None
        finally:
            del self._asking[question]
        self._known.pop(question, None)
        self._known[question] = (time.monotonic(), answer)
        if len(self._known) > _MOST_ANSWERS:
            del self._known[next(iter(self._known))]
        return answer
