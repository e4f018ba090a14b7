"""The holds that stable's baselines alone would bring about, whatever the candidate is like."""

from collections.abc import Mapping

from rampgate.decision.conclude import conclude
from rampgate.decision.gates import decisive
from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.facts.blockers import BaselineWrong, ControlBroken, MarginTooWide
from rampgate.messages.blockers import clause
from rampgate.metrics.comparable import ARMS, comparable, with_metrics
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import Limit
from rampgate.stats.sums import Sums

_PLENTY = 1e9
"""Units an arm: so many that chance plays no part."""


def holds_at(plan: PolicySpec, limits: Mapping[str, Limit]) -> dict[str, str]:
    """By metric: why it could never clear, with both arms at its limit's baseline. Latency's margin
    follows stable, so it always can."""
    metrics = [each for each in plan.metrics if each.name in limits and not each.latency]
    if not metrics:
        return {}
    plan = with_metrics(plan, metrics)
    sums = CohortSums.empty(plan)
    sums.burn_in = 0.0
    sums.metrics = [_both_arms_at(each, limits[each.name].baseline or 0.0) for each in metrics]
    return {
        result.metric.name: clause(plan, result.problem)
        for result in decisive(conclude(plan, limits, sums, final=False).results)
        if isinstance(result.problem, MarginTooWide | BaselineWrong | ControlBroken)
    }


def declared_holds(plan: PolicySpec) -> dict[str, str]:
    """Those that follow from the baselines in the policy."""
    limits = {}
    for metric in plan.metrics:
        baseline = metric.declared_baseline
        if baseline is None or not metric.margin or metric.shadow_only:
            continue
        if amount := metric.margin.absolute(baseline):
            limits[metric.name] = Limit(amount=amount, baseline=baseline)
    return holds_at(by_request(comparable(plan)[0]), limits) if limits else {}


def by_request(plan: PolicySpec) -> PolicySpec:
    """A baseline tells of requests, and not of how they add up for a unit."""
    metrics = [each.replace(per="request") if each.per == "unit" else each for each in plan.metrics]
    return with_metrics(plan, metrics)


def _both_arms_at(metric: Metric, mean: float) -> MetricSums:
    """A number whose mean is above 0 is taken never to be negative."""
    arm = Sums.of_events(mean * _PLENTY, _PLENTY)
    if not metric.is_rate:
        arm.yy = 2 * mean**2 * _PLENTY
        arm.low = 0.0 if mean > 0 else mean - 1
    return MetricSums(dict.fromkeys(ARMS, arm))
