"""What `plan` and `simulate` take stable to be like, and what of that is a guess.

All that they know of a particular kind of metric is here, in the classes of `Baseline`. Any other
kind is a rate or a mean, and the traits of its source say when its values come.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import betainc, betaincinv, ndtr, ndtri

from rampgate.decision.conclude import trusted_judges
from rampgate.decision.feasibility import amount_for, units_needed
from rampgate.errors import UserError
from rampgate.evidence.cohort_sums import MetricSums
from rampgate.messages import numbers
from rampgate.metrics.comparable import comparable, expected_plan, suits_weights
from rampgate.metrics.kinds import kind_of
from rampgate.metrics.latency import LatencyMetric
from rampgate.routing import Allocation, allocation_of
from rampgate.simulate.baseline_holds import by_request, holds_at
from rampgate.spec.backend import Backend
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import Amount
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.stages import Stage
from rampgate.spec.state import Limit, Run, Version
from rampgate.stats.accumulate import Floats
from rampgate.stats.sample_size import LEAST_UNITS

INCIDENT_ERRORS = 0.05
INCIDENT_SLOWDOWN = 1.5
QUANTILES = 2048
"""Units fall in this many equal groups, from the lowest expected value to the highest."""
_EDGES = np.linspace(0, 1, QUANTILES + 1)
_NORMAL = ndtri((_EDGES[1:] + _EDGES[:-1]) / 2)
_LATENCY_SIGMA = 0.5
"""Latency is lognormal, with its p95 at 2.3 times its median."""
_USUAL_RATES = {"errors": 0.001, "check": 0.05, "judge": 0.9}
_WIDEST_RATE = 0.5


@dataclass(frozen=True, slots=True)
class BaselineOptions:
    """What the command line says about stable, by metric."""

    baselines: Mapping[str, Amount] = field(default_factory=dict)
    deviations: Mapping[str, Amount] = field(default_factory=dict)
    coverages: Mapping[str, Amount] = field(default_factory=dict)


@dataclass(frozen=True)
class Assumptions:
    plan: PolicySpec
    """The policy as it is run here: its shadow and canary stages, and what they can compare."""
    baselines: Mapping[str, "Baseline"]
    """By metric, in the plan's order."""
    assumed: tuple[str, ...]
    not_modelled: tuple[str, ...]

    @property
    def limits(self) -> dict[str, Limit]:
        return {name: baseline.limit for name, baseline in self.baselines.items()}

    @property
    def holds(self) -> dict[str, str]:
        """By metric: why no candidate could ever pass it."""
        return {} if self.plan.verdict_stage is None else holds_at(self.plan, self.limits)

    def new_run(self) -> Run:
        stable, candidate = (
            Version.model_construct(backend=Backend.model_construct(name=name), identity=name)
            for name in ("stable", "candidate")
        )
        return Run.model_construct(
            id="", salt="", plan=self.plan, control=stable, candidate=candidate,
            started_at=0.0, limits=self.limits,
        )  # fmt: skip

    def allocation(self, stage: int, entered_at: float) -> Allocation:
        share = self.plan.stages[stage].fraction
        run = self.new_run().replace(stage=stage, entered_at=entered_at, share=share)
        allocation = allocation_of(run)
        assert allocation
        return allocation


def assumptions_of(
    policy: PolicySpec, options: BaselineOptions, rollout: RolloutSpec | None = None
) -> Assumptions:
    plan, left_out = comparable(expected_plan(policy, rollout))
    names = [metric.name for metric in plan.metrics]
    if unknown := {*options.baselines, *options.deviations, *options.coverages} - {*names}:
        raise UserError(f"{min(unknown)} is no metric here; choose from {', '.join(names)}")
    stages = tuple(_requiring(stage, names) for stage in plan.stages if _is_modelled(stage))
    if not stages:
        raise UserError("the policy has no shadow or canary stage, so it needs no traffic")
    plan = by_request(plan.replace(stages=stages))
    baselines = {metric.name: _class_of(metric)(plan, metric, options) for metric in plan.metrics}
    assumed = tuple(guess for baseline in baselines.values() for guess in baseline.guesses)
    if rollout is None and suits_weights(policy):
        assumed += ("its rollout has traffic.mode: weights (put the ModelRollout in the file)",)
    return Assumptions(plan, baselines, assumed, tuple(_not_modelled(policy, left_out)))


