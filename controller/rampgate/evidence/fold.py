"""Adds batches and outcomes to a cohort's sums, in place.

A unit's own totals are needed only to revise the sums when it returns. `fold` and `settle` take the
stored records of the units that they touch, absent if new, and return the records to write back.
"""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rampgate.evidence.batch import ACTS, NAMES_STATE, BadEvent, CohortBatch, Endings, Increment
from rampgate.evidence.cohort_sums import (
    AGES,
    EVERY_SPAN,
    LATEST_SPAN,
    CohortSums,
    HeavyUnit,
    MetricSums,
    UnitTotals,
)
from rampgate.evidence.unit_records import Rows, UnitRecords
from rampgate.stats.accumulate import Floats, add_units, remove_units
from rampgate.stats.sums import Sums

LARGEST_VALUE = 1e30
"""A value beyond this is unreadable: one would swamp the sums for good."""
HEAVY = 50
"""A unit with fewer values is never taken to dominate."""
HEAVIEST_KEPT = 8
_SPAN_STARTS = np.array(AGES)


class UnitOutcome(Struct, gc=False):
    """A unit's value for an outcome metric, once its window has closed."""

    unit: int
    arm: int
    time: float
    """Of its first exposure."""
    n: float
    """1, or 0 for a unit that is left out of a mean."""
    y: float
    covariate: float = 0.0
    """For the primary: the total of its covariate's events before the first exposure."""
    events: Sequence[tuple[float, float]] = ()
    """For the primary: each event in the window, those of the burn-in too, as its seconds since
    the first exposure and its value."""


def fold(
    cohort: CohortSums,
    added: CohortBatch,
    units: Mapping[int, bytes],
    covariates: Mapping[int, float] | None = None,
) -> dict[int, bytes]:
    """Add one cohort's part of a batch. It touches the units of its increments and bad events.

    `covariates` is for a per-request primary, and is read only as a unit is enrolled.
    """
    events = chain(added.bad_events, added.abandoned)
    keys = chain((i.unit for i in added.increments), (event.unit for event in events))
    records = UnitRecords(cohort.layout, keys, units)
    if increments := [i for i in added.increments if i.arm >= 0]:
        _fold_increments(cohort, records, increments, covariates or {})
    _fold_bad_events(cohort, records, added.bad_events)
    _fold_endings(cohort, records, added)
    _fold_counts(cohort, added)
    return records.dump()


def settle(
    cohort: CohortSums, metric: int, values: Sequence[UnitOutcome], units: Mapping[int, bytes]
) -> dict[int, bytes]:
    """Set units' values for an outcome metric, in place of any that they had."""
    latest = {value.unit: value for value in values if value.arm >= 0}
    records = UnitRecords(cohort.layout, latest, units)
    for arm in {value.arm for value in latest.values()}:
        _settle_arm(cohort, records, metric, arm, [v for v in latest.values() if v.arm == arm])
    return records.dump()


def _fold_increments(
    cohort: CohortSums,
    records: UnitRecords,
    increments: list[Increment],
    covariates: Mapping[int, float],
) -> None:
    rows = records.rows(i.unit for i in increments)
    arms = np.array([i.arm for i in increments])
    times = _sane([i.time for i in increments])
    values = np.array([i.values for i in increments], dtype=float)
    values = values.reshape(len(increments), cohort.layout.metrics, 2)
    new = records.arms[rows, 0] == 0
    records.first[rows[new]] = np.inf
    np.minimum.at(records.first, rows[new], times[new])
    if records.covariate is not None and covariates:
        known = _sane([covariates.get(i.unit, 0.0) for i in increments])
        records.covariate[rows[new]] = known[new]
    client_errors = np.array([i.client_errors for i in increments], dtype=np.uint32)
    for arm in sorted(set(arms.tolist())):
        own = arms == arm
        if count := int(client_errors[own].sum()):
            cohort.client_errors[arm] = cohort.client_errors.get(arm, 0) + count
            sides = records.sides(rows[own], arm)
            np.add.at(records.client_errors, (rows[own], sides), client_errors[own])
        _fold_arm(cohort, records, arm, rows[own], times[own], values[own])


def _fold_arm(
    cohort: CohortSums, records: UnitRecords, arm: int, rows: Rows, times: Floats, values: Floats
) -> None:
    _drop_unreadable(cohort.metrics, arm, values)
    distinct, place = np.unique(rows, return_inverse=True)
    sides = _enrol(cohort, records, arm, distinct)
    ages = np.maximum(times - records.first[rows], 0)
    if cohort.layout.ages == LATEST_SPAN:
        _age_requests(cohort, records, arm, (distinct, sides), place, ages, values[:, 0])
    values[ages < cohort.burn_in, 0] = 0
    added = np.zeros((len(distinct), *values.shape[1:]))
    np.add.at(added, place, values)
    for metric, metric_sums in enumerate(cohort.metrics):
        if (had := added[:, metric, 0] > 0).any():
            metric_sums.advance(float(times[values[:, metric, 0] > 0].max()))
            at = (distinct[had], sides[had], metric)
            more = added[had, metric]
            _add_to_windows(metric_sums, arm, more[:, 0], more[:, 1], records.seen[at])
            totals = records.values[at] + more
            _keep_unit_totals(metric_sums, arm, totals[:, 1], more[:, 1])
            _keep_heaviest(metric_sums, records, arm, at[:2], totals)
            _revise(cohort, records, arm, at, totals)


