"""Warnings: what a person should know about a run, though it changes no verdict."""

import math
from collections.abc import Iterator, Sequence

from rampgate.decision import fixed_horizon, forecast, gates
from rampgate.decision.context import LookContext, MetricResult
from rampgate.decision.evaluate import spread_of
from rampgate.decision.feasibility import units_to_raise
from rampgate.decision.limits import LEAST_SLOW_SHARE, bins_of, tail_of
from rampgate.evidence.look_context import JudgeState
from rampgate.messages import numbers
from rampgate.messages.numbers import number
from rampgate.spec.state import CONTROL, Run
from rampgate.stats import sample_size
from rampgate.stats.distributions import percentile
from rampgate.stats.estimate import variance_of_mean
from rampgate.stats.sample_size import LEAST_UNITS

_MANY_ANONYMOUS = 0.1
_MANY_UNREAD = 0.01
_FAR_FROM_BASELINE = 0.25


def about_traffic(scene: LookContext) -> Iterator[str]:
    coverage = scene.evidence.coverage
    if (
        coverage.matched >= LEAST_UNITS / 5
        and coverage.anonymous > _MANY_ANONYMOUS * coverage.matched
    ):
        unit = scene.plan.unit
        yield (
            f"{numbers.percent(coverage.anonymous / coverage.matched)} of requests have no unit id "
            f"in the {unit.kind} {unit.chosen}, so they go to stable and are not evidence."
        )
    for problem in coverage.problems:
        yield f"A router reports: {problem.rstrip('.')}."


def about_metrics(scene: LookContext, findings: Sequence[MetricResult]) -> Iterator[str]:
    for finding in findings:
        name, problem = finding.metric.name, finding.problem
        if finding.breach and finding.action == "warn":
            yield f"Past its margin, which only warns: {finding.breach()}."
        if problem and problem.kind != "evidence" and not finding.gates:
            yield f"No verdict can rest on {name} yet: {problem.say()}."
        # A judge's unsure verdicts are shown as waiting for review.
        if finding.unread > _MANY_UNREAD and not (problem or finding.metric.judge):
            share = numbers.percent(finding.unread)
            yield f"{name} could not be read from up to {share} of answers."
        yield from filter(None, (_judge(scene, finding), _baseline(finding), _floor(finding)))


def hopeless(run: Run, scene: LookContext, findings: Sequence[MetricResult]) -> Iterator[str]:
    """Says so once the traffic shows that the units needed will not come by the deadline."""
    plan, growth = run.plan, forecast.growth_of(run, scene)
    if growth is None or "stage/growth" not in run.notes or plan.verdict_stage is None:
        return
    widening = (plan.stages[plan.verdict_stage].percent or 0) / 100 / run.share
    at_this_share = growth.units_at(run.started_at + plan.deadline - scene.entered_at)
    expected = widening * at_this_share
    short = [
        (finding, needed)
        for finding in gates.decisive(findings)
        if finding.verdict not in ("clear", "won")
        and (needed := _least_units(scene, finding)) > 1.25 * expected
    ]
    if short:
        needs = numbers.listed(f"{f.metric.name} needs about {n:,.0f}" for f, n in short)
        yield (
            f"At this traffic the plan can never pass: it will have about "
            f"{numbers.units(plan, expected)} an arm by the deadline, and {needs}; "
            "`rampgate plan` shows the margins that would work."
        )
    elif run.stage < plan.verdict_stage:
        yield from _dead_end(run, findings, at_this_share)


def _dead_end(run: Run, findings: Sequence[MetricResult], expected: float) -> Iterator[str]:
    margins = [
        f.limit.amount
        for f in findings
        if f.gates and f.limit and f.metric.is_rate and not f.metric.prometheus
    ]
    if margins and (needed := units_to_raise(run.plan, run.stage, min(margins))) > 1.25 * expected:
        yield (
            f"At this traffic the run can never leave {run.share * 100:g}%: it will have about "
            f"{numbers.units(run.plan, expected)} an arm by the deadline, and the next share "
            f"needs about {needed:,.0f}; give the policy a larger share here or a stage between, "
            "and retry."
        )


def _least_units(scene: LookContext, finding: MetricResult) -> float:
    """Units that return shrink a per-request metric's variance, so only an outcome's counts."""
    estimate, limit, plan = finding.estimate, finding.limit, scene.plan
    if not (estimate and limit) or finding.metric.prometheus:
        return 0.0
    if plan.method == "fixed":
        return finding.metric is plan.primary and (fixed_horizon.planned_units(scene, finding) or 0)
    variance = estimate.variance * estimate.candidate_units if finding.metric.outcome else 0.0
    if finding.must_win:
        return max(sample_size.units_to_win(variance, limit.amount, plan.alpha), LEAST_UNITS)
    spread = spread_of(finding)
    return max(
        sample_size.units_to_clear(variance, limit.amount, plan.alpha, spread=spread), LEAST_UNITS
    )


def _judge(scene: LookContext, finding: MetricResult) -> str | None:
    judge, name = finding.metric.judge, finding.metric.name
    agreement = (scene.evidence.judges.get(name) or JudgeState()).agreement
    if judge is None or agreement.calibrated:
        return None
    return (
        f"The judge of {name} only warns until it agrees with people on {judge.min_agreement:.0%} "
        f"of at least {judge.min_labels} labels; it has {agreement.labels}, and `rampgate review` "
        "adds more."
    )


def _baseline(finding: MetricResult) -> str | None:
    """Stable itself has drifted, or the policy was written for other traffic."""
    metric, track, estimate = finding.metric, finding.track, finding.estimate
    if not (metric.baseline and estimate and finding.enough) or metric.shadow_only:
        return None
    declared = metric.baseline.plain
    if metric.latency:
        if not (track and (bins := bins_of(track, [CONTROL]))):
            return None
        live = percentile(bins, metric.latency.percentile)
        unused = finding.limit is not None and finding.limit.baseline != declared
        far = unused or abs(live - declared) > _FAR_FROM_BASELINE * declared
        figures = f"{number(live)} ms", f"{number(declared)} ms"
        advice = ", so the measured figure is used" if unused else ""
    else:
        variance = variance_of_mean(track.arm(CONTROL)) if track else 0.0
        if metric.is_rate:
            variance = max(variance, declared * (1 - declared) / estimate.control_units)
        scale = min(declared, 1 - declared) if metric.is_rate else abs(declared)
        gap = abs(estimate.control - declared)
        far = gap > max(_FAR_FROM_BASELINE * scale, 4 * math.sqrt(variance))
        figures = numbers.level(metric, estimate.control), numbers.level(metric, declared)
        advice = ""
    text = f"Stable's {metric.name} is {figures[0]}, far from the policy's baseline of {figures[1]}"
    return f"{text}{advice}." if far else None


def _floor(finding: MetricResult) -> str | None:
    metric, limit = finding.metric, finding.limit
    if not (metric.latency and limit) or limit.amount > LEAST_SLOW_SHARE * tail_of(metric):
        return None
    return (
        f"Stable's {metric.name} has so long a tail that {metric.amount} covers almost no request, "
        f"so it is tested at {numbers.size(metric, limit.amount)} of requests and will be slow to "
        "settle; a wider amount or a lower percentile would be faster."
    )
