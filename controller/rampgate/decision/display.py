"""Findings as status shows them."""

import math

from rampgate.decision import fixed_horizon, gates
from rampgate.decision.context import LookContext, MetricResult
from rampgate.decision.exposure import effect_by_age
from rampgate.decision.limits import bins_of
from rampgate.evidence.fold import CohortSums
from rampgate.evidence.look_context import JudgeState
from rampgate.messages import numbers
from rampgate.messages.numbers import number
from rampgate.spec.metrics import Primary
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.spec.status import ArmStatus, MetricStatus
from rampgate.stats.distributions import percentile


def status_of(scene: LookContext, finding: MetricResult) -> MetricStatus:
    metric, estimate = finding.metric, finding.estimate
    amount = finding.limit.amount if finding.limit else None
    control, candidate = _arms(scene, finding)
    judging = scene.evidence.judges.get(metric.name) or JudgeState()
    return MetricStatus(
        name=metric.name,
        role="primary" if isinstance(metric, Primary) else "guardrail",
        verdict=finding.verdict,
        control=control,
        candidate=candidate,
        difference=_finite(estimate.difference) if estimate else None,
        relative=_finite(estimate.relative) if estimate else None,
        interval=_interval(scene, finding),
        margin=amount if metric.margin else None,
        effect=None if metric.margin else amount,
        better=None if metric.is_threshold else "higher" if metric.higher_is_better else "lower",
        unit="rate" if metric.is_rate else "number",
        note="; ".join(filter(None, _notes(scene, finding))) or None,
        judge=judging.agreement if metric.judge else None,
    )


def _finite(value: float | None) -> float | None:
    # Adding 0.0 turns -0.0 into 0.0.
    return value + 0.0 if value is not None and math.isfinite(value) else None


def _arms(scene: LookContext, finding: MetricResult) -> tuple[ArmStatus, ArmStatus]:
    metric, estimate, track = finding.metric, finding.estimate, finding.track
    if metric.is_threshold:
        reading = scene.evidence.query_results.get(metric.name)
        return ArmStatus(), ArmStatus(value=_finite(reading.value) if reading else None)
    sums = [track.arm(arm) if track else None for arm in (CONTROL, finding.arm)]
    values: list[float | None]
    if estimate:
        units = [estimate.control_units, estimate.candidate_units]
        values = [None, None] if metric.drift else [estimate.control, estimate.candidate]
    else:
        units, values = [s.units if s else 0 for s in sums], [s.mean if s else None for s in sums]
    counts = [round(s.n) if s and s.n and not metric.outcome else None for s in sums]
    control, candidate = (
        ArmStatus(units=round(units[i]), requests=counts[i], value=_finite(values[i]))
        for i in (0, 1)
    )
    return control, candidate


def _interval(scene: LookContext, finding: MetricResult) -> tuple[float, float] | None:
    metric, estimate = finding.metric, finding.estimate
    if not (estimate and finding.limit) or (reach := _reach(scene, finding)) is None:
        return None
    low, high = estimate.difference - reach, estimate.difference + reach
    if finding.verdict == "won" and finding.at_verdict:
        # The win has ruled out that the candidate is no better.
        low, high = (max(low, 0.0), high) if metric.higher_is_better else (low, min(high, 0.0))
    if metric.is_rate and estimate.spread <= 1:
        low, high = max(low, 0.0 if metric.drift else -1.0), min(high, 1.0)
    return (low, high) if math.isfinite(reach) and low <= high else None


def _reach(scene: LookContext, finding: MetricResult) -> float | None:
    if scene.plan.method == "fixed" and finding.at_verdict:
        return fixed_horizon.reach_of(scene, finding)
    if not finding.must_win:
        return finding.upper - finding.harm
    return None if finding.verdict == "waiting" else gates.primary_reach(scene, finding)


def _notes(scene: LookContext, finding: MetricResult) -> list[str | None]:
    metric, track = finding.metric, finding.track
    notes = [finding.note, finding.problem.say() if finding.problem else None]
    if metric.amount and not finding.limit:
        notes.append("stable is being measured")
    if metric.latency and track:
        notes.append(_percentiles(finding))
    if isinstance(metric, Primary) and track:
        ledgers = scene.evidence.cohorts.values()
        notes += [_by_age(finding, ledger) for ledger in ledgers if ledger.metrics[0] is track]
        if track.arm(CONTROL).xx or track.arm(CANDIDATE).xx:
            notes.append(f"adjusted for {metric.covariate}")
    if metric.judge and (judging := scene.evidence.judges.get(metric.name)) and judging.unsure:
        notes.append(f"{numbers.counted(judging.unsure, 'verdict')} to review")
    return notes


def _percentiles(finding: MetricResult) -> str | None:
    source, track, limit = finding.metric.latency, finding.track, finding.limit
    assert source and track
    parts = []
    if all(arms := [bins_of(track, [arm]) for arm in (CONTROL, finding.arm)]):
        before, after = (number(percentile(bins, source.percentile)) for bins in arms)
        parts.append(f"p{source.percentile:g} {before} ms on stable, {after} ms on the candidate")
    if limit and limit.threshold:
        parts.append(f"slow is over {number(limit.threshold)} ms")
    return "; ".join(parts)


def _by_age(finding: MetricResult, ledger: CohortSums) -> str | None:
    spans = effect_by_age(ledger)
    if len(spans) < 2:
        return None
    effects = (f"{numbers.change(finding.metric, s.estimate.difference)} {s}" for s in spans)
    return f"since first exposure: {', '.join(effects)}"