def _is_modelled(stage: Stage) -> bool:
    return bool(stage.shadow or stage.canary)


def _requiring(stage: Stage, names: list[str]) -> Stage:
    require = tuple(name for name in stage.step.require if name in names)
    settings: dict[str, Any] = {stage.kind: stage.step.replace(require=require)}
    return stage.replace(**settings)


def _not_modelled(policy: PolicySpec, left_out: list[Metric]) -> Iterator[str]:
    for kind in dict.fromkeys(stage.kind for stage in policy.stages if not _is_modelled(stage)):
        yield f"the {kind} stage, which is taken to pass at once"
    for metric in left_out:
        yield f"{metric.name}, which is taken to hold"
    for metric in policy.metrics:
        if metric.per == "unit" and policy.unit.request is None:
            yield f"per: unit of {metric.name}, whose figures here are by request"
    if policy.primary and policy.primary.covariate:
        yield f"the covariate {policy.primary.covariate}, which can only shorten the run"
    for name in trusted_judges(policy):
        yield f"mistakes of the judge of {name}, which is taken as calibrated"
    unmeasured = (kind_of(each).freeze(MetricSums()) for each in policy.metrics if each.amount)
    if not all(isinstance(limit, Limit) for limit in unmeasured):
        yield "the time that it takes to measure stable before the first canary stage"


def _class_of(metric: Metric) -> type["Baseline"]:
    if metric.latency:
        return LatencyBaseline
    return RateBaseline if metric.is_rate else Baseline


