"""What `plan` and `simulate` take the service to be like, and what of that is a guess."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rampgate.decision.conclude import trusted_judges
from rampgate.errors import UserError
from rampgate.evidence.look_context import Evidence
from rampgate.messages import numbers
from rampgate.metrics.comparable import comparable
from rampgate.metrics.latency import LatencyMetric
from rampgate.routing import Allocation, allocation_of
from rampgate.simulate.distributions import Baseline, MetricDistribution, Scenario, slow_share
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.backend import Backend
from rampgate.spec.compatibility import plan_for
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import Amount
from rampgate.spec.stages import Stage
from rampgate.spec.state import Limit, Run, Version

_USUAL = {"errors": 0.001, "check": 0.05, "judge": 0.9, "latency": 1000.0}
_WIDEST_RATE = 0.5


@dataclass(frozen=True)
class Assumptions:
    plan: PolicySpec
    """The policy as it is run here: its shadow and canary stages, and what they can compare."""
    baselines: Mapping[str, Baseline]
    assumed: tuple[str, ...] = ()
    not_modelled: tuple[str, ...] = ()

    @cached_property
    def limits(self) -> dict[str, Limit]:
        return {m.name: limit_of(m, self.baselines[m.name].value) for m in self.plan.metrics}

    def moments(self, metric: Metric) -> tuple[float, float]:
        """The mean and the variance of one of stable's values, as they are tested."""
        baseline = self.baselines[metric.name]
        mean = baseline.value
        if metric.latency:
            mean = slow_share(metric, mean, LatencyMetric(metric).threshold(mean))
        return mean, mean * (1 - mean) if metric.is_rate else baseline.deviation**2

    def spread(self, metric: Metric, units: float) -> float:
        """How far apart the means of so many units lie, if a number's tail is exponential."""
        deviation = self.baselines[metric.name].deviation
        return 1.0 if metric.is_rate else deviation * math.log(max(2 * units, 3))

    def worse_by(self, metric: Metric, amounts: float) -> float:
        """The change that is so many of the metric's margins or effects for the worse."""
        assert metric.amount
        harm = amounts * (metric.amount.absolute(self.baselines[metric.name].value) or 0)
        return self.possible(metric, -harm if metric.higher_is_better else harm)

    def possible(self, metric: Metric, change: float) -> float:
        baseline = self.baselines[metric.name].value
        if metric.latency:
            return max(change, -0.99 * baseline)
        return min(max(change, -baseline), 1 - baseline) if metric.is_rate else change

    def truths(self, traffic: TrafficModel, scenario: Scenario) -> list[MetricDistribution]:
        return [
            MetricDistribution(
                m, self.baselines[m.name], self.limits[m.name].threshold, scenario, traffic
            )
            for m in self.plan.metrics
        ]

    def run(self) -> Run:
        stable, candidate = (
            Version.model_construct(backend=Backend.model_construct(name=name), identity=name)
            for name in ("stable", "candidate")
        )
        return Run.model_construct(
            id="", salt="", plan=self.plan, control=stable, candidate=candidate,
            started_at=0.0, limits=self.limits,
        )  # fmt: skip

    def trial(self, stage: int, entered_at: float) -> Allocation:
        """How units are divided in a stage."""
        share = (self.plan.stages[stage].percent or 0) / 100
        trial = allocation_of(self.run().replace(stage=stage, entered_at=entered_at, share=share))
        assert trial
        return trial

    def evidence(self) -> Evidence:
        return Evidence(judges=trusted_judges(self.plan))


@dataclass(frozen=True, slots=True)
class BaselineOptions:
    """What the command line says about stable, by metric."""

    baselines: Mapping[str, Amount] = field(default_factory=dict)
    deviations: Mapping[str, Amount] = field(default_factory=dict)
    coverages: Mapping[str, Amount] = field(default_factory=dict)


def assumptions_of(policy: PolicySpec, given: BaselineOptions) -> Assumptions:
    plan, gone = comparable(plan_for(policy))
    names = [metric.name for metric in plan.metrics]
    if unknown := {*given.baselines, *given.deviations, *given.coverages} - {*names}:
        raise UserError(f"{min(unknown)} is no metric here; choose from {', '.join(names)}")
    stages = tuple(_requiring(s, names) for s in plan.stages if s.shadow or s.canary)
    if not stages:
        raise UserError("the policy has no shadow or canary stage, so it needs no traffic")
    assumed: list[str] = []
    baselines = {metric.name: _baseline(metric, given, assumed) for metric in plan.metrics}
    omitted = _not_modelled(policy, gone)
    return Assumptions(plan.replace(stages=stages), baselines, tuple(assumed), tuple(omitted))


