"""The sums that a simulated cohort's rows add up to at each look.

`evidence.fold` takes one batch at a time, which is too slow for thousands of runs. This gets the
same sums for many looks at once from running totals, and a test holds the two equal.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rampgate.evidence.batch import Endings, bin_value
from rampgate.evidence.cohort_sums import BadEventCounts, HeavyUnit, MetricSums, UnitTotals
from rampgate.evidence.fold import HEAVIEST_KEPT, HEAVY
from rampgate.metrics.comparable import ARMS
from rampgate.simulate.sampled_rows import SampledRows, running_totals
from rampgate.simulate.sampled_windows import WindowClock, WindowedRows, windows_by_look
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from rampgate.stats.accumulate import Floats, Ints
from rampgate.stats.distributions import Bins
from rampgate.stats.sums import Sums

_EVERY_ARM = (UNENROLLED, *ARMS)


class SampledMetricSums(MetricSums):
    """Its histograms are rows of one array, so that no look has to sort them."""

    bin_values: Floats | None = None
    bin_counts: Ints | None = None
    """By arm, from the unenrolled on, and by bin."""

    def bins(self, *arms: int) -> Bins:
        if self.bin_values is None or self.bin_counts is None:
            return []
        counts = np.asarray(sum(self.bin_counts[arm - UNENROLLED] for arm in arms))
        (filled,) = counts.nonzero()
        return list(zip(self.bin_values[filled].tolist(), counts[filled].tolist(), strict=True))


@dataclass(frozen=True, slots=True)
class Timings:
    """For each request that was timed: when it began, its arm and its histogram bin."""

    time: Floats
    arm: Ints
    bin: Ints

    def until(self, time: float) -> "Timings":
        end = np.searchsorted(self.time, time, side="right")
        return Timings(self.time[:end], self.arm[:end], self.bin[:end])


class SampledMetric:
    """One metric's rows, and the bad events among them."""

    def __init__(self, rows: SampledRows, bad_events: SampledRows) -> None:
        self._rows = rows
        self._bad_events = bad_events
        self._arms = {arm: rows[(rows.arm == arm) & (rows.n > 0)] for arm in ARMS}

    @property
    def ticks(self) -> Floats:
        """The times that move its windows on."""
        return np.concatenate([rows.time for rows in (*self._arms.values(), self._bad_events)])

    def sums_by_look(self, looks: Floats) -> Iterator[SampledMetricSums]:
        """Without windows, histograms or heaviest units."""
        rows = self._rows
        arms = [unit_sums(self._arms[arm], looks).tolist() for arm in ARMS]
        outside = rows.arm == UNENROLLED
        unenrolled = running_totals([rows.n * outside, rows.y * outside], rows.seen(looks)).tolist()
        counts = _count_bad_events(self._bad_events.firsts(), looks)
        for control, candidate, (n, y), bad in zip(*arms, unenrolled, counts, strict=True):
            sums = {CONTROL: Sums(*control[:-2]), CANDIDATE: Sums(*candidate[:-2])}
            totals = {
                CONTROL: UnitTotals(int(control[-2]), control[-1]),
                CANDIDATE: UnitTotals(int(candidate[-2]), candidate[-1]),
            }
            yield SampledMetricSums(sums, (n, y), bad, unit_totals=totals)

    def whole_sums_by_look(
        self, looks: Floats, windowed: bool, timings: list[Timings], at_fault: int | None
    ) -> Iterator[SampledMetricSums]:
        """The failures of the unit `at_fault` have a 4xx status."""
        arms = {arm: WindowedRows(rows) for arm, rows in self._arms.items()}
        bad = WindowedRows(self._bad_events)
        windows = windows_by_look(arms, bad, WindowClock(self.ticks), looks) if windowed else None
        heaviest = {arm: _heaviest(rows, looks, at_fault) for arm, rows in self._arms.items()}
        histograms = _histograms(timings, looks)
        for look, sums in enumerate(self.sums_by_look(looks)):
            sums.heaviest = {arm: units[look] for arm, units in heaviest.items() if units[look]}
            if windows:
                sums.windows, sums.closed = next(windows)
            if histograms:
                sums.bin_values, sums.bin_counts = histograms[0], histograms[1][look]
            yield sums


