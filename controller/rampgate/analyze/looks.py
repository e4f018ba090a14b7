"""The looks that a live run would have taken as a log's rows came in."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rampgate.analyze.experiment_log import ExperimentLog, Places
from rampgate.analyze.metric_columns import MetricColumn, unit_totals
from rampgate.analyze.running_sums import MeasuredLog, RunningSums
from rampgate.analyze.windows import LogWindows
from rampgate.decision.conclude import Conclusion, conclude
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.facts.grounds import Blocked
from rampgate.metrics.comparable import ARMS
from rampgate.spec.reasons import Urgency
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.accumulate import Floats
from rampgate.stats.sequential import sample_ratio_alarm

LOOKS = 200


@dataclass(frozen=True, slots=True)
class PastLook:
    time: float
    units: int
    """In both arms."""
    conclusion: Conclusion
    alarm: bool
    """Whether the sample-ratio alarm rang."""

    @property
    def kind(self) -> str:
        return self.conclusion.decision.kind

    @property
    def held_by_fault(self) -> bool:
        """For more than a lack of evidence."""
        grounds = self.conclusion.decision.grounds
        blockers = grounds.blockers if isinstance(grounds, Blocked) else ()
        return any(blocker.urgency < Urgency.EVIDENCE for blocker in blockers)


def take_looks(measured: MeasuredLog, log: ExperimentLog, split: float) -> list[PastLook]:
    """They are evenly spread over the rows, and closer at first, where an outage shows. The last
    is the look at the whole file."""
    assert log.time is not None
    order = np.argsort(log.time)
    shares = np.append(np.geomspace(1e-4, 0.1, LOOKS // 4), np.linspace(0.1, 1, LOOKS * 3 // 4))
    times = np.unique(log.time[order[np.ceil(shares * (len(order) - 1)).astype(int)]])
    cohorts = [*_sums_on_the_way(measured, log, order, times[:-1], split), measured.sums]
    if log.dated:
        _add_windows(measured, LogWindows(log, order, split), times, cohorts)
    looks = []
    for time, sums in zip(times.tolist(), cohorts, strict=True):
        final = sums is measured.sums
        conclusion = conclude(measured.plan, measured.limits, sums, split, final)
        alarm = sample_ratio_alarm(sums.enrolled[CONTROL], sums.enrolled[CANDIDATE], split)
        looks.append(PastLook(time, sum(sums.enrolled.values()), conclusion, alarm))
    return looks


def last_look(looks: list[PastLook], deadline: float | None) -> PastLook:
    """Where a live run would have ended, or been held for good: by a split that broke, which
    later units can hide but not mend, or by a fault that lasted until its deadline."""
    for look, following in pairwise(looks):
        out_of_time = deadline is not None and look.time <= deadline < following.time
        if look.kind != "hold" or look.alarm or (out_of_time and look.held_by_fault):
            return look
    return looks[-1]


def deciding_look(looks: list[PastLook], deadline: float | None) -> PastLook:
    """The whole file's, unless a run that lasted as long could not have come to it."""
    whole = looks[-1]
    if whole.kind == "rollback":
        return whole
    if rolled_back := next((look for look in looks if look.kind == "rollback"), None):
        return rolled_back
    if whole.alarm:
        return whole
    last = last_look(looks, deadline)
    return last if last.kind == "hold" else next((look for look in looks if look.alarm), whole)


def _add_windows(
    measured: MeasuredLog, windows: LogWindows, times: Floats, cohorts: list[CohortSums]
) -> None:
    for index, column in enumerate(measured.columns):
        if column.metric.margin and not column.per_unit:
            cohorts[-1].metrics[index].windows = windows.open_at_end(column)
            for end, window in windows.worst(column, measured.limits[column.metric.name].amount):
                cohorts[np.searchsorted(times, end)].metrics[index].closed.append(window)


def _sums_on_the_way(
    measured: MeasuredLog, log: ExperimentLog, order: Places, times: Floats, split: float
) -> list[CohortSums]:
    assert log.time is not None and log.first_seen is not None
    cohorts = [CohortSums.empty(measured.plan) for _ in times]
    for arm, rows in zip(ARMS, log.by_arm(order), strict=True):
        arrivals = log.units_of[arm][np.argsort(log.first_seen[log.units_of[arm]])]
        enrolled = np.searchsorted(log.first_seen[arrivals], times, side="right")
        for cohort, count in zip(cohorts, enrolled.tolist(), strict=True):
            cohort.enrolled[arm] = count
        news = [(new, *log.units_among(new)) for new in _by_look(rows, log.time[rows], times)]
        for index, column in enumerate(measured.columns):
            if column.per_unit:
                values = _closed_units(column, arrivals, times)
            else:
                values = ((u, *unit_totals(place, column.values[new])) for new, u, place in news)
            running = RunningSums(column, arm)
            for cohort, added, (new, _, _) in zip(cohorts, values, news, strict=True):
                running.add_values(*added)
                running.add_rows(new)
                running.write(cohort.metrics[index], split)
    return cohorts


def _by_look(places: Places, their_times: Floats, looks: Floats) -> list[Places]:
    """Of places in the order of their times: those that each look is the first to see."""
    return np.split(places, np.searchsorted(their_times, looks, side="right"))[:-1]


def _closed_units(
    column: MetricColumn, arrivals: Places, looks: Floats
) -> Iterator[tuple[Places, Floats, Floats]]:
    """A unit counts once its window has closed, so outcomes gain nothing by coming sooner."""
    assert column.log.first_seen is not None
    n, y = column.totals()
    window = 0 if column.log.age is None else column.metric.source.delay
    for units in _by_look(arrivals, column.log.first_seen[arrivals] + window, looks):
        yield units, n[units], y[units]
