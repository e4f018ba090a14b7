"""`label`: a prediction, which a router keeps, against the truth that is posted later."""

import hashlib
import math
import re
from collections import Counter
from functools import lru_cache
from typing import Any

from rampgate.evidence.batch import Prediction
from rampgate.evidence.cohort_sums import OTHER_CLASSES, CohortSums, MetricSums
from rampgate.facts.blockers import OneClassLabelled
from rampgate.facts.results import Blocker, MetricResult
from rampgate.metrics.base import MetricKind
from rampgate.metrics.exchange import NO_VALUE, ExchangeReader, ResponseReader, Scores
from rampgate.responses.json_documents import (
    Unreadable,
    as_text,
    dump_json,
    leaves,
    number,
    printable,
    unwrap,
)
from rampgate.responses.redaction import Redactor
from rampgate.responses.secret_patterns import is_card_number
from rampgate.spec.policy import PolicySpec
from rampgate.spec.sources import LabelSource
from rampgate.spec.state import UNENROLLED
from rampgate.stats.sums import Sums

POSITIVE, NEGATIVE = "positive", "negative"
_LONGEST_PREDICTION = 1024
_LONGEST_CLASS = 64
_SHORT_LABEL = 8
_TELLS_NOTHING = re.compile("-?[0-9]{1,3}|sha256:[0-9a-f]{6}")


class LabelMetric(MetricKind[LabelSource]):
    def score(self, exchange: ExchangeReader, scores: Scores) -> None:
        predicted: dict[int, Any] = {}
        for response in exchange.responses:
            if not response.succeeded or response.arm == UNENROLLED:
                continue
            try:
                said = self._prediction(response)
                predicted[response.arm] = kept_prediction(self.source, said, exchange.plan)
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
        value = unwrap(response.answer.at(self.source.json_path))
        if isinstance(value, float) and not math.isfinite(value):
            raise Unreadable("its prediction is not a finite number")
        if not _fits_measure(self.source, value):
            raise Unreadable("its prediction is not of the form that the measure needs")
        if value is None or len(dump_json(value)) > _LONGEST_PREDICTION:
            raise Unreadable("its prediction is no class and no number")
        return value

    def answers(self, sums: MetricSums, cohort: CohortSums) -> MetricSums:
        """Its values are no count of the answers: they come later, for only some requests, and
        include the missing predictions as wrong ones."""
        read = {}
        for arm, requests in cohort.requests.items():
            scored = cohort.endings[arm].succeeded if arm in cohort.endings else requests
            read[arm] = Sums(n=max(scored - sums.unreadable.get(arm, 0), 0))
        return MetricSums(read, unreadable=sums.unreadable)

    def could_not_fail(self, result: MetricResult) -> Blocker | None:
        classes = self._labelled_classes(result)
        if len(classes) == 1 and self.source.measure in ("accuracy", "precision"):
            return OneClassLabelled(result, str(*classes))
        return super().could_not_fail(result)

    def dead_value(self, result: MetricResult) -> float | None:
        """That of a model which gives one answer to everything."""
        classes = self._labelled_classes(result)
        if classes and self.source.measure == "accuracy":
            return max(classes.values()) / classes.total()
        if classes and self.source.measure == "precision":
            return classes[POSITIVE] / classes.total()
        return super().dead_value(result)

    def _labelled_classes(self, result: MetricResult) -> Counter[int | str]:
        classes: Counter[int | str] = Counter()
        for histogram in result.sums.histograms.values() if result.sums else ():
            classes.update(histogram)
        # Classes past the limit are counted as one, and are each rare.
        return classes if OTHER_CLASSES not in classes else Counter()


def _fits_measure(source: LabelSource, prediction: Any) -> bool:
    """A score that is read as a class never equals one, and so is wrong in both arms alike."""
    if source.measure == "absoluteError" or source.threshold is not None:
        return number(prediction) is not None
    if class_of(prediction) == class_of(source.positive):
        return True
    figures = filter(None, map(number, leaves(prediction)))
    scores = [figure for figure in figures if not figure.is_integer()]
    if source.measure == "accuracy":  # Half a star is a class.
        return not any(0 < score < 1 and score != 0.5 for score in scores)
    return not scores


def labelled_class(source: LabelSource, truth: Any) -> str | None:
    """The histogram bin in which a label is counted, whatever was predicted."""
    if source.measure == "absoluteError" or unwrap(truth) is None:
        return None
    if source.measure == "accuracy" and source.threshold is None:
        name = printable(class_of(kept_label(truth)))
        return name if len(name) <= _LONGEST_CLASS else class_digest(name)
    return POSITIVE if _same_class(truth, source.positive) else NEGATIVE


def kept_prediction(source: LabelSource, prediction: Any, plan: PolicySpec) -> str | float | None:
    """As little as scoring needs, which is never text."""
    if source.measure != "absoluteError" and source.threshold is None:
        try:
            return None if prediction is None else class_digest(prediction)
        except (TypeError, RecursionError):
            return None
    figure = number(unwrap(prediction))
    if figure is None or is_card_number(class_of(prediction)):
        return None
    if source.measure == "absoluteError" or source.threshold is None or not plan.capture.redact:
        return figure
    # The score may be one of the redacted fields, so only its side of the threshold is kept.
    below = math.nextafter(source.threshold, -math.inf)
    return source.threshold if figure >= source.threshold else below


def kept_label(truth: Any) -> Any:
    """One that holds a secret is kept as its digest, which scores the same."""
    if isinstance(truth, float) and not truth.is_integer():
        return truth
    text = as_text(truth)
    is_secret = len(text) > _LONGEST_PREDICTION or (
        len(text) > _SHORT_LABEL and _holds_a_secret(text)
    )
    return class_digest(truth) if is_secret else truth


@lru_cache(1024)
def _holds_a_secret(text: str) -> bool:
    return Redactor().text(text) != text


def class_digest(value: Any) -> str:
    """Stands for a class, which may be a user's text or a secret. It is long enough to tell classes
    apart, and too short to give one back. A small number, or a digest, stands for itself."""
    name = class_of(value)
    if _TELLS_NOTHING.fullmatch(name):
        return name
    return f"sha256:{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def _same_class(first: Any, second: Any) -> bool:
    return class_digest(first) == class_digest(second)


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
        return float(predicted is not None and _same_class(predicted, truth))
    positive = _same_class(truth, source.positive)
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
        return None if predicted is None else _same_class(predicted, source.positive)
    score = number(predicted)
    return None if score is None else score >= source.threshold
