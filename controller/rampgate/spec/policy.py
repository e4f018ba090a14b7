"""RolloutPolicy: the reusable plan."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rampgate.spec import sources
from rampgate.spec.base import (
    Choice,
    Empty,
    FieldError,
    HeaderName,
    JsonPath,
    Model,
    Text,
    UrlPath,
    digest,
)
from rampgate.spec.metrics import Guardrail, Metric, Primary
from rampgate.spec.quantities import Amount, Duration, format_duration
from rampgate.spec.stages import VERDICT_PERCENT, Stage, check_order

ProtocolName = Literal["json", "openai", "anthropic", "kserve"]
Method = Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "QUERY"]
ModelName = Annotated[str, Field(min_length=1, max_length=256)]
SHORTEST_INTERVAL = 0.1


class Unit(Choice):
    """Who is randomised."""

    choices = ("header", "cookie", "query", "json_path", "request")

    header: HeaderName | None = None
    """The request header that holds the id."""
    cookie: HeaderName | None = None
    """The cookie that holds the id."""
    query: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """The query parameter that holds the id."""
    json_path: JsonPath | None = None
    """Where the id is in the request's body."""
    request: Empty | None = None
    """Each request is a unit of its own, so one user may meet both models."""


class Match(Model):
    methods: tuple[Method, ...] = Field(("POST",), min_length=1, max_length=8)
    """The methods that take part."""
    paths: tuple[UrlPath, ...] = Field((), max_length=64)
    """The paths that take part; `*` stands for any text. Default: the protocol's own."""
    models: Annotated[tuple[ModelName, ...], Field(min_length=1, max_length=64)] | None = None
    """Only requests for these models take part, or are rewritten; `*` stands for any text."""


class CaptureSettings(Model):
    samples: int = Field(500, ge=0, le=10_000)
    """How many exchanges a run keeps, disagreements and failures first. 0 keeps none."""
    retention: Duration = 7 * 86_400.0
    """How long they are kept."""
    redact: tuple[JsonPath, ...] = Field((), max_length=64)
    """Fields of requests and answers that are blanked before they leave the router."""


