"""Numbers as people read them, in a sentence, a table or a page."""

import math
from collections.abc import Iterable
from typing import Protocol

from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec


class Scale(Protocol):
    """A metric, or its status: whatever knows how its values are written."""

    @property
    def is_rate(self) -> bool: ...


def number(value: float, figures: int = 3) -> str:
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value + 0.0:.{figures}g}"
    decimals = max(figures - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def hundredths(share: float) -> str:
    """With one decimal, or as many as a small share needs."""
    sign = "-" if share < -1e-7 else ""
    if not 1e-7 < abs(share) < 0.00995:
        return f"{sign}{abs(share) * 100:,.1f}"
    decimals = 1 - math.floor(math.log10(abs(share) * 100))
    return f"{sign}{abs(share) * 100:,.{decimals}f}".rstrip("0")


def percent(share: float) -> str:
    """A share that was measured: 4.7%."""
    return f"{hundredths(share)}%"


def planned_percent(share: float) -> str:
    """A share that a plan names: 5%."""
    return f"{share * 100:g}%"


def level(metric: Scale, value: float) -> str:
    return percent(value) if metric.is_rate else number(value, 4)


def size(metric: Scale, amount: float, figures: int = 2) -> str:
    """A margin or an effect: 2 pp."""
    return f"{number(amount * 100, figures)} pp" if metric.is_rate else number(amount)


def signed(metric: Scale, difference: float) -> str:
    """With no unit: +5.0."""
    return _with_sign(hundredths(difference) if metric.is_rate else number(difference))


def change(metric: Scale, difference: float) -> str:
    """Such as +5.0 pp."""
    return signed(metric, difference) + (" pp" if metric.is_rate else "")


def lift(metric: Scale, difference: float, relative: float | None) -> str:
    absolute = change(metric, difference)
    return absolute if relative is None else f"{absolute}, {_with_sign(percent(relative))} relative"


def counted(amount: float, noun: str) -> str:
    return f"{amount:,.0f} {noun}{'' if round(amount) == 1 else 's'}"


def units(plan: PolicySpec, amount: float, metric: Metric | None = None) -> str:
    by_request = plan.unit.request or (metric and metric.provider)
    return counted(amount, "request" if by_request else "user")


def listed(items: Iterable[str], joiner: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {joiner} {last}" if first else last


def _with_sign(text: str) -> str:
    return text if text.startswith("-") else f"+{text}"
