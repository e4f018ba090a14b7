"""What the exchanges of one run share: its metrics, thresholds, trips and next batch."""

import math
import pickle
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from msgspec import Struct

from rampgate.evidence.builder import BatchBuilder, CohortBuilder
from rampgate.metrics.exchange import Scores
from rampgate.responses.parse import PARSERS
from rampgate.router.answer_kinds import AnswerKinds
from rampgate.router.body_tests import is_plain_json, is_plain_prediction
from rampgate.router.calls import BackendCall
from rampgate.router.diversion import Diversion
from rampgate.router.endings import CallEnding, ending_of
from rampgate.router.exchange import is_compressed
from rampgate.router.plain_answers import PlainAnswers, PlainAnswersByPath
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.ship import BatchQueue
from rampgate.scoring.scorer import Scorer
from rampgate.spec.state import BAKE_SUFFIX, CANDIDATE, CONTROL, UNENROLLED, Run

_PROBLEM_LASTS = 600.0
_ORDINARY_ANSWERS = 40
"""How many of stable's answers the scorer reads at the start, even if they are plain."""


class ExchangeKey(Struct, gc=False):
    """Where an exchange's values go. It waits for the scorer, so it holds no body."""

    cohort: str
    share: float
    unit: int
    time: float


class RunRecorder:
    def __init__(
        self,
        run: Run,
        queue: BatchQueue,
        scoring: ScoringProcess,
        stable_kinds: AnswerKinds,
        may_trip: bool,
    ) -> None:
        self.run_id = run.id
        self.compared_run = run.id.removesuffix(BAKE_SUFFIX)
        """A bake sees none of stable's answers, so it goes by those of the run that promoted."""
        self.counts_anonymous = run.id != self.compared_run and run.plan.unit.request is None
        """In a bake the promoted version serves requests with no unit id, which it never met in
        its run. Each is then a unit of its own."""
        self.queue = queue
        self.plan = run.plan
        self.scoring = scoring
        self.score = partial(scoring.submit, pickle.dumps(run.plan))
        self.diversion = Diversion(run, queue, may_trip)
        self.reads_candidate = False
        """The last body of a candidate's that was read held a failure, so a trip needs the next."""
        self.kinds: dict[int, AnswerKinds] = defaultdict(partial(AnswerKinds, stable_kinds))
        self.kinds[CONTROL] = self.kinds[UNENROLLED] = stable_kinds
        self._arms = [version.identity for version in run.arms]
        self._candidate = run.candidate.name
        self._unpatched_at = -math.inf

        scorer = Scorer(run.plan)
        self.repeats = scorer.repeats
        self.wants_sample = scorer.wants_sample
        self.next_draw = 0.0
        """Until this time, no further response needs to be kept."""
        self.body_metrics = [kind.index for kind in scorer.kinds if kind.reads_body]
        bodiless = [kind for kind in scorer.kinds if not kind.reads_body]
        self.errors = {kind.index: kind.source.codes for kind in bodiless if kind.metric.errors}
        self.latencies = [kind.index for kind in bodiless if kind.metric.latency]
        self._has_form = PARSERS[run.plan.protocol].reports_errors
        self.reads_bodies = self._has_form or bool(self.body_metrics)
        kserve = run.plan.protocol == "kserve"
        self.plain = PlainAnswersByPath(is_plain_prediction if kserve else is_plain_json)
        self._ordinary_wanted = _ORDINARY_ANSWERS
        self._next_ordinary = 0.0
        self._failing = run.plan.failing_statuses
        plain = frozenset(() if self.reads_bodies else (200, 201))
        self._plain_statuses = plain.difference(*self.errors.values())
        self.update(run)
        scoring.start()

    def records(self, run: Run) -> bool:
        """A bandit's pick numbers the arms anew, so their trips and kinds must begin again."""
        arms = [version.identity for version in run.arms]
        return run.id == self.run_id and run.plan == self.plan and arms == self._arms

    def update(self, run: Run) -> None:
        self.measuring = run.measuring
        self.thresholds = {
            index: limit.threshold
            for index, metric in enumerate(self.plan.metrics)
            if (limit := run.limits.get(metric.name)) and limit.threshold is not None
        }
        self._least_threshold = min(self.thresholds.values(), default=math.inf) / 1000
        self.zero_metrics = [*self.errors, *self.thresholds]

    @property
    def problems(self) -> list[str]:
        if self.queue.clock.steady() - self._unpatched_at > _PROBLEM_LASTS:
            return self.diversion.problems
        unpatched = (
            f"the body or systemPrompt of {self._candidate} cannot be applied to requests that are "
            "not JSON objects, such as multipart forms, so they are no evidence for either arm"
        )
        return [*self.diversion.problems, unpatched]

    def note_unpatched(self) -> None:
        self._unpatched_at = self.queue.clock.steady()

    def cohort(self, name: str) -> CohortBuilder:
        open_batch = self.queue.open[self.run_id]
        if open_batch.builder is None:
            open_batch.builder = BatchBuilder(self.plan)
        return open_batch.builder[name]

    def is_plain_success(self, call: BackendCall, plain: PlainAnswers) -> bool:
        """Whether the call is a zero on every metric, as nearly all are."""
        return (
            call.status in self._plain_statuses
            and call.seconds <= self._least_threshold
            and not (call.failure or call.abandoned)
            and call.response is not None
            and call.response.length > 0
            and plain.is_plain(call.body if call.buffer else call.first_piece)
            and not is_compressed(call.response.headers)
        )

    def ending_of(self, arm: int, call: BackendCall) -> CallEnding:
        is_plain = None if self._has_form else self.plain[call.request.target].is_plain
        return ending_of(call, self._failing, self.kinds[arm], is_plain)

    def wants_ordinary(self, now: float) -> bool:
        """Whether the scorer is to read this answer of stable's, to learn what is usual."""
        if now < self._next_ordinary and not self._ordinary_wanted:
            return False
        self._next_ordinary = now + 1
        self._ordinary_wanted = max(self._ordinary_wanted - 1, 0)
        return self.scoring.jobs < 2 * _ORDINARY_ANSWERS

    def add_endings(
        self, key: ExchangeKey, endings: Mapping[int, CallEnding], were_unread: bool = False
    ) -> None:
        cohort = self.cohort(key.cohort)
        for arm, ended in endings.items():
            counts = cohort.endings[arm]
            counts.unread -= were_unread
            if ended.ending == "abandoned":
                cohort.add_abandoned(key.unit, arm, key.time, key.share)
                if arm >= CANDIDATE:
                    self.queue.urgent.set()
            else:
                setattr(counts, ended.ending, getattr(counts, ended.ending) + 1)

    def add_errors(
        self, key: ExchangeKey, endings: Mapping[int, CallEnding], weight: int = 1
    ) -> None:
        cohort = self.cohort(key.cohort)
        for index, statuses in self.errors.items():
            values = {arm: ended.error_value(statuses) for arm, ended in endings.items()}
            self.add_values(key, index, values, weight)
            for arm, ended in endings.items():
                if ended.ending == "unread":
                    cohort.unreadable[index][arm] += weight
        if all(ended.error_value(self._failing) is not None for ended in endings.values()):
            for arm, ended in endings.items():
                if 400 <= ended.status < 500 and ended.status in self._failing:
                    cohort.add_client_error(key.unit, arm, key.time, weight)

    def add_values(
        self, key: ExchangeKey, index: int, by_arm: Mapping[int, float | None], weight: int = 1
    ) -> None:
        """A pair counts in both arms or in neither, or the arms would see different requests."""
        known = {arm: value for arm, value in by_arm.items() if value is not None}
        if len(known) < len(by_arm):
            return
        cohort = self.cohort(key.cohort)
        at_fault = cohort.add(index, key.unit, key.time, known, key.share, weight)
        if at_fault is not None and at_fault >= CANDIDATE:
            self.queue.urgent.set()

    def add_sample(self, scores: Scores | None, size: int) -> None:
        if scores and scores.sample:
            self.queue.open[self.run_id].add_sample(scores.sample)
        if scores and (scores.sample or scores.predictions):
            self.queue.grew(self.run_id, size)
