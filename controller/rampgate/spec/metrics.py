"""The primary metric and the guardrails."""

from functools import cached_property
from typing import Literal, Self

from pydantic import model_validator

from rampgate.spec import providers, sources
from rampgate.spec.base import Choice, FieldError, Name
from rampgate.spec.checks import Check
from rampgate.spec.quantities import Amount, AmountField, Duration

BreachAction = Literal["rollback", "hold", "warn"]
PROVIDER_FIELDS = ("prometheus", "datadog")


class Metric(Choice):
    """Something measured in both arms. `kind` names its source."""

    choices = (
        "errors", "latency", "outcome", "label", "response", "check",
        "tokens", "cost", "judge", "disagreement", "drift", *PROVIDER_FIELDS,
    )  # fmt: skip

    name: Name
    """What status and messages call the metric."""
    better: sources.Direction | None = None
    """Which way is good. Needed where the source does not make that obvious."""
    baseline: AmountField | None = None
    """Stable's usual value. Without it, a relative amount waits until stable is measured."""
    margin: AmountField | None = None
    """How much worse than the control the candidate may be."""
    per: Literal["request", "unit"] | None = None
    """Compare requests, or units: a unit's total, or whether any of its answers had the fault.
    Without it requests are compared, and the run holds if units are clearly worse off."""

    errors: sources.ErrorsSource | None = None
    """The share of requests that fail."""
    latency: sources.LatencySource | None = None
    """A percentile of the time to answer, in milliseconds."""
    outcome: sources.OutcomeSource | None = None
    """An event that the application reports for a unit."""
    label: sources.LabelSource | None = None
    """The prediction against ground truth that is reported later."""
    response: sources.ResponseSource | None = None
    """A number or boolean in the answer."""
    check: Check | None = None
    """The share of answers that show a fault."""
    tokens: sources.TokensSource | None = None
    """Tokens per request."""
    cost: sources.CostSource | None = None
    """Cost per request, from usage and each backend's prices."""
    judge: sources.JudgeSource | None = None
    """The share of answers that an LLM judge passes."""
    disagreement: sources.DisagreementSource | None = None
    """The share of shadow pairs whose predictions differ."""
    drift: sources.DriftSource | None = None
    """The distance between the two models' prediction distributions in shadow."""
    prometheus: providers.PrometheusSource | None = None
    """A Prometheus query."""
    datadog: providers.DatadogSource | None = None
    """A Datadog query."""

    @cached_property
    def source(self) -> sources.Source:
        source: sources.Source = self.chosen
        return source

    @cached_property
    def provider(self) -> sources.ProviderSource | None:
        """Its source, if that is an outside system."""
        return self.source if isinstance(self.source, sources.ProviderSource) else None

    @cached_property
    def amount(self) -> Amount | None:
        """The margin or the effect. Only a query between bounds has neither."""
        return self.margin

    @property
    def amount_field(self) -> str:
        return "margin" if self.margin else "effect"

    @cached_property
    def declared_baseline(self) -> float | None:
        return self.baseline.plain if self.baseline else None

    @cached_property
    def direction(self) -> sources.Direction | None:
        return self.better or self.source.direction()

    @cached_property
    def higher_is_better(self) -> bool:
        return self.direction == "higher"

    @cached_property
    def is_rate(self) -> bool:
        """Whether the values lie between 0 and 1. Latency is tested as the rate of slow answers."""
        return self.source.is_rate(in_points=self.amount is not None and self.amount.unit == "pp")

    @cached_property
    def is_threshold(self) -> bool:
        return bool(self.provider and self.provider.query)

    @cached_property
    def shadow_only(self) -> bool:
        return self.source.shadow_only

    @cached_property
    def must_win(self) -> bool:
        return self.margin is None and not self.is_threshold

    @cached_property
    def breach_action(self) -> BreachAction:
        return "rollback"

    @cached_property
    def only_warns(self) -> bool:
        return self.breach_action == "warn"

    @cached_property
    def gates(self) -> bool:
        """Whether a stage that serves users waits for it to clear."""
        return not (self.only_warns or self.shadow_only or self.must_win)

    def harm(self, difference: float) -> float:
        """The candidate's difference from the control, signed so that positive is worse."""
        return -difference if self.higher_is_better else difference

    def is_bad(self, value: float) -> bool:
        """Whether one value of a rate is a bad event."""
        return value < 0.5 if self.higher_is_better else value > 0.5

    @model_validator(mode="after")
    def _has_direction(self) -> Self:
        if self.direction is None:
            raise FieldError("better", f"is needed for a {self.kind} metric; write higher or lower")
        if self.better == "higher" and self.source.never_higher:
            raise FieldError("better", f"higher {self.kind} is never better; remove the field")
        return self

    @model_validator(mode="after")
    def _has_totals(self) -> Self:
        if self.per == "unit" and not self.source.adds_up:
            raise FieldError("per", "unit is for errors, check, tokens and cost; remove the field")
        return self

    @model_validator(mode="after")
    def _amounts(self) -> Self:
        if self.amount is not None:
            self._check_amount(self.amount_field, self.amount)
        if self.baseline is not None:
            self._check_baseline(self.baseline)
        return self

    def _check_amount(self, field: str, amount: Amount) -> None:
        if amount.value <= 0:
            raise FieldError(
                field, "must be above zero: no amount of data proves a difference of 0"
            )
        if amount.unit == "ms" and not self.latency:
            raise FieldError(field, f"{amount} is a time, but {self.name} is not; write 2pp or 15%")
        if amount.unit == "pp" and (self.latency or not self.is_rate):
            example = "50ms" if self.latency else "a plain number"
            raise FieldError(
                field, f"pp is for rates, and {self.name} is none; use 15% or {example}"
            )
        if self.is_rate and not self.latency and not amount.relative and amount.plain >= 1:
            fix = f"write one like 2pp{self._if_number()}"
            raise FieldError(field, f"{amount} is 100 points or more of a rate; {fix}")
        if amount.relative and self.shadow_only:
            raise FieldError(field, f"{self.kind} has no baseline; write {amount.value:g}pp")
        if amount.relative and self.baseline and self.baseline.value == 0:
            raise FieldError(field, f"{amount} of a baseline of 0 is 0; give an absolute amount")

    def _check_baseline(self, baseline: Amount) -> None:
        if self.latency:
            if baseline.unit not in ("ms", "") or baseline.value <= 0:
                raise FieldError("baseline", "must be a time, such as 800ms")
        elif baseline.unit == "ms":
            raise FieldError("baseline", f"is a time, but {self.name} is not; write a plain number")
        elif self.is_rate and not 0 <= baseline.plain <= 1:
            fix = f"write one like 0.42 or 42%{self._if_number()}"
            raise FieldError("baseline", f"{baseline} is no rate; {fix}")

    def _if_number(self) -> str:
        return ", or set outcome.aggregate to sum or mean for a number" if self.outcome else ""


