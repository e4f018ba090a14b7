"""Harm to users, where a mean over requests would misstate it.

One heavy caller can drown out everyone else, and a candidate that needs more calls for the same
work looks better on each of them. So a unit that dominates its arm is set aside and judged by
itself, and a metric can be compared by unit.
"""

import math
from collections.abc import Iterable

from rampgate.evidence.cohort_sums import HeavyUnit, MetricSums
from rampgate.evidence.look_context import Evidence
from rampgate.facts.blockers import DominantUnitHarmed, WorseByUnit
from rampgate.facts.results import Blocker, Comparison, MetricResult
from rampgate.spec.state import CONTROL
from rampgate.stats.estimate import Estimate, compare
from rampgate.stats.sample_size import LEAST_UNITS, normal_quantile
from rampgate.stats.sums import Sums

_TIMES_THE_REST = 20
"""How many times the other units' mean number of values a dominant unit has."""
_DOMINANT_SHARE = 0.2
"""Of the arm's values, which such units must have together."""
_DOMINANT_SQUARES = 0.5
"""Or else this share of the sum of all units' squared numbers of values."""
_LEAST_OTHERS = 5


def dominant_units(sums: MetricSums, arm: int) -> list[HeavyUnit]:
    whole, heaviest = sums.arm(arm), sums.heaviest.get(arm, [])
    if whole.xx:  # A unit's covariate is not known here, so it cannot be taken out.
        return []
    for count in range(len(heaviest), 0, -1):
        values = sum(unit.n for unit in heaviest[:count])
        others = whole.units - count
        # A unit weighs on the variance by the square of its number of values.
        squares = sum(unit.n**2 for unit in heaviest[:count])
        swamps = values > _DOMINANT_SHARE * whole.n or squares > _DOMINANT_SQUARES * whole.nn
        if others < _LEAST_OTHERS or not swamps:
            continue
        if heaviest[count - 1].n > _TIMES_THE_REST * (whole.n - values) / others:
            return heaviest[:count]
    return []


def without(arm: Sums, units: Iterable[HeavyUnit]) -> Sums:
    for unit in units:
        arm = arm.without(unit.n, unit.y)
    return arm


def harmed_alone(result: MetricResult, index: int, evidence: Evidence) -> Blocker | None:
    """A large customer whom only the candidate fails must not be set aside with the scripts."""
    estimate, limit = result.estimate, result.limit
    if not (estimate and limit and result.metric.margin and result.sums):
        return None
    values = result.sums.arm(result.arm).n
    # Among very few units none is set aside, and one may still be most of the arm.
    few = result.sums.arm(result.arm).units <= _LEAST_OTHERS and result.metric.errors
    suspects = result.sums.heaviest if few else result.dominant
    for unit in suspects.get(result.arm, ()):
        # A 4xx is the caller's own doing.
        mean = (unit.y - unit.client_errors if result.metric.errors else unit.y) / unit.n
        on_stable = _mean_on_stable(unit.key, index, evidence)
        harm = result.metric.harm(mean - (estimate.control if on_stable is None else on_stable))
        if harm * unit.n / values > limit.amount and (harm > 0.5 or not few):
            return DominantUnitHarmed(result, unit, unit.n / values)
    return None


def _mean_on_stable(key: int, index: int, evidence: Evidence) -> float | None:
    """Known if the unit was also heavy in a shadow stage, or while stable was being measured."""
    for cohort in evidence.cohorts.values():
        for unit in cohort.metrics[index].heaviest.get(CONTROL, ()):
            if unit.key == key:
                return unit.y / unit.n
    return None


def use_as_estimate(result: MetricResult, candidate: Sums, comparison: Comparison) -> None:
    """For `per: unit`. Where units cannot be compared, a rate stays by request, and a number,
    whose margin is for a whole total, has no estimate."""
    compared = _compare(result, candidate, comparison)
    if compared and result.limit and compared[1] > 0:
        result.set_estimate(compared[0])
        result.limit = result.limit.replace(amount=compared[1])
    elif not (comparison.earlier and result.metric.is_rate):
        result.estimate = None
        result.enough = result.enough_units = False


def worse(
    result: MetricResult, candidate: Sums, comparison: Comparison, alpha: float
) -> Blocker | None:
    """For a guardrail that does not say `per`: it may clear by request only if units agree."""
    if comparison.mirrored or result.past_margin or not result.metric.margin:
        return None
    compared = _compare(result, candidate, comparison)
    if compared is None:
        return None
    estimate, margin = compared
    if margin <= 0 or estimate.least_units < LEAST_UNITS:
        return None
    excess = result.metric.harm(estimate.difference) - margin
    beyond_chance = excess > normal_quantile(1 - alpha) * math.sqrt(estimate.variance)
    return WorseByUnit(result, estimate) if beyond_chance else None


def _compare(
    result: MetricResult, candidate: Sums, comparison: Comparison
) -> tuple[Estimate, float] | None:
    """Units' totals, or the shares of units that met the fault at all, with the margin or effect
    on that scale. None where the sums do not say, or the control is an earlier stage's."""
    metric, sums, control, limit = result.metric, result.sums, result.control, result.limit
    if (
        not (sums and sums.unit_totals and control and limit and metric.amount)
        or comparison.earlier
    ):
        return None
    arms = []
    for arm, values in ((CONTROL, control), (result.arm, candidate)):
        totals = sums.unit_totals.get(arm)
        if totals is None:
            return None
        if metric.is_rate:
            arms.append(Sums.of_events(totals.above_zero, sums.arm(arm).units))
        else:
            arms.append(values.of_totals(totals.largest))
    estimate = compare(*arms, matched=comparison.matched)
    if estimate is None:
        return None
    if metric.amount.relative:
        return estimate, metric.amount.plain * abs(estimate.control)
    if metric.is_rate or metric.per == "unit":
        return estimate, limit.amount
    return estimate, limit.amount * control.n / control.units