def unit_sums(rows: SampledRows, looks: Floats) -> Floats:
    """For each look, the fields of `Sums` up to `high`, and then those of `UnitTotals`."""
    n, y = rows.n, rows.y
    had_n, had_y = rows.earlier_totals
    has_n, has_y = had_n + n, had_y + y
    growth = [had_n == 0, n, y, n * (had_n + has_n), y * (had_y + has_y), n * had_y + y * has_n]
    rose_above_zero = (has_y > 0) & (had_y <= 0)
    seen = rows.seen(looks)
    sums = np.zeros((len(looks), 14))
    sums[:, [0, 1, 2, 3, 4, 5, 12]] = running_totals([*growth, rose_above_zero], seen)
    means = has_y / has_n
    # An arm forgets its extremes for as long as it has only one unit.
    alone = np.append(rows.unit != rows.unit[:1], True).argmax() - 1
    for column, extreme in ((10, np.minimum), (11, np.maximum)):
        so_far = np.concatenate([[0], means[:alone], extreme.accumulate(means[alone:])])
        sums[:, column] = so_far[seen]
    sums[:, 13] = np.append(0, np.maximum.accumulate(np.abs(has_y)))[seen]
    return sums


def endings_by_look(
    visits: SampledRows, failed: Floats, looks: Floats
) -> Iterator[dict[int, Endings]]:
    """A visit has `n` requests, of which `y` were abandoned."""
    amounts = visits.n - visits.y - failed, failed, visits.y
    by_arm = [amount * (visits.arm == arm) for arm in _EVERY_ARM for amount in amounts]
    totals = running_totals(by_arm, visits.seen(looks)).astype(int).reshape(len(looks), -1, 3)
    for arms in totals.tolist():
        yield {arm: Endings(*ends) for arm, ends in zip(_EVERY_ARM, arms, strict=True) if any(ends)}


def abandoned_by_look(visits: SampledRows, ticks: Floats, looks: Floats) -> Iterator[MetricSums]:
    """Its windows begin with the first abandoned request, and then keep the metrics' `ticks`."""
    leaving = visits[visits.y > 0]
    began = leaving.time[0]
    clock = WindowClock(np.append(ticks[ticks >= began], leaving.time))
    counted = visits[visits.time >= began]
    by_arm = {arm: counted[counted.arm == arm] for arm in _EVERY_ARM}
    arms = {arm: WindowedRows(rows, clock.minutes(rows.time)) for arm, rows in by_arm.items()}
    windows = windows_by_look(arms, WindowedRows(leaving), clock, looks)
    counts = _count_bad_events(leaving.firsts(), looks)
    for bad, (running, closed) in zip(counts, windows, strict=True):
        yield MetricSums(bad_events=bad, windowed=True, windows=running, closed=closed)


def _count_bad_events(firsts: SampledRows, looks: Floats) -> list[BadEventCounts]:
    by_look: list[BadEventCounts] = [{} for _ in looks]
    seen = firsts.seen(looks)
    for share in np.unique(firsts.share).tolist():
        by_arm = [(firsts.share == share) & (firsts.arm == arm) for arm in _EVERY_ARM]
        totals = running_totals(by_arm, seen).astype(int).tolist()
        for counts, (outside, control, candidate) in zip(by_look, totals, strict=True):
            if outside or control or candidate:
                counts[share] = {UNENROLLED: outside, CONTROL: control, CANDIDATE: candidate}
    return by_look


def _heaviest(rows: SampledRows, looks: Floats, at_fault: int | None) -> list[list[HeavyUnit]]:
    """For each look, one arm's units with the most values."""
    had_n, had_y = rows.earlier_totals
    (heavy,) = np.nonzero(had_n + rows.n >= HEAVY)
    columns = rows.unit[heavy], had_n[heavy] + rows.n[heavy], had_y[heavy] + rows.y[heavy]
    totals = list(zip(*(column.tolist() for column in columns), strict=True))
    by_look = []
    kept: list[HeavyUnit] = []
    start = 0
    for end in np.searchsorted(heavy, rows.seen(looks)).tolist():
        if end > start:
            units = {unit.key: unit for unit in kept}
            for key, n, y in {row[0]: row for row in totals[start:end]}.values():
                units[key] = HeavyUnit(key, n, y, y if key == at_fault else 0)
            kept = sorted(units.values(), key=lambda unit: -unit.n)[:HEAVIEST_KEPT]
        by_look.append(kept)
        start = end
    return by_look


def _histograms(timings: list[Timings], looks: Floats) -> tuple[Floats, Ints] | None:
    """The bins' values, and their counts by look and arm."""
    timings = [each for each in timings if len(each.bin)]
    if not timings:
        return None
    low = min(int(each.bin.min()) for each in timings)
    high = max(int(each.bin.max()) for each in timings)
    shape = len(looks) + 1, len(_EVERY_ARM), high - low + 1
    cells = []
    for each in timings:
        new = np.diff(np.searchsorted(each.time, looks, "right"), prepend=0, append=len(each.time))
        look = np.repeat(np.arange(len(new)), new)
        cells.append((look * shape[1] + each.arm - UNENROLLED) * shape[2] + each.bin - low)
    counts = np.bincount(np.concatenate(cells), minlength=np.prod(shape)).reshape(shape)
    return np.array([bin_value(index) for index in range(low, high + 1)]), counts.cumsum(axis=0)
