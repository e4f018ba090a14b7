"""Durations, amounts and shares, as users write them."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_DURATION_PART = re.compile(rf"({_NUMBER}) ?(ms|s|m|h|d) ?")
_AMOUNT = re.compile(rf"([+-]?{_NUMBER}(?:e[+-]?[0-9]{{1,2}})?) ?(pp|%|ms|s|)")
_LONGEST_DURATION = 3650 * 86_400
_NUMBER_OR_TEXT = WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})


def parse_duration(value: object) -> float:
    """Seconds, to the millisecond, from text such as `500ms` or `1h30m`."""
    text = str(value).strip()
    if text == "0":
        return 0.0
    if not text or len(text) > 64 or _DURATION_PART.sub("", text):
        raise ValueError(f"{text[:64]!r} is no duration; write one like 500ms, 90s, 1h30m or 7d")
    parts = _DURATION_PART.findall(text)
    seconds: float = round(sum(float(n) * _MILLISECONDS[unit] for n, unit in parts)) / 1000
    if seconds > _LONGEST_DURATION:
        raise ValueError(f"{text} is more than ten years; shorten it")
    return seconds


def format_duration(seconds: float) -> str:
    """The text that `parse_duration` reads back as these seconds."""
    rest = round(seconds * 1000)
    text = ""
    for unit, size in _MILLISECONDS.items():
        count, rest = divmod(rest, size)
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def roughly(seconds: float) -> str:
    """A duration to two figures or so, for a sentence."""
    steps = ((2 * 86_400, 3600), (7200, 600), (300, 60), (0, 1))
    step = next((step for least, step in steps if seconds >= least), 1)
    return format_duration(max(1, round(seconds / step)) * step)


@dataclass(frozen=True, slots=True)
class Amount:
    """A margin, effect or baseline: `2pp`, `15%`, `50ms`, or a number in the metric's unit."""

    value: float
    unit: Literal["pp", "%", "ms", ""] = ""

    def __str__(self) -> str:
        return f"{self.value:.15g}{self.unit}"

    @property
    def relative(self) -> bool:
        return self.unit == "%"

    @property
    def plain(self) -> float:
        """As a bare number: 2pp is 0.02, 15% is 0.15 and 50ms is 50."""
        return self.value / 100 if self.unit in ("pp", "%") else self.value

    def absolute(self, baseline: float | None) -> float | None:
        """In the metric's own unit, or None while a relative amount lacks its baseline."""
        if not self.relative:
            return self.plain
        return None if baseline is None else self.plain * abs(baseline)


def parse_amount(value: object) -> Amount:
    if isinstance(value, Amount):
        return value
    if type(value) in (int, float) and isinstance(value, int | float) and abs(value) < 1e15:
        return Amount(float(value))
    match = _AMOUNT.fullmatch(str(value).strip())
    if not match or not math.isfinite(number := float(match[1])) or abs(number) >= 1e15:
        raise ValueError(
            f"{str(value)[:64]!r} is no amount; write 2pp (percentage points), 15% (of the "
            "baseline), 50ms or a plain number, with a decimal point"
        )
    if match[2] == "s":
        return Amount(number * 1000, "ms")
    return Amount(number, match[2])  # type: ignore[arg-type]


def _percent(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number of percent, such as 5")
    return value.strip().removesuffix("%").strip() if isinstance(value, str) else value


Duration = Annotated[
    float,
    PlainValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"type": "string", "maxLength": 64}),
]
AmountField = Annotated[
    Amount,
    PlainValidator(parse_amount),
    PlainSerializer(lambda amount: str(amount) if amount.unit else amount.value),
    _NUMBER_OR_TEXT,
]
Percent = Annotated[float, Field(gt=0, le=100), BeforeValidator(_percent)]
