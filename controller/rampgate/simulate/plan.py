"""`rampgate plan`: whether a policy can reach a verdict with the traffic there is, and how soon."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from rampgate.decision.conclude import trusted_judges
from rampgate.decision.feasibility import units_available, why_infeasible
from rampgate.decision.look import Look, look
from rampgate.evidence.look_context import Evidence
from rampgate.facts.blockers import MetricBlocker
from rampgate.messages.numbers import listed
from rampgate.routing import CANARY, allocation_of
from rampgate.simulate.assumptions import Assumptions, Baseline
from rampgate.simulate.expected_sums import ExpectedSums
from rampgate.simulate.scenarios import Scenario, ServiceModel
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.base import Model
from rampgate.spec.metrics import Primary
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import format_duration, roughly
from rampgate.spec.reasons import Reason
from rampgate.spec.stages import VERDICT_PERCENT
from rampgate.spec.state import CONTROL, Run
from rampgate.stats.sample_size import fixed_units

ROOM = 2
"""Chance makes some runs need about this many times the units of a typical one."""
_TEN_YEARS = 3650 * 86_400.0


class MetricForecast(Model):
    name: str
    role: str
    baseline: float
    amount: float
    """The effect or the margin as it is tested. Latency's is a share of requests."""
    meaning: str
    units: int
    """In each arm, if each unit has one value. Units that return lower it."""
    seconds: float | None = None
    """Into the run, when the metric settles."""


class StageForecast(Model):
    kind: str
    percent: float
    duration: float
    seconds: float | None = None
    """How long the stage typically takes. Absent if the run never gets through it."""
    units: int | None = None
    """In each arm, at the stage's end."""
    limited_by: tuple[str, ...] = ()


class Forecast(Model):
    feasible: bool | None
    """Absent if neither the traffic nor the number of units is known."""
    message: str
    method: str
    units_per_arm: int
    per_request: bool
    """Some metric has a value for each request, so units that return lower its need."""
    limiting_metric: str
    fixed_units_per_arm: int | None = None
    """What a classic test of the primary at one horizon needs."""
    seconds: float | None = None
    deadline: float
    metrics: tuple[MetricForecast, ...]
    stages: tuple[StageForecast, ...]
    advice: tuple[str, ...]
    assumed: tuple[str, ...]
    not_modelled: tuple[str, ...]


class TypicalRun:
    """A run without chance: the live `look` at sums that are just what they are expected to be.

    The candidate gains exactly the primary's effect and does no harm. Half of real runs are longer.
    """

    def __init__(self, assumptions: Assumptions, traffic: TrafficModel) -> None:
        plan, baselines = assumptions.plan, assumptions.baselines
        gain = {m.name: baselines[m.name].worse_by(-1) for m in plan.metrics if m.must_win}
        service = ServiceModel(assumptions, traffic, Scenario("typical", changes=gain))
        self._distributions = dict(zip(baselines, service.distributions, strict=True))
        self._expected = ExpectedSums(service)
        self.stages: list[StageForecast] = []
        """Those that it reaches."""
        # The deadline is left out, to learn how long the run would need.
        unhurried = replace(assumptions, plan=plan.replace(deadline=2 * _TEN_YEARS))
        self.seconds = self._play(unhurried.new_run())
        """None if no amount of time would do."""
        self.late = self.seconds is None or self.seconds > plan.deadline
        if self.late:
            self._expected = ExpectedSums(service)
            now = 0.0
            for index, stage in enumerate(plan.stages):
                self._expected.enrol(assumptions.allocation(index, now), now)
                now += stage.step.duration

    def supply(self, baseline: Baseline, now: float) -> tuple[float, float]:
        """The units an arm that a verdict has by then, and the variance of one unit's mean. Of a
        late run, as if no stage held it up, which is what a mended plan could count on."""
        distribution = self._distributions[baseline.metric.name]
        sums = self._expected.arm_sums(distribution, CANARY, now)[CONTROL]
        if sums.mean is None:
            return 0.0, 0.0
        return sums.units, sums.squares_about(sums.mean) * sums.units / sums.n**2

    def settles_at(self, baseline: Baseline, start: float = 0, room: int = 1) -> float | None:
        def has_enough(now: float) -> bool:
            units, variance = self.supply(baseline, now)
            return units >= room * baseline.units_needed(variance)

        return _earliest(has_enough, start)

    def _play(self, run: Run) -> float | None:
        now = 0.0
        last = self._look(run, now)
        while last.decision.kind == "progress" and (allocation := allocation_of(last.run)):
            self._expected.enrol(allocation, now)
            end = self._play_stage(last.run, allocation.cohort, now)
            if end is None:
                return None
            now = end
            last = self._look(last.run, now)
        return now

    def _play_stage(self, run: Run, cohort: str, start: float) -> float | None:
        def has_passed(now: float) -> bool:
            seen = self._look(run, now)
            return seen.entered or seen.decision.reason in (Reason.PROMOTED, Reason.SHADOW_PASSED)

        least = math.ceil(start + run.current.step.duration)
        end = _earliest(has_passed, least)
        limited_by: tuple[str, ...] = ()
        if end != least:
            limited_by = _blocking_metrics(self._look(run, _TEN_YEARS if end is None else end - 1))
        units = round(self._expected.enrolled(cohort, _TEN_YEARS if end is None else end))
        seconds = None if end is None else end - start
        planned = _planned_stages(run.plan)[run.stage]
        self.stages.append(planned.replace(seconds=seconds, units=units, limited_by=limited_by))
        return end

    def _look(self, run: Run, now: float) -> Look:
        sums = {name: self._expected.cohort_sums(name, now) for name in self._expected.enrolments}
        return look(run, Evidence(sums, judges=trusted_judges(run.plan)), now)


