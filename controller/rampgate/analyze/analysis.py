"""`rampgate analyze`: the decision on a logged experiment, whole and as its rows came in."""

from collections.abc import Iterator
from copy import copy
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rampgate.analyze.experiment_log import ExperimentLog, LogLayout, read_log
from rampgate.analyze.metric_columns import MeasuredLog, MetricColumn, measure, totals_by
from rampgate.decision.conclude import Conclusion, conclude
from rampgate.decision.evaluate import classic_test
from rampgate.decision.gates import MOST_LOST, sample_ratio_alarms
from rampgate.errors import UserError
from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.messages.explain import explain_conclusion
from rampgate.metrics.comparable import ARMS, comparable, has_bad_event
from rampgate.spec.base import Model
from rampgate.spec.policy import PolicySpec, Unit
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.spec.status import MetricStatus
from rampgate.stats.accumulate import Floats, add_units, remove_units
from rampgate.stats.fixed import FixedTest, sample_ratio_p
from rampgate.stats.sequential import sample_ratio_alarm
from rampgate.stats.sums import Sums

LOOKS = 200
Places = NDArray[np.int32]
Increments = Iterator[tuple[Places, Floats, Floats]]
"""For each look: the units that have news, each once, and the count and total that they add."""


class TestedMetric(MetricStatus):
    """With the classic two-sided test, which decides only under `method: fixed`."""

    stderr: float | None = None
    z: float | None = None
    p: float | None = None


class SampleRatio(Model):
    p: float
    control: int
    candidate: int
    planned: float
    """The candidate's share of the two arms."""
    alarm: bool


class LeftOut(Model):
    other_arms: dict[str, int]
    rows_without_unit: int
    units_in_both_arms: int


class BacktestLook(Model):
    time: str | float
    """In ISO 8601, unless the column's values are no dates."""
    units: int
    """In both arms."""
    share: float
    """Of all the file's units."""


class Backtest(Model):
    """What a live run would have concluded, and when, had it watched the rows come in."""

    looks: int
    verdict: str
    """The first decision that ends a run, or else hold."""
    reason: str
    message: str
    at: BacktestLook
    sample_ratio_alarm: BacktestLook | None = None


class Analysis(Model):
    verdict: str
    reason: str
    message: str
    method: str
    rows: int
    metrics: tuple[TestedMetric, ...]
    sample_ratio: SampleRatio
    left_out: LeftOut
    warnings: tuple[str, ...]
    replay: Backtest | None = None


def analyze(policy: PolicySpec, data: Path, layout: LogLayout, split: float) -> Analysis:
    """`split` is the candidate's planned share of the two arms."""
    plan, left_out = comparable(policy)
    if layout.unit or any(metric.source.once_per_unit for metric in plan.metrics):
        plan = plan.replace(unit=Unit(header="unit"))  # Sentences then count users, not requests.
    columns = [metric.name for metric in plan.metrics]
    if plan.primary and plan.primary.covariate:
        columns.append(plan.primary.covariate)
    log = read_log(data, layout, columns)
    try:
        measured = measure(plan, log, split)
    except UserError as error:
        raise UserError(f"{data}: {error}") from None

    whole = conclude(measured.plan, measured.limits, measured.sums, split)
    explained = explain_conclusion(whole)
    kind, reason, message = whole.decision.kind, whole.decision.reason, explained.message
    # Leaving out many units that met both versions may itself have made the result.
    mixed = log.in_both_arms / (log.in_both_arms + log.units)
    if kind in ("promote", "stop") and mixed > MOST_LOST:
        kind, reason = "hold", Reason.UNITS_IN_BOTH_ARMS
        message = f"Holding: {mixed:.1%} of the units are in both arms, so the arms are not random."
    over_time = None
    if layout.time:
        over_time, first = _backtest(measured, log, split)
        # A live run that was rolled back on the way would never have seen the whole file.
        if first.decision.kind == "rollback" and kind != "rollback":
            kind, reason = "rollback", first.decision.reason
            message = explain_conclusion(first, f"at {over_time.at.time}").message

    notes = [*log.notes, *(note for column in measured.columns for note in column.notes)]
    notes += [f"{m.name}: left out, as a {m.kind} metric compares no two arms." for m in left_out]
    if not (layout.unit or policy.unit.request):
        notes.append("Each row counts as a unit. If a unit can have several, give --unit.")
    if layout.time and not log.dated:
        notes.append(f"Column {layout.time!r} holds no dates, so it only orders the rows.")
    return Analysis(
        verdict=kind,
        reason=reason,
        message=message,
        method=plan.method,
        rows=len(log.unit),
        metrics=tuple(map(_tested, explained.metrics, map(classic_test, whole.results))),
        sample_ratio=_sample_ratio(measured, split),
        left_out=LeftOut(
            other_arms=log.other_arms,
            rows_without_unit=log.without_unit,
            units_in_both_arms=log.in_both_arms,
        ),
        warnings=(*notes, *explained.warnings),
        replay=over_time,
    )


