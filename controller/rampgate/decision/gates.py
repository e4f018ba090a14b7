"""What each finding must show before a run may go on. Every gate that fails is reported."""

import math
from collections.abc import Iterable, Sequence

from rampgate.decision.context import Blocker, LookContext, MetricResult, Ruling, Words
from rampgate.decision.evaluate import spread_of
from rampgate.messages import numbers
from rampgate.spec.metrics import Primary
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import roughly
from rampgate.stats import sample_size, sequential
from rampgate.stats.sample_size import LEAST_UNITS


def settled(scene: LookContext, findings: Iterable[MetricResult]) -> list[Blocker]:
    """The verdict: the primary has won, and no guardrail's harm can be past its margin."""
    return [wait for f in findings if (wait := _unsettled(scene, f))]


def decisive(findings: Iterable[MetricResult]) -> list[MetricResult]:
    """Those that the verdict waits for."""
    return [f for f in findings if f.gates or isinstance(f.metric, Primary)]


def next_share(plan: PolicySpec, stage: int) -> float:
    """That of the canary stage which follows this one, before the verdict."""
    return next(later.canary.percent for later in plan.stages[stage + 1 :] if later.canary) / 100


def within_budget(
    scene: LookContext, findings: Iterable[MetricResult], share: float
) -> list[Blocker]:
    """The harm budget: at the next share, harm over all units stays inside the margin."""
    waits = []
    for finding in findings:
        if not finding.gates:
            continue
        wait = missing(scene, finding) or (past_margin(scene, finding) if finding.enough else None)
        if not wait and finding.limit and finding.upper * share > finding.limit.amount:
            wait = _uncleared(scene, finding, share)
        if wait:
            waits.append(wait)
    return waits


def required(
    scene: LookContext, findings: Sequence[MetricResult], names: Sequence[str]
) -> list[Blocker]:
    """A breach that only warns has settled its metric too."""
    if not names:
        return []
    return settled(scene, [f for f in findings if f.metric.name in names and not f.breach])


def missing(scene: LookContext, finding: MetricResult) -> Blocker | None:
    """Why the finding has no numbers to go by."""
    if finding.problem or finding.estimate or finding.metric.is_threshold:
        return finding.problem

    def say() -> str:
        metric = finding.metric
        if metric.outcome:
            return f"no {roughly(metric.outcome.window)} window has closed in both arms for"
        sides = finding.track.arms.values() if finding.track else ()
        if any(side.n for side in sides):
            return "only one arm has values for"
        return "no value has arrived for"

    return Blocker("AwaitingEvidence", say, finding=finding, units=lambda: 1, shared=True)


def past_margin(scene: LookContext, finding: MetricResult) -> Blocker | None:
    if not (finding.past_margin and (estimate := finding.estimate)):
        return None
    return Blocker(
        "AwaitingEvidence",
        lambda: f"{numbers.movement(finding, estimate)}, which may yet be chance",
        finding=finding,
    )


def too_few(scene: LookContext, finding: MetricResult, least: float = LEAST_UNITS) -> Blocker:
    def say() -> str:
        estimate, metric = finding.estimate, finding.metric
        have = min(estimate.control_units, estimate.candidate_units) if estimate else 0
        needed = numbers.units(scene.plan, least, metric)
        return f"{have:,.0f} of the {needed} needed in each arm are in for"

    return Blocker("AwaitingEvidence", say, finding=finding, units=lambda: least, shared=True)


def null_result(scene: LookContext, finding: MetricResult, reach: float | None = None) -> Ruling:
    """`reach` is how far the interval goes either side of the estimate."""

    def say() -> str:
        metric, estimate, limit = finding.metric, finding.estimate, finding.limit
        assert estimate and limit
        most = -finding.harm + (primary_reach(scene, finding) if reach is None else reach)
        ruled_out = "any gain" if most <= 0 else f"a gain above {numbers.size(metric, most)}"
        who = numbers.units(scene.plan, estimate.candidate_units, metric)
        return (
            f"{numbers.movement(finding, estimate)} among {who}, which does not show the "
            f"{numbers.size(metric, limit.amount)} gain sought"
            + (f" and rules out {ruled_out}" if math.isfinite(most) else "")
        )

    return Ruling("stop", "NullResult", say)


