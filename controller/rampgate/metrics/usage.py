"""The metrics that one answer gives a value for."""

from collections.abc import Callable
from typing import Any

import msgspec

from rampgate.metrics.checks import faults
from rampgate.metrics.exchange import ResponseReader
from rampgate.responses.answer import Usage
from rampgate.responses.json_documents import Unreadable, dump_json, number, unwrap
from rampgate.spec.metrics import Metric
from rampgate.spec.sources import LabelSource

_LONGEST_PREDICTION = 1024


def value_of(metric: Metric, take: ResponseReader, request: faults.Request) -> float | None:
    """For a successful answer. None where the metric is not about such an answer."""
    return _MEASURES[metric.kind](metric.chosen, take, request)


def predicted_by(source: LabelSource, take: ResponseReader) -> Any:
    """In a form that MessagePack and the database can hold."""
    value = unwrap(take.answer.at(source.json_path))
    if isinstance(value, float) and number(value) is None:
        raise Unreadable("its prediction is not a finite number")
    text = dump_json(value)
    if value is None or len(text) > _LONGEST_PREDICTION:
        raise Unreadable("its prediction is no class and no number")
    try:
        msgspec.msgpack.encode(value)
    except (OverflowError, UnicodeError):
        return text
    return value


def _response(source: Any, take: ResponseReader, request: faults.Request) -> float:
    value = number(unwrap(take.answer.at(source.json_path)))
    if value is None or abs(value) > 1e100:  # Its square must be finite too.
        raise Unreadable(f"it has no single finite number at {source.json_path}")
    return value


def _check(check: Any, take: ResponseReader, request: faults.Request) -> float | None:
    """An answer with several choices shows a fault if any of them does."""
    messages = [m for m in faults.messages_for(check, take.said) if faults.applies(check, m)]
    return float(any(faults.fault(check, m, request) for m in messages)) if messages else None


def _usage(take: ResponseReader) -> Usage:
    if take.answer.usage is None:
        raise Unreadable("it reports no usage")
    return take.answer.usage


def _tokens(source: Any, take: ResponseReader, request: faults.Request) -> float:
    usage = _usage(take)
    return float({"input": usage.input, "output": usage.output, "total": sum(usage)}[source.of])


def _cost(_: object, take: ResponseReader, request: faults.Request) -> float:
    usage, prices = _usage(take), take.side.prices
    if prices is None:
        raise Unreadable("its backend has no prices")
    return usage.cost(*prices)


_MEASURES: dict[str, Callable[[Any, ResponseReader, faults.Request], float | None]] = {
    "response": _response,
    "check": _check,
    "tokens": _tokens,
    "cost": _cost,
}

MEASURED = frozenset(_MEASURES)
