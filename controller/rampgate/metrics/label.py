"""A prediction against the truth."""

from typing import Any

from rampgate.responses.json_documents import dump_json, number, unwrap
from rampgate.spec.sources import LabelSource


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
