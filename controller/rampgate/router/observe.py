"""Follows each exchange that is evidence, and records its values in the run's next batch."""

import math
import pickle
from functools import partial

from msgspec import Struct

from rampgate.evidence.batch import Impression, bin_of
from rampgate.evidence.builder import BatchBuilder, CohortBuilder
from rampgate.metrics.errors import error_value
from rampgate.metrics.exchange import ArmResponse, Exchange, Scores, succeeded
from rampgate.metrics.latency import slow_value
from rampgate.router.calls import BackendCall
from rampgate.router.exchange import header
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.ship import BatchQueue
from rampgate.routing import BASELINE
from rampgate.scoring.scorer import Scorer
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Run

_DRAW_INTERVAL = 0.1


class ExchangeKey(Struct, gc=False):
    """Where an exchange's values go. It waits for the scorer, so it holds no body."""

    cohort: str
    share: float
    unit: int
    time: float
    counted: frozenset[int] = frozenset()
    """The metrics that have their values already."""


class ExchangeObserver(Struct, eq=False):
    """Follows one exchange until each of its calls has ended. It belongs to the run, the cohort
    and the share under which it began."""

    recorder: "RunRecorder"
    cohort: str
    share: float
    unit: int
    unit_id: bytes
    time: float
    live: BackendCall
    arm: int = CONTROL
    """The live call's."""
    mirrors: tuple[BackendCall, ...] = ()
    """In a pair: the candidate's call, and then any second one of stable's."""
    drawn: bool = False
    enrolled: bool = False
    counted: frozenset[int] = frozenset()
    """The latency metrics that were counted before the end."""

    def draw(self) -> None:
        """Have the response kept if it is to be scored, or to be offered for capture."""
        recorder = self.recorder
        if recorder.reads_bodies:
            self.live.keeps_body = True
        elif self.arm != UNENROLLED:
            self.drawn = self.live.keeps_body = recorder.wants_sample(self.time, False)
            recorder.next_draw = 0 if self.drawn else self.time + _DRAW_INTERVAL

    def waiting(self, now: float) -> None:
        """Enrol the unit, and count a call as slow as soon as it is, so that a candidate that
        hangs neither skews the sample ratio nor hides until its timeout."""
        if not self.enrolled:
            self._enrol()
        for index, threshold in self.recorder.thresholds.items():
            if index not in self.counted and (values := self._slowness(index, threshold, now)):
                self.counted |= {index}
                self.recorder.add_values(self._key(), index, values)

    def _slowness(self, index: int, threshold: float, now: float) -> dict[int, float] | None:
        """Each arm's value, once one is slow and all are certain."""
        to_first_token = index in self.recorder.body_metrics
        values = {}
        for arm, call in self._calls().items():
            late = ((call.finished or now) - call.started) * 1000 > threshold
            if late and not (to_first_token and call.pieces) and not call.awaits_client():
                values[arm] = 1.0
            elif not late and call.finished and self.recorder.succeeded(call):
                values[arm] = 0.0
            else:
                return None
        return values if any(values.values()) else None

    def ended(self, call: BackendCall) -> None:
        recorder, live, mirrors = self.recorder, self.live, self.mirrors
        if mirrors and not (live.finished and mirrors[0].finished and mirrors[-1].finished):
            return
        uneventful = not self.drawn and recorder.is_fast_success(live)
        if not uneventful or (mirrors and not recorder.is_fast_success(mirrors[0])):
            self._record()
            return
        cohort = recorder.cohort(self.cohort)
        zeros, timed = recorder.zero_metrics, recorder.latencies
        cohort.add_success(self.unit, self.arm, self.time, live.seconds, zeros, timed)
        if mirrors:
            cohort.add_success(self.unit, CANDIDATE, self.time, mirrors[0].seconds, zeros, timed)

    def _record(self) -> None:
        recorder = self.recorder
        calls = self._calls()
        for arm, call in calls.items():
            recorder.cohort(self.cohort).requests[arm] += call.sent
        scores = recorder.scores_without_bodies(calls)
        if recorder.reads_bodies:
            self._enrol()
            on_scored = partial(recorder.add_scored, self._key(), scores)
            if not recorder.score(self._exchange(), on_scored):
                recorder.queue.count_lost(recorder.run_id)
            return
        recorder.add_scores(self._key(), scores)
        failed = not all(call.abandoned or recorder.succeeded(call) for call in calls.values())
        capturable = self.cohort != BASELINE and self.arm != UNENROLLED
        if self.drawn or (failed and capturable and recorder.wants_sample(self.time, True)):
            recorder.score(self._exchange(), recorder.add_sample)

    def record_impression(self, teams: dict[str, int]) -> None:
        impression = Impression(
            self.live.request.id.decode(), self.cohort, self.unit, self.time, teams
        )
        queue, run_id = self.recorder.queue, self.recorder.run_id
        queue.open[run_id].batch.impressions.append(impression)
        queue.grew(run_id, sum(map(len, teams)) + 4 * len(teams))

    def _enrol(self) -> None:
        self.enrolled = True
        for arm in self._calls():
            self.recorder.cohort(self.cohort).enrol(self.unit, arm, self.time)

    def _calls(self) -> dict[int, BackendCall]:
        if self.mirrors:
            return {CONTROL: self.live, CANDIDATE: self.mirrors[0]}
        return {self.arm: self.live}

    def _key(self) -> ExchangeKey:
        return ExchangeKey(self.cohort, self.share, self.unit, self.time, self.counted)

    def _exchange(self) -> Exchange:
        request = self.live.request
        return Exchange(
            request.id.decode(),
            self.cohort,
            self.unit,
            self.time,
            request.target.decode(errors="replace"),
            request.body,
            [_arm_response(arm, call) for arm, call in self._calls().items()],
            repeat=self.mirrors[1].raw_response() if len(self.mirrors) > 1 else None,
            thresholds=self.recorder.thresholds,
            body_encoding=header(request.headers, "content-encoding"),
            unit_text=self.unit_id,
            capture=self.cohort != BASELINE,
        )


