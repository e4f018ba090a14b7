"""Why a plan could never pass with its `expectedUnits`: the field's path, and what would work."""

import math

from rampgate.decision.feasibility import (
    DeadEnd,
    Shortfall,
    TooFewForAnyVerdict,
    units_available,
    why_infeasible,
)
from rampgate.messages.numbers import number, planned_percent
from rampgate.spec.policy import PolicySpec
from rampgate.stats.sample_size import LEAST_UNITS


def refusal(plan: PolicySpec) -> str | None:
    found = why_infeasible(plan)
    if found is None:
        return None
    assert plan.expected_units and plan.verdict_stage is not None
    population = plan.expected_units
    if isinstance(found, DeadEnd):
        return _dead_end(plan, population, found)
    supply = _supply(population, math.floor(units_available(plan, population)))
    if isinstance(found, TooFewForAnyVerdict):
        share = planned_percent(plan.stages[plan.verdict_stage].fraction)
        fix = "add a canary stage at 50" if population >= 2 * LEAST_UNITS else "use a finer unit"
        return f"spec.expectedUnits: at {share}, {supply}, and a verdict needs {LEAST_UNITS}; {fix}"
    return f"{'; '.join(map(_shortfall, found))} ({supply}, so the plan could never pass)"


def _supply(population: int, available: int) -> str:
    return f"{population:,} expectedUnits give {available:,} an arm"


def _dead_end(plan: PolicySpec, population: int, dead_end: DeadEnd) -> str:
    least = math.ceil(dead_end.needed / population * 1000) / 10
    following = plan.next_share(dead_end.stage)
    fix = "remove this stage"
    if least < following * 100:
        fix = f"write {least:g} or more, or add a stage between the two"
    return (
        f"spec.stages[{dead_end.stage}].canary.percent: {_supply(population, dead_end.available)}, "
        f"and {dead_end.metric.name} needs {dead_end.needed:,} before the share may rise to "
        f"{planned_percent(following)}; {fix}"
    )


def _shortfall(shortfall: Shortfall) -> str:
    metric, workable = shortfall.metric, shortfall.workable
    field, written = metric.amount_field, str(metric.amount)
    if metric.latency:
        field, written = "latency.percentile", f"p{metric.latency.percentile:g}"
    if workable is None:
        fix = "and no amount would work with so few"
    elif metric.latency:
        fix = f"so write {math.floor(100 - 200 * workable)} or less"
    else:
        fix = f"so write {number(workable * 100, 2)}pp or more"
    needs = f"{metric.name} at {written} needs {shortfall.needed:,} units an arm"
    return f"spec.{shortfall.path}.{field}: {needs}, {fix}"
