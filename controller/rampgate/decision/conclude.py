"""The decision on a logged experiment, by the rules of a live run's verdict stage."""

from collections.abc import Mapping
from dataclasses import dataclass

from rampgate.decision import gates
from rampgate.decision.evaluate import evaluate
from rampgate.decision.feasibility import planned_units
from rampgate.decision.stages import canary
from rampgate.decision.stages.base import Review, waiting
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import Evidence, JudgeState, LookContext
from rampgate.facts.grounds import Decision
from rampgate.facts.results import Comparison, MetricResult
from rampgate.routing import CANARY
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Limit
from rampgate.spec.status import Agreement


@dataclass(frozen=True, slots=True)
class Conclusion:
    decision: Decision
    """To promote, hold, roll back or stop."""
    context: LookContext
    results: list[MetricResult]
    short_of: int | None = None
    """The units that a fixed plan was sized for, where the data ends before them."""


def conclude(
    plan: PolicySpec,
    limits: Mapping[str, Limit],
    sums: CohortSums,
    split: float = 0.5,
    final: bool = True,
) -> Conclusion:
    """`split` is the candidate's planned share of the two arms. `final` says that no more data
    will come, which makes this the horizon of a fixed plan. A judge's grades are taken as given.
    """
    context = LookContext(plan, limits, Evidence({CANARY: sums}, judges=trusted_judges(plan)))
    results = evaluate(context, Comparison(sums, matched=split == 0.5))
    short_of = None
    at_horizon = final and plan.method == "fixed"
    if at_horizon:
        review = canary.fixed_verdict(plan, results)
        if gates.short_of_horizon(plan, results[0]):
            short_of = planned_units(plan, results[0])
    else:
        review = canary.verdict(plan, results, test_is_due=True)
    review.alarms = gates.sample_ratio_alarms(sums, split, at_horizon)
    return Conclusion(_decide(review), context, results, short_of)


def trusted_judges(plan: PolicySpec) -> dict[str, JudgeState]:
    trusted = JudgeState(Agreement(calibrated=True))
    return {metric.name: trusted for metric in plan.metrics if metric.judge}


def _decide(review: Review) -> Decision:
    if rollback := review.rollback():
        return rollback
    doubts = review.doubts()
    if review.ending and not doubts:
        return review.ending
    if blockers := doubts + review.blockers:
        return waiting(blockers, time_is_up=True)
    return Decision("promote", Reason.PROMOTED, review.passed)