def _arm_response(arm: int, call: BackendCall) -> ArmResponse:
    prices = call.target.backend.prices
    per_million = (prices.input, prices.output) if prices else None
    return ArmResponse(arm, call.target.name, call.raw_response(), per_million)


class RunRecorder:
    """What the exchanges of one run share: its metrics, its thresholds and its next batch."""

    def __init__(self, run: Run, queue: BatchQueue, scoring: ScoringProcess) -> None:
        self.run_id = run.id
        self.queue = queue
        self.plan = run.plan
        self.score = partial(scoring.submit, pickle.dumps(run.plan))
        scorer = Scorer(run.plan)
        self.reads_bodies = scorer.reads_bodies
        self.repeats = scorer.repeats
        self.wants_sample = scorer.wants_sample
        self.next_draw = 0.0
        """Until this time, no further response needs to be kept."""
        self.body_metrics = [kind.index for kind in scorer.kinds if kind.reads_body]
        bodiless = [kind for kind in scorer.kinds if not kind.reads_body]
        self._errors = {kind.index: kind.source.codes for kind in bodiless if kind.metric.errors}
        self.latencies = [kind.index for kind in bodiless if kind.metric.latency]
        self._failing = run.plan.failing_statuses
        good = frozenset(() if self.reads_bodies else range(200, 400))
        self._good_statuses = good.difference(*self._errors.values())
        self.update(run)
        if self.reads_bodies:
            scoring.start()

    def records(self, run: Run) -> bool:
        return run.id == self.run_id and run.plan == self.plan

    def update(self, run: Run) -> None:
        self.measuring = run.measuring
        self.thresholds = {
            index: limit.threshold
            for index, metric in enumerate(self.plan.metrics)
            if (limit := run.limits.get(metric.name)) and limit.threshold is not None
        }
        self._least_threshold = min(self.thresholds.values(), default=math.inf)
        self.zero_metrics = [*self._errors, *self.thresholds]

    def observe_baseline(self, live: BackendCall, unit: int, unit_id: bytes, time: float) -> None:
        """Count stable's response once more, among all of stable's traffic."""
        live.observers += (ExchangeObserver(self, BASELINE, 0.0, unit, unit_id, time, live),)
        live.keeps_body |= self.reads_bodies

    def cohort(self, name: str) -> CohortBuilder:
        open_batch = self.queue.open[self.run_id]
        if open_batch.builder is None:
            open_batch.builder = BatchBuilder(self.plan)
        return open_batch.builder[name]

    def succeeded(self, call: BackendCall) -> bool:
        return succeeded(call.status, call.failure is not None, call.abandoned, self._failing)

    def is_fast_success(self, call: BackendCall) -> bool:
        """Whether the call is a zero on every metric, as nearly all are."""
        return (
            call.status in self._good_statuses
            and call.seconds * 1000 <= self._least_threshold
            and not (call.failure or call.abandoned)
        )

    def scores_without_bodies(self, calls: dict[int, BackendCall]) -> Scores:
        """On a metric that needs a body, each success counts as unreadable."""
        scores = Scores()
        for arm, call in calls.items():
            values = scores.values[arm] = [None] * len(self.plan.metrics)
            whole = self.succeeded(call)
            milliseconds = call.seconds * 1000
            for index, statuses in self._errors.items():
                broken = call.failure is not None
                values[index] = error_value(call.status, broken, call.abandoned, statuses)
            for index in self.latencies:
                values[index] = slow_value(milliseconds, self.thresholds.get(index), whole)
            if whole:
                scores.bins += [(index, arm, bin_of(milliseconds)) for index in self.latencies]
                scores.unreadable += [(index, arm) for index in self.body_metrics]
        return scores

    def add_scored(
        self, key: ExchangeKey, without_bodies: Scores, scores: Scores | None, size: int
    ) -> None:
        """With no scores, the scorer hung on this exchange or died of it."""
        scores = scores or without_bodies
        self.add_scores(key, scores)
        self.queue.open[self.run_id].batch.predictions += scores.predictions
        self.add_sample(scores, size)

    def add_sample(self, scores: Scores | None, size: int) -> None:
        if scores and scores.sample:
            self.queue.open[self.run_id].add_sample(scores.sample)
        if scores and (scores.sample or scores.predictions):
            self.queue.grew(self.run_id, size)

    def add_scores(self, key: ExchangeKey, scores: Scores) -> None:
        cohort = self.cohort(key.cohort)
        for arm, row in scores.values.items():
            cohort.enrol(key.unit, arm, key.time)
            for index in self._errors:
                if row[index] is None:  # The client left before any response.
                    cohort.unreadable[index][arm] += 1
        for index in range(len(self.plan.metrics)):
            known = {arm: v for arm, row in scores.values.items() if (v := row[index]) is not None}
            # A pair counts in both arms or in neither, or the arms would see different requests.
            if len(known) == len(scores.values) and index not in key.counted:
                self.add_values(key, index, known)
        for index, arm, name in scores.bins:
            cohort.histograms[index][arm][name] += 1
        for index, arm in scores.unreadable:
            cohort.unreadable[index][arm] += 1

    def add_values(self, key: ExchangeKey, index: int, by_arm: dict[int, float]) -> None:
        at_fault = self.cohort(key.cohort).add(index, key.unit, key.time, by_arm, key.share)
        if at_fault is not None and at_fault >= CANDIDATE:
            self.queue.urgent.set()
