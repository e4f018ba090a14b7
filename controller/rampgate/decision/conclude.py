"""The verdict on a logged experiment, by the rules of a live run's verdict stage."""

from collections.abc import Mapping
from dataclasses import dataclass

from rampgate.decision import alarms, cautions, display, fixed_horizon, rulings
from rampgate.decision.context import LookContext, MetricResult, Ruling
from rampgate.decision.evaluate import Comparison, evaluate
from rampgate.decision.result import Verdict
from rampgate.decision.stages import canary
from rampgate.evidence.fold import CohortSums
from rampgate.evidence.look_context import Evidence, JudgeState
from rampgate.messages import numbers
from rampgate.routing import CANARY
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import Limit
from rampgate.spec.status import Agreement, MetricStatus
from rampgate.stats.fixed import FixedTest


@dataclass(frozen=True, slots=True)
class Conclusion:
    verdict: Verdict
    """One of promote, hold, rollback and stop."""
    reason: str
    message: str = ""
    metrics: tuple[MetricStatus, ...] = ()
    warnings: tuple[str, ...] = ()
    tests: tuple[FixedTest | None, ...] = ()
    """The classic test of each metric, whatever the plan's method."""


def conclude(
    plan: PolicySpec,
    limits: Mapping[str, Limit],
    ledger: CohortSums,
    split: float = 0.5,
    final: bool = True,
    *,
    explain: bool = True,
) -> Conclusion:
    """`split` is the candidate's planned share of the two arms. `final` says that no more data
    will come, which makes this the horizon of a fixed plan. A judge's verdicts are taken as given.
    """
    judged = JudgeState(Agreement(calibrated=True))
    evidence = Evidence({CANARY: ledger}, judges={m.name: judged for m in plan.metrics if m.judge})
    scene = LookContext(plan, limits, evidence)
    findings = evaluate(scene, Comparison(ledger, matched=split == 0.5))
    forced = final and plan.method == "fixed"
    review = (
        fixed_horizon.verdict(scene, findings) if forced else canary.verdict(scene, findings, True)
    )
    review.alarms = alarms.sample_ratio(scene, ledger, split)
    doubts = rulings.doubts_of(review)
    ruling = rulings.rollback_of(review) or (None if doubts else review.ending)
    if ruling is None and (waits := doubts + review.waits):
        ruling = rulings.waiting(waits, time_is_up=True)
    ruling = ruling or Ruling("promote", "Promoted", review.passed or str)
    if not explain:
        return Conclusion(ruling.verdict, ruling.reason)
    return Conclusion(
        ruling.verdict,
        ruling.reason,
        rulings.sentence(ruling, "", _shortfall(scene, findings[0]) if forced else ""),
        tuple(display.status_of(scene, finding) for finding in findings),
        tuple(cautions.about_metrics(scene, findings)),
        tuple(map(fixed_horizon.test_of, findings)),
    )


def _shortfall(scene: LookContext, primary: MetricResult) -> str:
    planned = fixed_horizon.planned_units(scene, primary)
    if not (planned and fixed_horizon.short_of_plan(scene, primary)):
        return ""
    return f"the data ends short of the planned {numbers.units(scene.plan, planned)} an arm"
