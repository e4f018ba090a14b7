"""A log's sums, as `evidence.fold` keeps them for a live run, but from whole arrays."""

from collections import Counter
from copy import copy
from dataclasses import dataclass

import numpy as np

from rampgate.analyze.experiment_log import ExperimentLog, Places
from rampgate.analyze.metric_columns import MetricColumn, read_columns
from rampgate.errors import UserError
from rampgate.evidence.cohort_sums import CohortSums, HeavyUnit, MetricSums, UnitTotals
from rampgate.evidence.fold import HEAVIEST_KEPT, HEAVY
from rampgate.metrics.comparable import ARMS, has_bad_event, with_metrics
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CONTROL, Limit
from rampgate.stats.accumulate import Floats, add_units, remove_units
from rampgate.stats.sums import Sums


@dataclass(frozen=True, slots=True)
class MeasuredLog:
    plan: PolicySpec
    """With each metric as its column turned out to need."""
    columns: list[MetricColumn]
    limits: dict[str, Limit]
    sums: CohortSums


class RunningSums:
    """One arm's part of one metric. A unit's key is its number in the log."""

    def __init__(self, column: MetricColumn, arm: int) -> None:
        self._column = column
        self._arm = arm
        self._n, self._y, self._client_errors = np.zeros((3, column.log.units))
        self._sums = Sums()
        self._with_bad_event = 0
        self._unit_totals = UnitTotals()
        self._heaviest: Places = np.zeros(0, np.intp)
        self._unreadable = 0
        self._histogram: Counter[int | str] = Counter()

    def add_values(self, units: Places, n: Floats, y: Floats) -> None:
        """The arm's units that have news, each once, with the count and total that they add."""
        covariate = self._column.covariate
        x = None if covariate is None else covariate[units]
        if self._sums.units:
            had_n, had_y = self._n[units], self._y[units]
            remove_units(self._sums, had_n, had_y, x)
            self._count(had_n, had_y, -1)
            n, y = n + had_n, y + had_y
        add_units(self._sums, n, y, x)
        self._count(n, y, 1)
        self._n[units], self._y[units] = n, y
        largest = float(np.abs(y).max(initial=0))
        self._unit_totals.largest = max(self._unit_totals.largest, largest)
        if (heavy := units[n >= HEAVY]).size:
            heavy = np.union1d(heavy, self._heaviest)
            self._heaviest = heavy[np.argsort(-self._n[heavy], kind="stable")[:HEAVIEST_KEPT]]

    def _count(self, n: Floats, y: Floats, sign: int) -> None:
        bad = has_bad_event(self._column.metric, n, y)
        self._with_bad_event += sign * int(np.count_nonzero(bad))
        self._unit_totals.above_zero += sign * int(np.count_nonzero(y > 0))

    def add_rows(self, rows: Places) -> None:
        """What the arm's rows tell beside their values."""
        column = self._column
        if column.unreadable is not None:
            self._unreadable += int(np.count_nonzero(column.unreadable[rows]))
        if column.client_errors is not None:
            np.add.at(self._client_errors, column.log.unit[rows[column.client_errors[rows]]], 1.0)
        self._histogram.update(column.histogram(rows))

    def write(self, sums: MetricSums, split: float) -> None:
        arm = self._arm
        sums.arms[arm] = copy(self._sums)
        sums.bad_events.setdefault(split, {})[arm] = self._with_bad_event
        sums.unit_totals = (sums.unit_totals or {}) | {arm: copy(self._unit_totals)}
        sums.add_unreadable(arm, self._unreadable)
        if self._histogram:
            sums.histograms[arm] = dict(self._histogram)
        if self._heaviest.size:
            n, y, client_errors = self._n, self._y, self._client_errors
            sums.heaviest[arm] = [
                HeavyUnit(unit, n.item(unit), y.item(unit), client_errors.item(unit))
                for unit in self._heaviest.tolist()
            ]


def measure(plan: PolicySpec, log: ExperimentLog, split: float) -> MeasuredLog:
    columns = read_columns(plan, log)
    plan = with_metrics(plan, [column.metric for column in columns])
    cohort = CohortSums.empty(plan)
    cohort.enrolled = {arm: len(log.units_of[arm]) for arm in ARMS}
    cohort.requests = {arm: len(log.rows_of[arm]) for arm in ARMS}
    if plan.primary and log.age is not None:
        cohort.ages = {arm: columns[0].sums_by_age(arm, log.age) for arm in ARMS}
    if cohort.burn_in:
        columns[0].leave_out_burn_in(cohort.burn_in)
    cohort.metrics = [_whole_sums(column, split) for column in columns]
    measured = zip(columns, cohort.metrics, strict=True)
    limits = {column.metric.name: column.limit(sums) for column, sums in measured}
    return MeasuredLog(plan, columns, limits, cohort)


def _whole_sums(column: MetricColumn, split: float) -> MetricSums:
    n, y = column.totals()
    sums = MetricSums()
    for arm in ARMS:
        running = RunningSums(column, arm)
        units = column.log.units_of[arm]
        running.add_values(units, n[units], y[units])
        running.add_rows(column.log.rows_of[arm])
        running.write(sums, split)
        if not sums.arm(arm).n:
            side = "control" if arm == CONTROL else "candidate"
            raise UserError(f"column {column.metric.name!r} has no value in the {side} arm")
    return sums
