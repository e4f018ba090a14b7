"""A log's columns, as the values and the limits that a live run would have had.

All that `analyze` knows of a particular kind of metric is here, in the classes of `MetricColumn`.
Any other kind's column is read as it stands: a rate or a number for each row.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rampgate.analyze.experiment_log import ExperimentLog, Places
from rampgate.errors import UserError
from rampgate.evidence.batch import bin_of
from rampgate.evidence.cohort_sums import AGES, MetricSums
from rampgate.metrics.base import UNREAD_TOLERANCE
from rampgate.metrics.kinds import kind_of
from rampgate.metrics.latency import LatencyMetric
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CONTROL, Limit
from rampgate.stats.accumulate import Floats, Ints, sums_of
from rampgate.stats.estimate import compare
from rampgate.stats.sums import Sums

Flags = NDArray[np.bool_]
_BEYOND_CHANCE = 3
"""In standard errors."""


def read_columns(plan: PolicySpec, log: ExperimentLog) -> list["MetricColumn"]:
    columns = [_COLUMNS.get(metric.kind, MetricColumn)(metric, log) for metric in plan.metrics]
    failures = (column.values > 0.5 for column in columns if column.metric.errors)
    failed = next(failures, np.zeros(len(log.unit), bool))
    for column in columns:
        column.prepare(failed)
    if plan.primary and plan.primary.covariate:
        columns[0].covariate = _covariate(plan.primary.covariate, log)
    return columns


def totals_by(places: ArrayLike, values: ArrayLike, size: int = 0) -> Floats:
    return np.asarray(np.bincount(np.asarray(places), np.asarray(values), size), dtype=float)


def unit_totals(units: ArrayLike, values: Floats, size: int = 0) -> tuple[Floats, Floats]:
    """Each unit's count and total. `units` has the number of each value's unit."""
    present = ~np.isnan(values)
    return totals_by(units, present, size), totals_by(units, np.where(present, values, 0), size)


def _covariate(name: str, log: ExperimentLog) -> Floats:
    """Each unit's mean. One with no value gets the mean of the rest, which adjusts nothing."""
    counts, totals = unit_totals(log.unit, log.values[name], log.units)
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
    unreadable: Flags | None = None
    """By row: a request that did not fail, and lacks its value."""
    client_errors: Flags | None = None
    """By row: a failure with a 4xx status."""

    def __init__(self, metric: Metric, log: ExperimentLog) -> None:
        self.metric = metric
        """As it is tested, which the data may settle."""
        self.log = log
        self.values = log.values[metric.name]
        self.notes: list[str] = []
        self._interpret()

    def _interpret(self) -> None:
        """Turn the cells into the metric's values, and refuse what can be none."""
        if self.metric.is_rate:
            outside = (self.values < 0) | (self.values > 1)
            self._refuse_any(outside, "is no rate; write true or false, 1 or 0")

    def prepare(self, failed: Flags) -> None:
        """Say what the empty cells mean, given the rows whose requests failed."""
        if self._is_empty_unless_faulty():
            self._read_empty_as_no(np.isnan(self.values) & ~failed)
        if absent := np.isnan(self.values).sum():
            self._note(f"left out {absent:,} of {len(self.values):,} rows, which have no value")
            self.unreadable = self._unreadable(np.isnan(self.values) & ~failed)

    def _is_empty_unless_faulty(self) -> bool:
        metric = self.metric
        is_fault = (metric.check or metric.response) and not metric.higher_is_better
        return bool(is_fault and metric.is_rate and np.nansum(self.values) and self.values.all())

    def _read_empty_as_no(self, empty: Flags) -> None:
        if empty.any():
            self.values = np.where(empty, 0.0, self.values)
            self._note(f"no row says 0 or no, so {empty.sum():,} empty cells count as that")

    def _unreadable(self, empty: Flags) -> Flags | None:
        """Those of the empty cells that should have had a value."""
        return empty

    def totals(self) -> tuple[Floats, Floats]:
        """Each unit's count and total."""
        return unit_totals(self.log.unit, self.values, self.log.units)

    def histogram(self, rows: Places) -> dict[int | str, int]:
        return {}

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

    def _refuse_any(self, wrong: Flags, problem: str) -> None:
        if wrong.any():
            row = wrong.argmax()
            cell = f"{self.values[row]:g} in column {self.metric.name!r}"
            raise UserError(f"line {self.log.line[row]}: {cell} {problem}")


