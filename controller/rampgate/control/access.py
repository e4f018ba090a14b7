"""Who may do what on the admin address."""

import hmac
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from rampgate.spec.resources import Key


class Right(StrEnum):
    VIEW = "view"
    """Read status and history."""
    READ_TEXT = "read captured text"
    REVIEW = "label verdicts"
    REPORT = "report outcomes"
    SHIP = "ship evidence"
    """A router's right."""
    COMMAND = "command"


class Unauthenticated(Exception):
    """The token is missing or not valid."""


class Authorizer(Protocol):
    async def identify(self, token: str | None) -> str:
        """The caller's name, or raise Unauthenticated."""

    async def allows(self, token: str | None, right: Right, key: Key) -> bool:
        """Raises Unauthenticated as `identify` does."""


@dataclass(frozen=True, slots=True)
class SharedToken:
    """Access with no cluster: everyone on this machine, or whoever has the one token."""

    token: str | None = field(repr=False)

    async def identify(self, token: str | None) -> str:
        if self.token and not hmac.compare_digest(self.token.encode(), (token or "").encode()):
            raise Unauthenticated("this server needs the token in its RAMPGATE_TOKEN")
        return ""

    async def allows(self, token: str | None, right: Right, key: Key) -> bool:
        await self.identify(token)
        return True
