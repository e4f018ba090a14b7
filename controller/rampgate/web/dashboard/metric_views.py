"""Each metric in words and as a chart, so that someone who knows no statistics can read it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from rampgate.messages import numbers
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import format_duration, roughly
from rampgate.spec.status import MetricStatus, Status
from rampgate.store.history import LookRecord

_VERDICTS = {
    "waiting": ("Waiting for data", "quiet"),
    "undecided": ("Undecided", "quiet"),
    "clear": ("Within margin", "good"),
    "breached": ("Breached", "bad"),
    "won": ("Better", "good"),
    "futile": ("No real gain", "warn"),
    "error": ("Cannot measure", "bad"),
}
_ACTIONS = {"rollback": "rolls back", "hold": "holds the run", "warn": "only warns"}
_MEANINGS = {
    "errors": "Share of requests that fail",
    "latency": "Share of slow requests, guarding p{0.percentile:g}",
    "label": "{0.measure}, against labels reported later",
    "response": "The value at {0.json_path} in the answer",
    "check": "Share of answers that fail the {0.kind} check",
    "tokens": "Tokens per request ({0.of})",
    "cost": "Cost per request",
    "judge": "Share of answers that pass: {0.question}",
    "disagreement": "Share of requests on which the two models differ",
    "drift": "How far apart the two models' predictions lie, as distributions",
}
_MEANINGS_BY_UNIT = {
    "errors": "Share of users with a request that fails",
    "check": "Share of users with an answer that fails the {0.kind} check",
    "tokens": "Tokens per user ({0.of})",
    "cost": "Cost per user",
}
_AGGREGATES = {"any": "Share of users with", "sum": "Total per user of", "mean": "Mean per user of"}
_LETTER = 1.5
"""About how much of the plot's width a letter takes."""
_LETTER_ON_A_PHONE = 2.4
_FAR = 150
"""Points further out than this are drawn here, outside the plot."""


@dataclass(frozen=True, slots=True)
class ChartPoint:
    time: float
    stage: str
    value: float | None
    interval: tuple[float, ...] | None = None


@dataclass(frozen=True, slots=True)
class ReferenceLine:
    """A level that the metric is held against."""

    value: float
    label: str
    harm: int = 0
    """1 if what lies above is too much worse, -1 if what lies below, 0 for a gain hoped for."""


@dataclass(frozen=True, slots=True)
class ChartLabel:
    at: float
    label: str
    harm: int = 0
    tight: bool = False
    """A phone has no room for the label."""


@dataclass(frozen=True, slots=True)
class Chart:
    line: str
    band: str
    last: tuple[float, float]
    ticks: list[ChartLabel]
    references: list[ChartLabel]
    stages: list[ChartLabel]
    start: float
    span: str


@dataclass(frozen=True, slots=True)
class MetricView:
    status: MetricStatus
    verdict: tuple[str, str]
    """Its words and its tone."""
    role: str
    meaning: str
    explanation: str
    chart: Chart | None


def of_run(
    status: Status,
    plan: PolicySpec | None,
    looks: Sequence[LookRecord],
    ended: bool,
    after_promotion: bool = False,
) -> list[MetricView]:
    """What is breached comes first. Without the database an ended run has no plan at hand."""
    planned = {metric.name: metric for metric in plan.metrics} if plan else {}
    views = []
    for latest in status.metrics:
        metric = planned.get(latest.name)
        # A later stage does not try the win again, and its numbers may no longer bear it out.
        won_earlier = latest.verdict == "won" and after_promotion
        view = MetricView(
            status=latest,
            verdict=("Won in the canary", "quiet") if won_earlier else _VERDICTS[latest.verdict],
            role=_role(latest, metric),
            meaning=_meaning(metric) if metric else "",
            explanation=_explanation(latest, metric, ended),
            chart=_metric_chart(latest, metric, looks, status.stages) if metric else None,
        )
        views.append(view)
    return sorted(views, key=lambda view: view.status.verdict not in ("breached", "error"))


def _role(status: MetricStatus, metric: Metric | None) -> str:
    if status.role == "primary":
        return "Primary"
    if metric is None:
        return "Guardrail"
    uncalibrated = status.judge and not status.judge.calibrated
    return f"Guardrail, {_ACTIONS['warn' if uncalibrated else metric.breach_action]}"


