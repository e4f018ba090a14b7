"""How many units a plan needs, and whether the service has them."""

import math
from collections.abc import Iterator

from msgspec import Struct

from rampgate.facts.results import MetricResult
from rampgate.metrics.kinds import kind_of
from rampgate.spec.metrics import Metric, Primary
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CONTROL
from rampgate.stats.sample_size import LEAST_UNITS, fixed_units, units_to_clear, units_to_win


class TooFewForAnyVerdict(Struct):
    available: int


class Shortfall(Struct):
    path: str
    metric: Metric
    needed: int
    workable: float | None
    """The least amount that the units there are would settle."""


class DeadEnd(Struct):
    """A stage whose own units could never bring the next share within the harm budget."""

    stage: int
    metric: Metric
    needed: int
    available: int


Infeasible = TooFewForAnyVerdict | DeadEnd | list[Shortfall]


def units_to_settle(
    plan: PolicySpec,
    metric: Metric,
    amount: float,
    variance: float = 0.0,
    spread: float = 1.0,
    harm: float = 0.0,
    share: float = 1.0,
) -> float:
    """The units an arm at which the sequential test settles the metric, if its estimate stays at
    the effect for a primary that must win, and at `harm` for a guardrail. About half of such runs
    need more.

    `amount` is the margin or effect as it is tested. `variance` is that of one unit's mean:
    p(1 - p) for one yes-or-no value a unit, and less for several. `spread` is how far apart two
    units' means can lie. With a `share`, the harm need only be within the budget at that share.
    """
    if not metric.margin:
        return units_to_win(2 * variance, amount, plan.alpha)
    return units_to_clear(
        2 * variance, amount, plan.alpha,
        spread=max(spread, amount), harm=harm, allowed=amount / share,
    )  # fmt: skip


def units_needed(
    plan: PolicySpec, metric: Metric, amount: float, variance: float = 0.0, spread: float = 1.0
) -> int:
    """The units an arm that a verdict needs for the metric, by the plan's own method."""
    if plan.method == "sequential":
        return max(math.ceil(units_to_settle(plan, metric, amount, variance, spread)), LEAST_UNITS)
    if isinstance(metric, Primary):
        return max(fixed_units(variance, amount, plan.alpha, plan.power), LEAST_UNITS)
    return LEAST_UNITS


def planned_units(plan: PolicySpec, primary: MetricResult) -> int | None:
    """A fixed plan's horizon. It comes from the baseline where there is one and each unit has one
    yes-or-no value. Otherwise it comes from the variance of both arms together, which does not
    show which is ahead."""
    metric, limit, estimate = primary.metric, primary.limit, primary.estimate
    if not (limit and estimate):
        return None
    control = primary.sums.arm(CONTROL) if primary.sums else None
    one_each = control is None or (control.n == control.units and not control.xx)
    baseline = limit.baseline or 0
    if metric.is_rate and one_each and not limit.threshold and 0 < baseline < 1:
        variance = baseline * (1 - baseline)
    else:
        variance = estimate.variance / (1 / estimate.control_units + 1 / estimate.candidate_units)
    return units_needed(plan, metric, limit.amount, variance)


def amount_for(
    plan: PolicySpec, metric: Metric, units: float, variance: float = 0.0, spread: float = 1.0
) -> float | None:
    """The least margin or effect, rounded up to two figures, that so many units an arm settle.
    None if no amount would do."""
    low = 1e-12
    high = 0.99 if metric.is_rate else 1e15
    if units_needed(plan, metric, high, variance, spread) > units:
        return None
    for _ in range(60):
        middle = math.sqrt(low * high)
        if units_needed(plan, metric, middle, variance, spread) <= units:
            high = middle
        else:
            low = middle
    step = 10.0 ** (math.floor(math.log10(high)) - 1)
    return math.ceil(high / step) * step


def units_available(plan: PolicySpec, population: float) -> float:
    """In each arm at the verdict stage, once every unit has come."""
    stage = plan.verdict_stage
    return 0.0 if stage is None else population * (plan.stages[stage].percent or 0) / 100


def why_infeasible(plan: PolicySpec) -> Infeasible | None:
    """Why the plan could never pass with its `expectedUnits`.

    Whatever the policy does not say is taken at its most hopeful, so that no plan which can
    pass is refused.
    """
    if plan.expected_units is None or plan.verdict_stage is None:
        return None
    available = math.floor(units_available(plan, plan.expected_units))
    if available < LEAST_UNITS:
        return TooFewForAnyVerdict(available)
    return list(_shortfalls(plan, available)) or _dead_end(plan, plan.expected_units)


def _largest_limit(metric: Metric) -> float | None:
    """None where it is not known in advance, or no stage that serves users waits for it."""
    return kind_of(metric).largest_limit() if metric.gates or metric.must_win else None


def _shortfalls(plan: PolicySpec, available: int) -> Iterator[Shortfall]:
    for path, metric in plan.metric_paths():
        if amount := _largest_limit(metric):
            variance = _declared_variance(plan, metric)
            needed = units_needed(plan, metric, amount, variance)
            if needed > available:
                yield Shortfall(path, metric, needed, amount_for(plan, metric, available, variance))


def _declared_variance(plan: PolicySpec, metric: Metric) -> float:
    """Known only where each unit has one yes-or-no value, at a declared rate."""
    rate = metric.declared_baseline
    once = metric.outcome is not None and metric.outcome.aggregate == "any"
    adjusted = isinstance(metric, Primary) and metric.covariate
    if rate and (once or plan.unit.request) and not (adjusted or metric.latency):
        return rate * (1 - rate)
    return 0.0


def _dead_end(plan: PolicySpec, population: int) -> DeadEnd | None:
    margins = [(m, amount) for m in plan.metrics if m.margin and (amount := _largest_limit(m))]
    if not margins:
        return None
    metric, margin = min(margins, key=lambda pair: pair[1])
    for index, stage in enumerate(plan.stages[: plan.verdict_stage]):
        if stage.canary:
            needed = math.ceil(units_to_settle(plan, metric, margin, share=plan.next_share(index)))
            available = math.floor(population * stage.canary.percent / 100)
            if needed > available:
                return DeadEnd(index, metric, needed, available)
    return None
