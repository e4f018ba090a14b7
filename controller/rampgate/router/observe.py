"""Follows each exchange of a run until it ends, and has it counted and scored."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from rampgate.evidence.batch import Impression
from rampgate.metrics.exchange import ArmResponse, Exchange, Scores
from rampgate.router import limits
from rampgate.router.answer_kinds import AnswerKind
from rampgate.router.calls import BackendCall
from rampgate.router.ended_exchange import EndedExchange, headers_seen
from rampgate.router.endings import SUCCEEDED, UNREAD, CallEnding
from rampgate.router.exchange import HttpError, header
from rampgate.router.recorder import ExchangeKey, RunRecorder
from rampgate.routing import BASELINE
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED

_DRAW_INTERVAL = 0.1
_ABOUT_THE_CALLER = (401, 403, 429)
_DATA = AnswerKind.DATA


class ExchangeObserver(Struct, eq=False):
    """Follows one exchange until each of its calls has ended. It belongs to the run, the cohort
    and the share under which it began."""

    recorder: RunRecorder
    cohort: str
    share: float
    unit: int
    unit_id: bytes
    time: float
    live: BackendCall
    arm: int = CONTROL
    """The live call's."""
    ticket: int = 0
    """From the trip of its arm."""
    is_evidence: bool = True
    """If not, it has been counted already, and is followed only for a trip."""
    only_errors: bool = False
    """The other arm may have no request like it, so it gives no other metric a value."""
    checks_stable: bool = False
    """A trip waits to hear how it ends."""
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
        elif self.arm < CANDIDATE and recorder.wants_ordinary(self.time):
            self.drawn = self.live.keeps_body = True
        elif self.arm != UNENROLLED:
            self.drawn = self.live.keeps_body = recorder.wants_sample(self.time, False)
            if not self.drawn and self.arm == CONTROL:
                recorder.next_draw = self.time + _DRAW_INTERVAL

    def waiting(self, now: float) -> None:
        """Enrol the unit, and count a call as slow as soon as it is, so that a candidate that
        hangs neither skews the sample ratio nor hides until its timeout."""
        if not self.is_evidence:
            return
        if not self.enrolled:
            self._enrol()
        if self.only_errors:
            return
        for index, threshold in self.recorder.thresholds.items():
            if index not in self.counted and (values := self._slowness(index, threshold, now)):
                self.counted |= {index}
                self.recorder.add_values(self._key(), index, values)

    def _slowness(self, index: int, threshold: float, now: float) -> dict[int, float] | None:
        """Each arm's value, once one is slow and all are certain."""
        to_first_token = index in self.recorder.body_metrics
        values = {}
        for arm, call in self._calls().items():
            late = call.elapsed(now) * 1000 > threshold
            if late and not (to_first_token and call.pieces) and not call.awaits_client():
                values[arm] = 1.0
            elif not late and call.is_whole and call.status < 400:
                values[arm] = 0.0
            else:
                return None
        return values if any(values.values()) else None

    def ended(self, call: BackendCall) -> None:
        recorder, live, mirrors = self.recorder, self.live, self.mirrors
        if mirrors and not (live.finished and mirrors[0].finished and mirrors[-1].finished):
            return
        plain = recorder.plain[live.request.target]
        ordinary = self.is_evidence and not (self.drawn or self.only_errors)
        uneventful = ordinary and recorder.is_plain_success(live, plain)
        if not uneventful or (mirrors and not recorder.is_plain_success(mirrors[0], plain)):
            self._record()
            return
        cohort = recorder.cohort(self.cohort)
        zeros, timed = recorder.zero_metrics, recorder.latencies
        cohort.add_success(self.unit, self.arm, self.time, live.seconds, zeros, timed)
        recorder.kinds[self.arm].add(live.request.target, _DATA)
        plain.skipped[self.arm] += 1
        if mirrors:
            plain.skipped[CANDIDATE] += 1
            cohort.add_success(self.unit, CANDIDATE, self.time, mirrors[0].seconds, zeros, timed)
            recorder.kinds[CANDIDATE].add(live.request.target, _DATA)
        elif self.ticket and not recorder.diversion.watching:
            recorder.diversion.trips[self.arm].succeeded(self.ticket)
        elif tell_trip := self._trip_listener():
            tell_trip(SUCCEEDED)

    def refused(self, refusal: HttpError) -> None:
        """The router has answered the client itself, and made no call."""
        self.live.failure = str(refusal)
        self.live.failure_status = refusal.status
        self._record()

    def _record(self) -> None:
        recorder, calls = self.recorder, self._calls()
        endings = {arm: recorder.ending_of(arm, call) for arm, call in calls.items()}
        if self._is_refused_as_anonymous():
            endings[self.arm] = UNREAD
        exchange = EndedExchange(
            recorder,
            self._key(),
            endings,
            {} if self.only_errors else {arm: call.seconds * 1000 for arm, call in calls.items()},
            frozenset(arm for arm, call in calls.items() if call.abandoned),
            self.counted,
            self._trip_listener(),
        )
        if self.is_evidence:
            self._enrol()
            for arm, call in calls.items():
                recorder.cohort(self.cohort).requests[arm] += call.sent
            exchange.count_at_once()
            if exchange.in_body or recorder.body_metrics:
                exchange.weight = recorder.scoring.weight_of(self.live.request.id)
        submitted = self._submit(exchange)
        # A trip must not wait on a scorer that is stuck, and what is unread is no plain failure.
        stuck = recorder.scoring.delay > limits.SCORING_DELAY and not recorder.reads_candidate
        if not (submitted and exchange.in_body) or stuck:
            exchange.tell_trip(endings[self.arm])

    def _is_refused_as_anonymous(self) -> bool:
        """Any version would refuse it, and the run measured none like it."""
        anonymous = self.recorder.counts_anonymous and self.unit_id == self.live.request.id
        return anonymous and self.live.status in _ABOUT_THE_CALLER

    def _submit(self, exchange: EndedExchange) -> bool:
        """Whether the scorer will read it. An answer that its sample leaves out takes the plain
        ones before it along, so that the scorer sees each kind in its true share."""
        recorder = self.recorder
        plain = recorder.plain[self.live.request.target]
        needed = self._needs_scoring(exchange)
        if not (needed or exchange.in_body or recorder.reads_bodies):
            plain.skipped.update(arm for arm, end in exchange.endings.items() if end == SUCCEEDED)
            return False
        skipped = {arm: plain.skipped.pop(arm, 0) for arm in exchange.endings}

        only_errors = self.only_errors

        def on_scored(scores: Scores | None, size: int) -> None:
            if scores:
                plain.expect(scores.usual_field)
                if only_errors:
                    _drop_metrics(scores, recorder.body_metrics)
            exchange.count_scored(scores, size)

        urgent = bool(self.ticket) and recorder.reads_candidate
        return needed and recorder.score(self._exchange(skipped), on_scored, urgent)

    def _needs_scoring(self, exchange: EndedExchange) -> bool:
        recorder = self.recorder
        if exchange.weight:
            return True
        if exchange.in_body:
            return bool(self.ticket) and recorder.reads_candidate
        if self.drawn:
            return True
        if recorder.body_metrics or not self.is_evidence:
            return False
        failed = any(ended.ending == "failed" for ended in exchange.endings.values())
        capturable = self.cohort != BASELINE and self.arm != UNENROLLED
        return failed and capturable and recorder.wants_sample(self.time, True)

    def _trip_listener(self) -> Callable[[CallEnding], None] | None:
        diversion = self.recorder.diversion
        if self.ticket:
            return partial(diversion.candidate_ended, self.arm, self.ticket, self.unit)
        return partial(diversion.stable_ended, self.time, self.unit) if self.checks_stable else None

    def arm_of(self, call: BackendCall) -> int | None:
        """None unless the call is evidence of a comparison."""
        if not self.is_evidence or self.cohort == BASELINE:
            return None
        return next((arm for arm, each in self._calls().items() if each is call), None)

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
        return ExchangeKey(self.cohort, self.share, self.unit, self.time)

    def _exchange(self, skipped: dict[int, int]) -> Exchange:
        request = self.live.request
        return Exchange(
            request.id.decode(),
            self.cohort,
            self.unit,
            self.time,
            request.target.decode(errors="replace"),
            request.body,
            [_arm_response(arm, call, skipped[arm]) for arm, call in self._calls().items()],
            repeat=self.mirrors[1].raw_response() if len(self.mirrors) > 1 else None,
            thresholds=self.recorder.thresholds,
            body_encoding=header(request.headers, "content-encoding"),
            unit_text=self.unit_id,
            capture=self.cohort != BASELINE and self.is_evidence,
            run=self.recorder.compared_run,
            headers=headers_seen((self.live, *self.mirrors)),
        )


def _drop_metrics(scores: Scores, indexes: list[int]) -> None:
    """Leave only what tells a success from a failure, and a capture."""
    for values in scores.values.values():
        for index in indexes:
            values[index] = None
    scores.bins, scores.unreadable, scores.predictions = [], [], []
    if scores.sample and scores.sample.capture:
        scores.sample.judges = []
    else:
        scores.sample = None


def _arm_response(arm: int, call: BackendCall, skipped: int) -> ArmResponse:
    prices = call.target.backend.prices
    per_million = (prices.input, prices.output) if prices else None
    return ArmResponse(arm, call.target.name, call.raw_response(), per_million, skipped)
