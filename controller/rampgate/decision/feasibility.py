"""How many units a plan needs, and whether the service has them."""

import math
from collections.abc import Iterator

from rampgate.decision.gates import next_share
from rampgate.decision.limits import tail_of
from rampgate.messages.numbers import number
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.stats.sample_size import LEAST_UNITS, fixed_units, units_to_clear, units_to_win


def units_needed(
    plan: PolicySpec, metric: Metric, amount: float, variance: float = 0.0, spread: float = 1.0
) -> int:
    """The units an arm at which the metric settles, if its estimate is just what it should be:
    the effect for a primary that must win, and no difference for a guardrail. Under the
    sequential method, about half of such runs need more.

    `amount` is the margin or effect as it is tested. `variance` is that of one unit's mean:
    p(1 - p) for one yes-or-no value a unit, and less for several. `spread` is how far apart two
    units' means can lie.
    """
    if plan.method == "fixed":
        sized = metric is plan.primary
        units = float(fixed_units(variance, amount, plan.alpha, plan.power) if sized else 0)
    elif metric.margin:
        units = units_to_clear(2 * variance, amount, plan.alpha, spread=max(spread, amount))
    else:
        units = units_to_win(2 * variance, amount, plan.alpha)
    return max(math.ceil(units), LEAST_UNITS)


def amount_for(
    plan: PolicySpec, metric: Metric, units: float, variance: float = 0.0, spread: float = 1.0
) -> float | None:
    """The least margin or effect, rounded up to two figures, that so many units an arm settle.
    None if no amount would do."""
    low, high = 1e-12, 0.99 if metric.is_rate else 1e15
    if units_needed(plan, metric, high, variance, spread) > units:
        return None
    for _ in range(60):
        middle = math.sqrt(low * high)
        fits = units_needed(plan, metric, middle, variance, spread) <= units
        low, high = (low, middle) if fits else (middle, high)
    step = 10.0 ** (math.floor(math.log10(high)) - 1)
    return math.ceil(high / step) * step


def units_available(plan: PolicySpec, population: float) -> float:
    """In each arm at the verdict stage, once every unit has come."""
    stage = plan.verdict_stage
    return 0.0 if stage is None else population * (plan.stages[stage].percent or 0) / 100


def refusal(plan: PolicySpec) -> str | None:
    """Why the plan could never pass with its `expectedUnits`, and what would work instead.

    Whatever the policy does not say is taken at its most hopeful, so that no plan which can
    pass is refused.
    """
    if plan.expected_units is None or plan.verdict_stage is None:
        return None
    available = math.floor(units_available(plan, plan.expected_units))
    arm = f"{plan.expected_units:,} expectedUnits give {available:,} an arm"
    if available < LEAST_UNITS:
        percent = plan.stages[plan.verdict_stage].percent or 0
        fix = (
            "add a canary stage at 50"
            if plan.expected_units >= 2 * LEAST_UNITS
            else "use a finer unit"
        )
        return (
            f"spec.expectedUnits: at {percent:g}%, {arm}, and a verdict needs {LEAST_UNITS}; {fix}"
        )
    shortfalls = [
        text
        for path, metric in plan.metric_paths()
        if (text := _short(plan, path, metric, available))
    ]
    if shortfalls:
        return f"{'; '.join(shortfalls)} ({arm}, so the plan could never pass)"
    return next(_dead_ends(plan, plan.expected_units), None)


def units_to_raise(plan: PolicySpec, stage: int, margin: float) -> float:
    """The units an arm at which faultless arms may leave a canary stage before the verdict."""
    return units_to_clear(0.0, margin, plan.alpha, allowed=margin / next_share(plan, stage))


def _dead_ends(plan: PolicySpec, population: int) -> Iterator[str]:
    """The stages whose own units could never bring the next share within the harm budget."""
    margins = [(m, amount) for m in plan.metrics if m.margin and (amount := _hopeful_amount(m))]
    for index, stage in enumerate(plan.stages[: plan.verdict_stage]):
        if not (stage.canary and margins):
            continue
        metric, margin = min(margins, key=lambda pair: pair[1])
        needed = math.ceil(units_to_raise(plan, index, margin))
        available = math.floor(population * stage.canary.percent / 100)
        if needed > available:
            least, following = math.ceil(needed / population * 1000) / 10, next_share(plan, index)
            fix = "remove this stage"
            if least < following * 100:
                fix = f"write {least:g} or more, or add a stage between the two"
            yield (
                f"spec.stages[{index}].canary.percent: {population:,} expectedUnits give "
                f"{available:,} an arm, and {metric.name} needs {needed:,} before the share may "
                f"rise to {following * 100:g}%; {fix}"
            )


def _hopeful_amount(metric: Metric) -> float | None:
    """The most that the margin or effect can be as it is tested. None where that is not known in
    advance, or no stage waits for the metric."""
    skipped = metric.shadow_only or metric.prometheus or getattr(metric, "action", "") == "warn"
    if skipped or not (metric.is_rate and metric.amount):
        return None
    if metric.latency:
        return tail_of(metric) if metric.margin else None
    return metric.amount.absolute(metric.baseline.plain if metric.baseline else None)


def _short(plan: PolicySpec, path: str, metric: Metric, available: int) -> str | None:
    if not (amount := _hopeful_amount(metric)):
        return None
    baseline = metric.baseline.plain if metric.baseline else None
    once = metric.outcome is not None and metric.outcome.aggregate == "any"
    plain = (once or plan.unit.request is not None) and not getattr(metric, "covariate", None)
    variance = baseline * (1 - baseline) if baseline and plain and not metric.latency else 0.0
    if (needed := units_needed(plan, metric, amount, variance)) <= available:
        return None
    field = "latency.percentile" if metric.latency else "margin" if metric.margin else "effect"
    written = f"p{metric.latency.percentile:g}" if metric.latency else str(metric.amount)
    fix = _fix(metric, amount_for(plan, metric, available, variance))
    return f"spec.{path}.{field}: {metric.name} at {written} needs {needed:,} units an arm, {fix}"


def _fix(metric: Metric, workable: float | None) -> str:
    if workable is None:
        return "and no amount would work with so few"
    if metric.latency:
        return f"so write {math.floor(100 - 200 * workable)} or less"
    return f"so write {number(workable * 100, 2)}pp or more"
