"""The verdict on a logged experiment."""

from dataclasses import asdict
from pathlib import Path

from rampgate.analyze.backtest import Backtest, backtest
from rampgate.analyze.experiment_log import ExperimentLog, LogLayout, read_log
from rampgate.analyze.metric_columns import MeasuredLog, measure
from rampgate.decision.conclude import Conclusion, conclude
from rampgate.decision.evaluate import classic_test
from rampgate.decision.gates import MOST_LOST
from rampgate.errors import UserError
from rampgate.messages.explain import explain_conclusion
from rampgate.metrics.comparable import comparable
from rampgate.spec.base import Model
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec, Unit
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.spec.status import MetricStatus
from rampgate.stats.fixed import FixedTest, sample_ratio_p
from rampgate.stats.sequential import sample_ratio_alarm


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


class LeftOut(Model):
    other_arms: dict[str, int]
    rows_without_unit: int
    units_in_both_arms: int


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


def analyze(policy: PolicySpec, data: Path, layout: LogLayout, split: float = 0.5) -> Analysis:
    """`split` is the candidate's planned share of the two arms."""
    plan, gone = comparable(policy)
    if layout.unit or any(metric.outcome for metric in plan.metrics):
        plan = plan.replace(unit=Unit(header="unit"))  # Sentences then count users, not requests.
    covariate = plan.primary.covariate if plan.primary else None
    log = read_log(data, layout, [*(m.name for m in plan.metrics), *filter(None, [covariate])])
    try:
        measured = measure(plan, log, split)
    except UserError as error:
        raise UserError(f"{data}: {error}") from None
    whole = conclude(measured.plan, measured.limits, measured.ledger, split)
    replayed = backtest(measured, log, split) if layout.time else None
    verdict, reason, message = _verdict(whole, replayed, log)
    arms = measured.ledger.enrolled[CONTROL], measured.ledger.enrolled[CANDIDATE]
    return Analysis(
        verdict=verdict,
        reason=reason,
        message=message,
        method=plan.method,
        rows=len(log.unit),
        metrics=tuple(
            map(_tested, explain_conclusion(whole).metrics, map(classic_test, whole.results))
        ),
        sample_ratio=SampleRatio(
            p=sample_ratio_p(*arms, split),
            control=arms[0],
            candidate=arms[1],
            planned=split,
            alarm=sample_ratio_alarm(*arms, split),
        ),
        left_out=LeftOut(
            other_arms=log.other_arms,
            rows_without_unit=log.without_unit,
            units_in_both_arms=log.in_both_arms,
        ),
        warnings=(
            *_warnings(policy, layout, log, measured, gone),
            *explain_conclusion(whole).warnings,
        ),
        replay=replayed,
    )


def _warnings(
    policy: PolicySpec,
    layout: LogLayout,
    log: ExperimentLog,
    measured: MeasuredLog,
    gone: list[Metric],
) -> list[str]:
    warnings = [*log.notes, *(note for column in measured.columns for note in column.notes)]
    warnings += [f"{m.name}: left out, as a {m.kind} metric compares no two arms." for m in gone]
    if not (layout.unit or policy.unit.request is not None):
        warnings.append("Each row counts as a unit. If a unit can have several, give --unit.")
    if layout.time and not log.dated:
        warnings.append(f"Column {layout.time!r} holds no dates, so it only orders the rows.")
    return warnings


def _verdict(
    whole: Conclusion, replayed: Backtest | None, log: ExperimentLog
) -> tuple[str, str, str]:
    """The whole file's, unless a live run would have been rolled back on the way, or so many
    units met both versions that leaving them out may itself have made the result."""
    if whole.decision.kind != "rollback" and replayed and replayed.verdict == "rollback":
        when = f"Rolled back at {replayed.at.time}"
        return "rollback", replayed.reason, replayed.message.replace("Rolled back", when, 1)
    share = log.in_both_arms / (log.in_both_arms + log.units)
    if whole.decision.kind in ("promote", "stop") and share > MOST_LOST:
        message = f"Holding: {share:.1%} of the units are in both arms, so the arms are not random."
        return "hold", "UnitsInBothArms", message
    return whole.decision.kind, whole.decision.reason, explain_conclusion(whole).message


def _tested(status: MetricStatus, test: FixedTest | None) -> TestedMetric:
    return TestedMetric(**dict(status) | (asdict(test) if test else {}))
