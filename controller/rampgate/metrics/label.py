"""`label`: a prediction, which a router keeps, against the truth that is posted later."""

import math
from typing import Any

import msgspec

from rampgate.evidence.batch import Prediction
from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.metrics.base import MetricKind
from rampgate.metrics.exchange import NO_VALUE, ExchangeReader, ResponseReader, Scores
from rampgate.responses.json_documents import Unreadable, dump_json, number, unwrap
from rampgate.spec.sources import LabelSource
from rampgate.spec.state import UNENROLLED
from rampgate.stats.sums import Sums

_LONGEST_PREDICTION = 1024


class LabelMetric(MetricKind[LabelSource]):
    def score(self, exchange: ExchangeReader, scores: Scores) -> None:
        predicted: dict[int, Any] = {}
        for response in exchange.responses:
            if not response.succeeded or response.arm == UNENROLLED:
                continue
            try:
                predicted[response.arm] = self._prediction(response)
            except NO_VALUE:
                predicted[response.arm] = None
                scores.unreadable.append((self.index, response.arm))
        # In shadow, both models are scored on the same requests.
        if len(predicted) == len(exchange.responses):
            raw = exchange.raw
            scores.predictions.append(
                Prediction(raw.request, raw.cohort, raw.unit, raw.time, self.index, predicted)
            )

    def _prediction(self, response: ResponseReader) -> Any:
        """In a form that MessagePack and the database can hold."""
        value = unwrap(response.answer.at(self.source.json_path))
        if isinstance(value, float) and not math.isfinite(value):
            raise Unreadable("its prediction is not a finite number")
        text = dump_json(value)
        if value is None or len(text) > _LONGEST_PREDICTION:
            raise Unreadable("its prediction is no class and no number")
        try:
            msgspec.msgpack.encode(value)
        except (OverflowError, UnicodeError):
            return text
        return value

    def answers(self, sums: MetricSums, cohort: CohortSums) -> MetricSums:
        """Its values are no count of the answers: they come later, for only some requests, and
        include the missing predictions as wrong ones."""
        read = {
            arm: Sums(n=max(requests - sums.unreadable.get(arm, 0), 0))
            for arm, requests in cohort.requests.items()
        }
        return MetricSums(read, unreadable=sums.unreadable)


def class_of(value: Any) -> str:
    """One name for a class however it is spelt: 1, 1.0, "1", [1] and true are all `1`."""
    value = unwrap(value)
    if isinstance(value, list):
        return f"[{','.join(map(class_of, value))}]"
    if isinstance(value, str):
        value = value.strip()
        value = {"true": 1, "false": 0}.get(value.lower(), value)
    figure = number(value)
    if figure is None or abs(figure) >= 2**53:  # Long ids would lose digits as floats.
        return value if isinstance(value, str) else dump_json(value)
    return str(int(figure)) if figure.is_integer() else repr(figure)


def score_label(source: LabelSource, predicted: Any, truth: Any) -> float | None:
    """None where the request is not in the measure's denominator.

    A missing prediction is a wrong one, so a model gains nothing by giving none.
    """
    predicted, truth = unwrap(predicted), unwrap(truth)
    if truth is None:
        return None
    if source.measure == "absoluteError":
        guess, actual = number(predicted), number(truth)
        return None if guess is None or actual is None else number(abs(guess - actual))
    if source.measure == "accuracy" and source.threshold is None:
        return float(predicted is not None and class_of(predicted) == class_of(truth))
    positive = class_of(truth) == class_of(source.positive)
    flagged = _flagged(source, predicted)
    if source.measure == "precision":
        return float(positive) if flagged else None
    if source.measure == "recall":
        return float(flagged is True) if positive else None
    if source.measure == "falsePositiveRate":
        return None if positive else float(flagged is not False)
    return float(flagged is positive)


def _flagged(source: LabelSource, predicted: Any) -> bool | None:
    if source.threshold is None:
        return None if predicted is None else class_of(predicted) == class_of(source.positive)
    score = number(predicted)
    return None if score is None else score >= source.threshold
