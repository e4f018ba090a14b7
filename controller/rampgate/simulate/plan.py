"""Whether a policy can reach a verdict with the traffic that there is, and how soon."""

import math
from collections.abc import Iterator
from functools import partial

from rampgate.decision.feasibility import amount_for, units_available, units_needed
from rampgate.messages import numbers
from rampgate.messages.feasibility import refusal
from rampgate.messages.numbers import number
from rampgate.simulate.assumptions import Assumptions, limit_of
from rampgate.simulate.traffic import TrafficModel
from rampgate.simulate.typical_run import TypicalRun, TypicalStage, earliest
from rampgate.spec.base import Model
from rampgate.spec.metrics import Guardrail, Metric, Primary
from rampgate.spec.quantities import format_duration, roughly
from rampgate.spec.stages import VERDICT_PERCENT, Stage
from rampgate.stats.sample_size import LEAST_UNITS, fixed_units

ROOM = 2
"""Chance makes some runs need about this many times the units of a typical one."""


class MetricForecast(Model):
    name: str
    role: str
    baseline: float
    amount: float
    """The effect or the margin as it is tested. Latency's is a share of requests."""
    meaning: str
    units: int
    """In each arm, if each unit has one value. Units that return lower it."""
    seconds: float | None = None
    """Into the run, when the metric settles."""


class StageForecast(Model):
    kind: str
    percent: float
    duration: float
    seconds: float | None = None
    """How long the stage typically takes. Absent if the run never gets through it."""
    units: int | None = None
    """In each arm, at the stage's end."""
    limited_by: tuple[str, ...] = ()


class Forecast(Model):
    feasible: bool | None
    """Absent if neither the traffic nor the number of units is known."""
    message: str
    method: str
    units_per_arm: int
    per_request: bool
    """Some metric has a value for each request, so units that return lower its need."""
    limiting_metric: str
    fixed_units_per_arm: int | None = None
    """What a classic test of the primary at one horizon needs."""
    seconds: float | None = None
    deadline: float
    metrics: tuple[MetricForecast, ...]
    stages: tuple[StageForecast, ...]
    advice: tuple[str, ...]
    assumed: tuple[str, ...]
    not_modelled: tuple[str, ...]


def forecast(
    setting: Assumptions, population: int | None, traffic: TrafficModel | None
) -> Forecast:
    plan = setting.plan
    typical = TypicalRun(setting, traffic) if traffic else None
    needs = [_need(setting, metric, typical) for metric in plan.metrics]
    gating = [need for need, m in zip(needs, plan.metrics, strict=True) if _gates(m)] or needs
    limiting = max(gating, key=lambda need: (need.seconds or math.inf, need.units))
    legs = typical.legs if typical else []
    seconds = legs[-1].end if legs else None
    feasible, message = _outlook(setting, population, typical, limiting)
    return Forecast(
        feasible=feasible,
        message=message,
        method=plan.method,
        units_per_arm=max(need.units for need in gating),
        per_request=plan.unit.request is None and not all(m.outcome for m in plan.metrics),
        limiting_metric=limiting.name,
        fixed_units_per_arm=_fixed_units(setting),
        seconds=seconds,
        deadline=plan.deadline,
        metrics=tuple(needs),
        stages=tuple(
            _stage_plan(s, legs[i] if i < len(legs) else None) for i, s in enumerate(plan.stages)
        ),
        advice=tuple(_advice(setting, population, typical)),
        assumed=setting.assumed,
        not_modelled=setting.not_modelled,
    )


def _gates(metric: Metric) -> bool:
    return not (isinstance(metric, Guardrail) and metric.action == "warn")


def _units(setting: Assumptions, metric: Metric, variance: float | None = None) -> int:
    """A number's spread grows with the units seen, so their count is found twice."""
    limit, units = limit_of(metric, setting.baselines[metric.name].value), LEAST_UNITS
    variance = setting.moments(metric)[1] if variance is None else variance
    for _ in range(2):
        spread = setting.spread(metric, units)
        units = units_needed(setting.plan, metric, limit.amount, variance, spread)
    return units


def _fixed_units(setting: Assumptions) -> int | None:
    plan, primary = setting.plan, setting.plan.primary
    if primary is None:
        return None
    variance, amount = setting.moments(primary)[1], setting.limits[primary.name].amount
    return fixed_units(variance, amount, plan.alpha, plan.power)


def _supply(typical: TypicalRun, metric: Metric, now: float) -> tuple[float, float]:
    """The units an arm by then, and the variance of one unit's mean."""
    sums = typical.control(metric, now)
    if not (sums.n and sums.mean is not None):
        return 0.0, 0.0
    return sums.units, sums.squares_about(sums.mean) * sums.units / sums.n**2


def _settles(
    setting: Assumptions, typical: TypicalRun, metric: Metric, now: float, room: int = 1
) -> bool:
    units, variance = _supply(typical, metric, now)
    return units >= room * _units(setting, metric, variance)


def _need(setting: Assumptions, metric: Metric, typical: TypicalRun | None) -> MetricForecast:
    return MetricForecast(
        name=metric.name,
        role="primary" if isinstance(metric, Primary) else "guardrail",
        baseline=setting.baselines[metric.name].value,
        amount=setting.limits[metric.name].amount,
        meaning=_meaning(setting, metric),
        units=_units(setting, metric),
        seconds=typical and earliest(partial(_settles, setting, typical, metric), 0),
    )