class _SparseColumn(MetricColumn):
    """An empty cell is a row to which the metric does not apply, unless the candidate has more of
    them than chance explains."""

    def _unreadable(self, empty: Flags) -> Flags | None:
        if self.metric.label and self.metric.label.measure == "precision":
            return None  # It applies to what each model flags.
        n, y = unit_totals(self.log.unit, empty.astype(float), self.log.units)
        if self.per_unit:
            n, y = np.ones_like(n), (y == n).astype(float)
            empty = np.zeros_like(empty)
            empty[np.unique(self.log.unit, return_index=True)[1]] = y
        control, candidate = (sums_of(n[units], y[units]) for units in self.log.units_of)
        if (estimate := compare(control, candidate)) is None:
            return None
        tolerated = max(UNREAD_TOLERANCE, _BEYOND_CHANCE * math.sqrt(estimate.variance))
        return empty if estimate.difference > tolerated else None


class _ErrorsColumn(MetricColumn):
    """Yes or no, or HTTP statuses. Where no cell tells of a success, the empty ones do."""

    def _interpret(self) -> None:
        assert self.metric.errors
        cells = self.values
        empty = np.isnan(cells)
        statuses = (cells >= 100) & (cells < 600) & (cells == np.floor(cells))
        problem = "is no HTTP status and no yes or no; write one like 503, true or false"
        self._refuse_any(~(empty | statuses | (cells == 0) | (cells == 1)), problem)
        says_ok = statuses & (cells < 400)
        if says_ok.any():
            problem = "could be no error or no answer; write 200 for one and 504 for the other"
            self._refuse_any(cells == 0, problem)
        if statuses.any():
            failed = np.isin(cells, list(self.metric.errors.codes))
            self.values = np.where(statuses, failed, cells)
            self.client_errors = failed & (cells >= 400) & (cells < 500)
            self._note("read as HTTP statuses")
        if empty.any() and not (empty.all() or says_ok.any() or (cells == 0).any()):
            self.values = np.nan_to_num(self.values)
            self._note(f"no row tells of a success, so {empty.sum():,} empty cells count as one")


class _OutcomeColumn(_SparseColumn):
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
        if self.per_unit and not absent.all() and self.values.all():
            self._read_empty_as_no(absent)
        super()._interpret()

    def _unreadable(self, empty: Flags) -> Flags | None:
        """A mean is of the units that have the event, however many those are."""
        return super()._unreadable(empty) if self.per_unit else None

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

    def prepare(self, failed: Flags) -> None:
        """A failed request never counts as fast."""
        super().prepare(failed)
        name, times = self.metric.name, self.values
        succeeded = ~(np.isnan(times) | failed)
        self._bins = np.where(succeeded, _bins_of(np.nan_to_num(times)), -1)
        control = self.log.rows_of[CONTROL]
        stable = times[control[succeeded[control]]]
        if not len(stable):
            raise UserError(f"column {name!r} has no successful request in the control arm")
        kind = LatencyMetric(self.metric)
        limit = kind.freeze(MetricSums(histograms={CONTROL: self.histogram(control)}))
        if not isinstance(limit, Limit):
            baseline = float(np.percentile(stable, kind.source.percentile))
            limit = kind.limit(baseline, float((stable > kind.threshold(baseline)).mean()))
        if not limit.threshold or limit.threshold < 0 or stable.max() <= 1:
            raise UserError(f"column {name!r} is too near 0 to test; it must hold milliseconds")
        self._limit = limit
        slow = times > limit.threshold
        self.values = np.where(succeeded | slow, slow, np.nan)

    def histogram(self, rows: Places) -> dict[int | str, int]:
        bins = self._bins[rows]
        counts = np.bincount(bins[bins >= 0])
        found = np.flatnonzero(counts)
        return dict(zip(found.tolist(), counts[found].tolist(), strict=True))

    def limit(self, sums: MetricSums) -> Limit:
        return self._limit


def _bins_of(values: Floats) -> NDArray[np.int16]:
    # Rounded to a twentieth of a bin, few values differ, and each is binned once.
    rounded = np.clip(np.abs(values), 0, 1e30).astype(np.float32).view(np.uint32) >> 12
    distinct = np.flatnonzero(np.bincount(rounded))
    bins = np.zeros(distinct[-1] + 1, np.int16)
    bins[distinct] = list(map(bin_of, (distinct << 12).astype("u4").view(np.float32).tolist()))
    return np.asarray(bins[rounded])


_COLUMNS = {
    "errors": _ErrorsColumn,
    "outcome": _OutcomeColumn,
    "latency": _LatencyColumn,
    "check": _SparseColumn,
    "judge": _SparseColumn,
    "label": _SparseColumn,
}
