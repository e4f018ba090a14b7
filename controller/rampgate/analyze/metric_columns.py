"""A log's columns, as the limits and the sums that a live run would have had.

All that `analyze` knows of a particular kind of metric is here, in the classes of `MetricColumn`.
Any other kind's column is read as it stands: a rate or a number for each row.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rampgate.analyze.experiment_log import ExperimentLog
from rampgate.errors import UserError
from rampgate.evidence.batch import bin_of
from rampgate.evidence.cohort_sums import AGES, CohortSums, MetricSums
from rampgate.metrics.comparable import ARMS, has_bad_event, with_metrics
from rampgate.metrics.kinds import kind_of
from rampgate.metrics.latency import LatencyMetric
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CONTROL, Limit
from rampgate.stats.accumulate import Floats, Ints, sums_of
from rampgate.stats.sums import Sums


@dataclass(frozen=True, slots=True)
class MeasuredLog:
    plan: PolicySpec
    """With each metric as its column turned out to need."""
    columns: list["MetricColumn"]
    limits: dict[str, Limit]
    sums: CohortSums


def measure(plan: PolicySpec, log: ExperimentLog, split: float) -> MeasuredLog:
    columns = [_COLUMNS.get(metric.kind, MetricColumn)(metric, log) for metric in plan.metrics]
    plan = with_metrics(plan, [column.metric for column in columns])
    if plan.primary and plan.primary.covariate:
        columns[0].covariate = _covariate(plan.primary.covariate, log)
    cohort = CohortSums.empty(plan)
    cohort.enrolled = {arm: int((log.unit_arm == arm).sum()) for arm in ARMS}
    cohort.requests = {arm: int((log.arm == arm).sum()) for arm in ARMS}
    limits = {}
    for index, column in enumerate(columns):
        column.prepare(columns)
        if column.metric is plan.primary:
            if log.age is not None:
                cohort.ages = {arm: column.sums_by_age(arm, log.age) for arm in ARMS}
            if cohort.burn_in:
                column.leave_out_burn_in(cohort.burn_in)
        cohort.metrics[index] = column.sums(split)
        limits[column.metric.name] = column.limit(cohort.metrics[index])
    return MeasuredLog(plan, columns, limits, cohort)


def totals_by(places: ArrayLike, values: ArrayLike, size: int = 0) -> Floats:
    return np.asarray(np.bincount(np.asarray(places), np.asarray(values), size), dtype=float)


def _unit_totals(values: Floats, log: ExperimentLog) -> tuple[Floats, Floats]:
    present = ~np.isnan(values)
    counts = totals_by(log.unit, present, log.units)
    return counts, totals_by(log.unit, np.where(present, values, 0), log.units)


def _covariate(name: str, log: ExperimentLog) -> Floats:
    """Each unit's mean. One with no value gets the mean of the rest, which adjusts nothing."""
    counts, totals = _unit_totals(log.values[name], log)
    if not counts.any():
        raise UserError(
            f"the covariate's column {name!r} has no values; fill it or remove covariate"
        )
    means = totals / np.maximum(counts, 1)
    return np.where(counts > 0, means, means[counts > 0].mean())


