"""A metric's status as the cells of a table, and users' words as they are safe to show."""

import re

from rampgate.messages.numbers import change, counted, level, signed, size
from rampgate.spec.state import ArmStatus
from rampgate.spec.status import MetricStatus

NOTHING = "-"

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With control characters written out, so that they are seen and not obeyed."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def value(metric: MetricStatus, arm: ArmStatus) -> str:
    return NOTHING if arm.value is None else level(metric, arm.value)


def units(arm: ArmStatus) -> str:
    return counted(arm.units, "unit")


def endings(metric: MetricStatus) -> list[str]:
    """For an errors metric, how each arm's requests ended."""
    arms = (("Stable", metric.control.endings), ("Candidate", metric.candidate.endings))
    return [
        f"{name}: {ended.succeeded:,} succeeded, {ended.failed:,} failed, "
        f"{ended.abandoned:,} abandoned, {ended.unread:,} not read"
        for name, ended in arms
        if ended
    ]


def difference(metric: MetricStatus) -> str:
    """Absolute, then relative."""
    if metric.difference is None:
        return NOTHING
    relative = "" if metric.relative is None else f" ({metric.relative:+.0%} relative)"
    return f"{change(metric, metric.difference)}{relative}"


def interval(metric: MetricStatus) -> str:
    if not metric.interval:
        return NOTHING
    low, high = metric.interval
    return f"{signed(metric, low)} to {change(metric, high)}"


def aim(metric: MetricStatus) -> str:
    for word, amount in (("effect", metric.effect), ("margin", metric.margin)):
        if amount is not None:
            return f"{word} {size(metric, amount, figures=3)}"
    return NOTHING
