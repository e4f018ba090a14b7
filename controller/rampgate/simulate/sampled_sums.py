"""A metric's track at many looks at once.

`Ledger.fold` takes one batch at a time, which is too slow for thousands of runs.
This gets the same sums from running totals over the whole stream, and a test holds the two equal.
It leaves out the windows that restart: they are for a candidate that changes during the run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rampgate.evidence.cohort_sums import BadEventCounts, CohortSums, MetricSums
from rampgate.metrics.comparable import has_bad_event
from rampgate.routing import Allocation
from rampgate.simulate.distributions import MetricDistribution
from rampgate.simulate.traffic import Bursts, TrafficModel, fractions
from rampgate.spec.metrics import Primary
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from rampgate.stats.accumulate import Floats, Ints
from rampgate.stats.sums import Sums

_ARMS = (UNENROLLED, CONTROL, CANDIDATE)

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


def metric_sums_by_look(
    rows: SampledRows, strikes: SampledRows, looks: Floats
) -> Iterator[MetricSums]:
    """`strikes` has a row for each bad event that routers would report."""
    control, candidate = (
        unit_sums(rows[(rows.arm == arm) & (rows.n > 0)], looks).tolist()
        for arm in (CONTROL, CANDIDATE)
    )
    outside = rows.arm == UNENROLLED
    unenrolled = _totals([rows.n * outside, rows.y * outside], rows.seen(looks)).tolist()
    for of_c, of_t, (n, y), counts in zip(
        control, candidate, unenrolled, _strikes(strikes.firsts(), looks), strict=True
    ):
        yield MetricSums({CONTROL: Sums(*of_c), CANDIDATE: Sums(*of_t)}, (n, y), counts)


def unit_sums(rows: SampledRows, looks: Floats) -> Floats:
    """For each look, the fields of `Sums` up to `high`."""
    n, y, seen = rows.n, rows.y, rows.seen(looks)
    had_n, had_y = _had(rows)
    has_n, has_y = had_n + n, had_y + y
    growth = [had_n == 0, n, y, n * (had_n + has_n), y * (had_y + has_y), n * had_y + y * has_n]
    sums, means = np.zeros((len(looks), 12)), has_y / has_n
    sums[:, :6] = _totals(growth, seen)
    for column, end in ((10, np.minimum), (11, np.maximum)):
        sums[:, column] = np.append(0, end.accumulate(means))[seen]
    return sums


def _by_unit(unit: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """The rows in order of unit and then of time, and which of those begin a unit."""
    # Sorting keys that carry their place is several times as fast as a stable argsort.
    keys = np.sort(unit << _PLACE_BITS | np.arange(len(unit)))
    units, new = keys >> _PLACE_BITS, np.ones(len(unit), bool)
    new[1:] = units[1:] != units[:-1]
    return keys & (MOST_ROWS - 1), new


def _had(rows: SampledRows) -> Floats:
    """For each row, the count and the total of its unit's earlier rows."""
    order, new = _by_unit(rows.unit)
    begins, had = np.flatnonzero(new)[np.cumsum(new) - 1], np.empty((2, len(order)))
    for out, values in zip(had, (rows.n[order], rows.y[order]), strict=True):
        before = np.cumsum(values) - values
        out[order] = before - before[begins]
    return had


def _totals(amounts: list[Any], seen: Ints) -> Floats:
    """For each look, each amount's total over the rows that it sees."""
    padded = np.zeros((len(amounts), len(amounts[0]) + 1))
    for line, amount in zip(padded, amounts, strict=True):
        line[:-1] = amount
    edges = np.append(0, seen)
    between = np.add.reduceat(padded, edges, axis=1)[:, :-1] * (edges[1:] > edges[:-1])
    return np.cumsum(between, axis=1).T


def _strikes(firsts: SampledRows, looks: Floats) -> list[BadEventCounts]:
    each: list[BadEventCounts] = [{} for _ in looks]
    for share in np.unique(firsts.share).tolist():
        kinds = [(firsts.share == share) & (firsts.arm == arm) for arm in _ARMS]
        counts = _totals(kinds, firsts.seen(looks)).astype(int).tolist()
        for strikes, (outside, control, candidate) in zip(each, counts, strict=True):
            strikes[share] = {UNENROLLED: outside, CONTROL: control, CANDIDATE: candidate}
    return each


# One cohort's simulated requests, and the ledger that they add up to at each look.

_NONE = SampledRows(
    *(np.empty(0, kind) for kind in (float, np.int64, np.int64, float, float, float))
)