def _blocking_metrics(seen: Look) -> tuple[str, ...]:
    """Those that a look waits for, or that end the run."""
    results = [each.result for each in seen.blockers if isinstance(each, MetricBlocker)]
    results += [each for each in seen.review.results if each.verdict in ("futile", "breached")]
    names = {result.metric.name for result in results}
    return tuple(metric.name for metric in seen.run.plan.metrics if metric.name in names)


def _earliest(holds: Callable[[float], bool], start: float) -> float | None:
    """The first whole second from which something holds, if that is within ten years."""
    if holds(start):
        return start
    if not holds(_TEN_YEARS):
        return None
    low, high = start, _TEN_YEARS
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def forecast(
    assumptions: Assumptions, population: int | None, traffic: TrafficModel | None
) -> Forecast:
    plan, baselines = assumptions.plan, assumptions.baselines
    typical = TypicalRun(assumptions, traffic) if traffic else None
    metrics = {name: _metric_forecast(baseline, typical) for name, baseline in baselines.items()}
    awaited = [metric.name for metric in plan.metrics if not metric.only_warns]
    gating = [metrics[name] for name in awaited or metrics]
    limiting = max(gating, key=lambda metric: (metric.seconds or math.inf, metric.units))
    reached = typical.stages if typical else []
    feasible, message = _outlook(plan, population, typical, limiting)
    advice = tuple(_advice(plan, [baselines[name] for name in awaited], population, typical))
    if holds := assumptions.holds:
        feasible, message = False, f"This plan cannot pass: {'; '.join(holds.values())}."
        limiting = metrics[next(iter(holds))]
        advice = ()
        for name in holds:
            metrics[name] = metrics[name].replace(seconds=None)
    once_per_unit = all(metric.source.once_per_unit for metric in plan.metrics)
    return Forecast(
        feasible=feasible,
        message=message,
        method=plan.method,
        units_per_arm=max(metric.units for metric in gating),
        per_request=not (plan.unit.request or once_per_unit),
        limiting_metric=limiting.name,
        fixed_units_per_arm=_fixed_units(baselines[plan.primary.name]) if plan.primary else None,
        seconds=typical.seconds if typical else None,
        deadline=plan.deadline,
        metrics=tuple(metrics.values()),
        stages=(*reached, *_planned_stages(plan)[len(reached) :]),
        advice=advice,
        assumed=assumptions.assumed,
        not_modelled=assumptions.not_modelled,
    )


