"""A metric's result as status shows it."""

import math
from collections.abc import Iterator

from msgspec import structs

from rampgate.decision.effect_by_age import AgeSpan, effect_by_age
from rampgate.decision.evaluate import interval
from rampgate.evidence.look_context import JudgeState, LookContext
from rampgate.facts.results import MetricResult
from rampgate.messages import blockers, remarks
from rampgate.messages.numbers import change, number
from rampgate.metrics.kinds import kind_of
from rampgate.spec.metrics import Primary
from rampgate.spec.quantities import format_duration
from rampgate.spec.state import CANDIDATE, CONTROL, ArmStatus, RequestCounts
from rampgate.spec.status import MetricStatus
from rampgate.stats.sums import Sums


def metric_status(context: LookContext, result: MetricResult) -> MetricStatus:
    metric, estimate = result.metric, result.estimate
    amount = result.limit.amount if result.limit else None
    judge = context.evidence.judges.get(metric.name) or JudgeState()
    control, candidate = _arms(context, result)
    return MetricStatus(
        name=metric.name,
        role="primary" if isinstance(metric, Primary) else "guardrail",
        verdict=result.verdict,
        control=control,
        candidate=candidate,
        difference=_finite(estimate.difference) if estimate else None,
        relative=_finite(estimate.relative) if estimate else None,
        interval=interval(context.plan, result),
        margin=amount if metric.margin else None,
        effect=None if metric.margin else amount,
        better=None if metric.is_threshold else metric.direction,
        unit="rate" if metric.is_rate else "number",
        note="; ".join(_notes(context, result)) or None,
        judge=judge.agreement if metric.judge else None,
    )


def _finite(value: float | None) -> float | None:
    # Adding 0.0 turns -0.0 into 0.0.
    return value + 0.0 if value is not None and math.isfinite(value) else None


def _arms(context: LookContext, result: MetricResult) -> tuple[ArmStatus, ArmStatus]:
    if result.metric.is_threshold:
        queried = context.evidence.query_results.get(result.metric.name)
        return ArmStatus(), ArmStatus(value=_finite(queried.value) if queried else None)
    return _arm(result, CONTROL), _arm(result, result.arm)


def _arm(result: MetricResult, arm: int) -> ArmStatus:
    sums = result.sums.arm(arm) if result.sums else Sums()
    count, value = sums.units, sums.mean
    if result.estimate and arm == CONTROL:
        count, value = result.estimate.control_units, result.estimate.control
    elif result.estimate:
        count, value = result.estimate.candidate_units, result.estimate.candidate
    if result.noise is not None:
        value = None  # A distance belongs to neither arm.
    per_request = sums.n and not result.metric.source.once_per_unit
    requests = round(sums.n) if per_request else None
    ended = result.endings.get(arm)
    endings = RequestCounts(**structs.asdict(ended)) if ended else None
    return ArmStatus(units=round(count), requests=requests, value=_finite(value), endings=endings)


def _notes(context: LookContext, result: MetricResult) -> Iterator[str]:
    metric, plan = result.metric, context.plan
    if result.value is not None:
        yield f"read {number(result.value, 4)}"
    if result.breach and result.breach.events:
        own, everyone = result.breach.events
        yield f"the candidate had {own:,.0f} of the {everyone:,.0f} first bad events of all units"
    if metric.per == "unit":
        yield "by unit"
    if result.set_aside:
        yield "needs live users"
    if result.problem:
        yield blockers.clause(plan, result.problem)
    if metric.amount and not result.limit:
        yield "stable is being measured"
    for remark in kind_of(metric).notes(result, context):
        yield remarks.describe(plan, remark)
    if not (isinstance(metric, Primary) and result.sums):
        return
    for cohort in context.evidence.cohorts.values():
        spans = effect_by_age(cohort) if cohort.metrics[0] is result.sums else []
        if len(spans) > 1:
            effects = (f"{change(metric, s.estimate.difference)} {_span(s)}" for s in spans)
            yield f"since first exposure: {', '.join(effects)}"
    if result.sums.arm(CONTROL).xx or result.sums.arm(CANDIDATE).xx:
        yield f"adjusted for {metric.covariate}"


def _span(span: AgeSpan) -> str:
    if span.end is None:
        return f"after {format_duration(span.start)}"
    if not span.start:
        return f"in the first {format_duration(span.end)}"
    return f"from {format_duration(span.start)} to {format_duration(span.end)}"
