"""Numbers as they read in a sentence."""

import math
from collections.abc import Iterable

from rampgate.decision.context import MetricResult
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.stats.estimate import Estimate


def percent(share: float) -> str:
    return f"{hundredths(share)}%"


def level(metric: Metric, value: float) -> str:
    return percent(value) if metric.is_rate else number(value, 4)


def size(metric: Metric, amount: float) -> str:
    """A margin or an effect: 2 pp."""
    return f"{number(amount * 100, 2)} pp" if metric.is_rate else number(amount)


def change(metric: Metric, difference: float) -> str:
    """With its sign: +5.0 pp."""
    text = f"{hundredths(difference)} pp" if metric.is_rate else number(difference)
    return _with_sign(text)


def lift(metric: Metric, estimate: Estimate) -> str:
    absolute, relative = change(metric, estimate.difference), estimate.relative
    return absolute if relative is None else f"{absolute}, {_with_sign(percent(relative))} relative"


def subject(finding: MetricResult) -> str:
    metric, threshold = finding.metric, finding.limit and finding.limit.threshold
    return f"{metric.name} over {number(threshold)} ms" if threshold else metric.name


def movement(finding: MetricResult, estimate: Estimate) -> str:
    """Such as: refusals rose from 5.0% to 10.0% (+5.0 pp, +100.0% relative, margin 2 pp)."""
    metric = finding.metric
    before, after = level(metric, estimate.control), level(metric, estimate.candidate)
    margin = ""
    if finding.limit and metric.margin:
        margin = f"margin {size(metric, finding.limit.amount)}"
    if metric.drift:
        return f"{metric.name} put the two models' predictions {after} apart ({margin})"
    if metric.disagreement and not estimate.control:
        return f"{metric.name} showed the models differing on {after} of pairs ({margin})"
    verb = "rose" if estimate.candidate > estimate.control else "fell"
    moved = f"{verb} from {before} to {after}"
    if estimate.candidate == estimate.control:
        moved = f"stood at {after} in both arms"
    details = ", ".join(filter(None, (lift(metric, estimate), margin)))
    return f"{subject(finding)} {moved} ({details})"


def counted(amount: float, noun: str) -> str:
    return f"{amount:,.0f} {noun}{'' if round(amount) == 1 else 's'}"


def units(plan: PolicySpec, amount: float, metric: Metric | None = None) -> str:
    by_request = plan.unit.request is not None or (metric is not None and metric.prometheus)
    return counted(amount, "request" if by_request else "user")


def listed(items: Iterable[str], joiner: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {joiner} {last}" if first else last


def _with_sign(text: str) -> str:
    return text if text.startswith("-") else f"+{text}"


def number(value: float, figures: int = 3) -> str:
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value + 0.0:.{figures}g}"
    decimals = max(figures - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def hundredths(share: float) -> str:
    """With one decimal, or as many as a small share needs."""
    small = 1e-7 < abs(share) < 0.00995
    decimals = 1 - math.floor(math.log10(abs(share) * 100)) if small else 1
    text = f"{abs(share) * 100:,.{decimals}f}"
    return ("-" if share < -1e-7 else "") + (text.rstrip("0") if small else text)
