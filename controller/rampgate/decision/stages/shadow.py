"""Mirrored traffic: both models answer the same requests, and no user sees the candidate's."""

from rampgate.decision import fixed_horizon, gates
from rampgate.decision.context import Blocker, LookContext, MetricResult, Review
from rampgate.decision.evaluate import Comparison, evaluate
from rampgate.decision.stages.rules import Rules
from rampgate.messages import numbers
from rampgate.routing import stage_cohort
from rampgate.spec.state import CANDIDATE, Run
from rampgate.stats.sample_size import LEAST_UNITS

_MOST_SHED = 0.1


def paired_findings(scene: LookContext, index: int) -> list[MetricResult]:
    return evaluate(
        scene, Comparison(scene.evidence.cohorts.get(stage_cohort(index)), mirrored=True)
    )


def review(run: Run, scene: LookContext) -> Review:
    findings, require = paired_findings(scene, run.stage), run.current.step.require
    # Labels and verdicts may be slow to come. A canary will wait for them, if there is one.
    last_chance = run.plan.verdict_stage is None
    waits = []
    for finding in findings:
        metric = finding.metric
        if metric.outcome:
            finding.verdict, finding.problem, finding.note = "waiting", None, "needs live users"
        elif finding.action != "warn" and not (finding.must_win and not last_chance):
            slow = bool(metric.label or metric.judge) and not last_chance
            if wait := gates.past_margin(scene, finding) if slow else _unproven(scene, finding):
                waits.append(wait)
    result = Review(findings, waits + fixed_horizon.required_early(scene, findings, require))
    if not result.waits and not any(finding.enough for finding in findings):
        result.waits += _too_few_pairs(scene, run.stage)
    if run.plan.primary and (last_chance or run.plan.primary.name in require):
        result.ending = gates.futility(scene, findings)
    result.passed = lambda: _passed(findings)
    result.warnings = lambda: _shedding(scene, run.stage)
    return result


def _unproven(scene: LookContext, finding: MetricResult) -> Blocker | None:
    if finding.metric.amount and not finding.limit:
        return Blocker("MeasuringBaseline", lambda: f"{finding.metric.name} has no baseline yet")
    if wait := gates.missing(scene, finding) or gates.past_margin(scene, finding):
        return wait
    if finding.enough:
        return None
    pairs = _pairs(finding)
    return Blocker(
        "AwaitingEvidence",
        lambda: f"{pairs:,.0f} of the {LEAST_UNITS} pairs needed are in for",
        shared=True,
        finding=finding,
        units=lambda: (
            (finding.estimate.candidate_units if finding.estimate else 1) * LEAST_UNITS / pairs
        ),
    )


def _too_few_pairs(scene: LookContext, index: int) -> list[Blocker]:
    """For a plan none of whose metrics a shadow stage waits for."""
    if _mirrored(scene, index) >= LEAST_UNITS:
        return []
    return [
        Blocker("AwaitingEvidence", lambda: f"fewer than {LEAST_UNITS} requests have been mirrored")
    ]


def _mirrored(scene: LookContext, index: int) -> int:
    ledger = scene.evidence.cohorts.get(stage_cohort(index))
    return ledger.requests.get(CANDIDATE, 0) if ledger else 0


def _pairs(finding: MetricResult) -> float:
    if finding.track and (values := [sums.n for sums in finding.track.arms.values() if sums.n]):
        return min(values)
    return finding.estimate.candidate_units if finding.estimate else 0


def _passed(findings: list[MetricResult]) -> str:
    judged = [f for f in findings if f.estimate and f.metric.margin and f.action != "warn"]
    if not judged:
        return "the shadow stage found no fault"
    changes = ", ".join(
        f"{f.metric.name} {numbers.change(f.metric, f.estimate.difference)}"
        for f in judged
        if f.estimate
    )
    pairs = numbers.counted(max(map(_pairs, judged)), "mirrored request")
    return f"no estimate was past its margin over {pairs} ({changes})"


def _shedding(scene: LookContext, index: int) -> list[str]:
    shed = scene.evidence.coverage.shed
    if shed <= _MOST_SHED * (shed + _mirrored(scene, index)):
        return []
    return [
        f"{numbers.counted(shed, 'request')} went unmirrored, because the candidate was too "
        "slow or their bodies too large, so the shadow evidence leaves them out."
    ]


RULES = Rules(
    review,
    opening=lambda run: f"Mirroring {run.current.percent:g}% to {run.candidate.name}",
    place=lambda run: "in shadow",
    exposes=False,
)
