"""What a demo is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from rampgate.spec.status import Phase

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class FakeModel:
    name: str
    answer: Callable[[Json, Random], Json]
    """From the request's body to the answer's."""
    milliseconds: float = 30
    """Its median time to answer."""


@dataclass(frozen=True, slots=True)
class UserExchange:
    """One user's request and what came back, as the application sees it."""

    user: str
    request_id: str
    question: Json
    answer: Json


@dataclass(frozen=True, slots=True)
class DemoRun:
    story: str
    candidate: FakeModel
    ending: Phase
    challengers: tuple[FakeModel, ...] = ()


@dataclass(frozen=True, slots=True)
class DemoScenario:
    name: str
    summary: str
    policy: str
    """The policy's spec, as YAML."""
    stable: FakeModel
    acts: tuple[DemoRun, ...]
    path: str
    ask: Callable[[Random], Json]
    react: Callable[[UserExchange, Random], list[Json]] = field(default=lambda visit, random: [])
    """The outcomes that the application reports for a visit."""
