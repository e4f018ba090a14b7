"""One cohort's running sums, of constant size whatever the number of units.

A unit's own totals are needed only to revise the sums when it returns. They are handed out as
opaque bytes, for the store to keep and to hand back.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Self

import numpy as np
from msgspec import Struct, msgpack

from rampgate.evidence import batch
from rampgate.evidence.cohort_sums import STORED_NAMES, MetricSums
from rampgate.evidence.unit_records import AGES, RecordLayout, Rows, UnitRecords
from rampgate.spec.policy import PolicySpec
from rampgate.stats.sums import Floats, Sums

VERSION = 1
"""Rises only when old bytes would be misread. A new field with a default needs no new version."""
LARGEST_VALUE = 1e30
"""A value beyond this is unreadable: one would swamp the sums for good."""
_SPAN_STARTS = np.array(AGES)
_LATEST_SPAN, _EVERY_SPAN = 3, len(AGES) + 1
"""How many numbers a unit keeps for the effect by age. Requests only ever add to its latest span,
but an outcome may be revised in any."""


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


class CohortSums(Struct, omit_defaults=True, rename=STORED_NAMES):
    """`fold` and `settle` change it in place. Each takes the stored state of the units that it
    touches, absent if new, and returns the states to write back."""

    version: int
    layout: RecordLayout
    metrics: list[MetricSums]
    """One for each of the plan's metrics."""
    burn_in: float = 0.0
    enrolled: dict[int, int] = {}
    """Units, by arm."""
    requests: dict[int, int] = {}
    """By arm."""
    ages: dict[int, list[Sums]] = {}
    """By arm: the primary in each span of AGES."""

    @classmethod
    def empty(cls, plan: PolicySpec) -> Self:
        primary = plan.primary
        ages = 0 if primary is None else _EVERY_SPAN if primary.outcome else _LATEST_SPAN
        layout = RecordLayout(len(plan.metrics), bool(primary and primary.covariate), ages)
        tracks = [MetricSums(windowed=metric.margin is not None) for metric in plan.metrics]
        return cls(VERSION, layout, tracks, (primary and primary.burn_in) or 0.0)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        ledger = msgpack.decode(data, type=cls)
        if ledger.version > VERSION:
            raise ValueError(f"this evidence has format {ledger.version}, from a newer Rampgate")
        return ledger

    def to_bytes(self) -> bytes:
        return msgpack.encode(self)

    def fold(
        self,
        tally: batch.CohortBatch,
        units: Mapping[int, bytes],
        covariates: Mapping[int, float] | None = None,
    ) -> dict[int, bytes]:
        """Add a tally. It touches the units of its increments and of its strikes.

        `covariates` is for a per-request primary, and is read only as a unit is enrolled.
        """
        keys = chain((i.unit for i in tally.increments), (s.unit for s in tally.bad_events))
        table = UnitRecords(self.layout, keys, units)
        if increments := [i for i in tally.increments if i.arm >= 0]:
            self._fold_increments(table, increments, covariates or {})
        self._fold_strikes(table, tally.bad_events)
        self._fold_counts(tally)
        return table.dump()

    def settle(
        self, metric: int, values: Sequence[UnitOutcome], units: Mapping[int, bytes]
    ) -> dict[int, bytes]:
        """Set units' values for an outcome metric, in place of any that they had."""
        latest = {value.unit: value for value in values if value.arm >= 0}
        table = UnitRecords(self.layout, latest, units)
        for arm in {value.arm for value in latest.values()}:
            self._settle_arm(table, metric, arm, [v for v in latest.values() if v.arm == arm])
        return table.dump()

    def _fold_increments(
        self, table: UnitRecords, increments: list[batch.Increment], covariates: Mapping[int, float]
    ) -> None:
        rows = table.rows(i.unit for i in increments)
        arms, times = np.array([i.arm for i in increments]), _sane([i.time for i in increments])
        values = np.array([i.values for i in increments], dtype=float)
        values = values.reshape(len(increments), self.layout.metrics, 2)
        new = table.arms[rows, 0] == 0
        table.first[rows[new]] = np.inf
        np.minimum.at(table.first, rows[new], times[new])
        if table.covariate is not None and covariates:
            known = _sane([covariates.get(i.unit, 0.0) for i in increments])
            table.covariate[rows[new]] = known[new]
        for arm in sorted(set(arms.tolist())):
            own = arms == arm
            self._fold_arm(table, arm, rows[own], times[own], values[own])

    def _fold_arm(
        self, table: UnitRecords, arm: int, rows: Rows, times: Floats, values: Floats
    ) -> None:
        _drop_unreadable(self.metrics, arm, values)
        distinct, place = np.unique(rows, return_inverse=True)
        sides = self._enrol(table, arm, distinct)
        ages = np.maximum(times - table.first[rows], 0)
        if self.layout.ages == _LATEST_SPAN:
            self._age_requests(table, arm, (distinct, sides), place, ages, values[:, 0])
        values[ages < self.burn_in, 0] = 0
        added = np.zeros((len(distinct), *values.shape[1:]))
        np.add.at(added, place, values)
        for metric, track in enumerate(self.metrics):
            if (had := added[:, metric, 0] > 0).any():
                track.advance(float(times[values[:, metric, 0] > 0].max()))
                at, more = (distinct[had], sides[had], metric), added[had, metric]
                track.add_to_windows(arm, more[:, 0], more[:, 1], table.seen[at])
                self._revise(table, arm, at, table.values[at] + more)

    def _settle_arm(
        self, table: UnitRecords, metric: int, arm: int, settled: list[UnitOutcome]
    ) -> None:
        track, rows = self.metrics[metric], table.rows(s.unit for s in settled)
        times = _sane([s.time for s in settled])
        table.first[rows] = np.where(table.arms[rows, 0] == 0, times, table.first[rows])
        at = (rows, self._enrol(table, arm, rows), metric)
        values = np.array([(s.n, s.y) for s in settled], dtype=float)
        _drop_unreadable([track], arm, values[:, None])
        track.advance(float(times.max()))
        first = table.seen[at] == 0
        track.add_to_windows(arm, values[first, 0], values[first, 1], table.seen[at][first])
        self._revise(table, arm, at, values, _sane([s.covariate for s in settled]))
        if metric == 0 and self.layout.ages == _EVERY_SPAN:
            self._age_outcomes(table, arm, at[:2], settled)

    def _enrol(self, table: UnitRecords, arm: int, rows: Rows) -> Rows:
        sides = table.sides(rows, arm)
        newcomers = int((table.arms[rows, sides] == 0).sum())
        self.enrolled[arm] = self.enrolled.get(arm, 0) + newcomers
        table.arms[rows, sides] = arm + 1
        return sides

    def _revise(
        self,
        table: UnitRecords,
        arm: int,
        at: tuple[Rows, Rows, int],
        values: Floats,
        covariates: Floats | None = None,
    ) -> None:
        rows, _, metric = at
        track, old = self.metrics[metric], table.values[at]
        sums = track.arms.setdefault(arm, Sums())
        known = table.covariate if metric == 0 else None
        sums.remove(old[:, 0], old[:, 1], None if known is None else known[rows])
        if known is not None and covariates is not None:
            known[rows] = covariates
        sums.add(values[:, 0], values[:, 1], None if known is None else known[rows])
        table.values[at], table.seen[at] = values, track.minute

    def _spans(self, arm: int) -> list[Sums]:
        if arm not in self.ages:
            self.ages[arm] = [Sums() for _ in AGES]
        return self.ages[arm]

    def _age_requests(
        self,
        table: UnitRecords,
        arm: int,
        at: tuple[Rows, Rows],
        place: Rows,
        ages: Floats,
        new: Floats,
    ) -> None:
        """A unit keeps its latest span, and its count and total there. A label that comes after
        its unit has moved on counts in its own span, as if from another unit."""
        spans = np.searchsorted(_SPAN_STARTS, ages, side="right") - 1
        kept = table.ages[at].astype(float)
        for span in sorted(set(spans[new[:, 0] > 0].tolist())):
            added = np.zeros((len(kept), 2))
            np.add.at(added, place[spans == span], new[spans == span])
            touched = added[:, 0] > 0
            before = kept[:, 1:] * (touched & (kept[:, 0] == span))[:, None]
            after = (before + added).astype(np.float32).astype(float)
            sums = self._spans(arm)[span]
            sums.remove(before[:, 0], before[:, 1])
            sums.add(after[:, 0], after[:, 1])
            on = touched & (kept[:, 0] <= span)
            kept[on, 0], kept[on, 1:] = span, after[on]
        table.ages[at] = kept

    def _age_outcomes(
        self, table: UnitRecords, arm: int, at: tuple[Rows, Rows], settled: list[UnitOutcome]
    ) -> None:
        """A unit keeps a 1 once it counts, and then its events' total in each span."""
        new = np.zeros((len(settled), _EVERY_SPAN), dtype=np.float32)
        new[:, 0] = 1
        if events := [(i, *event) for i, s in enumerate(settled) for event in s.events]:
            places, ages, values = _sane(events).T
            spans = np.searchsorted(_SPAN_STARTS, np.maximum(ages, 0), side="right")
            np.add.at(new, (places.astype(np.intp), spans), values)
        before, after = table.ages[at].astype(float), new.astype(float)
        for column, sums in enumerate(self._spans(arm), 1):
            sums.remove(before[:, 0], before[:, column])
            sums.add(after[:, 0], after[:, column])
        table.ages[at] = new

    def _fold_strikes(self, table: UnitRecords, strikes: list[batch.BadEvent]) -> None:
        ordered = sorted(strikes, key=lambda strike: strike.time)
        latest = {strike.metric: strike.time for strike in ordered}
        for metric, time in zip(latest, _sane(list(latest.values())).tolist(), strict=True):
            self.metrics[metric].advance(time)
        for strike, row in zip(ordered, table.rows(s.unit for s in ordered).tolist(), strict=True):
            track = self.metrics[strike.metric]
            track.strike(strike.arm, strike.share, table.struck.item(row, strike.metric))
            table.struck[row, strike.metric] = track.minute

    def _fold_counts(self, tally: batch.CohortBatch) -> None:
        for arm, count in tally.requests.items():
            self.requests[arm] = self.requests.get(arm, 0) + count
        pairs = zip(tally.unenrolled[::2], tally.unenrolled[1::2], strict=True)
        for track, (n, y) in zip(self.metrics, pairs, strict=False):
            if abs(n) + abs(y) < LARGEST_VALUE:
                track.unenrolled = (track.unenrolled[0] + n, track.unenrolled[1] + y)
        for metric, histograms in tally.histograms.items():
            for arm, histogram in histograms.items():
                self.metrics[metric].add_histogram(arm, histogram)
        for metric, counts in tally.unreadable.items():
            for arm, count in counts.items():
                self.metrics[metric].add_unreadable(arm, count)


def _sane(numbers: Sequence[float] | Sequence[Sequence[float]]) -> Floats:
    array = np.array(numbers, dtype=float)
    return np.where(np.abs(array) < LARGEST_VALUE, array, 0.0)


def _drop_unreadable(tracks: Sequence[MetricSums], arm: int, values: Floats) -> None:
    """Blank the (n, y) pairs that are no numbers, and count them."""
    bad = ~(np.abs(values) < LARGEST_VALUE).all(axis=2)
    for track, count in zip(tracks, bad.sum(axis=0).tolist(), strict=True):
        track.add_unreadable(arm, count)
    values[bad | (values[..., 0] <= 0)] = 0
