"""One cohort's requests, drawn at random, and the sums that they add up to at each look.

`evidence.fold` takes one batch at a time, which is too slow for thousands of runs. This gets the
same sums for many looks at once from running totals, and a test holds the two equal. It leaves out
the windows that restart: they are for a candidate that changes during the run.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rampgate.evidence.cohort_sums import BadEventCounts, CohortSums, MetricSums
from rampgate.metrics.comparable import ARMS, has_bad_event
from rampgate.routing import Allocation
from rampgate.simulate.scenarios import ServiceModel
from rampgate.simulate.traffic import Bursts, fractions
from rampgate.spec.metrics import Primary
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from rampgate.stats.accumulate import Floats, Ints
from rampgate.stats.sums import Sums

_PLACE_BITS = 23
MOST_ROWS = 2**_PLACE_BITS


@dataclass(frozen=True, slots=True)
class SampledRows:
    """In order of time: a unit got `n` values that total `y`, under a split of `share`."""

    time: Floats
    unit: Ints
    arm: Ints
    share: Floats
    n: Floats
    y: Floats

    def __getitem__(self, which: slice | NDArray[Any]) -> Self:
        if isinstance(which, np.ndarray) and which.dtype == bool:
            which = np.flatnonzero(which)
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def __add__(self, later: Self) -> Self:
        pairs = ((getattr(self, field.name), getattr(later, field.name)) for field in fields(self))
        return type(self)(*map(np.concatenate, pairs))

    def until(self, time: float) -> Self:
        return self[: np.searchsorted(self.time, time, side="right")]

    def firsts(self) -> Self:
        """Each unit's first row."""
        order, new = _by_unit(self.unit)
        return self[np.sort(order[new])]

    def seen(self, looks: Floats) -> Ints:
        """How many rows each look sees."""
        return np.searchsorted(self.time, looks, side="right")


_EMPTY = SampledRows(*(np.empty(0, dtype) for dtype in (float, "i8", "i8", float, float, float)))


class SampledCohort:
    """It is drawn ahead of the looks, and cut back to the look that changed the split."""

    def __init__(self, service: ServiceModel, rng: np.random.Generator, salt: int) -> None:
        """The salt makes units what they are, so all of a run's cohorts share it."""
        self._service = service
        self._rng = rng
        self._salt = salt
        self._bucket_salt, self._loss_salt = map(int, rng.integers(2**62, size=2))
        self.shadow = False
        self.visits = _EMPTY
        """Every burst that was reported. `n` is its size."""
        self._values = [_EMPTY] * len(service.distributions)
        self._mirrored = [_EMPTY] * len(service.distributions)

    def extend(self, allocation: Allocation, start: float, end: float) -> None:
        self.shadow = allocation.mode == "shadow"
        visits = self._draw_visits(allocation, max(start, min(allocation.counted_from, end)), end)
        self.visits += visits
        for index in range(len(self._values)):
            self._values[index] += self._draw_values(index, visits)
            if self.shadow:
                stable = replace(visits, arm=np.full_like(visits.arm, CONTROL))
                self._mirrored[index] += self._draw_values(index, stable)

    def cut(self, time: float) -> None:
        self.visits = self.visits.until(time)
        self._values = [rows.until(time) for rows in self._values]
        self._mirrored = [rows.until(time) for rows in self._mirrored]

    def sums_by_look(self, looks: Floats) -> Iterator[CohortSums]:
        """One object, brought up to each look in turn."""
        sums = CohortSums.empty(self._service.assumptions.plan)
        metrics = [_metric_sums(*self.evidence(index), looks) for index in range(len(self._values))]
        enrolled = self.visits[self.visits.arm != UNENROLLED].firsts()
        units = [
            enrolled[enrolled.arm == arm].seen(looks).tolist()
            for arm in (CANDIDATE if self.shadow else CONTROL, CANDIDATE)
        ]
        served = self.visits[self.visits.arm == CANDIDATE]
        requests = np.append(0, np.cumsum(served.n))[served.seen(looks)].tolist()
        for control, candidate, sent, *metric_sums in zip(*units, requests, *metrics, strict=True):
            sums.enrolled = {CONTROL: control, CANDIDATE: candidate}
            sums.requests = {CANDIDATE: int(sent)}
            sums.metrics = metric_sums
            yield sums

    def evidence(self, index: int) -> tuple[SampledRows, SampledRows]:
        """A metric's values, and the bad events that routers would report."""
        metric = self._service.distributions[index].metric
        if self.shadow:
            return (_EMPTY, _EMPTY) if metric.source.needs_live_users else self._pairs(index)
        rows = self._values[index]
        if metric.source.once_per_unit:
            rows = rows[rows.arm != UNENROLLED].firsts()
        elif isinstance(metric, Primary) and metric.burn_in:
            rows = rows[rows.arm != UNENROLLED]
            _, first, place = np.unique(rows.unit, return_index=True, return_inverse=True)
            rows = rows[rows.time - rows.time[first][place] >= metric.burn_in]
        if metric.source.delay:
            rows = replace(rows, time=rows.time + metric.source.delay)
        return rows, rows[has_bad_event(metric, rows.n, rows.y)]

    def _pairs(self, index: int) -> tuple[SampledRows, SampledRows]:
        """A burst is discordant if one model went wrong more often in it than the other."""
        metric = self._service.distributions[index].metric
        stable, candidate = self._mirrored[index], self._values[index]
        both = stable + candidate
        both = both[np.argsort(both.time, kind="stable")]
        if not (metric.margin and metric.is_rate):
            return both, _EMPTY
        harm = metric.harm(1) * (candidate.y * stable.n - stable.y * candidate.n)
        worse = np.where(harm > 0, CANDIDATE, CONTROL)
        return both, replace(stable, arm=worse)[harm != 0]

    def _draw_visits(self, allocation: Allocation, start: float, end: float) -> SampledRows:
        bursts = self._service.traffic.draw(self._rng, start, end)
        buckets = fractions(self._bucket_salt, bursts.unit)
        place = np.searchsorted([part.end for part in allocation.slices], buckets, side="right")
        arm = np.array([*(part.arm for part in allocation.slices), UNENROLLED])[place]
        size = bursts.size.astype(float)
        share = np.full(len(arm), allocation.share)
        visits = SampledRows(bursts.time, bursts.unit, arm, share, size, size)
        if lost := self._service.scenario.lost:
            visits = visits[(arm != CANDIDATE) | (fractions(self._loss_salt, visits.unit) >= lost)]
        return visits[visits.arm == CANDIDATE] if self.shadow else visits

    def _draw_values(self, index: int, visits: SampledRows) -> SampledRows:
        bursts = Bursts(visits.time, visits.unit, visits.n.astype(np.int64))
        salt = self._salt + (index << 41)
        distribution = self._service.distributions[index]
        n, y = distribution.draw(self._rng, salt, bursts, visits.arm == CANDIDATE)
        return replace(visits, n=n, y=y)


