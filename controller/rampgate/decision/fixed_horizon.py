"""`method: fixed`: one test, when the planned number of units has come."""

from collections.abc import Sequence
from functools import partial

from rampgate.decision import gates
from rampgate.decision.context import Blocker, LookContext, MetricResult, Review
from rampgate.messages import numbers
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.fixed import FixedTest, fixed_test, z_test
from rampgate.stats.sample_size import LEAST_UNITS, fixed_units, normal_quantile


def planned_units(scene: LookContext, primary: MetricResult) -> int | None:
    """From the baseline where there is one and each unit has one yes-or-no value. Otherwise from
    the variance of both arms together, which does not show which is ahead."""
    limit, estimate, metric = primary.limit, primary.estimate, primary.metric
    if not (limit and estimate):
        return None
    control = primary.track.arm(CONTROL) if primary.track else None
    one_each = control is None or (control.n == control.units and not control.xx)
    if metric.is_rate and one_each and not metric.latency and 0 < (limit.baseline or 0) < 1:
        variance = (limit.baseline or 0) * (1 - (limit.baseline or 0))
    else:
        variance = estimate.variance / (1 / estimate.control_units + 1 / estimate.candidate_units)
    return max(fixed_units(variance, limit.amount, scene.plan.alpha, scene.plan.power), LEAST_UNITS)


def short_of_plan(scene: LookContext, primary: MetricResult) -> Blocker | None:
    planned, estimate = planned_units(scene, primary), primary.estimate
    if not (planned and estimate):
        return gates.missing(scene, primary) or gates.too_few(scene, primary)
    short = min(estimate.control_units, estimate.candidate_units) < planned
    return gates.too_few(scene, primary, planned) if short else None


def required_early(
    scene: LookContext, findings: Sequence[MetricResult], names: Sequence[str]
) -> list[Blocker]:
    """A stage's `require`, before the verdict stage. A fixed primary's one test belongs to that
    stage, so here only its units must have come."""
    primary = scene.plan.primary
    if not (scene.plan.method == "fixed" and primary and primary.effect and primary.name in names):
        return gates.required(scene, findings, names)
    short = filter(None, [short_of_plan(scene, findings[0])])
    return [*short, *gates.required(scene, findings[1:], names)]


def test_of(finding: MetricResult) -> FixedTest | None:
    """On the arms' own sums, unless the estimate was not made from them alone."""
    track, estimate = finding.track, finding.estimate
    if track and estimate and estimate.control_units == track.arm(CONTROL).units:
        plain = track.arm(CANDIDATE).mean == estimate.candidate
        if plain and not finding.metric.drift:
            return fixed_test(track.arm(CONTROL), track.arm(CANDIDATE))
    return z_test(estimate) if estimate else None


def reach_of(scene: LookContext, finding: MetricResult) -> float | None:
    """Half the width of the classic confidence interval."""
    test = test_of(finding)
    return test.stderr * normal_quantile(1 - scene.plan.alpha / 2) if test else None


def verdict(scene: LookContext, findings: list[MetricResult]) -> Review:
    """Take the one test. It sets the findings' verdicts."""
    decisive = gates.decisive(findings)
    if waits := [wait for f in decisive if (wait := gates.missing(scene, f))]:
        return Review(findings, waits)
    _hold_to_margins(scene, findings)
    review = Review(findings, passed=gates.success(scene, findings))
    if (primary := findings[0]).must_win:
        decide_primary(scene, primary)
        if primary.verdict != "won":
            review.ending = gates.null_result(scene, primary, reach_of(scene, primary))
    return review


def decide_primary(scene: LookContext, primary: MetricResult) -> None:
    test = test_of(primary)
    significant = test is not None and test.p is not None and test.p < scene.plan.alpha
    primary.verdict = "won" if significant and primary.harm < 0 else "futile"


def _hold_to_margins(scene: LookContext, findings: Sequence[MetricResult]) -> None:
    for finding in findings:
        finding.at_verdict = True
        if finding.verdict == "undecided" and finding.past_margin:
            finding.breached(partial(_past_margin, scene, finding))
        elif finding.verdict == "undecided":
            finding.verdict = "clear"


def _past_margin(scene: LookContext, finding: MetricResult) -> str:
    assert finding.estimate
    who = numbers.units(scene.plan, finding.estimate.candidate_units, finding.metric)
    return f"{numbers.movement(finding, finding.estimate)} among {who}"
