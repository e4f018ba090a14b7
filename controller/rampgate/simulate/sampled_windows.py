"""The windows that restart, as `evidence.fold` would keep them if each burst were a batch.

A look reads every window's totals, but seldom the rest, so that is worked out when it is read.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from rampgate.evidence.cohort_sums import WINDOW_MINUTES, BadEventCounts, Window
from rampgate.simulate.sampled_rows import SampledRows
from rampgate.stats.accumulate import Floats, Ints
from rampgate.stats.sums import Sums

Position = tuple[int, float, float]
"""How many of an arm's rows have come, with their number of values and the total of those."""


class WindowClock:
    """It stands still between the times at which evidence comes, as `MetricSums.minute` does."""

    def __init__(self, ticks: Floats) -> None:
        self._ticks = np.sort(ticks, kind="stable")

    def minutes(self, times: Floats) -> Ints:
        """0 before the first tick, when there are no windows."""
        latest = np.append(-1.0, self._ticks)[np.searchsorted(self._ticks, times, side="right")]
        return np.asarray(latest // 60 + 1, np.int64)


class WindowedRows:
    """Rows, each with the minute in which it was counted."""

    def __init__(self, rows: SampledRows, minutes: Ints | None = None) -> None:
        """Without `minutes`, each row moves the clock to its own time."""
        self.rows = rows
        self._minutes = (rows.time / 60).astype(np.int64) + 1 if minutes is None else minutes
        self._firsts: dict[int, tuple[Ints, Floats, Floats]] = {}

    def positions(self, counts: Ints) -> list[Position]:
        n, y = self._running[:, counts].tolist()
        return list(zip(counts.tolist(), n, y, strict=True))

    def before(self, minutes: Ints) -> list[Position]:
        return self.positions(np.searchsorted(self._minutes, minutes))

    def firsts(self, size: int, start: int, end: int) -> Sums:
        """Of the rows from `start` to `end`, which are one window's, those first for their unit."""
        if size not in self._firsts:
            new = self._is_first(size)
            n, y = self.rows.n[new], self.rows.y[new]
            running = _running_sums([np.ones_like(n), n, y, n * n, y * y, n * y])
            self._firsts[size] = np.append(0, np.cumsum(new)), running, y / n
        counts, running, means = self._firsts[size]
        start, end = counts.item(start), counts.item(end)
        if start == end:
            return Sums()
        sums = Sums(*(running[:, end] - running[:, start]).tolist())
        means = means[start:end]
        sums.low, sums.high = means.item(means.argmin()), means.item(means.argmax())
        return sums

    def bad_events(self, minute: int, start: int, end: int) -> BadEventCounts:
        """The same rows, counted by share and arm. The window began at `minute`."""
        kinds, kind = self._shares_and_arms
        new = self._previous[start:end] < max(minute, 1)
        counts: BadEventCounts = {}
        for place, count in enumerate(np.bincount(kind[start:end][new]).tolist()):
            if count:
                share, arm = kinds[place]
                counts.setdefault(share, {})[arm] = count
        return counts

    def _is_first(self, size: int) -> NDArray[np.bool_]:
        return self._previous < np.maximum(self._minutes // size * size, 1)

    @cached_property
    def _running(self) -> Floats:
        return _running_sums([self.rows.n, self.rows.y])

    @cached_property
    def _previous(self) -> Ints:
        return self.rows.previous(self._minutes)

    @cached_property
    def _shares_and_arms(self) -> tuple[list[tuple[float, int]], Ints]:
        """Their combinations, and which of those each row has."""
        shares, share = np.unique(self.rows.share, return_inverse=True)
        arms, arm = np.unique(self.rows.arm, return_inverse=True)
        kinds = [(each, side) for each in shares.tolist() for side in arms.tolist()]
        return kinds, share * len(arms) + arm


class SampledWindow:
    """What a look reads of a `Window`."""

    def __init__(
        self,
        minutes: int,
        start: int,
        sources: tuple[Mapping[int, WindowedRows], WindowedRows],
        opening: tuple[Position, ...],
        closing: tuple[Position, ...],
    ) -> None:
        """The sources are each arm's values, and the bad events. Positions are in that order."""
        self.minutes = minutes
        self.start = start
        self._arms, self._bad = sources
        self._opening = opening
        self._closing = closing
        self.totals = {
            arm: (last[1] - first[1], last[2] - first[2])
            for arm, first, last in zip(self._arms, opening, closing, strict=False)
            if last[0] > first[0]
        }

    @cached_property
    def firsts(self) -> dict[int, Sums]:
        spans = zip(self._arms.items(), self._opening, self._closing, strict=False)
        return {
            arm: rows.firsts(self.minutes, first[0], last[0])
            for (arm, rows), first, last in spans
            if last[0] > first[0]
        }

    @cached_property
    def bad_events(self) -> BadEventCounts:
        return self._bad.bad_events(self.start, self._opening[-1][0], self._closing[-1][0])


def windows_by_look(
    arms: Mapping[int, WindowedRows], bad: WindowedRows, clock: WindowClock, looks: Floats
) -> Iterator[tuple[list[Window], list[Window]]]:
    """The open windows and the closed ones."""
    sources = arms, bad
    each = [*arms.values(), bad]
    minutes = clock.minutes(looks).tolist()
    every_minute = np.arange(minutes[-1] + 1)
    before = list(zip(*(rows.before(every_minute) for rows in each), strict=True))
    seen = zip(*(rows.positions(rows.rows.seen(looks)) for rows in each), strict=True)
    closed: dict[int, SampledWindow] = {}
    for minute, now in zip(minutes, seen, strict=True):
        windows = []
        for size in WINDOW_MINUTES if minute else ():
            start = minute - minute % size
            windows.append(SampledWindow(size, start, sources, before[start], now))
            last = start - size
            if last >= 0 and (size not in closed or closed[size].start != last):
                closed[size] = SampledWindow(size, last, sources, before[last], before[start])
        ended = [closed[size] for size in WINDOW_MINUTES if size in closed]
        yield cast("tuple[list[Window], list[Window]]", (windows, ended))


def _running_sums(amounts: list[Floats]) -> Floats:
    """Each amount's total over none of the rows, the first, the first two and so on."""
    running = np.zeros((len(amounts), len(amounts[0]) + 1))
    for line, amount in zip(running, amounts, strict=True):
        np.cumsum(amount, out=line[1:])
    return running