def _metric_sums(rows: SampledRows, bad_events: SampledRows, looks: Floats) -> Iterator[MetricSums]:
    arms = [unit_sums(rows[(rows.arm == arm) & (rows.n > 0)], looks).tolist() for arm in ARMS]
    outside = rows.arm == UNENROLLED
    unenrolled = _totals([rows.n * outside, rows.y * outside], rows.seen(looks)).tolist()
    counts = _count_bad_events(bad_events.firsts(), looks)
    for control, candidate, (n, y), bad in zip(*arms, unenrolled, counts, strict=True):
        yield MetricSums({CONTROL: Sums(*control), CANDIDATE: Sums(*candidate)}, (n, y), bad)


def unit_sums(rows: SampledRows, looks: Floats) -> Floats:
    """For each look, the fields of `Sums` up to `high`."""
    n, y = rows.n, rows.y
    had_n, had_y = _earlier_totals(rows)
    has_n, has_y = had_n + n, had_y + y
    growth = [had_n == 0, n, y, n * (had_n + has_n), y * (had_y + has_y), n * had_y + y * has_n]
    seen = rows.seen(looks)
    sums = np.zeros((len(looks), 12))
    sums[:, :6] = _totals(growth, seen)
    means = has_y / has_n
    sums[:, 10] = np.append(0, np.minimum.accumulate(means))[seen]
    sums[:, 11] = np.append(0, np.maximum.accumulate(means))[seen]
    return sums


def _count_bad_events(firsts: SampledRows, looks: Floats) -> list[BadEventCounts]:
    by_look: list[BadEventCounts] = [{} for _ in looks]
    for share in np.unique(firsts.share).tolist():
        by_arm = [(firsts.share == share) & (firsts.arm == arm) for arm in (UNENROLLED, *ARMS)]
        totals = _totals(by_arm, firsts.seen(looks)).astype(int).tolist()
        for counts, (outside, control, candidate) in zip(by_look, totals, strict=True):
            counts[share] = {UNENROLLED: outside, CONTROL: control, CANDIDATE: candidate}
    return by_look


def _by_unit(unit: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """The rows in order of unit and then of time, and which of those begin a unit."""
    # Sorting keys that carry their place is several times as fast as a stable argsort.
    keys = np.sort(unit << _PLACE_BITS | np.arange(len(unit)))
    units = keys >> _PLACE_BITS
    new = np.ones(len(unit), bool)
    new[1:] = units[1:] != units[:-1]
    return keys & (MOST_ROWS - 1), new


def _earlier_totals(rows: SampledRows) -> Floats:
    """For each row, the count and the total of its unit's earlier rows."""
    order, new = _by_unit(rows.unit)
    begins = np.flatnonzero(new)[np.cumsum(new) - 1]
    earlier = np.empty((2, len(order)))
    for out, values in zip(earlier, (rows.n[order], rows.y[order]), strict=True):
        before = np.cumsum(values) - values
        out[order] = before - before[begins]
    return earlier


def _totals(amounts: list[Any], seen: Ints) -> Floats:
    """For each look, each amount's total over the rows that it sees."""
    padded = np.zeros((len(amounts), len(amounts[0]) + 1))
    for line, amount in zip(padded, amounts, strict=True):
        line[:-1] = amount
    edges = np.append(0, seen)
    between = np.add.reduceat(padded, edges, axis=1)[:, :-1] * (edges[1:] > edges[:-1])
    return np.cumsum(between, axis=1).T