def limit_of(metric: Metric, baseline: float) -> Limit:
    assert metric.amount
    if metric.latency:
        if (threshold := LatencyMetric(metric).threshold(baseline)) <= 0:
            raise UserError(f"{metric.name}: {baseline:g} ms leaves no room for {metric.amount}")
        return LatencyMetric(metric).limit(baseline, slow_share(metric, baseline, threshold))
    if not (amount := metric.amount.absolute(baseline)):
        raise UserError(f"{metric.name}: {metric.amount} of 0 is 0; give another baseline")
    return Limit(amount=amount, baseline=baseline)


def _requiring(stage: Stage, names: list[str]) -> Stage:
    require = tuple(name for name in stage.step.require if name in names)
    settings: dict[str, Any] = {stage.kind: stage.step.replace(require=require)}
    return stage.replace(**settings)


def _baseline(metric: Metric, given: BaselineOptions, assumed: list[str]) -> Baseline:
    """Adds to `assumed` whatever it has to guess."""
    value = _value(metric, given.baselines.get(metric.name) or metric.baseline, assumed)
    known = given.deviations.get(metric.name)
    deviation = 0.0 if metric.is_rate else _deviation(metric, value, known, assumed)
    return Baseline(value, deviation, _coverage(metric, given.coverages.get(metric.name), assumed))


def _value(metric: Metric, known: Amount | None, assumed: list[str]) -> float:
    name, amount = metric.name, metric.amount
    assert amount
    if known is None:
        value = _USUAL.get(metric.kind, _WIDEST_RATE if metric.is_rate else 1.0)
        value = value if metric.is_rate or amount.relative else 10 * amount.plain
        shown = f"{value:,g} ms" if metric.latency else numbers.level(metric, value)
        assumed.append(f"{name} is {shown} on stable (--baseline {name}=VALUE)")
        return value
    if metric.latency and (known.plain <= 0 or known.unit not in ("ms", "")):
        raise UserError(f"{name}: {known} is no time; write one like 800ms")
    if metric.is_rate and not metric.latency and not 0 <= known.plain <= 1:
        raise UserError(f"{name}: {known} is no rate; write one like 0.42 or 42%")
    return known.plain


def _deviation(metric: Metric, mean: float, known: Amount | None, assumed: list[str]) -> float:
    name = metric.name
    assert metric.amount
    if known is None:
        guess = abs(mean) or 10 * metric.amount.plain
        assumed.append(f"{name} has a standard deviation of {guess:g} (--deviation {name}=VALUE)")
        return guess
    if (deviation := known.absolute(mean) or 0) <= 0:
        raise UserError(f"{name}: a standard deviation must be above 0")
    return deviation


def _coverage(metric: Metric, known: Amount | None, assumed: list[str]) -> float:
    name = metric.name
    if known and not 0 < known.plain <= 1:
        raise UserError(f"{name}: {known} is no coverage; write one like 5%")
    if not known and (metric.label or (metric.outcome and metric.outcome.aggregate == "mean")):
        each = "request" if metric.label else "unit"
        assumed.append(f"every {each} gives {name} a value (--coverage {name}=PERCENT%)")
    return known.plain if known else metric.judge.sample / 100 if metric.judge else 1.0


def _not_modelled(policy: PolicySpec, gone: list[Metric]) -> list[str]:
    kinds = dict.fromkeys(s.kind for s in policy.stages if not (s.shadow or s.canary))
    omitted = [f"the {kind} stage, which is taken to pass at once" for kind in kinds]
    omitted += [f"{metric.name}, which is taken to hold" for metric in gone]
    if policy.primary and policy.primary.covariate:
        omitted.append(f"the covariate {policy.primary.covariate}, which can only shorten the run")
    for metric in policy.metrics:
        if metric.judge:
            omitted.append(f"mistakes of the judge of {metric.name}, which is taken as calibrated")
    if any(
        m.latency or (m.amount and m.amount.relative and not m.baseline) for m in policy.metrics
    ):
        omitted.append("the time that it takes to measure stable before the first canary stage")
    return omitted
