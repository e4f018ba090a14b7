"""Numbers and users' words as people see them, in a terminal, a page or a message."""

import re

from rampgate.messages.numbers import hundredths, number
from rampgate.spec.status import ArmStatus, MetricStatus

NOTHING = "-"

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With control characters written out, so that they are seen and not obeyed."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def value(metric: MetricStatus, arm: ArmStatus) -> str:
    if arm.value is None:
        return NOTHING
    return f"{hundredths(arm.value)}%" if metric.unit == "rate" else number(arm.value, 4)


def difference(metric: MetricStatus) -> str:
    """Absolute, then relative."""
    if metric.difference is None:
        return NOTHING
    relative = "" if metric.relative is None else f" ({metric.relative:+.0%} relative)"
    return f"{signed(metric, metric.difference)}{_unit(metric)}{relative}"


def interval(metric: MetricStatus) -> str:
    if not metric.interval:
        return NOTHING
    return " to ".join(signed(metric, end) for end in metric.interval) + _unit(metric)


def aim(metric: MetricStatus) -> str:
    for word, amount in (("effect", metric.effect), ("margin", metric.margin)):
        if amount is not None:
            return f"{word} {number(amount * (100 if metric.unit == 'rate' else 1))}{_unit(metric)}"
    return NOTHING


def signed(metric: MetricStatus, amount: float) -> str:
    text = hundredths(amount) if metric.unit == "rate" else number(amount)
    return text if text.startswith("-") else f"+{text}"


def _unit(metric: MetricStatus) -> str:
    return " pp" if metric.unit == "rate" else ""