class MetricColumn:
    """A metric's values, one for each row of the log. NaN is none."""

    per_unit = False
    """Whether all of a unit's rows make one value."""
    covariate: Floats | None = None
    """By unit."""

    def __init__(self, metric: Metric, log: ExperimentLog) -> None:
        self.metric = metric
        """As it is tested, which the data may settle."""
        self.log = log
        self.values = log.values[metric.name]
        self.notes: list[str] = []
        self._interpret()
        if absent := np.isnan(self.values).sum():
            self._note(f"left out {absent:,} of {len(self.values):,} rows, which have no value")

    def _interpret(self) -> None:
        """Turn the cells into the metric's values, and refuse what can be none."""
        if self.metric.is_rate:
            outside = (self.values < 0) | (self.values > 1)
            self._refuse_any(outside, "is no rate; write true or false, 1 or 0")

    def prepare(self, columns: list["MetricColumn"]) -> None:
        """Called once all the columns are read, for values that depend on another's."""

    def totals(self) -> tuple[Floats, Floats]:
        """Each unit's count and total."""
        return _unit_totals(self.values, self.log)

    def sums(self, split: float) -> MetricSums:
        n, y = self.totals()
        bad = has_bad_event(self.metric, n, y)
        sums = MetricSums(bad_events={split: {}})
        for arm in ARMS:
            own = self.log.unit_arm == arm
            if not n[own].any():
                side = "control" if arm == CONTROL else "candidate"
                raise UserError(f"column {self.metric.name!r} has no value in the {side} arm")
            x = None if self.covariate is None else self.covariate[own]
            sums.arms[arm] = sums_of(n[own], y[own], x)
            sums.bad_events[split][arm] = int((bad & own).sum())
        return sums

    def limit(self, sums: MetricSums) -> Limit:
        """A live run would wait for more of stable's values. A file has no more to give."""
        metric = self.metric
        limit = kind_of(metric).freeze(sums)
        if isinstance(limit, Limit):
            return limit
        baseline = sums.arm(CONTROL).mean
        if metric.amount and (amount := metric.amount.absolute(baseline)):
            return Limit(amount=amount, baseline=baseline)
        raise UserError(
            f"{metric.name} is 0 in the control arm, and {metric.amount} of 0 is 0; "
            "give it an absolute amount or a baseline"
        )

    def sums_by_age(self, arm: int, age: NDArray[np.float32]) -> list[Sums]:
        rows = np.flatnonzero((self.log.arm == arm) & ~np.isnan(self.values))
        spans = np.searchsorted(AGES, age[rows], side="right") - 1
        enrolled = int((self.log.unit_arm == arm).sum())
        return [self._span_sums(rows[spans == span], enrolled) for span in range(len(AGES))]

    def _span_sums(self, rows: Ints, enrolled: int) -> Sums:
        """An outcome's events are divided by all units, and other values by their own count."""
        _, place, counts = np.unique(self.log.unit[rows], return_inverse=True, return_counts=True)
        totals = totals_by(place, self.values[rows])
        if not self.per_unit:
            return sums_of(counts, totals)
        total = float(totals.sum())
        return Sums(enrolled, enrolled, total, enrolled, float(totals @ totals), total)

    def leave_out_burn_in(self, burn_in: float) -> None:
        """An outcome keeps units that never return, as zeros: who returns may depend on the arm."""
        if self.log.age is None:
            raise UserError(
                "burnIn needs several rows a unit, each with its date: give --unit and --time, or "
                "remove burnIn if the file already leaves each unit's first hours out"
            )
        early = self.log.age < burn_in
        self.values = np.where(early, 0.0 if self.per_unit else np.nan, self.values)
        self._note(f"left out {early.sum():,} rows of the burn-in")

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.metric.name}: {text}.")

    def _refuse_any(self, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            row = wrong.argmax()
            cell = f"{self.values[row]:g} in column {self.metric.name!r}"
            raise UserError(f"line {self.log.line[row]}: {cell} {problem}")


class _ErrorsColumn(MetricColumn):
    def _interpret(self) -> None:
        assert self.metric.errors
        present = ~np.isnan(self.values)
        if present.any() and np.isin(self.values[present], np.arange(100, 600)).all():
            failed = np.isin(self.values, list(self.metric.errors.codes))
            self.values = np.where(present, failed, np.nan)
            self._note("read as HTTP statuses")
        super()._interpret()


class _OutcomeColumn(MetricColumn):
    def _interpret(self) -> None:
        source = self.metric.outcome
        assert source and self.metric.amount
        absent = np.isnan(self.values)
        if source.aggregate == "any" and not np.isin(self.values[~absent], (0, 1)).all():
            # Scores read as `any` would all be yes. So `any` holds only if the policy shows that
            # it means a rate: by saying so, or by an amount in points.
            if "aggregate" in source.model_fields_set or self.metric.amount.unit == "pp":
                self.values = np.where(absent, np.nan, self.values > 0)
                self._note(
                    "holds numbers, and any above zero counts as yes. To compare the numbers, "
                    "set outcome.aggregate to mean or sum"
                )
            else:
                source = source.replace(aggregate="mean")
                self.metric = self.metric.replace(outcome=source)
                self._note(
                    "holds numbers, so their mean is compared. A live run does that only with "
                    "outcome.aggregate: mean"
                )
        self.per_unit = source.aggregate != "mean"
        if not self.per_unit and self.log.units < len(self.values):
            self._note(
                "the mean is over rows. A live run weighs units equally, "
                "however many events they have"
            )
        if self.per_unit and absent.any() and not absent.all() and not (self.values == 0).any():
            self.values = np.nan_to_num(self.values)
            self._note(f"no row says 0 or no, so {absent.sum():,} empty cells count as that")
        super()._interpret()

    def totals(self) -> tuple[Floats, Floats]:
        n, y = super().totals()
        if self.per_unit:
            np.minimum(n, 1, out=n)
            if self.metric.is_rate:
                np.minimum(y, 1, out=y)
        return n, y


class _LatencyColumn(MetricColumn):
    """Its cells are milliseconds, and its values say whether a request was slow."""

    def _interpret(self) -> None:
        self._refuse_any(self.values < 0, "is negative; give milliseconds")

    def prepare(self, columns: list[MetricColumn]) -> None:
        """A failed request never counts as fast."""
        name, times = self.metric.name, self.values
        failed = next((each.values > 0.5 for each in columns if each.metric.errors), False)
        succeeded = ~(np.isnan(times) | failed)
        by_arm = {arm: times[succeeded & (self.log.arm == arm)] for arm in ARMS}
        stable = by_arm[CONTROL]
        if not len(stable):
            raise UserError(f"column {name!r} has no successful request in the control arm")
        self._histograms = {arm: _histogram(by_arm[arm]) for arm in ARMS}
        kind = LatencyMetric(self.metric)
        limit = kind.freeze(MetricSums(histograms=self._histograms))
        if not isinstance(limit, Limit):
            baseline = float(np.percentile(stable, kind.source.percentile))
            limit = kind.limit(baseline, float((stable > kind.threshold(baseline)).mean()))
        if not limit.threshold or limit.threshold < 0 or stable.max() <= 1:
            raise UserError(f"column {name!r} is too near 0 to test; it must hold milliseconds")
        self._limit = limit
        slow = times > limit.threshold
        self.values = np.where(succeeded | slow, slow, np.nan)

    def sums(self, split: float) -> MetricSums:
        sums = super().sums(split)
        sums.histograms = self._histograms
        return sums

    def limit(self, sums: MetricSums) -> Limit:
        return self._limit


def _histogram(values: Floats) -> dict[int | str, int]:
    # Rounded to a twentieth of a bin, few values differ, and each is binned once.
    rounded = (np.minimum(values, 1e30).astype(np.float32).view(np.uint32) >> 12) << 12
    distinct, counts = np.unique(rounded, return_counts=True)
    bins: Counter[int | str] = Counter()
    for value, count in zip(distinct.view(np.float32).tolist(), counts.tolist(), strict=True):
        bins[bin_of(value)] += count
    return dict(bins)


_COLUMNS = {"errors": _ErrorsColumn, "outcome": _OutcomeColumn, "latency": _LatencyColumn}