def _meaning(metric: Metric) -> str:
    if metric.provider:
        return f"A {metric.kind.capitalize()} query"
    if outcome := metric.outcome:
        window = format_duration(outcome.window)
        return f"{_AGGREGATES[outcome.aggregate]} “{outcome.event}” within {window}"
    if metric.per == "unit":
        return _MEANINGS_BY_UNIT[metric.kind].format(metric.source)
    return _MEANINGS[metric.kind].format(metric.source)


def _explanation(status: MetricStatus, metric: Metric | None, ended: bool) -> str:
    if status.verdict == "error":
        return "It could not be measured, and that never counts as a pass."
    if metric and metric.is_threshold and status.candidate.value is not None:
        where = "outside" if status.verdict == "breached" else "within"
        value = numbers.level(status, status.candidate.value)
        return f"The query gave {value}, which is {where} its bounds."
    no_units = not (status.control.units or status.candidate.units)
    if metric and metric.source.needs_live_users and no_units and not ended:
        return "It is measured on users whom the candidate serves, once their window has closed."
    if status.verdict == "breached" and not status.interval and _more_abandoned(status):
        return "The candidate does harm: more of its clients give up before they have an answer."
    if status.difference is None or status.verdict == "waiting":
        return "The run ended before there was enough data." if ended else "Not enough data yet."
    if metric and metric.drift:
        apart = f"The predictions are {_size(status, status.difference)} apart"
        return f"{apart}; {_size(status, status.margin or 0)} is allowed."
    return " ".join(_comparison(status, status.difference, ended))


def _more_abandoned(status: MetricStatus) -> bool:
    """Whether abandoned requests, more than failed ones, set the arms apart."""
    control, candidate = status.control.endings, status.candidate.endings
    if not (control and candidate):
        return False
    return candidate.abandoned_share - control.abandoned_share > max(status.difference or 0, 0)


def _comparison(status: MetricStatus, difference: float, ended: bool) -> Iterator[str]:
    sign = 1 if status.better == "higher" else -1
    measured = _gain(status, sign * difference)
    gains = sorted(sign * end for end in status.interval or ())
    if status.verdict == "breached":
        allowed = f", and the margin is {_size(status, status.margin)}" if status.margin else ""
        yield f"The candidate does harm: it is {measured}{allowed}."
    elif status.verdict == "clear" and gains and status.margin:
        worst = f"At worst the candidate is {_gain(status, gains[0])}"
        yield f"{worst}; up to {_size(status, status.margin)} worse is allowed."
    else:
        if status.verdict == "undecided":
            yield "Not settled when the run ended." if ended else "Too early to say."
        elif status.verdict == "futile" and status.effect:
            yield f"The gain of {_size(status, status.effect)} that was hoped for is not there."
        yield f"The candidate measures {measured}."
        if gains:
            low, high = (_gain(status, gain) for gain in gains)
            yield f"The evidence allows anything from {low} to {high}."


def _gain(status: MetricStatus, gain: float) -> str:
    return f"{_size(status, gain)} {'better' if gain > 0 else 'worse'}" if gain else "the same"


def _size(status: MetricStatus, amount: float) -> str:
    if not status.is_rate:
        return numbers.number(abs(amount))
    return numbers.hundredths(abs(amount)).removesuffix(".0") + "\N{NO-BREAK SPACE}pp"


def _metric_chart(
    status: MetricStatus, metric: Metric, looks: Sequence[LookRecord], stages: Sequence[str]
) -> Chart | None:
    titles = dict(enumerate(stages))
    points = []
    for look in looks:
        for then in look.metrics:
            if then.name == status.name:
                value = then.candidate.value if metric.is_threshold else then.difference
                stage = titles.get(look.stage, "")
                points.append(ChartPoint(look.time, stage, value, then.interval))
    if status.verdict == "breached" and not status.interval:
        # The earlier looks' band did not decide either, and would seem to deny the breach.
        points = [replace(point, interval=None) for point in points]
    scale, unit = (100, " pp") if status.is_rate else (1, "")
    return chart(points, list(_reference_lines(status, metric)), scale, unit)


