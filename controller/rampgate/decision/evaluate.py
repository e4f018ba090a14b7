"""Each metric's verdict. No other file sets one.

A metric's kind measures it. A breach then outranks everything, and numbers that cannot be trusted
pass nothing. Otherwise a guardrail is clear once its harm is bounded within the margin, and the
primary has won or is futile once its sequential test says so.
"""

import math
from collections.abc import Sequence

from rampgate.decision import breaches
from rampgate.evidence.look_context import LookContext
from rampgate.facts.results import Breach, Comparison, MetricResult
from rampgate.metrics.kinds import kinds_of
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Urgency
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.spec.status import MetricVerdict
from rampgate.stats import sequential
from rampgate.stats.fixed import FixedTest, fixed_test, z_test
from rampgate.stats.sample_size import normal_quantile


def evaluate(context: LookContext, comparison: Comparison) -> list[MetricResult]:
    """One result for each of the plan's metrics, in order."""
    results = []
    for kind in kinds_of(context.plan):
        metric = kind.metric
        limit = context.limits.get(metric.name)
        result = MetricResult(metric, limit, metric.breach_action, comparison.arm)
        kind.measure(result, context, comparison)
        result.problem = result.problem or kind.could_not_fail(result)
        accounted = 1.0 if metric.provider else context.evidence.coverage.accounted_share
        result.upper = _most_harm(context.plan, result, accounted)
        result.breach = breaches.find(kind, result, context, comparison)
        result.verdict = _verdict(context.plan, result, accounted)
        result.at_verdict = result.verdict == "won"
        results.append(result)
    return results


def _most_harm(plan: PolicySpec, result: MetricResult, accounted: float) -> float:
    """Only the `accounted` share of the evidence counts in the candidate's favour. The rest may
    have missed any harm, and so diluted it."""
    estimate = result.estimate
    if not (estimate and result.limit and result.metric.margin and accounted):
        return math.inf
    if result.noise is not None:
        return result.harm + result.noise
    upper = sequential.upper_bound(
        max(result.harm, result.harm / accounted), estimate.variance / accounted,
        result.limit.amount, estimate.candidate_units * accounted, plan.alpha, result.spread,
    )  # fmt: skip
    return upper + result.uncounted_harm


def _verdict(plan: PolicySpec, result: MetricResult, accounted: float) -> MetricVerdict:
    if result.breach:
        return "breached"
    if result.problem:
        return "waiting" if result.problem.urgency == Urgency.EVIDENCE else "error"
    if result.value is not None:
        return "clear"
    if not (result.estimate and result.limit):
        return "waiting"
    amount = result.limit.amount
    if result.metric.margin:
        return "clear" if result.enough_units and result.upper <= amount else "undecided"
    if plan.method == "fixed":
        return "waiting"
    if not result.enough_units:
        return "undecided"
    ratio = sequential.log_likelihood_ratio(-result.harm, result.estimate.variance, amount)
    if ratio * accounted >= sequential.win_level(plan.alpha):
        return "won"
    return "futile" if ratio <= sequential.futility_level(plan.power) else "undecided"


def at_horizon(plan: PolicySpec, results: Sequence[MetricResult]) -> None:
    """`method: fixed` tests once. A guardrail is then held to its margin by its estimate."""
    for result in results:
        result.at_verdict = True
        if result.verdict == "undecided" and result.past_margin:
            result.breach = Breach(result.estimate)
            result.verdict = "breached"
        elif result.verdict == "undecided":
            result.verdict = "clear"
    primary = results[0]
    if primary.metric.must_win:
        test = classic_test(primary)
        significant = test is not None and test.p is not None and test.p < plan.alpha
        primary.verdict = "won" if significant and primary.harm < 0 else "futile"


def after_win(plan: PolicySpec, results: Sequence[MetricResult]) -> None:
    """The win stands, and so does a guardrail that is inside its margin."""
    for result in results:
        result.at_verdict = plan.method == "fixed" or result.verdict == "won"
        if result.metric.must_win:
            result.verdict = "won"
        elif result.gates and result.verdict == "undecided" and not result.past_margin:
            result.verdict = "clear"


def after_promotion(results: Sequence[MetricResult]) -> None:
    """The win is not tried again. What matters then is the interval."""
    for result in results:
        if result.metric.must_win and result.verdict != "error":
            result.verdict = "won"
            result.at_verdict = False


def set_aside(result: MetricResult) -> None:
    """For a metric that needs live users, in a stage that has none."""
    result.verdict = "waiting"
    result.problem = None
    result.set_aside = True


def classic_test(result: MetricResult) -> FixedTest | None:
    """On the arms' own sums, unless the estimate was not made from them alone."""
    estimate = result.estimate
    if estimate is None:
        return None
    if result.sums and result.control:
        control, candidate = result.sums.arm(CONTROL), result.sums.arm(CANDIDATE)
        if (control.units, candidate.mean) == (estimate.control_units, estimate.candidate):
            return fixed_test(control, candidate)
    return z_test(estimate)


def interval(plan: PolicySpec, result: MetricResult) -> tuple[float, float] | None:
    """The lowest and highest difference that the evidence allows."""
    metric, estimate = result.metric, result.estimate
    if not (estimate and result.limit) or (result.verdict == "waiting" and metric.must_win):
        return None
    reach = interval_reach(plan, result)
    if result.breach and (
        result.breach.abandoned or (result.breach.by_counts and reach >= result.harm)
    ):
        return None  # It was not this interval that decided, and it would seem to deny the breach.
    low = estimate.difference - reach
    high = estimate.difference + reach
    # The win has ruled out that the candidate is no better.
    if result.verdict == "won" and result.at_verdict and metric.higher_is_better:
        low = max(low, 0.0)
    elif result.verdict == "won" and result.at_verdict:
        high = min(high, 0.0)
    if metric.is_rate and estimate.spread <= 1:
        low = max(low, -1.0 if result.noise is None else 0.0)
        high = min(high, 1.0)
    return (low, high) if math.isfinite(reach) and low <= high else None


def interval_reach(plan: PolicySpec, result: MetricResult) -> float:
    """Half the interval's width: the classic one's at a fixed plan's verdict, and else that of a
    confidence sequence, which for the primary is two-sided."""
    if plan.method == "fixed" and result.at_verdict:
        test = classic_test(result)
        return test.stderr * normal_quantile(1 - plan.alpha / 2) if test else math.inf
    if not result.metric.must_win:
        return result.upper - result.harm
    assert result.estimate and result.limit
    return sequential.radius(result.estimate.variance, result.limit.amount, plan.alpha / 2)