def _metric_forecast(baseline: Baseline, typical: TypicalRun | None) -> MetricForecast:
    return MetricForecast(
        name=baseline.metric.name,
        role="primary" if isinstance(baseline.metric, Primary) else "guardrail",
        baseline=baseline.value,
        amount=baseline.limit.amount,
        meaning=baseline.describe_amount(),
        units=baseline.units_needed(baseline.variance(baseline.mean)),
        seconds=typical.settles_at(baseline) if typical else None,
    )


def _fixed_units(primary: Baseline) -> int:
    variance = primary.variance(primary.mean)
    return fixed_units(variance, primary.limit.amount, primary.plan.alpha, primary.plan.power)


def _planned_stages(plan: PolicySpec) -> list[StageForecast]:
    return [
        StageForecast(kind=stage.kind, percent=stage.percent or 0, duration=stage.step.duration)
        for stage in plan.stages
    ]


def _outlook(
    plan: PolicySpec, population: int | None, typical: TypicalRun | None, limiting: MetricForecast
) -> tuple[bool | None, str]:
    if plan.verdict_stage is None and not (typical and typical.stages[-1].limited_by):
        return True, "With no canary stage this plan never promotes: it ends once shadow passes."
    if typical is None:
        needs = f"{limiting.name} needs {limiting.units:,} units an arm"
        have = math.floor(units_available(plan, population or 0))
        if population and why_infeasible(plan.replace(expected_units=population)):
            return False, f"This plan cannot pass: {needs}, and {population:,} units give {have:,}."
        feasible = True if limiting.units <= have else None
        return feasible, f"{needs}. Give --requests-per-minute to see how long that takes."
    if typical.seconds is None:
        stuck = typical.stages[-1]
        return False, (
            f"This plan cannot pass: at {stuck.kind} {stuck.percent:g}% an arm gets at most "
            f"{stuck.units:,} units, which is too few for "
            f"{listed(stuck.limited_by or [limiting.name])}."
        )
    takes = f"takes about {roughly(typical.seconds)}, set by {_what_limits(typical.stages)}"
    deadline = format_duration(plan.deadline)
    if typical.late:
        return False, f"This plan cannot pass by its deadline of {deadline}: a run {takes}."
    return True, f"A typical run {takes}. The deadline is {deadline}."


def _what_limits(stages: list[StageForecast]) -> str:
    """What the stage that overruns its duration the most waits for."""
    slowest = max(stages, key=lambda stage: (stage.seconds or 0) - stage.duration)
    if slowest.limited_by:
        return listed(slowest.limited_by)
    if (slowest.seconds or 0) > slowest.duration + 1:
        return f"the requests that {slowest.kind} {slowest.percent:g}% needs"
    return "the stages' durations"


def _advice(
    plan: PolicySpec, awaited: list[Baseline], population: int | None, typical: TypicalRun | None
) -> Iterator[str]:
    """For each metric that has less than `ROOM` times what it needs: what would give it that."""
    if plan.verdict_stage is None or not (typical or population):
        return
    room = ROOM if plan.method == "sequential" else 1
    short = False
    for baseline in awaited:
        if typical:
            units, variance = typical.supply(baseline, plan.deadline)
        else:
            units = units_available(plan, population or 0)
            variance = baseline.variance(baseline.mean)
        needed = baseline.units_needed(variance)
        if units >= room * needed:
            continue
        short = True
        remedies = [baseline.remedy(units / room, variance)]
        if typical and (seconds := typical.settles_at(baseline, plan.deadline, room)):
            remedies.append(f"a deadline of {roughly(seconds * 1.05)}")
        state = "too few" if units < needed else "little room for chance"
        would_work = ", or ".join(filter(None, remedies)) or "a finer unit"
        yield (
            f"{baseline.metric.name} needs {needed:,} units an arm and can get {units:,.0f}, which "
            f"is {state}. What would work: {would_work}."
        )
    if typical and typical.late and not short:
        yield "The verdict would have enough units. Start at a larger share, or allow more time."
    percent = plan.stages[plan.verdict_stage].percent or 0
    if short and percent < VERDICT_PERCENT:
        yield f"A canary stage at 50 would give {VERDICT_PERCENT / percent:.3g} times the units."