@dataclass
class Baseline:
    """How stable behaves on one metric. This class is for a mean of numbers."""

    plan: PolicySpec
    metric: Metric
    options: BaselineOptions

    def __post_init__(self) -> None:
        name = self.metric.name
        assert self.metric.amount
        self.amount = self.metric.amount
        self.guesses: list[str] = []
        known = self.options.baselines.get(name) or self.metric.baseline
        self.value = self._checked(known) if known else self._usual()
        """A mean, a rate, or latency's percentile in milliseconds."""
        if not known:
            self.guesses.append(f"{name} is {self._shown()} on stable (--baseline {name}=VALUE)")
        self.deviation = 0.0 if self.metric.is_rate else self._deviation()
        """The standard deviation of one value of a mean."""
        self.coverage = self._coverage()
        """The share of requests, or for an outcome of units, that give a value."""

    def _checked(self, known: Amount) -> float:
        return known.plain

    def _usual(self) -> float:
        return 1.0 if self.amount.relative else 10 * self.amount.plain

    def _shown(self) -> str:
        return numbers.level(self.metric, self.value)

    def _deviation(self) -> float:
        name = self.metric.name
        if name not in self.options.deviations:
            guess = abs(self.value) or 10 * self.amount.plain
            flag = f"--deviation {name}=VALUE"
            self.guesses.append(f"{name} has a standard deviation of {guess:g} ({flag})")
            return guess
        deviation = self.options.deviations[name].absolute(self.value) or 0
        if deviation <= 0:
            raise UserError(f"{name}: a standard deviation must be above 0")
        return deviation

    def _coverage(self) -> float:
        metric, name = self.metric, self.metric.name
        if known := self.options.coverages.get(name):
            if not 0 < known.plain <= 1:
                raise UserError(f"{name}: {known} is no coverage; write one like 5%")
            return known.plain
        if metric.label or (metric.outcome and metric.outcome.aggregate == "mean"):
            each = "unit" if metric.source.once_per_unit else "request"
            self.guesses.append(f"every {each} gives {name} a value (--coverage {name}=PERCENT%)")
        return metric.source.sampled_share

    # As the metric is tested.

    @cached_property
    def limit(self) -> Limit:
        amount = self.amount.absolute(self.value)
        if not amount:
            raise UserError(f"{self.metric.name}: {self.amount} of 0 is 0; give another baseline")
        return Limit(amount=amount, baseline=self.value)

    @property
    def mean(self) -> float:
        return self.value

    def variance(self, mean: float) -> float:
        """That of one value, in an arm with this mean."""
        return mean * (1 - mean) if self.metric.is_rate else self.deviation**2

    def spread(self, units: float) -> float:
        """How far apart the means of so many units lie, if a number's tail is exponential."""
        return 1.0 if self.metric.is_rate else self.deviation * math.log(max(2 * units, 3))

    def units_needed(self, variance: float) -> int:
        """A number's spread grows with the units seen, so their count is found twice."""
        units = LEAST_UNITS
        for _ in range(2):
            spread = self.spread(units)
            units = units_needed(self.plan, self.metric, self.limit.amount, variance, spread)
        return units

    def remedy(self, units: float, variance: float) -> str | None:
        """The line of the policy with which so many units an arm would do."""
        amount = amount_for(self.plan, self.metric, units, variance, self.spread(units))
        if amount is None:
            return None
        written = f"{amount * 100:.3g}pp" if self.metric.is_rate else f"{amount:.3g}"
        return f"{self.metric.amount_field}: {written}"

    def describe_amount(self) -> str:
        """Such as: margin 2% of 5.0% is 0.1 pp, to 5.1%."""
        metric, amount = self.metric, self.limit.amount
        change = metric.harm(amount if metric.margin else -amount)
        reached = numbers.level(metric, self.value + change)
        size = numbers.size(metric, amount)
        if self.amount.relative:
            return f"{metric.amount_field} {self.amount} of {self._shown()} is {size}, to {reached}"
        if self.value:
            size += f" ({numbers.number(100 * amount / abs(self.value))}% relative)"
        return f"{metric.amount_field} {size}: from {self._shown()} to {reached}"

    # A candidate that differs from it.

    def worse_by(self, amounts: float) -> float:
        """The change that is so many of the metric's margins or effects for the worse."""
        return self.possible(self.metric.harm(amounts * (self.amount.absolute(self.value) or 0)))

    def possible(self, change: float) -> float:
        """As much of the change as there is room for."""
        return change

    def can_change_in(self, unit: str) -> bool:
        return unit != "pp"

    def describe_change(self, change: float) -> str:
        return numbers.change(self.metric, change)

    def by_quantile(
        self, change: float, correlation: float, incident: bool, concentrated: bool
    ) -> Floats:
        """The expected value of each quantile of units. `Scenario` explains the last two."""
        mean = self.value + change
        between = np.sqrt(correlation) * self.deviation
        if mean <= 0 or self.value <= 0:
            return np.asarray(mean + between * _NORMAL)
        factors = np.exp(np.sqrt(np.log1p((between / self.value) ** 2)) * _NORMAL)
        return np.asarray(mean * factors / factors.mean())


class RateBaseline(Baseline):
    def _checked(self, known: Amount) -> float:
        if not 0 <= known.plain <= 1:
            raise UserError(f"{self.metric.name}: {known} is no rate; write one like 0.42 or 42%")
        return known.plain

    def _usual(self) -> float:
        return _USUAL_RATES.get(self.metric.kind, _WIDEST_RATE)

    def possible(self, change: float) -> float:
        return min(max(change, -self.value), 1 - self.value)

    def can_change_in(self, unit: str) -> bool:
        return unit != "ms"

    def by_quantile(
        self, change: float, correlation: float, incident: bool, concentrated: bool
    ) -> Floats:
        if concentrated and change:
            rates = _concentrate(_beta_quantiles(self.value, correlation), change)
        else:
            rates = _beta_quantiles(min(max(self.value + change, 0), 1), correlation)
        return rates + (1 - rates) * INCIDENT_ERRORS if incident and self.metric.errors else rates


