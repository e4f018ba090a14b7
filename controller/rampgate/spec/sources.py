"""Where a metric's values come from."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from rampgate.spec.base import FieldError, JsonPath, Model, Name, Text
from rampgate.spec.quantities import Duration, Percent

Direction = Literal["higher", "lower"]


class Source(Model):
    """What must be known of a kind of metric to validate and to plan with it. What it does in a
    run is its `MetricKind`, in `metrics`."""

    better: ClassVar[Direction | None] = None
    never_higher: ClassVar[bool] = False
    """A policy may not say that higher is better."""
    shadow_only: ClassVar[bool] = False
    """It compares two answers to one request."""
    needs_live_users: ClassVar[bool] = False
    once_per_unit: ClassVar[bool] = False
    """A unit has one value, however many requests it makes."""
    comes_late: ClassVar[bool] = False
    """Its values may be slow to come, so a shadow stage leaves them to a canary."""
    adds_up: ClassVar[bool] = False
    """A unit's values make a total that means something, so the metric may say `per`."""
    about_content: ClassVar[bool] = True
    """It can tell a good answer from a useless one."""

    def direction(self) -> Direction | None:
        """Which way is good, where that is obvious."""
        return self.better

    def is_rate(self, in_points: bool) -> bool:
        """Whether its values lie between 0 and 1. `in_points` says that its amount is in pp."""
        return True

    def needs_llm(self) -> bool:
        """Whether only a language model's protocol can give its values."""
        return False

    @property
    def delay(self) -> float:
        """The seconds that a value waits in a canary before it counts."""
        return 0.0

    @property
    def sampled_share(self) -> float:
        """That of requests which give a value."""
        return 1.0


def _status(value: object) -> str:
    if not re.fullmatch("[2-5](xx|[0-9][0-9])", text := str(value).lower()):
        raise ValueError(f"{text[:20]!r} is no HTTP status; write one like 429 or 5xx")
    return text


HttpStatus = Annotated[
    str, BeforeValidator(_status), WithJsonSchema({"x-kubernetes-int-or-string": True})
]
Query = Annotated[str, Field(min_length=1, max_length=8192)]


class ErrorsSource(Source):
    better = "lower"
    never_higher = True
    adds_up = True
    about_content = False

    statuses: tuple[HttpStatus, ...] = Field(("4xx", "5xx"), max_length=100)
    """The statuses that count as failures. Timeouts and broken connections always do."""

    @cached_property
    def codes(self) -> frozenset[int]:
        return frozenset(
            code
            for code in range(200, 600)
            if str(code) in self.statuses or f"{code // 100}xx" in self.statuses
        )


class LatencySource(Source):
    better = "lower"
    never_higher = True
    about_content = False

    percentile: float = Field(95, ge=50, le=99.9)
    """The percentile that the margin applies to."""
    of: Literal["response", "firstToken"] = "response"
    """Time to the answer's last byte, or to its first token."""


class OutcomeSource(Source):
    needs_live_users = True
    once_per_unit = True

    event: Name
    """The `event` that the application reports."""
    window: Duration = 3600.0
    """How long after a unit's first exposure its events count."""
    aggregate: Literal["any", "sum", "mean"] = "any"
    """How a unit's events become one value."""

    def is_rate(self, in_points: bool) -> bool:
        return self.aggregate == "any" or (self.aggregate == "mean" and in_points)

    @property
    def delay(self) -> float:
        return self.window


class LabelSource(Source):
    comes_late = True

    json_path: JsonPath
    """Where the prediction is in the answer."""
    measure: Literal["accuracy", "precision", "recall", "falsePositiveRate", "absoluteError"] = (
        "accuracy"
    )
    """How predictions are scored against the truth."""
    event: Name = "label"
    """The `event` under which the truth is reported."""
    positive: Any = 1
    """The class that precision, recall and the false-positive rate are about."""
    threshold: float | None = None
    """Turns a predicted score into a class: positive at or above it."""
    window: Duration = 0.0
    """In a canary, how long a request waits before its label counts, so that an arm whose
    labels merely come sooner does not look different."""

    def direction(self) -> Direction:
        return "lower" if self.measure in ("falsePositiveRate", "absoluteError") else "higher"

    def is_rate(self, in_points: bool) -> bool:
        return self.measure != "absoluteError"

    @property
    def delay(self) -> float:
        return self.window


