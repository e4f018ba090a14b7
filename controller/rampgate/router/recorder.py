"""Folds one run's metric values into the batch that is being drafted."""

import math
import pickle
from collections.abc import Iterable
from itertools import product

from msgspec import Struct

from rampgate.evidence.batch import BadEvent, Impression, bin_of
from rampgate.metrics.errors import error_value
from rampgate.metrics.exchange import Scores, succeeded
from rampgate.metrics.latency import slow_value
from rampgate.router.call import BackendCall
from rampgate.router.draft import Sheet
from rampgate.router.outbox import BatchQueue
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.units import unit_reader
from rampgate.scoring.scorer import Scorer
from rampgate.spec.state import CANDIDATE, Run

_NOT_FROM_ANSWERS = ("errors", "outcome", "prometheus")


class Entry(Struct, gc=False):
    """Whose values these are."""

    cohort: str
    unit: int
    time: float
    share: float | None
    counted: frozenset[int]
    """The metrics that have their values already."""


class Timed(Struct):
    """Scores that need no body."""

    scores: Scores
    answered: list[int]
    """The arms whose calls succeeded."""


class RunRecorder:
    def __init__(self, run: Run, outbox: BatchQueue, scoring: ScoringProcess) -> None:
        self.run, self.outbox, self.scoring = run.id, outbox, scoring
        self.plan = pickle.dumps(run.plan)
        """As the scoring process takes it."""
        scorer, metrics = Scorer(run.plan), run.plan.metrics
        self.reads_bodies, self.repeats = scorer.reads_bodies, scorer.repeats
        self.wants_sample = scorer.wants_sample
        self.next_draw = 0.0
        """Until this time, no further answer needs to be kept."""
        self.read_unit = unit_reader(run.plan.unit)
        self.failing = run.plan.failing_statuses
        self._metrics, self._width = metrics, 2 * len(metrics)
        self._errors = {i: m.errors.codes for i, m in enumerate(metrics) if m.errors}
        latencies = {i: m.latency.of for i, m in enumerate(metrics) if m.latency}
        self.first_token = {i for i, of in latencies.items() if of == "firstToken"}
        self._latencies = [i for i in latencies if i not in self.first_token]
        self._plain_statuses = frozenset(() if self.reads_bodies else range(200, 400)).difference(
            *self._errors.values()
        )
        self.update(run)
        if self.reads_bodies:
            scoring.start()

    def records(self, run: Run) -> bool:
        return run.id == self.run and run.plan == self.run_now.plan

    def update(self, run: Run) -> None:
        self.run_now, self.measuring = run, run.measuring
        self.thresholds = {
            index: limit.threshold
            for index, metric in enumerate(self._metrics)
            if (limit := run.limits.get(metric.name)) and limit.threshold is not None
        }
        self._fast = min(self.thresholds.values(), default=math.inf)
        self._plain_slots = [2 * index for index in (*self._errors, *self.thresholds)]

    def _sheet(self, cohort: str) -> Sheet:
        return self.outbox.drafts[self.run].sheets[cohort]

    def is_plain(self, call: BackendCall) -> bool:
        """Whether the call is a zero on every metric, as nearly all are."""
        return (
            call.status in self._plain_statuses
            and call.seconds * 1000 <= self._fast
            and not (call.failure or call.abandoned)
        )

    def add_plain(self, cohort: str, unit: int, arm: int, time: float, seconds: float) -> None:
        sheet = self.outbox.drafts[self.run].sheets[cohort]
        sheet.requests[arm] += 1
        values = sheet.values(unit, arm, time, self._width)
        for slot in self._plain_slots:
            values[slot] += 1
        for index in self._latencies:
            sheet.histograms[index][arm][bin_of(seconds * 1000)] += 1

    def enrol(self, entry: Entry, arms: Iterable[int]) -> None:
        for arm in arms:
            self._sheet(entry.cohort).values(entry.unit, arm, entry.time, self._width)

    def count_requests(self, cohort: str, calls: dict[int, BackendCall]) -> None:
        for arm, call in calls.items():
            self._sheet(cohort).requests[arm] += call.sent

    def without_bodies(self, calls: dict[int, BackendCall]) -> Timed:
        timed = Timed(Scores(), [])
        for arm, call in calls.items():
            values = timed.scores.values[arm] = [None] * len(self._metrics)
            ending = call.status, call.failure is not None, call.abandoned
            whole, milliseconds = (
                succeeded(*ending, self.failing),
                call.seconds * 1000,
            )
            timed.answered += [arm] * whole
            for index, statuses in self._errors.items():
                values[index] = error_value(*ending, statuses)
            for index in self._latencies:
                values[index] = slow_value(milliseconds, self.thresholds.get(index), whole)
                timed.scores.bins += [(index, arm, bin_of(milliseconds))] * whole
        return timed

    def add(self, entry: Entry, timed: Timed) -> None:
        self._add_scores(entry, timed.scores)

    def add_scored(self, entry: Entry, timed: Timed, scores: Scores | None, size: int) -> None:
        """With no scores, the scorer hung on this exchange or died of it."""
        if scores is None:
            scores = timed.scores
            scores.unreadable = [
                (index, arm)
                for index, metric in enumerate(self._metrics)
                if metric.kind not in _NOT_FROM_ANSWERS and index not in self._latencies
                for arm in timed.answered
            ]
        self._add_scores(entry, scores)
        self.outbox.drafts[self.run].batch.predictions += scores.predictions
        self.add_sample(scores, size)

    def add_sample(self, scores: Scores | None, size: int) -> None:
        if scores and scores.sample:
            self.outbox.drafts[self.run].add_sample(scores.sample)
        if scores and (scores.sample or scores.predictions):
            self.outbox.grew(self.run, size)

    def add_impression(self, impression: Impression) -> None:
        self.outbox.drafts[self.run].batch.impressions.append(impression)
        self.outbox.grew(self.run, sum(map(len, impression.teams)) + 4 * len(impression.teams))

    def _add_scores(self, entry: Entry, scores: Scores) -> None:
        self.enrol(entry, scores.values)
        for index in range(len(self._metrics)):
            known = {arm: v for arm, row in scores.values.items() if (v := row[index]) is not None}
            # A pair counts in both arms or in neither, or the arms would see different requests.
            if len(known) == len(scores.values) and index not in entry.counted:
                self.add_values(entry, index, known)
        sheet = self._sheet(entry.cohort)
        for index, arm, name in scores.bins:
            sheet.histograms[index][arm][name] += 1
        for index, arm in scores.unreadable:
            sheet.unreadable[index][arm] += 1
        for index, (arm, row) in product(self._errors, scores.values.items()):
            if row[index] is None:  # The client left before any answer.
                sheet.unreadable[index][arm] += 1

    def add_values(self, entry: Entry, index: int, by_arm: dict[int, float]) -> None:
        """One metric's value for a request, or its two for a pair."""
        sheet, metric = self._sheet(entry.cohort), self._metrics[index]
        for arm, value in by_arm.items():
            values = sheet.values(entry.unit, arm, entry.time, self._width)
            values[2 * index] += 1
            values[2 * index + 1] += value
        if entry.share is None or not (metric.is_rate and metric.margin):
            return
        # Where both arms of a pair are bad, neither is at fault.
        bad = [arm for arm, value in by_arm.items() if metric.is_bad(value)]
        if len(bad) == 1:
            sheet.strike(BadEvent(index, entry.unit, bad[0], entry.share, entry.time))
            if bad[0] >= CANDIDATE:
                self.outbox.urgent.set()
