"""About how long a wait will take, from how fast units have been coming.

A service has only so many users, so new ones come ever more slowly. Each time that a stage's age
doubles, the run keeps the power of time by which its units grew; guesses carry that power forward.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rampgate.decision import gates
from rampgate.decision.feasibility import planned_units, units_to_settle
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import (
    MetricBlocker,
    NotCleared,
    NotWon,
    NoValues,
    StageRunning,
    TooFewPairs,
    TooFewUnits,
)
from rampgate.facts.remarks import CannotPass, CannotRaise, Remark
from rampgate.facts.results import Blocker, MetricResult
from rampgate.routing import CANARY
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CANDIDATE, Census, Run
from rampgate.stats.sample_size import LEAST_UNITS

_FIRST_CENSUS = 4.0
_LEAST_GAINED = 30
_LONGEST_GUESS = 365 * 86_400.0
_SURELY_MORE = 1.25
"""How far the units needed must exceed those expected before a run is called hopeless."""


@dataclass(frozen=True, slots=True)
class Growth:
    before: float
    """The units that an arm had when the stage began."""
    gained: float
    age: float
    power: float = 1.0

    def units_at(self, age: float) -> float:
        return self.before + self.gained * float((max(age, self.age) / self.age) ** self.power)

    def seconds_until(self, units: float) -> float | None:
        """Below 0 if there were that many some time ago."""
        if units <= self.before:
            return -self.age
        if self.gained <= 0:
            return None
        doublings = math.log2((units - self.before) / self.gained) / max(self.power, 0.01)
        return self.age * (2**doublings - 1) if doublings < 40 else None


def enrolled(context: LookContext) -> int:
    sums = context.evidence.cohorts.get(CANARY)
    return sums.enrolled.get(CANDIDATE, 0) if sums else 0


def take_census(run: Run, context: LookContext) -> Run:
    """The same run, unless the stage's age has doubled since the last census."""
    state = run.stage_state
    last = state.census or Census(age=0, gained=0)
    if context.stage_age < max(2 * last.age, _FIRST_CENSUS) or not _pooling(run):
        return run
    census = Census(age=context.stage_age, gained=enrolled(context) - state.units_before)
    growth = state.growth
    if census.gained >= last.gained >= _LEAST_GAINED:
        growth = min(math.log(census.gained / last.gained) / math.log(census.age / last.age), 1.0)
    return run.replace(stage_state=state.replace(census=census, growth=growth))


def seconds_left(run: Run, context: LookContext, blockers: Iterable[Blocker]) -> float | None:
    """For the slowest of the blockers. None if any of them allows no guess."""
    longest = max(context.entered_at + run.current.step.duration - context.now, 0.0)
    for blocker in blockers:
        if isinstance(blocker, StageRunning):
            continue
        guess = _guess(run, context, blocker) if isinstance(blocker, MetricBlocker) else None
        if guess is None or guess > _LONGEST_GUESS:
            return None
        longest = max(longest, guess)
    return longest


def hopeless(run: Run, context: LookContext, results: Sequence[MetricResult]) -> Remark | None:
    """Once the traffic shows that the units needed will not come by the deadline."""
    plan = run.plan
    growth = _growth(run, context)
    if growth is None or run.stage_state.growth is None or plan.verdict_stage is None:
        return None
    at_this_share = growth.units_at(run.started_at + plan.deadline - context.entered_at)
    expected = plan.stages[plan.verdict_stage].fraction / run.share * at_this_share
    undecided = [each for each in gates.decisive(results) if each.verdict not in ("clear", "won")]
    needs = {each.metric.name: _least_units(plan, each) for each in undecided}
    if short := {name: units for name, units in needs.items() if units > _SURELY_MORE * expected}:
        return CannotPass(expected, short)
    if run.stage >= plan.verdict_stage:
        return None
    to_raise = [
        units_to_settle(plan, each.metric, each.limit.amount, share=plan.next_share(run.stage))
        for each in results
        if each.gates and each.limit and each.metric.is_rate and not each.metric.provider
    ]
    needed = max(to_raise, default=0.0)
    stuck = needed > _SURELY_MORE * at_this_share
    return CannotRaise(at_this_share, needed, run.share) if stuck else None


def _pooling(run: Run) -> bool:
    return run.entered_at is not None and run.current.canary is not None and not run.won


def _growth(run: Run, context: LookContext) -> Growth | None:
    units = enrolled(context)
    if context.stage_age <= 0 or not (_pooling(run) and units):
        return None
    state = run.stage_state
    power = 1.0 if state.growth is None else state.growth
    return Growth(state.units_before, units - state.units_before, context.stage_age, power)


def _guess(run: Run, context: LookContext, blocker: MetricBlocker) -> float | None:
    needed = _units_awaited(run.plan, blocker)
    if needed is None:
        return None
    metric, have = blocker.result.metric, blocker.result.units
    growth = _growth(run, context)
    if growth and metric.outcome:
        seconds = growth.seconds_until(needed)
        return None if seconds is None else max(seconds + metric.outcome.window, 1.0)
    if growth and have and not metric.provider:
        return growth.seconds_until(needed * enrolled(context) / have)
    if context.stage_age <= 0:
        return None
    return Growth(0, have, context.stage_age).seconds_until(needed)


def _units_awaited(plan: PolicySpec, blocker: MetricBlocker) -> float | None:
    """About how many units an arm would end the blocker. None if units are not what it lacks."""
    result = blocker.result
    amount = result.limit.amount if result.limit else 0.0
    match blocker:
        case NoValues():
            return 1
        case TooFewUnits():
            return blocker.needed
        case TooFewPairs():
            return result.units * LEAST_UNITS / blocker.pairs
        case NotWon():
            needed = units_to_settle(plan, result.metric, amount, result.unit_variance)
            return max(needed, 1.25 * result.units)
        case NotCleared() if result.noise is None:
            # An early estimate is mostly noise, so the guess leans towards no harm.
            harm = min(max(result.harm / 2, 0.0), amount / 2)
            needed = units_to_settle(
                plan,
                result.metric,
                amount,
                result.unit_variance,
                result.spread,
                harm,
                blocker.share,
            )
            return max(needed, 1.1 * result.units)
    return None


def _least_units(plan: PolicySpec, result: MetricResult) -> float:
    """Units that return shrink a per-request metric's variance, so only an outcome's counts."""
    metric = result.metric
    if not (result.estimate and result.limit) or metric.provider:
        return 0.0
    if plan.method == "fixed":
        return (planned_units(plan, result) or 0) if metric is plan.primary else 0
    variance = result.unit_variance if metric.source.once_per_unit else 0.0
    needed = units_to_settle(plan, metric, result.limit.amount, variance, result.spread)
    return max(needed, LEAST_UNITS)
