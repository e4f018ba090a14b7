"""What a metric's column means: its cells, as the counts and totals that a live run would keep."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rampgate.analyze.experiment_log import ExperimentLog
from rampgate.errors import UserError
from rampgate.evidence.batch import bin_of
from rampgate.evidence.cohort_sums import AGES, CohortSums, MetricSums
from rampgate.facts.blockers import PendingLimit
from rampgate.metrics.comparable import has_bad_event, with_metrics
from rampgate.metrics.kinds import kind_of
from rampgate.metrics.latency import LatencyMetric
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CANDIDATE, CONTROL, Limit
from rampgate.stats.accumulate import Floats, Ints, sums_of
from rampgate.stats.sums import Sums


@dataclass(frozen=True, slots=True)
class MetricColumn:
    """A metric's values, one for each row of the log. NaN is none."""

    metric: Metric
    """As it is tested, which the data may have settled."""
    values: Floats
    notes: tuple[str, ...] = ()

    @property
    def per_unit(self) -> bool:
        return self.metric.outcome is not None and self.metric.outcome.aggregate != "mean"

    def totals(self, log: ExperimentLog) -> tuple[Floats, Floats]:
        """Each unit's count and total."""
        present = ~np.isnan(self.values)
        n = totals_by(log.unit, present, log.units)
        y = totals_by(log.unit, np.where(present, self.values, 0), log.units)
        if self.metric.outcome and self.metric.outcome.aggregate == "any":
            np.minimum(y, 1, out=y)
        return (np.minimum(n, 1) if self.per_unit else n), y

    def noted(self, note: str) -> "MetricColumn":
        return replace(self, notes=(*self.notes, note))


def totals_by(places: ArrayLike, values: ArrayLike, size: int = 0) -> Floats:
    return np.asarray(np.bincount(np.asarray(places), np.asarray(values), size), dtype=float)


def column_of(metric: Metric, log: ExperimentLog) -> MetricColumn:
    """Latency's values are still milliseconds."""
    column = MetricColumn(metric, log.values[metric.name])
    if metric.outcome:
        column = _outcome(column, log)
    elif metric.errors:
        column = _errors(column, metric.errors.codes)
    elif metric.latency:
        _refuse(column, log, column.values < 0, "is negative; give milliseconds")
    if column.metric.is_rate and not metric.latency:
        outside = (column.values < 0) | (column.values > 1)
        _refuse(column, log, outside, "is no rate; write true or false, 1 or 0")
    if absent := int(np.isnan(column.values).sum()):
        rows = f"{absent:,} of {len(column.values):,} rows"
        column = column.noted(f"{metric.name}: left out {rows}, which have no value.")
    return column


def covariate_of(name: str, log: ExperimentLog) -> Floats:
    """Each unit's mean. One with no value gets the mean of the rest, which adjusts nothing."""
    values = log.values[name]
    present = ~np.isnan(values)
    if not present.any():
        raise UserError(
            f"the covariate's column {name!r} has no values; fill it or remove covariate"
        )
    counts = np.bincount(log.unit, present, log.units)
    means = np.bincount(log.unit, np.where(present, values, 0), log.units) / np.maximum(counts, 1)
    return np.where(counts > 0, means, means[counts > 0].mean())


def _refuse(
    column: MetricColumn, log: ExperimentLog, wrong: NDArray[np.bool_], problem: str
) -> None:
    if wrong.any():
        row = wrong.argmax()
        value, name = column.values[row], column.metric.name
        raise UserError(f"line {log.line[row]}: {value:g} in column {name!r} {problem}")


def _errors(column: MetricColumn, failing: frozenset[int]) -> MetricColumn:
    present = ~np.isnan(values := column.values)
    if not (present.any() and np.isin(values[present], np.arange(100, 600)).all()):
        return column
    failed = np.where(present, np.isin(values, list(failing)), np.nan)
    return replace(column, values=failed).noted(f"{column.metric.name}: read as HTTP statuses.")


