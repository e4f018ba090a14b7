"""Where a metric's values come from."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from rampgate.spec.base import FieldError, JsonPath, Model, Name, Text
from rampgate.spec.quantities import Duration, Percent


def _status(value: object) -> str:
    if not re.fullmatch("[2-5](xx|[0-9][0-9])", text := str(value).lower()):
        raise ValueError(f"{text[:20]!r} is no HTTP status; write one like 429 or 5xx")
    return text


HttpStatus = Annotated[
    str, BeforeValidator(_status), WithJsonSchema({"x-kubernetes-int-or-string": True})
]
Query = Annotated[str, Field(min_length=1, max_length=8192)]


class ErrorsSource(Model):
    statuses: tuple[HttpStatus, ...] = Field(("4xx", "5xx"), max_length=100)
    """The statuses that count as failures. Timeouts and broken connections always do."""

    @cached_property
    def codes(self) -> frozenset[int]:
        return frozenset(
            code
            for code in range(200, 600)
            if str(code) in self.statuses or f"{code // 100}xx" in self.statuses
        )


class LatencySource(Model):
    percentile: float = Field(95, ge=50, le=99.9)
    """The percentile that the margin applies to."""
    of: Literal["response", "firstToken"] = "response"
    """Time to the answer's last byte, or to its first token."""


class OutcomeSource(Model):
    event: Name
    """The `event` that the application reports."""
    window: Duration = 3600.0
    """How long after a unit's first exposure its events count."""
    aggregate: Literal["any", "sum", "mean"] = "any"
    """How a unit's events become one value."""


class LabelSource(Model):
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


class ResponseSource(Model):
    json_path: JsonPath
    """Where the number or boolean is in the answer."""


class TokensSource(Model):
    of: Literal["total", "input", "output"] = "total"
    """Which tokens are counted."""


class JudgeSource(Model):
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


class DisagreementSource(Model):
    json_path: JsonPath | None = None
    """Where the prediction is in the answer, if not where the protocol puts it."""
    tolerance: float = Field(0, ge=0)
    """Numbers that differ by no more than this agree."""
    ignore: tuple[JsonPath, ...] = Field((), max_length=32)
    """Fields of the answer that are left out of the comparison."""
    noise_floor: bool = False
    """Call stable a second time, and count only disagreement beyond stable's with itself."""


class DriftSource(Model):
    json_path: JsonPath | None = None
    """Where the prediction is in the answer, if not where the protocol puts it."""
    of: Literal["classes", "numbers"] = "classes"
    """Total variation distance between classes, or Kolmogorov distance between numbers."""


class PrometheusSource(Model):
    server: Name = "default"
    """A Prometheus server named in the controller's configuration."""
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
