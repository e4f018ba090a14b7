"""Thompson sampling among the candidate and the challengers. It only picks.

The stage's share is given out in rounds, each split by the arms' chances of being the best. A
bucket that has been given out is never given to another arm, so a unit keeps its own. The control
grows from the other end, as in a canary.
"""

import math
from collections.abc import Mapping

from msgspec import structs

from rampgate.decision.evaluate import evaluate
from rampgate.decision.stages.base import Review, StageKind, breached_with
from rampgate.evidence.cohort_sums import BadEventCounts, CohortSums, MetricSums
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import TooFewOnLeadingArm
from rampgate.facts.grounds import ArmPicked, ArmsBreached, Decision
from rampgate.facts.remarks import ArmTakenOut
from rampgate.facts.results import Comparison, MetricResult
from rampgate.routing import stage_cohort
from rampgate.spec.base import digest
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Run, Slice
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums
from rampgate.stats.thompson_sampling import chances_of_best

ROUNDS = 16
_LEAST_ON_ARM = 20
"""An arm with fewer units has no mean to go by."""
_LEAST_CHANCE = 0.05
"""A thinner slice would lengthen the routing table and teach nothing."""


class BanditKind(StageKind):
    def enter(self, run: Run, capacity: float) -> Run:
        return _next_round(run.replace(slices=()), dict.fromkeys(_arms(run), 1.0))

    def leave(self, run: Run, review: Review) -> Run:
        """The others stay as challengers, for a later bandit stage. One that did harm does not."""
        others = tuple(run.arms[arm] for arm in _arms(run) if arm != review.leading_arm)
        return run.replace(candidate=run.arms[review.leading_arm], challengers=others, slices=())

    def review(self, run: Run, context: LookContext) -> Review:
        sums = context.evidence.cohorts.get(stage_cohort(run.stage))
        results = {arm: _results(context, sums, arm) for arm in _arms(run)}
        breached = {arm: breached_with("rollback", found) for arm, found in results.items()}
        harmful = [arm for arm in results if breached[arm]]
        left = [arm for arm in results if not breached[arm]]
        harms = ArmsBreached([(run.arms[arm].name, breached[arm]) for arm in harmful], bool(left))
        run = _without(run, harmful)
        if not left:
            ending = Decision("rollback", Reason.GUARDRAIL_BREACHED, harms)
            return Review(results[harmful[0]], ending=ending, run=run)

        due = min(1 + int(ROUNDS * context.stage_age / run.current.step.duration), ROUNDS)
        while run.stage_state.rounds < due and not run.is_held:
            run = _next_round(run, _chances(run, sums, left))
        unheld = [arm for arm in left if not breached_with("hold", results[arm])]
        chances = _chances(run, sums, unheld or left)
        best = max(chances, key=lambda arm: (chances[arm], -arm))

        primary = _primary_sums(sums, best)
        review = Review(results[best], run=run, leading_arm=best)
        review.passed = ArmPicked(primary.mean or 0, primary.units, chances[best])
        review.warnings = [ArmTakenOut(v.name) for v in run.arms if v.identity in run.removed]
        needed = max(LEAST_UNITS / len(left), _LEAST_ON_ARM)
        if primary.units < needed:
            review.blockers.append(TooFewOnLeadingArm(primary.units, needed))
        if harmful:
            review.news = Decision("progress", Reason.ARM_REMOVED, harms, alert=True)
        return review


def _arms(run: Run) -> list[int]:
    """Those still in the contest."""
    entrants = list(enumerate(run.arms))[CANDIDATE:]
    return [arm for arm, version in entrants if version.identity not in run.removed]


def _primary_sums(sums: CohortSums | None, arm: int) -> Sums:
    return sums.metrics[0].arm(arm) if sums else Sums()


def _results(context: LookContext, sums: CohortSums | None, arm: int) -> list[MetricResult]:
    if sums:
        metrics = [_for_arm(metric, sums.enrolled, arm) for metric in sums.metrics]
        sums = structs.replace(sums, metrics=metrics)
    return evaluate(context, Comparison(sums, matched=False, arm=arm))


def _for_arm(sums: MetricSums, enrolled: Mapping[int, int], arm: int) -> MetricSums:
    """Routers cannot know one arm's chance of an event, so its share of the units stands in. The
    windows are left out: an arm's units arrive at other times than the control's."""
    bad_events: BadEventCounts = {}
    if enrolled.get(arm) and enrolled.get(CONTROL):
        share = enrolled[arm] / (enrolled[arm] + enrolled[CONTROL])
        bad_events[share] = {
            side: sum(by_arm.get(side, 0) for by_arm in sums.bad_events.values())
            for side in (arm, CONTROL)
        }
    return MetricSums(sums.arms, (0.0, 0.0), bad_events, sums.histograms, sums.unreadable)


def _chances(run: Run, sums: CohortSums | None, arms: list[int]) -> dict[int, float]:
    """An arm with few units is taken to be average, with the doubt that goes with so few."""
    by_arm = [_primary_sums(sums, arm) for arm in arms]
    known = [arm for arm in by_arm if arm.units >= _LEAST_ON_ARM]
    if not known:
        return dict.fromkeys(arms, 1 / len(arms))
    values = sum(arm.n for arm in known)
    units = sum(arm.units for arm in known)
    mean = sum(arm.total for arm in known) / values
    deviation = math.sqrt(sum(arm.squares_about(mean) for arm in known) * units) / values
    sign = 1 if run.plan.metrics[0].higher_is_better else -1
    weights = [arm.units / (arm.units + _LEAST_ON_ARM) for arm in by_arm]
    means = [sign * w * ((arm.mean or 0) - mean) for arm, w in zip(by_arm, weights, strict=True)]
    errors = [deviation / math.sqrt(arm.units + _LEAST_ON_ARM) for arm in by_arm]
    seed = int(digest([run.salt, run.stage, run.stage_state.rounds]), 16)
    return dict(zip(arms, chances_of_best(means, errors, seed), strict=True))


def _next_round(run: Run, chances: Mapping[int, float]) -> Run:
    width = run.current.fraction / ROUNDS
    slices = list(run.slices[:-2])
    kept = {arm: chance for arm, chance in chances.items() if chance >= _LEAST_CHANCE}
    end = slices[-1].end if slices else 0.0
    # The arm that ends the last round begins this one, which saves a slice.
    last_arm = slices[-1].arm if slices else None
    for arm in sorted(kept, key=lambda arm: arm != last_arm):
        end = min(end + width * kept[arm] / sum(kept.values()), run.current.fraction)
        if arm == last_arm:
            slices.pop()
        slices.append(Slice(end=end, arm=arm))
    slices += [Slice(end=max(1 - end, end), arm=UNENROLLED), Slice(end=1, arm=CONTROL)]
    state = run.stage_state.replace(rounds=run.stage_state.rounds + 1)
    return run.replace(slices=tuple(slices), stage_state=state)


def _without(run: Run, arms: list[int]) -> Run:
    if not arms:
        return run
    slices = (part.replace(arm=UNENROLLED) if part.arm in arms else part for part in run.slices)
    removed = (*run.removed, *(run.arms[arm].identity for arm in arms))
    return run.replace(slices=tuple(slices), removed=removed)
