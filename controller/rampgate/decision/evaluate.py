"""From a cohort's evidence to a finding for each metric."""

from dataclasses import dataclass

from rampgate.decision import breaches, doubts, drift, queries
from rampgate.decision.context import LookContext, MetricResult
from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.fold import CohortSums
from rampgate.spec.metrics import Guardrail, Metric
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats import sequential
from rampgate.stats.estimate import Estimate, compare, compare_enrolled
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums


@dataclass(slots=True)
class Comparison:
    """Whose evidence is compared, and how it came about."""

    ledger: CohortSums | None
    mirrored: bool = False
    """Both arms answered the same requests."""
    matched: bool = True
    """The arms are 1:1 by design."""
    above_half: float | None = None
    """The candidate's share, in a capacity step or a holdback."""
    arm: int = CANDIDATE
    before: CohortSums | None = None
    """Stands in for the control where none is left."""


def evaluate(scene: LookContext, cohort: Comparison) -> list[MetricResult]:
    """One finding for each of the plan's metrics, in order."""
    alpha, findings = scene.breach_alpha, []
    for index, metric in enumerate(scene.plan.metrics):
        action = metric.action if isinstance(metric, Guardrail) else "rollback"
        finding = MetricResult(metric, scene.limits.get(metric.name), action, arm=cohort.arm)
        if metric.is_threshold:
            queries.read_threshold(scene, finding)
        elif metric.prometheus:
            strata = queries.strata_of(scene, metric, cohort.mirrored, cohort.above_half)
            _weigh(scene, finding, queries.estimate_of(strata))
            queries.check_counters(scene, finding, strata, alpha)
        elif cohort.ledger:
            _from_ledger(scene, finding, cohort, cohort.ledger, index, alpha)
        if finding.problem and finding.verdict != "breached":
            finding.verdict = "waiting" if finding.problem.kind == "evidence" else "error"
        findings.append(finding)
    return findings


def _from_ledger(
    scene: LookContext,
    finding: MetricResult,
    cohort: Comparison,
    ledger: CohortSums,
    index: int,
    alpha: float,
) -> None:
    metric = finding.metric
    track = finding.track = ledger.metrics[index]
    answers = _answers(ledger, track) if metric.label else track
    finding.unread = max(doubts.unread_share(answers, arm) for arm in (CONTROL, cohort.arm))
    if metric.drift:
        drift.weigh(scene, finding, track, ledger.enrolled.get(CANDIDATE, 0), alpha)
        finding.problem = doubts.unreadable(finding, track, cohort.arm)
        return
    control, candidate = _control(metric, track, cohort, index), track.arm(cohort.arm)
    if index == 0 and ledger.burn_in and metric.is_rate and not metric.outcome:
        enrolled = ledger.enrolled.get(CONTROL, 0), ledger.enrolled.get(cohort.arm, 0)
        good = float(metric.higher_is_better)
        estimate = compare_enrolled(control, candidate, enrolled, good=good, matched=cohort.matched)
    else:
        estimate = compare(control, candidate, matched=cohort.matched)
    _weigh(
        scene, finding, estimate, 0 if metric.errors else doubts.unread_excess(answers, cohort.arm)
    )
    doubts.check(scene, finding, answers, cohort.arm)
    if cohort.mirrored:
        finding.enough = min(control.n, candidate.n) >= LEAST_UNITS
    if finding.limit and metric.margin:
        test = breaches.BreachTest(scene, finding, finding.limit.amount, alpha, cohort.arm)
        if cohort.mirrored:
            test.on_pairs(track)
        else:
            test.on_split(track, control, cohort.matched, alone=cohort.before is not None)


def _answers(ledger: CohortSums, track: MetricSums) -> MetricSums:
    """A label metric's answers, read and unread. Its values are no count of them: they come
    later, for only some requests, and include the missing predictions as wrong ones."""
    read = {arm: n - track.unreadable.get(arm, 0) for arm, n in ledger.requests.items()}
    return MetricSums(
        {arm: Sums(n=max(n, 0)) for arm, n in read.items()}, unreadable=track.unreadable
    )


def _control(metric: Metric, track: MetricSums, cohort: Comparison, index: int) -> Sums:
    if cohort.before and (metric.errors or metric.latency):
        return cohort.before.metrics[index].arm(CONTROL)
    if metric.disagreement and not track.arm(CONTROL).n:
        pairs = track.arm(cohort.arm)
        return Sums(pairs.units, pairs.n, nn=pairs.nn)
    return track.arm(CONTROL)


def _weigh(
    scene: LookContext, finding: MetricResult, estimate: Estimate | None, unread: float = 0.0
) -> None:
    """Bound a guardrail's harm, or test the primary. `unread` is the share of the candidate's
    answers, beyond the control's, that gave no value: for a rate, they may all have been bad."""
    if estimate is None:
        return
    metric, plan = finding.metric, scene.plan
    harm = -estimate.difference if metric.higher_is_better else estimate.difference
    finding.estimate, finding.harm = estimate, harm
    finding.enough = min(estimate.control_units, estimate.candidate_units) >= LEAST_UNITS
    if finding.limit is None:
        return
    amount, finding.verdict = finding.limit.amount, "undecided"
    if metric.margin:
        spread, units = spread_of(finding), estimate.candidate_units
        upper = sequential.upper_bound(harm, estimate.variance, amount, units, plan.alpha, spread)
        finding.upper = upper + unread if metric.is_rate else upper
        if finding.enough and finding.upper <= amount:
            finding.verdict = "clear"
    elif plan.method == "fixed":
        finding.verdict = "waiting"
    elif finding.enough:
        ratio = sequential.log_likelihood_ratio(-harm, estimate.variance, amount)
        if ratio >= sequential.win_level(plan.alpha):
            finding.verdict, finding.at_verdict = "won", True
        elif ratio <= sequential.futility_level(plan.power):
            finding.verdict = "futile"


def spread_of(finding: MetricResult) -> float:
    """How much one unit can be harmed. A rate's may go from 0 to 1. A number has no bound, so
    the range seen in either arm stands in, and at least the margin."""
    assert finding.estimate and finding.limit
    return max(finding.estimate.spread, 1.0 if finding.metric.is_rate else finding.limit.amount)
