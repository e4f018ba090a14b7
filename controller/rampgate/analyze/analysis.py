"""`rampgate analyze`: the decision on a logged experiment, whole and as its rows came in."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from rampgate.analyze.experiment_log import ExperimentLog, LogLayout, read_log, unit_ids
from rampgate.analyze.looks import PastLook, deciding_look, last_look, take_looks
from rampgate.analyze.running_sums import MeasuredLog, measure
from rampgate.decision.conclude import Conclusion, conclude
from rampgate.decision.evaluate import classic_test
from rampgate.decision.gates import MOST_LOST, sample_ratio_alarms
from rampgate.errors import UserError
from rampgate.messages.explain import Explanation, explain_conclusion
from rampgate.metrics.comparable import comparable
from rampgate.spec.base import Model
from rampgate.spec.policy import PolicySpec, Unit
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.spec.status import MetricStatus
from rampgate.stats.fixed import FixedTest, sample_ratio_p


class TestedMetric(MetricStatus):
    """With the classic two-sided test, which decides only under `method: fixed`."""

    stderr: float | None = None
    z: float | None = None
    p: float | None = None


class SampleRatio(Model):
    p: float
    control: int
    candidate: int
    planned: float
    """The candidate's share of the two arms."""
    alarm: bool
    """Whether it rang for the whole file, or at any look on the way."""


class LeftOut(Model):
    other_arms: dict[str, int]
    rows_without_unit: int
    units_in_both_arms: int


class BacktestLook(Model):
    time: str | float
    """In ISO 8601, unless the column's values are no dates."""
    units: int
    """In both arms."""
    share: float
    """Of all the file's units."""


class Backtest(Model):
    """What a live run would have concluded, and when, had it watched the rows come in."""

    looks: int
    verdict: str
    """The first decision that ends a run, or else hold."""
    reason: str
    message: str
    at: BacktestLook
    sample_ratio_alarm: BacktestLook | None = None


class Analysis(Model):
    verdict: str
    reason: str
    message: str
    method: str
    rows: int
    metrics: tuple[TestedMetric, ...]
    sample_ratio: SampleRatio
    left_out: LeftOut
    warnings: tuple[str, ...]
    replay: Backtest | None = None


def analyze(policy: PolicySpec, data: Path, layout: LogLayout, split: float) -> Analysis:
    """`split` is the candidate's planned share of the two arms."""
    plan, left_out = comparable(policy)
    if layout.unit or any(metric.source.once_per_unit for metric in plan.metrics):
        plan = plan.replace(unit=Unit(header="unit"))  # Sentences then count users, not requests.
    columns = [metric.name for metric in plan.metrics]
    if plan.primary and plan.primary.covariate:
        columns.append(plan.primary.covariate)
    log = read_log(data, layout, columns, [metric.name for metric in plan.metrics if metric.errors])
    try:
        measured = measure(plan, log, split)
    except UserError as error:
        raise UserError(f"{data}: {error}") from None

    def explain(conclusion: Conclusion, place: str = "") -> Explanation:
        _name_dominant_units(conclusion, data, layout, log)
        return explain_conclusion(conclusion, place, left_out)

    looks = take_looks(measured, log, split) if layout.time else []
    if looks:
        whole = looks[-1].conclusion
    else:
        whole = conclude(measured.plan, measured.limits, measured.sums, split)
    explained = explain(whole)
    decision, message = whole.decision, explained.message
    over_time = None
    if looks:
        deadline = looks[0].time + plan.deadline if log.dated else None
        last = last_look(looks, deadline)
        over_time = _backtest(looks, last, explain(last.conclusion).message, log)
        deciding = deciding_look(looks, deadline)
        if deciding is not looks[-1]:
            decision = deciding.conclusion.decision
            message = explain(deciding.conclusion, f"at {_describe(deciding, log).time}").message
    kind, reason = decision.kind, decision.reason
    # Leaving out many units that met both versions may itself have made the result.
    mixed = log.in_both_arms / (log.in_both_arms + log.units)
    if kind in ("promote", "stop") and mixed > MOST_LOST:
        kind, reason = "hold", Reason.UNITS_IN_BOTH_ARMS
        message = f"Holding: {mixed:.1%} of the units are in both arms, so the arms are not random."

    notes = [*log.notes, *(note for column in measured.columns for note in column.notes)]
    notes += [f"{m.name}: left out, as a {m.kind} metric compares no two arms." for m in left_out]
    if not (layout.unit or policy.unit.request):
        notes.append("Each row counts as a unit. If a unit can have several, give --unit.")
    if layout.time and not log.dated:
        notes.append(f"Column {layout.time!r} holds no dates, so it only orders the rows.")
    return Analysis(
        verdict=kind,
        reason=reason,
        message=message,
        method=plan.method,
        rows=len(log.unit),
        metrics=tuple(map(_tested, explained.metrics, map(classic_test, whole.results))),
        sample_ratio=_sample_ratio(measured, split, looks),
        left_out=LeftOut(
            other_arms=log.other_arms,
            rows_without_unit=log.without_unit,
            units_in_both_arms=log.in_both_arms,
        ),
        warnings=(*notes, *explained.warnings),
        replay=over_time,
    )


def _sample_ratio(measured: MeasuredLog, split: float, looks: list[PastLook]) -> SampleRatio:
    control, candidate = measured.sums.enrolled[CONTROL], measured.sums.enrolled[CANDIDATE]
    p_value = sample_ratio_p(control, candidate, split)
    alarm = bool(sample_ratio_alarms(measured.sums, split, measured.plan.method == "fixed"))
    alarm = alarm or any(look.alarm for look in looks)
    return SampleRatio(p=p_value, control=control, candidate=candidate, planned=split, alarm=alarm)


def _tested(status: MetricStatus, test: FixedTest | None) -> TestedMetric:
    return TestedMetric(**dict(status) | (asdict(test) if test else {}))


def _name_dominant_units(
    conclusion: Conclusion, data: Path, layout: LogLayout, log: ExperimentLog
) -> None:
    by_arm = (units for result in conclusion.results for units in result.dominant.values())
    unnamed = [unit for units in by_arm for unit in units if unit.id is None]
    if unnamed:
        ids = unit_ids(data, layout, log, {unit.key for unit in unnamed})
        for unit in unnamed:
            unit.id = ids.get(unit.key)


def _backtest(looks: list[PastLook], last: PastLook, message: str, log: ExperimentLog) -> Backtest:
    return Backtest(
        looks=len(looks),
        verdict=last.kind,
        reason=last.conclusion.decision.reason,
        message=message,
        at=_describe(last, log),
        sample_ratio_alarm=next((_describe(look, log) for look in looks if look.alarm), None),
    )


def _describe(look: PastLook, log: ExperimentLog) -> BacktestLook:
    time = look.time
    when = f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}" if log.dated else time
    return BacktestLook(time=when, units=look.units, share=look.units / log.units)