def _outcome(column: MetricColumn, log: ExperimentLog) -> MetricColumn:
    metric, values = column.metric, column.values
    assert metric.outcome and metric.amount
    if (
        metric.outcome.aggregate == "any"
        and ((values != 0) & (values != 1) & (values == values)).any()
    ):
        column = _not_yes_or_no(column)
    if not column.per_unit and log.units < len(log.unit):
        note = (
            "the mean is over rows. A live run weighs units equally, however many events they have"
        )
        column = column.noted(f"{metric.name}: {note}.")
    absent = np.isnan(column.values)
    if column.per_unit and absent.any() and not absent.all() and not (column.values == 0).any():
        note = f"{metric.name}: no row says 0 or no, so {absent.sum():,} empty cells count as that."
        column = replace(column, values=np.nan_to_num(column.values)).noted(note)
    return column


def _not_yes_or_no(column: MetricColumn) -> MetricColumn:
    """Scores read as `any` would all be yes. So `any` holds only if the policy shows that it means
    a rate: by saying so, or by an amount in points."""
    metric, values = column.metric, column.values
    assert metric.outcome and metric.amount
    if "aggregate" in metric.outcome.model_fields_set or metric.amount.unit == "pp":
        return replace(column, values=np.where(np.isnan(values), np.nan, values > 0)).noted(
            f"{metric.name}: holds numbers, and any above zero counts as yes. To compare the "
            "numbers, set outcome.aggregate to mean or sum."
        )
    averaged = metric.replace(outcome=metric.outcome.replace(aggregate="mean"))
    return replace(column, metric=averaged).noted(
        f"{metric.name}: holds numbers, so their mean is compared. A live run does that only with "
        "outcome.aggregate: mean."
    )


def burnt_in(column: MetricColumn, log: ExperimentLog, burn_in: float) -> MetricColumn:
    """An outcome keeps the units that never return, as zeros: who returns may depend on the arm."""
    if log.age is None:
        raise UserError(
            "burnIn needs several rows a unit, each with its date: give --unit and --time, or "
            "remove burnIn if the file already leaves each unit's first hours out"
        )
    early = log.age < burn_in
    values = np.where(early, 0.0 if column.per_unit else np.nan, column.values)
    note = f"{column.metric.name}: left out {early.sum():,} rows of the burn-in."
    return replace(column, values=values).noted(note)


# A log's columns, as the limits and the ledger that a live run would have had.

ARMS = (CONTROL, CANDIDATE)

Histograms = dict[int, dict[int | str, int]]


@dataclass(frozen=True, slots=True)
class MeasuredLog:
    plan: PolicySpec
    """With each metric as its column turned out to need."""
    columns: list[MetricColumn]
    covariate: Floats | None
    limits: dict[str, Limit]
    ledger: CohortSums


def measure(plan: PolicySpec, log: ExperimentLog, split: float) -> MeasuredLog:
    columns = [column_of(metric, log) for metric in plan.metrics]
    plan = with_metrics(plan, (column.metric for column in columns))
    primary, ledger, limits = plan.primary, CohortSums.empty(plan), {}
    covariate = covariate_of(primary.covariate, log) if primary and primary.covariate else None
    failed = next((column.values > 0.5 for column in columns if column.metric.errors), False)
    for index, column in enumerate(columns):
        metric, histograms = column.metric, Histograms()
        if metric.latency:
            column, limits[metric.name], histograms = _slow(column, log, np.asarray(failed))
        if metric is primary:
            ledger.ages = _by_age(column, log)
            column = burnt_in(column, log, ledger.burn_in) if ledger.burn_in else column
        track = _track(column, log, covariate if index == 0 else None, split)
        track.histograms, columns[index], ledger.metrics[index] = histograms, column, track
        if not metric.latency:
            limits[metric.name] = _limit(metric, track)
    ledger.enrolled = {arm: int((log.unit_arm == arm).sum()) for arm in ARMS}
    ledger.requests = {arm: int((log.arm == arm).sum()) for arm in ARMS}
    return MeasuredLog(plan, columns, covariate, limits, ledger)