def _keep_unit_totals(sums: MetricSums, arm: int, totals: Floats, added: Floats) -> None:
    if sums.unit_totals is None:
        return
    kept = sums.unit_totals.setdefault(arm, UnitTotals())
    if added.any():
        kept.above_zero += int(np.count_nonzero((totals > 0) & (totals <= added)))
        kept.largest = max(kept.largest, float(np.abs(totals).max()))


def _keep_heaviest(
    sums: MetricSums, records: UnitRecords, arm: int, at: tuple[Rows, Rows], totals: Floats
) -> None:
    """A unit's number of values only grows, so those that a batch touches are all that can rise."""
    heavy = np.flatnonzero(totals[:, 0] >= HEAVY)
    if not heavy.size:
        return
    units = {unit.key: unit for unit in sums.heaviest.get(arm, ())}
    for place in heavy[np.argsort(totals[heavy, 0])[-HEAVIEST_KEPT:]].tolist():
        row, side = at[0][place], at[1][place]
        n, y = totals[place].tolist()
        key = records.keys[row]
        units[key] = HeavyUnit(key, n, y, int(records.client_errors[row, side]))
    sums.heaviest[arm] = sorted(units.values(), key=lambda unit: -unit.n)[:HEAVIEST_KEPT]


def _settle_arm(
    cohort: CohortSums, records: UnitRecords, metric: int, arm: int, settled: list[UnitOutcome]
) -> None:
    metric_sums = cohort.metrics[metric]
    rows = records.rows(s.unit for s in settled)
    times = _sane([s.time for s in settled])
    records.first[rows] = np.where(records.arms[rows, 0] == 0, times, records.first[rows])
    at = (rows, _enrol(cohort, records, arm, rows), metric)
    values = np.array([(s.n, s.y) for s in settled], dtype=float)
    _drop_unreadable([metric_sums], arm, values[:, None])
    metric_sums.advance(float(times.max()))
    first = records.seen[at] == 0
    _add_to_windows(metric_sums, arm, values[first, 0], values[first, 1], records.seen[at][first])
    _revise(cohort, records, arm, at, values, _sane([s.covariate for s in settled]))
    if metric == 0 and cohort.layout.ages == EVERY_SPAN:
        _age_outcomes(cohort, records, arm, at[:2], settled)


def _enrol(cohort: CohortSums, records: UnitRecords, arm: int, rows: Rows) -> Rows:
    sides = records.sides(rows, arm)
    newcomers = int((records.arms[rows, sides] == 0).sum())
    cohort.enrolled[arm] = cohort.enrolled.get(arm, 0) + newcomers
    records.arms[rows, sides] = arm + 1
    return sides


def _revise(
    cohort: CohortSums,
    records: UnitRecords,
    arm: int,
    at: tuple[Rows, Rows, int],
    values: Floats,
    covariates: Floats | None = None,
) -> None:
    rows, _, metric = at
    metric_sums = cohort.metrics[metric]
    old = records.values[at]
    sums = metric_sums.arms.setdefault(arm, Sums())
    known = records.covariate if metric == 0 else None
    remove_units(sums, old[:, 0], old[:, 1], None if known is None else known[rows])
    if known is not None and covariates is not None:
        known[rows] = covariates
    add_units(sums, values[:, 0], values[:, 1], None if known is None else known[rows])
    records.values[at] = values
    records.seen[at] = metric_sums.minute


def _spans(cohort: CohortSums, arm: int) -> list[Sums]:
    if arm not in cohort.ages:
        cohort.ages[arm] = [Sums() for _ in AGES]
    return cohort.ages[arm]


def _age_requests(
    cohort: CohortSums,
    records: UnitRecords,
    arm: int,
    at: tuple[Rows, Rows],
    place: Rows,
    ages: Floats,
    new: Floats,
) -> None:
    """A unit keeps its latest span, and its count and total there. A label that comes after
    its unit has moved on counts in its own span, as if from another unit."""
    spans = np.searchsorted(_SPAN_STARTS, ages, side="right") - 1
    kept = records.ages[at].astype(float)
    for span in sorted(set(spans[new[:, 0] > 0].tolist())):
        added = np.zeros((len(kept), 2))
        np.add.at(added, place[spans == span], new[spans == span])
        touched = added[:, 0] > 0
        before = kept[:, 1:] * (touched & (kept[:, 0] == span))[:, None]
        after = (before + added).astype(np.float32).astype(float)
        sums = _spans(cohort, arm)[span]
        remove_units(sums, before[:, 0], before[:, 1])
        add_units(sums, after[:, 0], after[:, 1])
        on = touched & (kept[:, 0] <= span)
        kept[on, 0] = span
        kept[on, 1:] = after[on]
    records.ages[at] = kept


