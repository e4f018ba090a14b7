"""A run without chance: the live `look` at sums that are just what they are expected to be.

The candidate gains exactly the primary's effect and does no harm. Half of real runs take longer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from rampgate.decision.look import Look, look
from rampgate.facts.blockers import MetricBlocker
from rampgate.routing import CANARY, allocation_of
from rampgate.simulate.assumptions import Assumptions
from rampgate.simulate.distributions import Scenario
from rampgate.simulate.expected_sums import ExpectedSums
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.metrics import Metric
from rampgate.spec.state import CONTROL, Run
from rampgate.stats.sums import Sums

LONGEST = 3650 * 86_400.0


@dataclass(frozen=True, slots=True)
class TypicalStage:
    """One stage of the run."""

    start: float
    end: float | None
    """None if no amount of time would do."""
    units: float
    """In each arm, at the end."""
    limited_by: tuple[str, ...]
    """The metrics that kept the run in the stage longest, past its duration."""


class TypicalRun:
    def __init__(self, setting: Assumptions, traffic: TrafficModel) -> None:
        # The deadline is left out, to learn how long the run would need.
        self._setting = replace(setting, plan=setting.plan.replace(deadline=2 * LONGEST))
        gain = {m.name: setting.worse_by(m, -1) for m in setting.plan.metrics if not m.margin}
        truths = setting.truths(traffic, Scenario("typical", changes=gain))
        self._expected = ExpectedSums(setting, traffic, truths)
        self.legs: list[TypicalStage] = []
        seen, now = self._look(self._setting.run(), 0.0), 0.0
        while seen.decision.kind == "progress" and (trial := allocation_of(seen.run)):
            self._expected.enrol(trial, now)
            self.legs.append(leg := self._leg(seen.run, trial.cohort, now))
            if leg.end is None:
                break
            seen, now = self._look(seen.run, leg.end), leg.end
        if (end := self.legs[-1].end) is None or end > setting.plan.deadline:
            self._expected = _on_time(setting, ExpectedSums(setting, traffic, truths))

    def control(self, metric: Metric, now: float) -> Sums:
        """In the cohort on which the verdict is taken. Of a run that fails, as it would be if no
        stage held it up, which is what a mended plan could count on."""
        truth = next(truth for truth in self._expected.truths if truth.metric.name == metric.name)
        return self._expected.arms(truth, CANARY, now)[CONTROL]

    def _leg(self, run: Run, cohort: str, start: float) -> TypicalStage:
        least = math.ceil(start + run.current.step.duration)
        end = earliest(lambda now: _left(run, self._look(run, now)), least)
        waiting: tuple[str, ...] = ()
        if end != least:
            waiting = _blocking_metrics(self._look(run, LONGEST if end is None else end - 1))
        units = self._expected.enrolled(cohort, LONGEST if end is None else end)
        return TypicalStage(start, end, units, waiting)

    def _look(self, run: Run, now: float) -> Look:
        cohorts = {cohort: self._expected.ledger(cohort, now) for cohort in self._expected.cohorts}
        return look(run, replace(self._setting.evidence(), cohorts=cohorts), now)


def _on_time(setting: Assumptions, expected: ExpectedSums) -> ExpectedSums:
    now = 0.0
    for index, stage in enumerate(setting.plan.stages):
        expected.enrol(setting.trial(index, now), now)
        now += stage.step.duration
    return expected


def earliest(holds: Callable[[float], bool], start: float) -> float | None:
    """The first whole second from which something holds, if that is within ten years."""
    if holds(start):
        return start
    if not holds(LONGEST):
        return None
    low, high = start, LONGEST
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _left(run: Run, seen: Look) -> bool:
    return seen.run.stage != run.stage or seen.decision.reason in ("Promoted", "ShadowPassed")


def _blocking_metrics(seen: Look) -> tuple[str, ...]:
    """Those that a look waits for, or that end the run."""
    results = [each.result for each in seen.blockers if isinstance(each, MetricBlocker)]
    results += [each for each in seen.review.results if each.verdict in ("futile", "breached")]
    names = {result.metric.name for result in results}
    return tuple(metric.name for metric in seen.run.plan.metrics if metric.name in names)