class SampledCohort:
    """It is drawn ahead of the looks, and cut back to the look that changed the split."""

    def __init__(
        self,
        plan: PolicySpec,
        truths: Sequence[MetricDistribution],
        traffic: TrafficModel,
        lost: float,
        rng: np.random.Generator,
        salt: int,
    ) -> None:
        """The salt makes units what they are, so all of a run's streams share it."""
        self._plan, self._truths, self._traffic, self._lost = plan, truths, traffic, lost
        self._rng, self._salt = rng, salt
        self._bucket_salt, self._loss_salt = map(int, rng.integers(2**62, size=2))
        self.shadow = False
        self.visits = _NONE
        """Every burst that was reported. `n` is its size."""
        self._values = [_NONE] * len(truths)
        self._mirrored = [_NONE] * len(truths)

    def extend(self, trial: Allocation, start: float, end: float) -> None:
        self.shadow = trial.mode == "shadow"
        visits = self._visits(trial, max(start, min(trial.counted_from, end)), end)
        self.visits += visits
        for index in range(len(self._truths)):
            self._values[index] += self._draw(index, visits)
            if self.shadow:
                stable = replace(visits, arm=np.full_like(visits.arm, CONTROL))
                self._mirrored[index] += self._draw(index, stable)

    def cut(self, time: float) -> None:
        self.visits = self.visits.until(time)
        self._values = [rows.until(time) for rows in self._values]
        self._mirrored = [rows.until(time) for rows in self._mirrored]

    def ledgers(self, looks: Floats) -> Iterator[CohortSums]:
        """One ledger, brought up to each look in turn."""
        ledger = CohortSums.empty(self._plan)
        each = [
            metric_sums_by_look(*self.evidence(index), looks) for index in range(len(self._truths))
        ]
        enrolled = self.visits[self.visits.arm != UNENROLLED].firsts()
        counts = [
            enrolled[enrolled.arm == arm].seen(looks).tolist()
            for arm in (CANDIDATE if self.shadow else CONTROL, CANDIDATE)
        ]
        served = self.visits[self.visits.arm == CANDIDATE]
        requests = np.append(0, np.cumsum(served.n))[served.seen(looks)]
        for control, candidate, sent, *now in zip(*counts, requests.tolist(), *each, strict=True):
            ledger.enrolled, ledger.metrics = {CONTROL: control, CANDIDATE: candidate}, now
            ledger.requests = {CANDIDATE: int(sent)}
            yield ledger

    def evidence(self, index: int) -> tuple[SampledRows, SampledRows]:
        """A metric's values, and its bad events."""
        metric, rows = self._truths[index].metric, self._values[index]
        if self.shadow:
            return (_NONE, _NONE) if metric.outcome else self._pairs(index)
        if metric.outcome:
            rows = rows[rows.arm != UNENROLLED].firsts()
            rows = replace(rows, time=rows.time + metric.outcome.window)
        elif isinstance(metric, Primary) and metric.burn_in:
            rows = _burnt_in(rows[rows.arm != UNENROLLED], metric.burn_in)
        if metric.label:
            rows = replace(rows, time=rows.time + metric.label.window)
        return rows, rows[has_bad_event(metric, rows.n, rows.y)]

    def _visits(self, trial: Allocation, start: float, end: float) -> SampledRows:
        bursts = self._traffic.draw(self._rng, start, end)
        ends, arms = [part.end for part in trial.slices], [part.arm for part in trial.slices]
        place = np.searchsorted(ends, fractions(self._bucket_salt, bursts.unit), side="right")
        arm, size = np.array([*arms, UNENROLLED])[place], bursts.size.astype(float)
        visits = SampledRows(
            bursts.time, bursts.unit, arm, np.full(len(arm), trial.share), size, size
        )
        if self._lost:
            visits = visits[
                (arm != CANDIDATE) | (fractions(self._loss_salt, visits.unit) >= self._lost)
            ]
        return visits[visits.arm == CANDIDATE] if self.shadow else visits

    def _draw(self, index: int, visits: SampledRows) -> SampledRows:
        bursts = Bursts(visits.time, visits.unit, visits.n.astype(np.int64))
        salt = self._salt + (index << 41)
        n, y = self._truths[index].draw(self._rng, salt, bursts, visits.arm == CANDIDATE)
        return replace(visits, n=n, y=y)

    def _pairs(self, index: int) -> tuple[SampledRows, SampledRows]:
        """A burst is discordant if one model went wrong more often in it than the other."""
        metric = self._truths[index].metric
        stable, candidate = self._mirrored[index], self._values[index]
        both = stable + candidate
        both = both[np.argsort(both.time, kind="stable")]
        if not (metric.margin and metric.is_rate):
            return both, _NONE
        harm = (candidate.y * stable.n - stable.y * candidate.n) * (-1) ** metric.higher_is_better
        worse = np.where(harm > 0, CANDIDATE, CONTROL)
        return both, replace(stable, arm=worse)[harm != 0]


def _burnt_in(rows: SampledRows, burn_in: float) -> SampledRows:
    _, first, place = np.unique(rows.unit, return_index=True, return_inverse=True)
    return rows[rows.time - rows.time[first][place] >= burn_in]
