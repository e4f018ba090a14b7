"""Two models' predictions side by side: disagreement and drift."""

import hashlib
import math
from itertools import islice, repeat
from typing import Any

from rampgate.evidence.batch import bin_of
from rampgate.metrics.label import class_of
from rampgate.responses.answer import Answer, ProtocolParser
from rampgate.responses.json_documents import DROP, Unreadable, edited, leaves, number, unwrap
from rampgate.responses.parse import interpret
from rampgate.spec.sources import DisagreementSource, DriftSource

MOST_ROWS = 256
"""How many predictions of one batch request enter a distribution."""
_LONGEST_CLASS = 64
_NUMBERS = frozenset({int, float})
_ROUNDING = 1 + 1e-9
"""0.8 - 0.7 is above 0.1 in binary."""


def compared(source: DisagreementSource, dialect: ProtocolParser, answer: Answer) -> Any:
    """The part of an answer in which two may disagree."""
    if source.ignore:
        answer = interpret(dialect, edited(answer.document, source.ignore, lambda _: DROP))
    return answer.at(source.json_path)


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


def drift_bins(source: DriftSource, answer: Answer) -> list[int | str]:
    """A bin for each prediction in an answer."""
    predicted = answer.at(source.json_path)
    if source.of == "classes":
        rows = predicted if isinstance(predicted, list) else [predicted]
        return [_class_name(unwrap(row)) for row in rows[:MOST_ROWS]]
    figures = [number(value) for value in islice(leaves(predicted), MOST_ROWS)]
    if None in figures:
        raise Unreadable("its prediction is not a finite number")
    return [bin_of(figure) for figure in figures if figure is not None]


def _class_name(value: Any) -> str:
    """Long text is hashed: it is no label, and may be a user's."""
    name = class_of(value).encode(errors="replace")
    return name.decode() if len(name) <= _LONGEST_CLASS else hashlib.sha256(name).hexdigest()[:16]