def _track(
    column: MetricColumn, log: ExperimentLog, covariate: Floats | None, split: float
) -> MetricSums:
    n, y = column.totals(log)
    bad, track = has_bad_event(column.metric, n, y), MetricSums()
    for arm in ARMS:
        own = log.unit_arm == arm
        if not n[own].any():
            side = "control" if arm == CONTROL else "candidate"
            raise UserError(f"column {column.metric.name!r} has no value in the {side} arm")
        track.arms[arm] = sums_of(n[own], y[own], None if covariate is None else covariate[own])
        track.bad_events.setdefault(split, {})[arm] = int((bad & own).sum())
    return track


def _limit(metric: Metric, track: MetricSums) -> Limit:
    """A live run would wait for more of stable's values. A file has no more to give."""
    if not isinstance(limit := kind_of(metric).freeze(track), PendingLimit):
        return limit
    baseline = track.arm(CONTROL).mean
    if amount := metric.amount and metric.amount.absolute(baseline):
        return Limit(amount=amount, baseline=baseline)
    raise UserError(
        f"{metric.name} is 0 in the control arm, and {metric.amount} of 0 is 0; "
        "give it an absolute amount or a baseline"
    )


def _slow(
    column: MetricColumn, log: ExperimentLog, failed: Floats
) -> tuple[MetricColumn, Limit, Histograms]:
    """Latency is tested as the share of slow requests. A failed one never counts as fast."""
    metric, times = column.metric, column.values
    assert metric.latency
    came = ~(np.isnan(times) | failed)
    if not len(stable := times[came & (log.arm == CONTROL)]):
        raise UserError(f"column {metric.name!r} has no successful request in the control arm")
    histograms = {arm: _histogram(times[came & (log.arm == arm)]) for arm in ARMS}
    kind = LatencyMetric(metric)
    if isinstance(limit := kind.freeze(MetricSums(histograms=histograms)), PendingLimit):
        baseline = float(np.percentile(stable, metric.latency.percentile))
        beyond = float((stable > kind.threshold(baseline)).mean())
        limit = kind.limit(baseline, beyond)
    if not limit.threshold or limit.threshold < 0 or stable.max() <= 1:
        raise UserError(f"column {metric.name!r} is too near 0 to test; it must hold milliseconds")
    slow = times > limit.threshold
    return replace(column, values=np.where(came | slow, slow, np.nan)), limit, histograms


def _histogram(values: Floats) -> dict[int | str, int]:
    # Rounded to a twentieth of a bin, few values differ, and each is binned once.
    rounded = (np.minimum(values, 1e30).astype(np.float32).view(np.uint32) >> 12) << 12
    distinct, counts = np.unique(rounded, return_counts=True)
    bins: Counter[int | str] = Counter()
    for value, count in zip(distinct.view(np.float32).tolist(), counts.tolist(), strict=True):
        bins[bin_of(value)] += count
    return dict(bins)


def _by_age(column: MetricColumn, log: ExperimentLog) -> dict[int, list[Sums]]:
    """An outcome's events are divided by all units, and other values by their own count."""
    if log.age is None:
        return {}
    ages: dict[int, list[Sums]] = {}
    for arm in ARMS:
        rows = np.flatnonzero((log.arm == arm) & ~np.isnan(column.values))
        spans = np.searchsorted(AGES, log.age[rows], side="right") - 1
        enrolled = int((log.unit_arm == arm).sum())
        ages[arm] = [_span(column, log, rows[spans == span], enrolled) for span in range(len(AGES))]
    return ages


def _span(column: MetricColumn, log: ExperimentLog, rows: Ints, enrolled: int) -> Sums:
    _, place, counts = np.unique(log.unit[rows], return_inverse=True, return_counts=True)
    totals = totals_by(place, column.values[rows])
    if not column.per_unit:
        return sums_of(counts, totals)
    total = float(totals.sum())
    return Sums(enrolled, enrolled, total, enrolled, float(totals @ totals), total)