class PolicySpec(Model):
    hypothesis: Text | None = None
    """What the candidate is expected to do, for the record."""
    unit: Unit
    """Who is randomised."""
    protocol: ProtocolName = "json"
    """How answers are read."""
    match: Match = Match()
    """The requests that take part. The rest go to stable, never mirrored or counted."""
    method: Literal["sequential", "fixed"] = "sequential"
    """Decide as soon as the evidence allows, or once at a planned size."""
    alpha: float = Field(0.05, ge=0.0001, le=0.3)
    """The accepted chance of a false verdict."""
    power: float = Field(0.8, ge=0.5, le=0.999)
    """The chance of finding a true gain of the primary's effect."""
    primary: Primary | None = None
    """The metric that the run is about. Without one, the guardrails alone decide."""
    expected_units: int | None = Field(None, ge=1, le=10**12)
    """About how many units the service has. A plan that needs more is refused."""
    guardrails: tuple[Guardrail, ...] = Field((), max_length=32)
    """Metrics that must not get worse by more than their margins."""
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=32)
    """The steps of a run, in order."""
    interval: Duration = 5.0
    """The longest time between looks."""
    deadline: Duration = 14 * 86_400.0
    """When an undecided run stops."""
    bake: Duration = 1800.0
    """How long after a promotion the errors guardrails go on acting. 0s turns that off."""
    capture: CaptureSettings = CaptureSettings()
    """Exchanges kept for people to read."""

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        """The primary, then the guardrails. Evidence refers to a metric by its place here."""
        return (self.primary, *self.guardrails) if self.primary else self.guardrails

    @cached_property
    def verdict_stage(self) -> int | None:
        """The index of the last canary stage that has arms of equal size."""
        return max(
            (
                index
                for index, stage in enumerate(self.stages)
                if stage.canary and stage.canary.percent <= VERDICT_PERCENT
            ),
            default=None,
        )

    @cached_property
    def hash(self) -> str:
        """Defaults are left out, so that a release which adds a field changes no hash."""
        return digest(self.model_dump(mode="json", exclude_defaults=True))

    @cached_property
    def failing_statuses(self) -> frozenset[int]:
        """The HTTP statuses that make a request a failed one for metrics other than `errors`."""
        errors = next((metric.errors for metric in self.metrics if metric.errors), None)
        return (errors or sources.ErrorsSource()).codes

    def next_share(self, stage: int) -> float:
        """That of the canary stage which follows this one, before the verdict."""
        return next(later.fraction for later in self.stages[stage + 1 :] if later.canary)

    def with_implied_guardrail(self) -> Self:
        """The plan as routers run it: it always guards errors."""
        if any(metric.errors and metric.margin for metric in self.metrics):
            return self
        taken = {metric.name for metric in self.metrics}
        names = (f"errors{number or ''}" for number in range(len(taken) + 1))
        name = next(name for name in names if name not in taken)
        implied = Guardrail(name=name, errors=sources.ErrorsSource(), margin=Amount(1, "pp"))
        return self.replace(guardrails=(*self.guardrails, implied))

    def metric_paths(self) -> Iterator[tuple[str, Metric]]:
        """Each metric with its place in the policy, for error messages."""
        if self.primary:
            yield "primary", self.primary
        for index, guardrail in enumerate(self.guardrails):
            yield f"guardrails[{index}]", guardrail

    @model_validator(mode="after")
    def _possible(self) -> Self:
        check_order(self.stages)
        self._check_names()
        self._check_times()
        for path, metric in self.metric_paths():
            self._check_source(path, metric)
        if self.method == "fixed" and not self.primary:
            raise FieldError("method", "fixed is sized by the primary; add one, or use sequential")
        if any(stage.bandit for stage in self.stages) and not self.primary:
            raise FieldError("primary", "is needed: a bandit stage picks by it")
        return self

    def _check_names(self) -> None:
        named: dict[str, Metric] = {}
        for path, metric in self.metric_paths():
            if named.setdefault(metric.name, metric) is not metric:
                raise FieldError(f"{path}.name", f"{metric.name} is used twice; rename one")
        named |= {metric.name: metric for metric in self.with_implied_guardrail().metrics}
        for index, stage in enumerate(self.stages):
            path = f"stages[{index}].{stage.kind}.require"
            for name in stage.step.require:
                if name not in named:
                    raise FieldError(path, f"{name} is no metric; choose from {', '.join(named)}")
                if not _measures(stage, named[name]):
                    raise FieldError(path, f"this stage cannot settle {name}; require it elsewhere")

    def _check_times(self) -> None:
        if self.interval < SHORTEST_INTERVAL:
            raise FieldError("interval", "must be at least 100ms")
        stages = sum(stage.step.duration for stage in self.stages if not stage.holdback)
        window = max((m.outcome.window for m in self.metrics if m.outcome), default=0)
        for least, what in ((stages, "the stages' durations"), (window, "the outcome window")):
            if self.deadline <= least:
                raise FieldError(
                    "deadline", f"must outlast {what}; make it more than {format_duration(least)}"
                )

    def _check_source(self, path: str, metric: Metric) -> None:
        if metric.shadow_only and not any(stage.shadow for stage in self.stages):
            raise FieldError(f"{path}.{metric.kind}", "is measured only in a shadow stage; add one")
        if metric.source.needs_llm() and self.protocol not in ("openai", "anthropic"):
            raise FieldError(
                f"{path}.{metric.kind}",
                f"cannot be read from protocol {self.protocol}; set it to openai or anthropic",
            )
        if metric.provider and metric.provider.events and not self.unit.request:
            raise FieldError(
                f"{path}.{metric.kind}",
                "counters cannot tell users apart, and would overstate the evidence; "
                "write unit: {request: {}}, or use a query with min or max",
            )
        if metric.outcome and not metric.outcome.window:
            raise FieldError(f"{path}.outcome.window", "must be above zero; write one like 30m")


def _measures(stage: Stage, metric: Metric) -> bool:
    if stage.shadow:
        return not metric.source.needs_live_users
    return bool(stage.canary) and not metric.shadow_only