class Primary(Metric):
    """The metric that the run is about."""

    effect: AmountField | None = None
    """The gain that the test is sized for. The candidate must win."""
    burn_in: Duration | None = None
    """How long after its enrolment a unit's data is left out, to let novelty wear off."""
    covariate: Name | None = None
    """An event, reported before enrolment, that predicts the metric and so reduces its noise."""

    @cached_property
    def amount(self) -> Amount | None:
        return self.effect or self.margin

    @model_validator(mode="after")
    def _testable(self) -> Self:
        if (self.effect is None) == (self.margin is None):
            raise ValueError("give one of effect (it must win) or margin (it must be no worse)")
        if self.shadow_only or self.is_threshold:
            raise FieldError(self.kind, "cannot be compared between users; make it a guardrail")
        if self.outcome and self.burn_in and self.burn_in >= self.outcome.window:
            raise FieldError("burnIn", "leaves nothing of outcome.window; make it shorter")
        return self


class Guardrail(Metric):
    """A metric that must not get worse by more than its margin."""

    action: BreachAction = "rollback"
    """What a breach does."""

    @cached_property
    def breach_action(self) -> BreachAction:
        return self.action

    @model_validator(mode="after")
    def _has_margin(self) -> Self:
        if self.is_threshold and self.margin:
            raise FieldError("margin", "does not apply to a query with min or max; remove it")
        if not self.is_threshold and not self.margin:
            raise FieldError("margin", "is needed: how much worse may it be? Write 2pp or 15%, say")
        return self