def _meaning(setting: Assumptions, metric: Metric) -> str:
    """Such as: margin 2% of 5.0% is 0.1 pp, so up to 5.1%."""
    assert metric.amount
    baseline, limit = setting.baselines[metric.name].value, setting.limits[metric.name]
    field = "margin" if metric.margin else "effect"
    if metric.latency and limit.threshold:
        before, after = number(baseline, 4), number(limit.threshold, 4)
        return (
            f"{field} {metric.amount}: p{metric.latency.percentile:g} from {before} ms to {after} "
            f"ms, or {numbers.size(metric, limit.amount)} of requests crossing that"
        )
    rises = metric.higher_is_better != bool(metric.margin)
    reached = numbers.level(metric, baseline + (limit.amount if rises else -limit.amount))
    level, size = numbers.level(metric, baseline), numbers.size(metric, limit.amount)
    if metric.amount.relative:
        return f"{field} {metric.amount} of {level} is {size}, to {reached}"
    share = f" ({number(100 * limit.amount / abs(baseline))}% relative)" if baseline else ""
    return f"{field} {size}{share}: from {level} to {reached}"


def _stage_plan(stage: Stage, leg: TypicalStage | None) -> StageForecast:
    planned = StageForecast(
        kind=stage.kind, percent=stage.percent or 0, duration=stage.step.duration
    )
    if leg is None:
        return planned
    seconds = None if leg.end is None else leg.end - leg.start
    return planned.replace(seconds=seconds, units=round(leg.units), limited_by=leg.limited_by)


def _outlook(
    setting: Assumptions,
    population: int | None,
    typical: TypicalRun | None,
    limiting: MetricForecast,
) -> tuple[bool | None, str]:
    plan = setting.plan
    if plan.verdict_stage is None and not (typical and typical.legs[-1].limited_by):
        return True, "With no canary stage this plan never promotes: it ends once shadow passes."
    if typical is None:
        needs = f"{limiting.name} needs {limiting.units:,} units an arm"
        if population and refusal(plan.replace(expected_units=population)):
            have = math.floor(units_available(plan, population))
            return False, f"This plan cannot pass: {needs}, and {population:,} units give {have:,}."
        enough = population and limiting.units <= units_available(plan, population)
        return bool(
            enough
        ) or None, f"{needs}. Give --requests-per-minute to see how long that takes."
    last, deadline = typical.legs[-1], format_duration(plan.deadline)
    if last.end is None:
        stuck = numbers.listed(last.limited_by or [limiting.name])
        stage = plan.stages[len(typical.legs) - 1]
        return False, (
            f"This plan cannot pass: at {stage.kind} {stage.percent:g}% an arm gets at most "
            f"{last.units:,.0f} units, which is too few for {stuck}."
        )
    slowest = max(
        typical.legs, key=lambda leg: (leg.end or 0) - leg.start if leg.limited_by else -1
    )
    cause = numbers.listed(slowest.limited_by or ["the stages' durations"])
    takes = f"takes about {roughly(last.end)}, set by {cause}"
    if last.end > plan.deadline:
        return False, f"This plan cannot pass by its deadline of {deadline}: a run {takes}."
    return True, f"A typical run {takes}. The deadline is {deadline}."


def _advice(
    setting: Assumptions, population: int | None, typical: TypicalRun | None
) -> Iterator[str]:
    """For each metric that has less than `ROOM` times what it needs: what would give it that."""
    plan = setting.plan
    if plan.verdict_stage is None or not (typical or population):
        return
    room = ROOM if plan.method == "sequential" else 1
    short = False
    for metric in filter(_gates, plan.metrics):
        units, variance = units_available(plan, population or 0), setting.moments(metric)[1]
        if typical:
            units, variance = _supply(typical, metric, plan.deadline)
        if units >= room * (needed := _units(setting, metric, variance)):
            continue
        short, fixes = True, _fixes(setting, metric, units / room, variance)
        if typical and (
            when := earliest(partial(_settles, setting, typical, metric, room=room), plan.deadline)
        ):
            fixes.append(f"a deadline of {roughly(when * 1.05)}")
        state = "too few" if units < needed else "little room for chance"
        yield (
            f"{metric.name} needs {needed:,} units an arm and can get {units:,.0f}, which is "
            f"{state}. What would work: {', or '.join(fixes or ['a finer unit'])}."
        )
    late = typical and (typical.legs[-1].end or math.inf) > plan.deadline
    if late and not short:
        yield "The verdict would have enough units. Start at a larger share, or allow more time."
    if short and (percent := plan.stages[plan.verdict_stage].percent or 0) < VERDICT_PERCENT:
        yield f"A canary stage at 50 would give {VERDICT_PERCENT / percent:.3g} times the units."


def _fixes(setting: Assumptions, metric: Metric, units: float, variance: float) -> list[str]:
    if metric.latency:
        scale = variance / setting.moments(metric)[1]
        for percentile in (99, 95, 90, 80, 75, 50):
            lower = metric.replace(latency=metric.latency.replace(percentile=percentile))
            if _units(setting, lower, scale * setting.moments(lower)[1]) <= units:
                return [f"latency.percentile: {percentile}"]
        return []
    amount = amount_for(setting.plan, metric, units, variance, setting.spread(metric, units))
    if amount is None:
        return []
    written = f"{amount * 100:.3g}pp" if metric.is_rate else f"{amount:.3g}"
    return [f"{'margin' if metric.margin else 'effect'}: {written}"]
