"""After a promotion the `errors` guardrails go on acting, against what the run measured.

Nobody is left on the previous version to compare with, so a breach first returns everyone to it.
If it does better, the promotion is rolled back. If it fails just as much, the outage is shared:
everyone goes back to the promoted version, and nothing is rejected.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rampgate.decision.evaluate import evaluate
from rampgate.decision.stages.base import breached_with
from rampgate.evidence.batch import Endings
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import Evidence, LookContext
from rampgate.facts.results import Comparison, MetricResult
from rampgate.routing import bake_cohort
from rampgate.spec.metrics import Guardrail
from rampgate.spec.policy import CaptureSettings
from rampgate.spec.stages import VERDICT_PERCENT, CanaryStage, Stage
from rampgate.spec.state import (
    BAKE_SUFFIX,
    CANDIDATE,
    CONTROL,
    ArmStatus,
    Bake,
    BakeBreach,
    RequestCounts,
    Run,
)
from rampgate.spec.status import MetricStatus
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums

_LEAST_HARMED = 5
"""Units. With no control beside them, fewer could be anyone's bad luck."""
_EXPECTED_FAILURES = 10
"""How many the previous version would have had by the end of its check, were it as bad."""
_LONGEST_CHECK = 120.0
_PAUSE_AFTER_OUTAGE = 60.0

BakeOutcome = Literal["suspected", "confirmed", "shared", "unattended"]
"""`unattended` is a breach on which Rampgate may not, or cannot, return to the previous version."""


class BakeDecision(NamedTuple):
    bake: Bake
    """As it is after the look."""
    outcome: BakeOutcome | None = None
    breach: BakeBreach | None = None


def begin(run: Run, measured: Sequence[MetricStatus], now: float) -> Bake | None:
    """None if the plan turns it off, or has no router to count errors."""
    guardrails = tuple(
        Guardrail(name=m.name, errors=m.errors, margin=m.margin, action=m.breach_action)
        for m in run.plan.metrics
        if m.errors and m.margin and m.name in run.limits
    )
    if not (run.plan.bake and guardrails):
        return None
    plan = run.plan.replace(
        primary=None,
        method="sequential",
        guardrails=guardrails,
        stages=(Stage(canary=CanaryStage(percent=VERDICT_PERCENT)),),
        capture=CaptureSettings(samples=0),
    )
    controls = {metric.name: metric.control for metric in measured}
    return Bake(
        id=run.id + BAKE_SUFFIX,
        plan=plan,
        limits={each.name: run.limits[each.name] for each in guardrails},
        measured={each.name: controls.get(each.name) or ArmStatus() for each in guardrails},
        started_at=now,
        counted_from=now,
    )


def watch(bake: Bake, evidence: Evidence, now: float, previous_can_serve: bool) -> BakeDecision:
    sums = evidence.cohorts.get(bake_cohort(bake.attempt))
    if bake.breach:
        return _check_previous(bake, bake.breach, sums, now)
    breached = _breached(bake, sums, now) if sums else []
    acting = breached_with("rollback", breached)
    if acting and previous_can_serve:
        breach = _record_of(acting[0], now)
        return BakeDecision(bake.replace(breach=breach), "suspected", breach)
    if breached:
        return BakeDecision(_afresh(bake, now), "unattended", _record_of(breached[0], now))
    return BakeDecision(bake)


def is_over(bake: Bake, evidence: Evidence, now: float) -> bool:
    """Time in which no router was heard does not count, or a bake could pass unseen. Nor is it
    over while most of the promoted version's calls have yet to end."""
    sums = evidence.cohorts.get(bake_cohort(bake.attempt))
    ended = sums.endings.get(CANDIDATE, Endings()) if sums else Endings()
    if evidence.coverage.in_flight.get(CANDIDATE, 0) > ended.total:
        return False
    heard = evidence.coverage.reported_seconds
    age = now - bake.started_at
    return bake.breach is None and min(age, age if heard is None else heard) >= bake.plan.bake


def _breached(bake: Bake, sums: CohortSums, now: float) -> list[MetricResult]:
    context = LookContext(bake.plan, bake.limits, Evidence(), now, bake.started_at, bake.started_at)
    results = evaluate(context, Comparison(sums, matched=False, earlier=_as_measured(bake)))
    breached = []
    for result in results:
        if result.breach and result.sums:
            harms = sums.abandoned if result.breach.abandoned else result.sums
            if result.breach.plain or harms.units_with_bad_event(CANDIDATE) >= _LEAST_HARMED:
                breached.append(result)
    return breached


def _as_measured(bake: Bake) -> CohortSums:
    """A run that was promoted by force may have measured nothing, which counts as no failure."""
    sums = CohortSums.empty(bake.plan)
    for metric, control in zip(sums.metrics, bake.measured.values(), strict=True):
        units = max(control.units, LEAST_UNITS)
        metric.arms[CONTROL] = Sums.of_events((control.value or 0) * units, units)
        counted = control.endings or RequestCounts(succeeded=units)
        sums.endings[CONTROL] = Endings(**counted.model_dump())
    return sums


def _record_of(result: MetricResult, now: float) -> BakeBreach:
    assert result.breach and result.breach.estimate
    estimate = result.breach.estimate
    return BakeBreach(
        metric=result.metric.name,
        abandoned=result.breach.abandoned,
        time=now,
        usual=estimate.control,
        seen=estimate.candidate,
    )


def _check_previous(
    bake: Bake, breach: BakeBreach, sums: CohortSums | None, now: float
) -> BakeDecision:
    index = list(bake.measured).index(breach.metric)
    ended = sums.endings.get(CONTROL, Endings()) if sums else Endings()
    errors = sums.metrics[index].arm(CONTROL) if sums else Sums()
    requests = errors.n + ended.abandoned
    harm = breach.seen - breach.usual
    if requests < max(_EXPECTED_FAILURES / harm, 20) and now - breach.time < _LONGEST_CHECK:
        return BakeDecision(bake)
    # It may fail in the other way: hang where the promoted version gave errors.
    measured = bake.measured[breach.metric]
    usual = (measured.value or 0) + (measured.endings.abandoned_share if measured.endings else 0)
    if requests and (errors.total + ended.abandoned) / requests - usual >= harm / 2:
        return BakeDecision(_afresh(bake, now), "shared", breach)
    return BakeDecision(bake, "confirmed", breach)


def _afresh(bake: Bake, now: float) -> Bake:
    """With a new cohort, so that the same failures do not count again."""
    return bake.replace(
        breach=None, attempt=bake.attempt + 1, counted_from=now + _PAUSE_AFTER_OUTAGE
    )