def _beta_quantiles(rate: float, correlation: float) -> Floats:
    """Units' own rates follow a beta distribution. Each quantile gets its exact mean."""
    if not (correlation and 0 < rate < 1):
        return np.full(QUANTILES, rate)
    weight = 1 / correlation - 1
    alpha, beta = rate * weight, (1 - rate) * weight
    below = rate * betainc(alpha + 1, beta, betaincinv(alpha, beta, _EDGES))
    return np.asarray(np.clip(np.diff(below) * QUANTILES, 0, 1))


def _concentrate(rates: Floats, change: float) -> Floats:
    """The units that were best off go all the way to the other end, until the mean has moved."""
    if change < 0:
        return 1 - _concentrate(1 - rates[::-1], -change)[::-1]
    room = 1 - rates
    return rates + np.clip(change * QUANTILES - (np.cumsum(room) - room), 0, room)


class LatencyBaseline(Baseline):
    """Its value and changes are milliseconds. What is tested is the share of slow requests."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._kind = LatencyMetric(self.metric)
        self._threshold = self._kind.threshold(self.value)

    def _checked(self, known: Amount) -> float:
        if known.plain <= 0 or known.unit not in ("ms", ""):
            raise UserError(f"{self.metric.name}: {known} is no time; write one like 800ms")
        return known.plain

    def _usual(self) -> float:
        return 1000.0

    def _shown(self) -> str:
        return f"{self.value:,g} ms"

    @cached_property
    def limit(self) -> Limit:
        return self._kind.limit(self.value, self.mean)

    @property
    def mean(self) -> float:
        return float(ndtr(self._median_score(self.value)))

    def _median_score(self, percentile: float) -> float:
        """By how many sigmas the median is above the threshold, given the metric's percentile."""
        if self._threshold <= 0:
            name = self.metric.name
            raise UserError(f"{name}: {self.value:g} ms leaves no room for {self.amount}")
        above_median = _LATENCY_SIGMA * ndtri(self._kind.source.percentile / 100)
        return float(np.log(percentile / self._threshold) - above_median) / _LATENCY_SIGMA

    def remedy(self, units: float, variance: float) -> str | None:
        scale = variance / self.variance(self.mean)
        for line, metric in self._easier_metrics():
            easier = replace(self, metric=metric)
            if easier.units_needed(scale * easier.variance(easier.mean)) <= units:
                return line
        return None

    def _easier_metrics(self) -> Iterator[tuple[str, Metric]]:
        """Lower percentiles, and then larger amounts, each with its line of the policy."""
        metric, source = self.metric, self._kind.source
        for percentile in (99, 95, 90, 80, 75, 50):
            if percentile < source.percentile:
                lower = metric.replace(latency=source.replace(percentile=percentile))
                yield f"latency.percentile: {percentile}", lower
        for percent in (5, 10, 15, 20, 25, 30, 40, 50):
            if percent / 100 * self.value > abs(self._threshold - self.value):
                amount: dict[str, Any] = {metric.amount_field: Amount(percent, "%")}
                yield f"{metric.amount_field}: {percent}%", metric.replace(**amount)

    def describe_amount(self) -> str:
        return (
            f"{self.metric.amount_field} {self.amount}: p{self._kind.source.percentile:g} from "
            f"{numbers.number(self.value, 4)} ms to {numbers.number(self._threshold, 4)} ms, "
            f"or {numbers.size(self.metric, self.limit.amount)} of requests crossing that"
        )

    def possible(self, change: float) -> float:
        return max(change, -0.99 * self.value)

    def describe_change(self, change: float) -> str:
        return f"{change / self.value:+.0%}"

    def by_quantile(
        self, change: float, correlation: float, incident: bool, concentrated: bool
    ) -> Floats:
        centre = self._median_score((self.value + change) * (INCIDENT_SLOWDOWN if incident else 1))
        own = np.sqrt(correlation) * _NORMAL
        return np.asarray(ndtr((centre + own) / np.sqrt(1 - correlation)))
