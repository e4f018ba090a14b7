"""Each metric, put so that someone who knows no statistics can read it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rampgate.messages import numbers, tables
from rampgate.spec.metrics import Guardrail, Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import format_duration
from rampgate.spec.status import MetricStatus, Status
from rampgate.store.history import LookRecord
from rampgate.web.dashboard.charts import Chart, ChartPoint, ReferenceLine, chart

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
    "prometheus": "A Prometheus query",
}


@dataclass(frozen=True, slots=True)
class MetricView:
    status: MetricStatus
    verdict: tuple[str, str]
    """Its words and its tone."""
    role: str
    meaning: str
    reading: str
    chart: Chart | None


def cards(
    status: Status, plan: PolicySpec | None, looks: Sequence[LookRecord], ended: bool
) -> list[MetricView]:
    """What is breached comes first. Without the database an ended run has no plan at hand."""
    planned = {metric.name: metric for metric in plan.metrics} if plan else {}
    series: dict[str, list[tuple[LookRecord, MetricStatus]]] = {m.name: [] for m in status.metrics}
    for look in looks:
        for then in look.metrics:
            series.get(then.name, []).append((look, then))
    found = []
    for now in status.metrics:
        metric = planned.get(now.name)
        card = MetricView(
            status=now,
            verdict=_verdict(now, status),
            role=_role(now, metric),
            meaning=_meaning(metric) if metric else "",
            reading=_reading(now, metric, ended),
            chart=_chart(now, metric, series[now.name], status.stages) if metric else None,
        )
        found.append(card)
    return sorted(found, key=lambda card: card.status.verdict not in ("breached", "error"))


def _verdict(now: MetricStatus, status: Status) -> tuple[str, str]:
    """A holdback does not try the win again, and its numbers may no longer bear it out."""
    if now.verdict == "won" and status.stage and status.stage.kind == "holdback":
        return "Won in the canary", "quiet"
    return _VERDICTS[now.verdict]


def _role(now: MetricStatus, metric: Metric | None) -> str:
    if now.role == "primary":
        return "Primary"
    if not isinstance(metric, Guardrail):
        return "Guardrail"
    warns = now.judge and not now.judge.calibrated
    return f"Guardrail, {_ACTIONS['warn' if warns else metric.action]}"


def _meaning(metric: Metric) -> str:
    if not (outcome := metric.outcome):
        return _MEANINGS[metric.kind].format(metric.chosen)
    what = {"any": "Share of users with", "sum": "Total per user of", "mean": "Mean per user of"}
    return f"{what[outcome.aggregate]} “{outcome.event}” within {format_duration(outcome.window)}"


def _reading(now: MetricStatus, metric: Metric | None, ended: bool) -> str:
    if now.verdict == "error":
        return "It could not be measured, and that never counts as a pass."
    if metric and metric.is_threshold and now.candidate.value is not None:
        where = "outside" if now.verdict == "breached" else "within"
        return f"The query gave {tables.value(now, now.candidate)}, which is {where} its bounds."
    if metric and metric.outcome and not (now.control.units or now.candidate.units or ended):
        return "It is measured on users whom the candidate serves, once their window has closed."
    if now.difference is None or now.verdict == "waiting":
        return "The run ended before there was enough data." if ended else "Not enough data yet."
    if metric and metric.drift:
        apart = f"The predictions are {_size(now, now.difference)} apart"
        return f"{apart}; {_size(now, now.margin or 0)} is allowed."
    return " ".join(_comparison(now, now.difference, ended))


def _comparison(now: MetricStatus, difference: float, ended: bool) -> Iterator[str]:
    sign = 1 if now.better == "higher" else -1
    seen = _gain(now, sign * difference)
    gains = sorted(sign * end for end in now.interval or ())
    if now.verdict == "breached":
        allowed = f", and the margin is {_size(now, now.margin)}" if now.margin else ""
        yield f"The candidate does harm: it is {seen}{allowed}."
    elif now.verdict == "clear" and gains and now.margin:
        worst = f"At worst the candidate is {_gain(now, gains[0])}"
        yield f"{worst}; up to {_size(now, now.margin)} worse is allowed."
    else:
        if now.verdict == "undecided":
            yield "Not settled when the run ended." if ended else "Too early to say."
        elif now.verdict == "futile" and now.effect:
            yield f"The gain of {_size(now, now.effect)} that was hoped for is not there."
        yield f"The candidate measures {seen}."
        if gains:
            low, high = (_gain(now, gain) for gain in gains)
            yield f"The evidence allows anything from {low} to {high}."


def _gain(now: MetricStatus, gain: float) -> str:
    return f"{_size(now, gain)} {'better' if gain > 0 else 'worse'}" if gain else "the same"


def _size(now: MetricStatus, amount: float) -> str:
    figures = numbers.signed(now, amount)[1:]
    figures = figures.rstrip("0").rstrip(".") if "." in figures and "e" not in figures else figures
    return f"{figures}\N{NO-BREAK SPACE}pp" if now.unit == "rate" else figures


def _chart(
    now: MetricStatus,
    metric: Metric,
    series: Sequence[tuple[LookRecord, MetricStatus]],
    stages: Sequence[str],
) -> Chart | None:
    names = dict(enumerate(stages))
    points = [
        ChartPoint(
            look.time,
            names.get(look.stage, ""),
            then.candidate.value if metric.is_threshold else then.difference,
            then.interval,
        )
        for look, then in series
    ]
    scale, unit = (100, " pp") if now.unit == "rate" else (1, "")
    return chart(points, list(_rules(now, metric)), scale, unit)


def _rules(now: MetricStatus, metric: Metric) -> Iterator[ReferenceLine]:
    better = 1 if now.better == "higher" else -1
    if now.margin:
        yield ReferenceLine(-better * now.margin, f"margin {_size(now, now.margin)}", -better)
    if now.effect:
        yield ReferenceLine(better * now.effect, f"hoped for {_size(now, now.effect)}")
    if metric.prometheus and metric.prometheus.max is not None:
        yield ReferenceLine(metric.prometheus.max, f"max {metric.prometheus.max:g}", 1)
    if metric.prometheus and metric.prometheus.min is not None:
        yield ReferenceLine(metric.prometheus.min, f"min {metric.prometheus.min:g}", -1)