class ResponseSource(Source):
    json_path: JsonPath
    """Where the number or boolean is in the answer."""

    def is_rate(self, in_points: bool) -> bool:
        return in_points


class CostSource(Source):
    better = "lower"
    adds_up = True
    about_content = False

    def is_rate(self, in_points: bool) -> bool:
        return False

    def needs_llm(self) -> bool:
        return True


class TokensSource(CostSource):
    of: Literal["total", "input", "output"] = "total"
    """Which tokens are counted."""


class JudgeSource(Source):
    better = "higher"
    comes_late = True

    question: Text
    """A yes-or-no question about an answer, where yes is good."""
    endpoint: Name = "default"
    """A judge named in the controller's configuration."""
    sample: Percent = 10
    """The percentage of answers that are judged."""
    min_labels: int = Field(50, ge=10, le=10_000)
    """How many randomly drawn verdicts people must label before the judge may do more than warn."""
    min_agreement: float = Field(0.8, gt=0.5, lt=1)
    """How often the judge must agree with those labels."""

    @property
    def sampled_share(self) -> float:
        return self.sample / 100


class _PairSource(Source):
    better = "lower"
    never_higher = True
    shadow_only = True


class DisagreementSource(_PairSource):
    json_path: JsonPath | None = None
    """Where the prediction is in the answer, if not where the protocol puts it."""
    tolerance: float = Field(0, ge=0)
    """Numbers that differ by no more than this agree."""
    ignore: tuple[JsonPath, ...] = Field((), max_length=32)
    """Fields of the answer that are left out of the comparison."""
    noise_floor: bool = False
    """Call stable a second time, and count only disagreement beyond stable's with itself."""


class DriftSource(_PairSource):
    json_path: JsonPath | None = None
    """Where the prediction is in the answer, if not where the protocol puts it."""
    of: Literal["classes", "numbers"] = "classes"
    """Total variation distance between classes, or Kolmogorov distance between numbers."""


class ProviderSource(Source):
    """An outside system's metric: a query between bounds, or counters in each arm."""

    endpoint_field: ClassVar[str]
    """The subclass's field that names a server or account of the controller's configuration."""

    query: Query | None = None
    """A query for one value, held between `min` and `max`."""
    min: float | None = None
    """The least that `query` may return."""
    max: float | None = None
    """The most that `query` may return."""
    events: Query | None = None
    """A selector for the raw counters of one arm's events."""
    total: Query | None = None
    """A selector for the raw counters of one arm's requests."""

    def direction(self) -> Direction | None:
        return "lower" if self.query else None

    def is_rate(self, in_points: bool) -> bool:
        return not self.query

    @property
    def endpoint(self) -> str:
        return str(getattr(self, self.endpoint_field))

    @abstractmethod
    def render(self, query: str, names: Mapping[str, str]) -> str:
        """One of its queries with the placeholders filled in, such that no name can change what
        is asked. Raises ValueError with the fix."""

    @abstractmethod
    def check_counter(self, query: str) -> None:
        """Raises ValueError, with the fix, if `events` or `total` could not give true counts."""

    def allows(self, value: float) -> bool:
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        bounded = self.min is not None or self.max is not None
        threshold = self.query and bounded and not (self.events or self.total)
        counters = self.events and self.total and not (self.query or bounded)
        if not (threshold or counters):
            raise ValueError("give either query with min or max, or both events and total")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise FieldError("min", "is above max, so no value could pass; swap them")
        return self