def _sample_ratio(measured: MeasuredLog, split: float) -> SampleRatio:
    control, candidate = measured.sums.enrolled[CONTROL], measured.sums.enrolled[CANDIDATE]
    p_value = sample_ratio_p(control, candidate, split)
    alarm = bool(sample_ratio_alarms(measured.sums, split, measured.plan.method == "fixed"))
    return SampleRatio(p=p_value, control=control, candidate=candidate, planned=split, alarm=alarm)


def _tested(status: MetricStatus, test: FixedTest | None) -> TestedMetric:
    return TestedMetric(**dict(status) | (asdict(test) if test else {}))


def _backtest(
    measured: MeasuredLog, log: ExperimentLog, split: float
) -> tuple[Backtest, Conclusion]:
    """The looks are evenly spread over the rows, and closer at first, where an outage shows."""
    assert log.time is not None
    shares = np.append(np.geomspace(1e-4, 0.1, LOOKS // 4), np.linspace(0.1, 1, LOOKS * 3 // 4))
    sample = log.time[:: max(len(log.time) // 100_000, 1)]
    times = np.unique(np.append(np.quantile(sample, shares, method="higher"), log.time.max()))
    looks = list(zip(times.tolist(), _cohort_sums(measured, log, times, split), strict=True))
    for time, sums in looks:
        conclusion = conclude(measured.plan, measured.limits, sums, split, final=time == times[-1])
        if conclusion.decision.kind != "hold":
            break
    alarms = (
        _describe_look(log, when, then)
        for when, then in looks
        if sample_ratio_alarm(then.enrolled[CONTROL], then.enrolled[CANDIDATE], split)
    )
    result = Backtest(
        looks=len(looks),
        verdict=conclusion.decision.kind,
        reason=conclusion.decision.reason,
        message=explain_conclusion(conclusion).message,
        at=_describe_look(log, time, sums),
        sample_ratio_alarm=next(alarms, None),
    )
    return result, conclusion


def _describe_look(log: ExperimentLog, time: float, sums: CohortSums) -> BacktestLook:
    units = sum(sums.enrolled.values())
    when = f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}" if log.dated else time
    return BacktestLook(time=when, units=units, share=units / log.units)


def _cohort_sums(
    measured: MeasuredLog, log: ExperimentLog, looks: Floats, split: float
) -> Iterator[CohortSums]:
    assert log.time is not None and log.first_seen is not None
    rows = _by_look(log.time, looks)
    metrics = []
    for column in measured.columns:
        increments = _closed_units(column, looks) if column.per_unit else _new_rows(column, rows)
        metrics.append(list(_metric_sums(column, increments, split)))
    arrived = [np.sort(log.first_seen[log.unit_arm == arm]) for arm in ARMS]
    enrolled = [np.searchsorted(times, looks, side="right").tolist() for times in arrived]
    for control, candidate, *metric_sums in zip(*enrolled, *metrics, strict=True):
        sums = CohortSums.empty(measured.plan)
        sums.enrolled = {CONTROL: control, CANDIDATE: candidate}
        sums.metrics = metric_sums
        yield sums


def _by_look(times: Floats, looks: Floats) -> list[Places]:
    """The places of the times that each look is the first to see. The last sees all the rest."""
    look = np.searchsorted(looks[:-1], times).astype(np.int16)
    ends = np.cumsum(np.bincount(look, minlength=len(looks)))
    return np.split(np.argsort(look, kind="stable").astype(np.int32), ends[:-1])


def _new_rows(column: MetricColumn, rows_by_look: list[Places]) -> Increments:
    for rows in rows_by_look:
        present = rows[~np.isnan(column.values[rows])]
        units, place, counts = np.unique(
            column.log.unit[present], return_inverse=True, return_counts=True
        )
        yield units, counts.astype(float), totals_by(place, column.values[present])


def _closed_units(column: MetricColumn, looks: Floats) -> Increments:
    """A unit counts once its window has closed, so outcomes gain nothing by coming sooner."""
    assert column.log.first_seen is not None
    n, y = column.totals()
    window = 0 if column.log.age is None else column.metric.source.delay
    for units in _by_look(column.log.first_seen + window, looks):
        yield units, n[units], y[units]


def _metric_sums(column: MetricColumn, by_look: Increments, split: float) -> Iterator[MetricSums]:
    totals = np.zeros((column.log.units, 2))
    sums = {arm: Sums() for arm in ARMS}
    bad = dict.fromkeys(ARMS, 0)
    for units, n, y in by_look:
        before = totals[units]
        totals[units] = after = before + np.column_stack([n, y])
        for arm in ARMS:
            own = np.flatnonzero(column.log.unit_arm[units] == arm)
            x = None if column.covariate is None else column.covariate[units[own]]
            for values, change, sign in ((before, remove_units, -1), (after, add_units, 1)):
                change(sums[arm], values[own, 0], values[own, 1], x)
                bad[arm] += sign * int(has_bad_event(column.metric, *values[own].T).sum())
        yield MetricSums({arm: copy(sums[arm]) for arm in ARMS}, bad_events={split: dict(bad)})
