"""What a live run would have concluded, and when, had it watched a log's rows come in."""

from collections.abc import Iterator
from copy import copy
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from rampgate.analyze.experiment_log import ExperimentLog
from rampgate.analyze.metric_columns import ARMS, MeasuredLog, MetricColumn, totals_by
from rampgate.decision.conclude import conclude
from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.messages.explain import explain_conclusion
from rampgate.metrics.comparable import has_bad_event
from rampgate.spec.base import Model
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.accumulate import Floats, add_units, remove_units
from rampgate.stats.sequential import sample_ratio_alarm
from rampgate.stats.sums import Sums

LOOKS = 200
Places = NDArray[np.int32]


class BacktestLook(Model):
    time: str | float
    """In ISO 8601, unless the column's values are no dates."""
    units: int
    """In both arms."""
    share: float
    """Of all the file's units."""


class Backtest(Model):
    looks: int
    verdict: str
    """The first that ends a run, or else hold."""
    reason: str
    message: str
    at: BacktestLook
    sample_ratio_alarm: BacktestLook | None = None


def backtest(measured: MeasuredLog, log: ExperimentLog, split: float) -> Backtest:
    """The looks are evenly spread over the rows, and closer at first, where an outage shows."""
    assert log.time is not None and log.first_seen is not None
    shares = np.append(np.geomspace(1e-4, 0.1, LOOKS // 4), np.linspace(0.1, 1, LOOKS * 3 // 4))
    sample = log.time[:: max(len(log.time) // 100_000, 1)]
    looks = np.unique(np.append(np.quantile(sample, shares, method="higher"), log.time.max()))
    moments = [
        (_moment(log, time, ledger), ledger)
        for time, ledger in zip(looks.tolist(), _ledgers(measured, log, looks, split), strict=True)
    ]
    plan, limits = measured.plan, measured.limits
    ended = (
        (moment, ledger)
        for moment, ledger in moments[:-1]
        if conclude(plan, limits, ledger, split, final=False).decision.kind != "hold"
    )
    moment, ledger = next(ended, moments[-1])
    conclusion = conclude(plan, limits, ledger, split, final=ledger is moments[-1][1])
    alarms = (
        m
        for m, at in moments
        if sample_ratio_alarm(at.enrolled[CONTROL], at.enrolled[CANDIDATE], split)
    )
    return Backtest(
        looks=len(looks),
        verdict=conclusion.decision.kind,
        reason=conclusion.decision.reason,
        message=explain_conclusion(conclusion).message,
        at=moment,
        sample_ratio_alarm=next(alarms, None),
    )


def _moment(log: ExperimentLog, time: float, ledger: CohortSums) -> BacktestLook:
    units = sum(ledger.enrolled.values())
    when = f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}" if log.dated else time
    return BacktestLook(time=when, units=units, share=units / log.units)


def _ledgers(
    measured: MeasuredLog, log: ExperimentLog, looks: Floats, split: float
) -> Iterator[CohortSums]:
    assert log.time is not None and log.first_seen is not None
    by_look, series = _by_look(log.time, looks), []
    for index, column in enumerate(measured.columns):
        entries = _settled(column, log, looks) if column.per_unit else _rows(column, log, by_look)
        covariate = measured.covariate if index == 0 else None
        series.append(list(_tracks(column, log, entries, covariate, split)))
    arrived = [np.sort(log.first_seen[log.unit_arm == arm]) for arm in ARMS]
    enrolled = [np.searchsorted(times, looks, side="right").tolist() for times in arrived]
    for control, candidate, *tracks in zip(*enrolled, *series, strict=True):
        ledger = CohortSums.empty(measured.plan)
        ledger.metrics, ledger.enrolled = tracks, {CONTROL: control, CANDIDATE: candidate}
        yield ledger


def _by_look(times: Floats, looks: Floats) -> list[Places]:
    """The places of the times that each look is the first to see. The last sees all the rest."""
    look = np.searchsorted(looks[:-1], times).astype(np.int16)
    ends = np.cumsum(np.bincount(look, minlength=len(looks)))
    return np.split(np.argsort(look, kind="stable").astype(np.int32), ends[:-1])


Entries = Iterator[tuple[Places, Floats, Floats]]
"""For each look: the units that have news, each once, and the count and total that they add."""


def _rows(column: MetricColumn, log: ExperimentLog, by_look: list[Places]) -> Entries:
    for rows in by_look:
        values = column.values[rows]
        present = ~np.isnan(values)
        units, place = np.unique(log.unit[rows[present]], return_inverse=True)
        yield units, totals_by(place, present[present]), totals_by(place, values[present])


def _settled(column: MetricColumn, log: ExperimentLog, looks: Floats) -> Entries:
    """A unit counts once its window has closed, so outcomes gain nothing by coming sooner."""
    assert column.metric.outcome and log.first_seen is not None
    n, y = column.totals(log)
    window = column.metric.outcome.window if log.age is not None else 0
    for units in _by_look(log.first_seen + window, looks):
        yield units, n[units], y[units]


def _tracks(
    column: MetricColumn,
    log: ExperimentLog,
    entries: Entries,
    covariate: Floats | None,
    split: float,
) -> Iterator[MetricSums]:
    totals = np.zeros((log.units, 2))
    sums, struck = {arm: Sums() for arm in ARMS}, dict.fromkeys(ARMS, 0)
    for units, n, y in entries:
        before, arms = totals[units], log.unit_arm[units]
        totals[units] = after = before + np.column_stack([n, y])
        for arm in ARMS:
            own = np.flatnonzero(arms == arm)
            x = None if covariate is None else covariate[units[own]]
            for values, change, sign in ((before, remove_units, -1), (after, add_units, 1)):
                change(sums[arm], values[own, 0], values[own, 1], x)
                struck[arm] += sign * int(has_bad_event(column.metric, *values[own].T).sum())
        yield MetricSums({arm: copy(sums[arm]) for arm in ARMS}, bad_events={split: dict(struck)})
