"""Each metric, put so that someone who knows no statistics can read it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rampgate.messages import numbers, tables
from rampgate.spec.metrics import Metric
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
}
_AGGREGATES = {"any": "Share of users with", "sum": "Total per user of", "mean": "Mean per user of"}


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
            chart=_chart(latest, metric, looks, status.stages) if metric else None,
        )
        views.append(view)
    return sorted(views, key=lambda view: view.status.verdict not in ("breached", "error"))


def _role(latest: MetricStatus, metric: Metric | None) -> str:
    if latest.role == "primary":
        return "Primary"
    if metric is None:
        return "Guardrail"
    uncalibrated = latest.judge and not latest.judge.calibrated
    return f"Guardrail, {_ACTIONS['warn' if uncalibrated else metric.breach_action]}"


def _meaning(metric: Metric) -> str:
    if metric.provider:
        return f"A {metric.kind.capitalize()} query"
    if outcome := metric.outcome:
        window = format_duration(outcome.window)
        return f"{_AGGREGATES[outcome.aggregate]} “{outcome.event}” within {window}"
    return _MEANINGS[metric.kind].format(metric.source)


def _explanation(latest: MetricStatus, metric: Metric | None, ended: bool) -> str:
    if latest.verdict == "error":
        return "It could not be measured, and that never counts as a pass."
    if metric and metric.is_threshold and latest.candidate.value is not None:
        where = "outside" if latest.verdict == "breached" else "within"
        return (
            f"The query gave {tables.value(latest, latest.candidate)}, which is {where} its bounds."
        )
    no_units = not (latest.control.units or latest.candidate.units)
    if metric and metric.source.needs_live_users and no_units and not ended:
        return "It is measured on users whom the candidate serves, once their window has closed."
    if latest.difference is None or latest.verdict == "waiting":
        return "The run ended before there was enough data." if ended else "Not enough data yet."
    if metric and metric.drift:
        apart = f"The predictions are {_size(latest, latest.difference)} apart"
        return f"{apart}; {_size(latest, latest.margin or 0)} is allowed."
    return " ".join(_comparison(latest, latest.difference, ended))


def _comparison(latest: MetricStatus, difference: float, ended: bool) -> Iterator[str]:
    sign = 1 if latest.better == "higher" else -1
    measured = _gain(latest, sign * difference)
    gains = sorted(sign * end for end in latest.interval or ())
    if latest.verdict == "breached":
        allowed = f", and the margin is {_size(latest, latest.margin)}" if latest.margin else ""
        yield f"The candidate does harm: it is {measured}{allowed}."
    elif latest.verdict == "clear" and gains and latest.margin:
        worst = f"At worst the candidate is {_gain(latest, gains[0])}"
        yield f"{worst}; up to {_size(latest, latest.margin)} worse is allowed."
    else:
        if latest.verdict == "undecided":
            yield "Not settled when the run ended." if ended else "Too early to say."
        elif latest.verdict == "futile" and latest.effect:
            yield f"The gain of {_size(latest, latest.effect)} that was hoped for is not there."
        yield f"The candidate measures {measured}."
        if gains:
            low, high = (_gain(latest, gain) for gain in gains)
            yield f"The evidence allows anything from {low} to {high}."


def _gain(latest: MetricStatus, gain: float) -> str:
    return f"{_size(latest, gain)} {'better' if gain > 0 else 'worse'}" if gain else "the same"


def _size(latest: MetricStatus, amount: float) -> str:
    if not latest.is_rate:
        return numbers.number(abs(amount))
    return numbers.hundredths(abs(amount)).removesuffix(".0") + "\N{NO-BREAK SPACE}pp"


def _chart(
    latest: MetricStatus, metric: Metric, looks: Sequence[LookRecord], stages: Sequence[str]
) -> Chart | None:
    titles = dict(enumerate(stages))
    points = []
    for look in looks:
        for then in look.metrics:
            if then.name == latest.name:
                value = then.candidate.value if metric.is_threshold else then.difference
                stage = titles.get(look.stage, "")
                points.append(ChartPoint(look.time, stage, value, then.interval))
    scale, unit = (100, " pp") if latest.is_rate else (1, "")
    return chart(points, list(_reference_lines(latest, metric)), scale, unit)


def _reference_lines(latest: MetricStatus, metric: Metric) -> Iterator[ReferenceLine]:
    better = 1 if latest.better == "higher" else -1
    if latest.margin:
        yield ReferenceLine(
            -better * latest.margin, f"margin {_size(latest, latest.margin)}", -better
        )
    if latest.effect:
        yield ReferenceLine(better * latest.effect, f"hoped for {_size(latest, latest.effect)}")
    bounds = metric.provider
    if bounds and bounds.max is not None:
        yield ReferenceLine(bounds.max, f"max {bounds.max:g}", 1)
    if bounds and bounds.min is not None:
        yield ReferenceLine(bounds.min, f"min {bounds.min:g}", -1)