def _reference_lines(status: MetricStatus, metric: Metric) -> Iterator[ReferenceLine]:
    better = 1 if status.better == "higher" else -1
    if status.margin:
        label = f"margin {_size(status, status.margin)}"
        yield ReferenceLine(-better * status.margin, label, -better)
    if status.effect:
        yield ReferenceLine(better * status.effect, f"hoped for {_size(status, status.effect)}")
    bounds = metric.provider
    if bounds and bounds.max is not None:
        yield ReferenceLine(bounds.max, f"max {bounds.max:g}", 1)
    if bounds and bounds.min is not None:
        yield ReferenceLine(bounds.min, f"min {bounds.min:g}", -1)


def chart(
    points: Sequence[ChartPoint], references: Sequence[ReferenceLine], scale: float, unit: str
) -> Chart | None:
    """Places are percentages of the plot, so it fits any width. `scale` turns a value into the
    `unit` of the axis."""
    known = [point for point in points if point.value is not None]
    if not known:
        return None
    low, high = _range(known, references)
    start = points[0].time
    span = points[-1].time - start

    def x(point: ChartPoint) -> float:
        return round(100 * (point.time - start) / span, 2) if span > 0 else 100.0

    def y(value: float) -> float:
        return round(min(max(100 * (high - value) / (high - low), 100 - _FAR), _FAR), 2)

    line = band = ""
    # Each breaks where there was no estimate.
    for has_value, stretch in groupby(points, lambda point: point.value is not None):
        if has_value:
            line += _path((x(point), y(point.value or 0)) for point in stretch)
    for has_interval, stretch in groupby(points, lambda point: bool(point.interval)):
        if has_interval:
            intervals = [(x(point), point.interval) for point in stretch if point.interval]
            upper = [(at, y(interval[1])) for at, interval in intervals]
            lower = [(at, y(interval[0])) for at, interval in reversed(intervals)]
            band += _path(upper + lower) + "Z"
    by_stage = groupby(points, lambda point: point.stage)
    return Chart(
        line=line,
        band=band,
        last=(x(known[-1]), y(known[-1].value or 0)),
        ticks=[ChartLabel(y(t / scale), _tick(t, unit)) for t in _ticks(low * scale, high * scale)],
        references=[ChartLabel(y(each.value), each.label, each.harm) for each in references],
        stages=_stage_labels([(x(next(stretch)), name) for name, stretch in by_stage]),
        start=start,
        span=roughly(span) if span > 0 else "",
    )


def _range(known: Sequence[ChartPoint], references: Sequence[ReferenceLine]) -> tuple[float, float]:
    """The first looks swing widely, and would flatten everything that matters. So the axis fits the
    reference lines, the later intervals and most estimates, and the rest runs off the plot."""
    values = sorted(point.value or 0.0 for point in known)
    outer = len(values) // 10
    wanted = [0.0, known[-1].value or 0.0, values[outer], values[-1 - outer]]
    wanted += [line.value * factor for line in references for factor in (1.3, -0.4)]
    low, high = min(wanted), max(wanted)
    reach = 1.5 * (high - low) or math.inf
    for end in (*(known[-1].interval or ()), *(known[len(known) * 2 // 3].interval or ())):
        low, high = min(low, max(end, low - reach)), max(high, min(end, high + reach))
    room = 0.14 * (high - low) or 1.0
    return low - room, high + room


def _path(places: Iterable[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in places)


def _ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * n for n in (1, 2, 5, 10, 20) if (high - low) / (power * n) <= 5)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tick(value: float, unit: str) -> str:
    if not value:
        return "0"
    sign = "+" if unit else ""
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:{sign}.3g}{letter}{unit}"
    return f"{value:{sign}.3g}{unit}"


def _stage_labels(starts: list[tuple[float, str]]) -> list[ChartLabel]:
    ends = [*(at for at, _ in starts[1:]), 100.0]
    labels = []
    for (at, name), end in zip(starts, ends, strict=True):
        room = (end - at) / max(len(name), 1)
        text = name if room >= _LETTER else ""
        labels.append(ChartLabel(at, text, tight=room < _LETTER_ON_A_PHONE))
    return labels