def _age_outcomes(
    cohort: CohortSums,
    records: UnitRecords,
    arm: int,
    at: tuple[Rows, Rows],
    settled: list[UnitOutcome],
) -> None:
    """A unit keeps a 1 once it counts, and then its events' total in each span."""
    new = np.zeros((len(settled), EVERY_SPAN), dtype=np.float32)
    new[:, 0] = 1
    if events := [(i, *event) for i, s in enumerate(settled) for event in s.events]:
        places, ages, values = _sane(events).T
        spans = np.searchsorted(_SPAN_STARTS, np.maximum(ages, 0), side="right")
        np.add.at(new, (places.astype(np.intp), spans), values)
    before, after = records.ages[at].astype(float), new.astype(float)
    for column, sums in enumerate(_spans(cohort, arm), 1):
        remove_units(sums, before[:, 0], before[:, column])
        add_units(sums, after[:, 0], after[:, column])
    records.ages[at] = new


def _fold_bad_events(cohort: CohortSums, records: UnitRecords, events: list[BadEvent]) -> None:
    ordered = sorted(events, key=lambda event: event.time)
    latest = {event.metric: event.time for event in ordered}
    for metric, time in zip(latest, _sane(list(latest.values())).tolist(), strict=True):
        cohort.metrics[metric].advance(time)
    for event, row in zip(ordered, records.rows(s.unit for s in ordered).tolist(), strict=True):
        metric_sums = cohort.metrics[event.metric]
        metric_sums.add_bad_event(event.arm, event.share, records.last_bad.item(row, event.metric))
        records.last_bad[row, event.metric] = metric_sums.minute


def _fold_endings(cohort: CohortSums, records: UnitRecords, added: CohortBatch) -> None:
    abandoned = cohort.abandoned
    events = sorted(added.abandoned, key=lambda event: event.time)
    # Its windows begin with the first abandoned request, and then keep the metrics' time.
    if events or abandoned.windows:
        latest = max((metric.minute - 1) * 60.0 for metric in cohort.metrics)
        abandoned.advance(max(latest, events[-1].time) if events else latest)
    for event, row in zip(events, records.rows(e.unit for e in events).tolist(), strict=True):
        abandoned.add_bad_event(event.arm, event.share, records.last_abandoned.item(row))
        records.last_abandoned[row] = abandoned.minute
    for arm, endings in added.endings.items():
        cohort.endings.setdefault(arm, Endings()).add(endings)
        for window in abandoned.windows:
            total, left = window.totals.get(arm, (0.0, 0.0))
            window.totals[arm] = (total + endings.total, left + endings.abandoned)


def _fold_counts(cohort: CohortSums, added: CohortBatch) -> None:
    for arm, count in added.requests.items():
        cohort.requests[arm] = cohort.requests.get(arm, 0) + count
    for cause in added.left_out.keys() & {ACTS, NAMES_STATE}:
        cohort.left_out[cause] = cohort.left_out.get(cause, 0) + added.left_out[cause]
    pairs = zip(added.unenrolled[::2], added.unenrolled[1::2], strict=True)
    for metric_sums, (n, y) in zip(cohort.metrics, pairs, strict=False):
        if abs(n) + abs(y) < LARGEST_VALUE:
            metric_sums.unenrolled = (metric_sums.unenrolled[0] + n, metric_sums.unenrolled[1] + y)
    for metric, histograms in added.histograms.items():
        for arm, histogram in histograms.items():
            cohort.metrics[metric].add_histogram(arm, histogram)
    for metric, counts in added.unreadable.items():
        for arm, count in counts.items():
            cohort.metrics[metric].add_unreadable(arm, count)


def _add_to_windows(
    sums: MetricSums, arm: int, n: Floats, y: Floats, last_seen: NDArray[np.uint32]
) -> None:
    if not sums.windows:
        return
    count, total = float(n.sum()), float(y.sum())
    # Of two windows' newcomers, one lot includes the other, so their number names them.
    newcomers = {0: Sums()}
    for window in sums.windows:
        had = window.totals.get(arm, (0.0, 0.0))
        window.totals[arm] = (had[0] + count, had[1] + total)
        new = last_seen < max(window.start, 1)
        size = int(np.count_nonzero(new))
        if size not in newcomers:
            newcomers[size] = Sums()
            add_units(newcomers[size], n[new], y[new])
        window.firsts.setdefault(arm, Sums()).merge(newcomers[size])


def _sane(numbers: Sequence[float] | Sequence[Sequence[float]]) -> Floats:
    array = np.array(numbers, dtype=float)
    return np.where(np.abs(array) < LARGEST_VALUE, array, 0.0)


def _drop_unreadable(metrics: Sequence[MetricSums], arm: int, values: Floats) -> None:
    """Blank the (n, y) pairs that are no numbers, and count them."""
    bad = ~(np.abs(values) < LARGEST_VALUE).all(axis=2)
    for metric_sums, count in zip(metrics, bad.sum(axis=0).tolist(), strict=True):
        metric_sums.add_unreadable(arm, count)
    values[bad | (values[..., 0] <= 0)] = 0
