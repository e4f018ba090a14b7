"""Scores one exchange on every metric of a plan, and picks those to keep for people and judges."""

from collections.abc import Sequence
from typing import Literal

from rampgate.evidence.batch import RedactedExchange
from rampgate.metrics.exchange import Exchange, ExchangeReader, Scores
from rampgate.metrics.kinds import kinds_of
from rampgate.responses import redaction
from rampgate.responses.matching import RequestMatcher
from rampgate.responses.parse import PARSERS
from rampgate.responses.usual import UsualAnswersByPath
from rampgate.scoring.captures import RedactedCopy, TokenBucket
from rampgate.scoring.cases import check_attempt
from rampgate.spec.cases import Case
from rampgate.spec.policy import Match, PolicySpec
from rampgate.spec.state import UNENROLLED

Interest = Literal["disagreement", "failure", "ordinary"]


class Scorer:
    def __init__(self, plan: PolicySpec, usual: UsualAnswersByPath | None = None) -> None:
        """`usual` may come from an earlier scorer, since a bake sees none of stable's answers."""
        self.plan = plan
        self.kinds = kinds_of(plan)
        self.reads_bodies = PARSERS[plan.protocol].reports_errors or any(
            kind.reads_body for kind in self.kinds
        )
        """If not, `error_value` and `slow_value` give the same values as `score`, except for a
        failure inside a 2xx."""
        self.repeats = any(kind.calls_stable_twice for kind in self.kinds)
        """Whether a shadow pair needs a second response from stable."""
        self._usual_calls = RequestMatcher(Match(), plan.protocol)
        self._usual = usual or UsualAnswersByPath()
        # Each is by whether the exchange is of interest.
        self._offered = {True: TokenBucket(5, 100), False: TokenBucket(1, 20)}
        self._wanted = {True: TokenBucket(5, 100), False: TokenBucket(1, 20)}

    def wants_sample(self, now: float, failed: bool) -> bool:
        """Whether to score an exchange only so that it may be captured."""
        return bool(self.plan.capture.samples) and self._wanted[failed].admits(now)

    def score(self, exchange: Exchange) -> Scores:
        if exchange.case:
            case = Case.model_validate_json(exchange.case)
            return Scores(attempt=check_attempt(self.plan, case, exchange))
        usual_call = self._usual_calls.matches(b"POST", exchange.path.encode(errors="replace"))
        usual = self._usual.of(exchange.path, exchange.run)
        reader = ExchangeReader(exchange, self.plan, usual_call, usual)
        scores = Scores({each.arm: [None] * len(self.kinds) for each in exchange.responses})
        scores.pending = [each.arm for each in reader.responses if each.pending]
        scores.usual_field = usual.usual_field if usual.knows_stable else None
        for kind in self.kinds:
            kind.score(reader, scores)
        for arm in scores.pending:
            scores.values[arm] = [None] * len(self.kinds)
        if all(each.arm != UNENROLLED and not each.abandoned for each in reader.responses):
            scores.sample = self._sample(reader, scores)
        return scores

    def _sample(self, reader: ExchangeReader, scores: Scores) -> RedactedExchange | None:
        exchange = reader.raw
        faults = {arm: self._faults(values) for arm, values in scores.values.items()}
        interest = _interest(reader, scores, list(faults.values()))
        capture = (
            exchange.capture
            and self.plan.capture.samples > 0
            and self._offered[interest != "ordinary"].admits(exchange.time)
        )
        judges = []
        if any(response.succeeded for response in reader.responses):
            judges = [kind.index for kind in self.kinds if kind.draws_for_judge(exchange.request)]
        if not (capture or judges):
            return None
        copy = RedactedCopy(self.plan, reader)
        for response in copy.responses:
            response.faults = faults[response.arm]
        return RedactedExchange(
            exchange.request, exchange.cohort, exchange.unit, exchange.time,
            copy.path, copy.body, copy.responses, interest, capture, judges, redaction.VERSION,
        )  # fmt: skip

    def _faults(self, values: Sequence[float | None]) -> list[str]:
        """The names of the metrics on which a response was a bad event."""
        return [
            metric.name
            for metric, value in zip(self.plan.metrics, values, strict=True)
            if value is not None and metric.is_rate and metric.is_bad(value)
        ]


def _interest(reader: ExchangeReader, scores: Scores, faults: list[list[str]]) -> Interest:
    if scores.unreadable or not all(response.succeeded for response in reader.responses):
        return "failure"
    if any(found != faults[0] for found in faults):
        return "disagreement"
    return "failure" if any(faults) else "ordinary"
