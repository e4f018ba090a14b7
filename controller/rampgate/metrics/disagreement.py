"""`disagreement`: the share of shadow pairs whose predictions differ."""

import math
import zlib
from itertools import islice, repeat
from typing import Any

from rampgate.evidence.cohort_sums import MetricSums
from rampgate.facts.results import Comparison
from rampgate.metrics.exchange import NO_VALUE, ArmResponse, ExchangeReader, ResponseReader, Scores
from rampgate.metrics.pairs import PairMetric
from rampgate.responses.answer import ProtocolParser
from rampgate.responses.incidental import IncidentalFields
from rampgate.responses.json_documents import DROP, edited, leaves
from rampgate.responses.parse import interpret
from rampgate.spec.metrics import Metric
from rampgate.spec.sources import DisagreementSource
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.sums import Sums

_NUMBERS = frozenset({int, float})
_ROUNDING = 1 + 1e-9
"""0.8 - 0.7 is above 0.1 in binary."""
_MISSING = object()


class DisagreementMetric(PairMetric[DisagreementSource]):
    differs_by_nature = True

    def __init__(self, metric: Metric, index: int) -> None:
        super().__init__(metric, index)
        self.calls_stable_twice = self.source.noise_floor
        self._incidental = IncidentalFields()

    def score(self, exchange: ExchangeReader, scores: Scores) -> None:
        """An answer that holds no prediction disagrees with one that does."""
        responses = self._compared_responses(exchange)
        if not responses:
            return
        stable, *others = [self._prediction(response, exchange.parser) for response in responses]
        if stable is _MISSING or any(response.raw.clipped for response in responses):
            scores.unreadable += [(self.index, CONTROL), (self.index, CANDIDATE)]
            return
        try:
            if not responses[0].answer_or_text.messages:
                stable, *others = self._without_incidental([stable, *others], exchange)
            differs = [float(not agree(stable, other, self.source.tolerance)) for other in others]
            if self.stable_is_blank(stable) and not differs[0]:
                scores.unreadable += [(self.index, CONTROL), (self.index, CANDIDATE)]
                return
            shown = {CONTROL: stable if differs[0] else others[0], CANDIDATE: others[0]}
            scores.bins += [(self.index, arm, _fingerprint(each)) for arm, each in shown.items()]
        except RecursionError:
            scores.unreadable.append((self.index, CANDIDATE))
            return
        scores.values[CANDIDATE][self.index] = differs[0]
        scores.values[CONTROL][self.index] = differs[1] if self.source.noise_floor else 0.0

    def _without_incidental(self, predictions: list[Any], exchange: ExchangeReader) -> list[Any]:
        began = exchange.raw.time
        seconds = max(response.raw.milliseconds for response in exchange.responses) / 1000
        return self._incidental.removed(predictions, began, began + seconds)

    def _compared_responses(self, exchange: ExchangeReader) -> tuple[ResponseReader, ...]:
        """Stable's, the candidate's and, for a noise floor, stable's second. All or none."""
        if not (exchange.pair and self.source.noise_floor):
            return exchange.pair
        if exchange.raw.repeat is None:
            return ()
        again = exchange.reader(ArmResponse(CONTROL, "", exchange.raw.repeat))
        return (*exchange.pair, again) if again.succeeded else ()

    def _prediction(self, response: ResponseReader, parser: ProtocolParser) -> Any:
        """The part of an answer in which two may disagree."""
        try:
            answer = response.answer_or_text
            if ignored := self.source.ignore:
                answer = interpret(parser, edited(answer.document, ignored, lambda _: DROP))
            return answer.at(self.source.json_path)
        except NO_VALUE:
            return _MISSING

    def control(self, sums: MetricSums, comparison: Comparison) -> Sums:
        """With no noise floor, stable agrees with itself on each of the pairs."""
        if sums.arm(CONTROL).n:
            return sums.arm(CONTROL)
        pairs = sums.arm(comparison.arm)
        return Sums(pairs.units, pairs.n, nn=pairs.nn)


def _fingerprint(prediction: Any) -> str:
    """One of a few names for the values in a prediction: enough to tell a constant model."""
    values = sorted(set(map(repr, islice(leaves(prediction), 256))))
    return str(zlib.crc32(ascii(values).encode()) % 61)


def agree(first: Any, second: Any, tolerance: float) -> bool:
    if first == second:
        return True
    if type(first) in _NUMBERS and type(second) in _NUMBERS:
        return _close(first, second, tolerance)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            agree(value, second[name], tolerance) for name, value in first.items()
        )
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(agree, first, second, repeat(tolerance)))
    return False


def _close(first: float, second: float, tolerance: float) -> bool:
    try:
        if abs(first - second) <= tolerance * _ROUNDING:
            return True
        return math.isnan(first) and math.isnan(second)
    except OverflowError:
        return False