def futility(scene: LookContext, findings: Sequence[MetricResult]) -> Ruling | None:
    return null_result(scene, findings[0]) if findings and findings[0].verdict == "futile" else None


def primary_reach(scene: LookContext, finding: MetricResult) -> float:
    """Half the width of the primary's two-sided confidence sequence."""
    assert finding.estimate and finding.limit
    return sequential.radius(finding.estimate.variance, finding.limit.amount, scene.plan.alpha / 2)


def success(scene: LookContext, findings: Sequence[MetricResult]) -> Words:
    """The numbers behind a verdict in the candidate's favour."""

    def say() -> str:
        shown = [(f, f.estimate) for f in decisive(findings) if f.estimate]
        if not shown:
            return "no guardrail stands in the way"
        lead, estimate = shown[0]
        who = numbers.units(scene.plan, estimate.candidate_units, lead.metric)
        others = [f"{f.metric.name} {numbers.change(f.metric, e.difference)}" for f, e in shown[1:]]
        rest = f", and the guardrails held ({', '.join(others)})" if others else ""
        return f"{numbers.movement(lead, estimate)} among {who}{rest}"

    return say


def safety(scene: LookContext, findings: Sequence[MetricResult]) -> Words:
    """The numbers behind a raise."""

    def say() -> str:
        shown = [(f.metric, f.estimate) for f in findings if f.gates and f.estimate]
        if not shown:
            return "no guardrail is broken"
        metric, estimate = max(shown, key=lambda pair: pair[1].candidate_units)
        who = numbers.units(scene.plan, estimate.candidate_units, metric)
        changes = ", ".join(f"{m.name} {numbers.change(m, e.difference)}" for m, e in shown)
        return f"the harm possible after {who} is within budget ({changes})"

    return say


def _unsettled(scene: LookContext, finding: MetricResult) -> Blocker | None:
    if finding.verdict in ("clear", "won"):
        return None
    if wait := missing(scene, finding):
        return wait
    if finding.must_win:
        return _undecided(scene, finding) if finding.enough else too_few(scene, finding)
    if finding.limit and finding.upper <= finding.limit.amount:
        return too_few(scene, finding)
    return past_margin(scene, finding) or _uncleared(scene, finding, 1.0)


def _unit_variance(finding: MetricResult) -> float:
    assert finding.estimate
    return finding.estimate.variance * finding.estimate.candidate_units


def _uncleared(scene: LookContext, finding: MetricResult, share: float) -> Blocker:
    metric, estimate, limit = finding.metric, finding.estimate, finding.limit
    if not (estimate and limit):
        return Blocker("MeasuringBaseline", lambda: f"{metric.name} has no margin yet")

    def say() -> str:
        most = min(finding.upper, 1.0) if metric.is_rate else finding.upper
        bound = f"up to {numbers.size(metric, most)} " if math.isfinite(most) else ""
        margin = f"margin {numbers.size(metric, limit.amount)}"
        budget = f", too much for a {share * 100:g}% share" if share < 1 else ""
        return f"{numbers.subject(finding)} could still be {bound}worse ({margin}){budget}"

    def units() -> float:
        # An early estimate is mostly noise, so the guess leans towards no harm.
        harm = min(max(finding.harm / 2, 0.0), limit.amount / 2)
        needed = sample_size.units_to_clear(
            _unit_variance(finding), limit.amount, scene.plan.alpha,
            spread=spread_of(finding), harm=harm, allowed=limit.amount / share,
        )  # fmt: skip
        return max(needed, 1.1 * estimate.candidate_units)

    return Blocker("AwaitingEvidence", say, finding=finding, units=None if metric.drift else units)


def _undecided(scene: LookContext, finding: MetricResult) -> Blocker:
    metric, estimate, limit = finding.metric, finding.estimate, finding.limit
    if not (estimate and limit):
        return Blocker("MeasuringBaseline", lambda: f"{metric.name} has no effect size yet")

    def say() -> str:
        sought = numbers.size(metric, limit.amount)
        return (
            f"{metric.name} has yet to show a gain of {sought} ({numbers.lift(metric, estimate)})"
        )

    def units() -> float:
        needed = sample_size.units_to_win(_unit_variance(finding), limit.amount, scene.plan.alpha)
        return max(needed, 1.25 * estimate.candidate_units)

    return Blocker("AwaitingEvidence", say, finding=finding, units=units)
