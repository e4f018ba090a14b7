"""The windows that a live run's sums would have had, of a log with dates.

A long log has millions. The few that can change a decision are built: those that are open at its
end, and of each length the one in which the candidate did worst.
"""

from collections.abc import Iterator

import numpy as np

from rampgate.analyze.experiment_log import ExperimentLog, Places
from rampgate.analyze.metric_columns import MetricColumn, totals_by, unit_totals
from rampgate.evidence.cohort_sums import WINDOW_MINUTES, Window
from rampgate.metrics.comparable import ARMS, has_bad_event
from rampgate.stats.accumulate import sums_of


class LogWindows:
    def __init__(self, log: ExperimentLog, order: Places, split: float) -> None:
        """`order` has the rows by their times."""
        assert log.time is not None
        self._log = log
        self._order = order
        self._split = split
        self._times = log.time[order]
        minutes = (self._times / 60).astype(np.int64) + 1
        begins = np.diff(minutes, prepend=0) > 0
        self._minutes = minutes[begins]
        """Those that have rows."""
        self._bounds = np.append(np.flatnonzero(begins), len(order))
        """Where each begins in `order`."""
        self._cells = np.empty(len(order), np.intp)
        """By row: its minute and its arm, as one number."""
        self._cells[order] = 2 * (np.cumsum(begins) - 1) + log.arm[order]
        self._spans: dict[tuple[int, int], list[tuple[Places, Places]]] = {}

    def open_at_end(self, column: MetricColumn) -> list[Window]:
        last = int(self._minutes[-1])
        return [self._window(column, size, last - last % size) for size in WINDOW_MINUTES]

    def worst(self, column: MetricColumn, margin: float) -> Iterator[tuple[float, Window]]:
        """Those that are past the margin, each with the time of its last row."""
        totals = unit_totals(self._cells, column.values, 2 * len(self._minutes))
        for size in WINDOW_MINUTES:
            starts = self._minutes - self._minutes % size
            begins = np.diff(starts, prepend=-1) > 0
            window = np.cumsum(begins) - 1
            n, y = (np.array([totals_by(window, each[arm::2]) for arm in ARMS]) for each in totals)
            control, candidate = y / np.maximum(n, 1)
            excess = column.metric.harm(1.0) * (candidate - control) - margin
            # In proportion to the standard errors by which it is past the margin.
            score = excess * np.sqrt(n.prod(axis=0) / np.maximum(n.sum(axis=0), 1))
            if score.max() > 0:
                start = int(starts[begins][score.argmax()])
                _, end = self._span(size, start)
                yield self._times[end - 1], self._window(column, size, start)

    def _span(self, size: int, start: int) -> tuple[int, int]:
        first, end = self._bounds[np.searchsorted(self._minutes, [start, start + size])]
        return first, end

    def _window(self, column: MetricColumn, size: int, start: int) -> Window:
        assert self._log.time is not None
        span = self._span(size, start)
        if span not in self._spans:
            by_arm = self._log.by_arm(self._order[slice(*span)])
            self._spans[span] = [(rows, self._log.units_among(rows)[1]) for rows in by_arm]
        window = Window(size, start, bad_events={self._split: {}})
        for arm, (rows, place) in zip(ARMS, self._spans[span], strict=True):
            values = column.values[rows]
            n, y = unit_totals(place, values)
            window.totals[arm] = (float(n.sum()), float(y.sum()))
            window.bad_events[self._split][arm] = int(has_bad_event(column.metric, n, y).sum())
            if n.max(initial=0) > 1:
                times = np.where(np.isnan(values), np.inf, self._log.time[rows])
                earliest = np.full(len(n), np.inf)
                np.minimum.at(earliest, place, times)
                first = times == earliest[place]
                n, y = unit_totals(place[first], values[first])
            window.firsts[arm] = sums_of(n, y)
        return window
