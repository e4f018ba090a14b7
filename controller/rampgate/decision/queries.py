"""Metrics that Prometheus measures: a value between two bounds, or counters in both arms."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from rampgate.decision.breaches import BreachTest
from rampgate.decision.context import Blocker, LookContext, MetricResult
from rampgate.evidence.cohort_sums import WINDOW_MINUTES
from rampgate.evidence.look_context import Stratum
from rampgate.messages.numbers import number
from rampgate.spec.metrics import Guardrail, Metric
from rampgate.spec.quantities import roughly
from rampgate.stats.estimate import Estimate, combine
from rampgate.stats.evalues import Events

_FRESH = 60.0
_MARKS = ("start", "control-events", "control-total", "candidate-events", "candidate-total")


def read_threshold(scene: LookContext, finding: MetricResult) -> None:
    name, query = finding.metric.name, finding.metric.prometheus
    reading = scene.evidence.query_results.get(name)
    assert query
    if reading is None or reading.time < scene.entered_at:
        finding.problem = Blocker(
            "AwaitingEvidence", lambda: f"{name} has no reading in this stage"
        )
        return
    value, age, fault = reading.value, scene.now - reading.time, None
    if reading.error:
        fault = f"the query for {name} failed: {reading.error}"
    elif value is None or not math.isfinite(value):
        fault = f"the query for {name} gave {'no data' if value is None else value}"
    elif age > max(_FRESH, 3 * scene.plan.interval):
        fault = f"the last reading of {name} is {roughly(age)} old"
    if fault or value is None:
        finding.problem = Blocker("QueryFailed", lambda: str(fault), "fault")
        return
    finding.verdict, finding.enough, finding.note = "clear", True, f"read {number(value, 4)}"
    if query.max is not None and value > query.max:
        finding.breached(lambda: f"{name} {finding.note}, above its max of {query.max:g}")
    elif query.min is not None and value < query.min:
        finding.breached(lambda: f"{name} {finding.note}, below its min of {query.min:g}")


def unreachable(scene: LookContext) -> list[Blocker]:
    """Before the first stage: a guardrail that cannot be read would guard nobody. No data is no
    obstacle here, since the candidate has had no traffic."""
    waits = []
    for metric in scene.plan.metrics:
        if not metric.prometheus or (isinstance(metric, Guardrail) and metric.action == "warn"):
            continue
        reading = scene.evidence.query_results.get(metric.name)
        counters = scene.evidence.counters.get(metric.name)
        if problem := (reading and reading.error) or (counters and counters.problem):
            text = f"the query for {metric.name} failed: {problem}"
            waits.append(Blocker("QueryFailed", partial(str, text), "fault"))
        elif not (reading or counters):
            text = f"{metric.name} has not been read yet"
            waits.append(Blocker("AwaitingEvidence", partial(str, text), "time"))
    return waits


def strata_of(
    scene: LookContext, metric: Metric, mirrored: bool, above_half: float | None
) -> list[Stratum]:
    """The strata that make up one cohort."""
    counters = scene.evidence.counters.get(metric.name)
    strata = [s for s in (counters.strata if counters else ()) if _sound(s)]
    if mirrored:
        return [s for s in strata if s.mirrored][-1:]
    served = [s for s in strata if not s.mirrored and s.share > 0]
    if above_half is None:
        return [s for s in served if s.share <= 0.5]
    return [s for s in served[-1:] if math.isclose(s.share, above_half)]


def estimate_of(strata: Sequence[Stratum]) -> Estimate | None:
    return combine((stratum.control, stratum.candidate) for stratum in strata)


def check_counters(
    scene: LookContext, finding: MetricResult, strata: list[Stratum], alpha: float
) -> None:
    metric = finding.metric
    if counters := scene.evidence.counters.get(metric.name):
        unsound = None if all(map(_sound, counters.strata)) else "its counts are not numbers"
        if problem := counters.problem or unsound:
            text = f"{metric.name} is not current: {problem}"
            finding.problem = Blocker("QueryFailed", lambda: text, "fault")
    if not (finding.limit and metric.margin and strata):
        return
    test = BreachTest(scene, finding, finding.limit.amount, alpha)
    test.on_counts(_bad_events(metric, strata))
    for minutes in WINDOW_MINUTES[1:]:
        recent = _since_mark(scene.notes, f"{metric.name}/{minutes}", strata[-1])
        if not finding.breach and recent and (estimate := estimate_of([recent])):
            test.on_recent_counts(estimate, _bad_events(metric, [recent]), minutes)


def window_marks(scene: LookContext) -> dict[str, float]:
    """Notes of the counts at which windows restart. Counters have no ledger to keep them in."""
    marks: dict[str, float] = {}
    for metric in scene.plan.metrics:
        counters = scene.evidence.counters.get(metric.name)
        if not (metric.margin and counters and counters.strata) or counters.problem:
            continue
        last = counters.strata[-1]
        for minutes in WINDOW_MINUTES[1:]:
            key = f"{metric.name}/{minutes}"
            started = scene.notes.get(f"stage/{key}/start", scene.entered_at)
            if scene.now - started >= 60 * minutes and _sound(last):
                values = (scene.now, *last.control, *last.candidate)
                marks |= {f"stage/{key}/{m}": v for m, v in zip(_MARKS, values, strict=True)}
    return marks


def _since_mark(notes: Mapping[str, float], key: str, last: Stratum) -> Stratum | None:
    if f"stage/{key}/start" not in notes:
        return last
    now = (*last.control, *last.candidate)
    a, b, c, d = (n - notes[f"stage/{key}/{m}"] for n, m in zip(now, _MARKS[1:], strict=True))
    recent = Stratum(last.share, (a, b), (c, d))
    return recent if _sound(recent) else None


def _sound(stratum: Stratum) -> bool:
    return all(0 <= count < math.inf for count in (*stratum.control, *stratum.candidate))


def _bad_events(metric: Metric, strata: Sequence[Stratum]) -> list[Events]:
    """The chance is the candidate's share of the requests counted, which is true of a mirror too,
    and of a gateway that was slow to take up a weight."""
    events = []
    for stratum in strata:
        arms = (stratum.control, stratum.candidate)
        if all(total for _, total in arms):
            bad = [max(n - y, 0) if metric.higher_is_better else min(y, n) for y, n in arms]
            events.append((arms[1][1] / (arms[0][1] + arms[1][1]), bad[1], sum(bad)))
    return events
