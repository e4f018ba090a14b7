"""Thompson sampling among the candidate and the challengers. It only picks.

The stage's share is given out in rounds, each split by the arms' chances of being the best. A
bucket that has been given out is never given to another arm, so a unit keeps its own. The control
grows from the other end, as in a canary.
"""

import math
from collections.abc import Mapping

from msgspec import structs

from rampgate.decision.context import Blocker, LookContext, MetricResult, Review, Ruling
from rampgate.decision.evaluate import Comparison, evaluate
from rampgate.decision.stages.rules import Rules, fraction
from rampgate.evidence.cohort_sums import BadEventCounts, MetricSums
from rampgate.evidence.fold import CohortSums
from rampgate.messages import numbers
from rampgate.routing import stage_cohort
from rampgate.spec.base import digest
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Run, Slice
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums
from rampgate.stats.thompson_sampling import chances_of_best

ROUNDS = 16
_LEAST_UNITS = 20
"""An arm with fewer has no mean to go by."""
_LEAST_CHANCE = 0.05
"""A thinner slice would lengthen the routing table and teach nothing."""


def review(run: Run, scene: LookContext) -> Review:
    ledger = scene.evidence.cohorts.get(stage_cohort(run.stage))
    findings = {arm: _findings(scene, ledger, arm) for arm in _arms(run)}
    harmful = {
        arm: broken
        for arm, found in findings.items()
        if (broken := [f for f in found if f.breach and f.action == "rollback"])
    }
    left = [arm for arm in findings if arm not in harmful]
    after = _without(run, list(harmful))
    if not left:
        ending = Ruling("rollback", "GuardrailBreached", lambda: _harms(run, harmful))
        return Review(next(iter(findings.values())), ending=ending, run=after)
    due = min(1 + int(ROUNDS * (scene.now - scene.entered_at) / run.current.step.duration), ROUNDS)
    while after.notes["stage/rounds"] < due and not (run.paused or run.veto is not None):
        after = _next_round(after, _chances(after, ledger, left))
    unheld = [a for a in left if not any(f.breach and f.action == "hold" for f in findings[a])]
    chances = _chances(after, ledger, unheld or left)
    best = max(chances, key=lambda arm: (chances[arm], -arm))
    result = Review(findings[best], _too_few(run, ledger, best, len(left)), run=after)
    result.leave = lambda passed: _pick(passed, best)
    result.passed = lambda: _why(run, ledger, best, chances[best])
    if harmful:
        removed = Ruling("progress", "ArmRemoved", lambda: f"removed {_harms(run, harmful)}", True)
        result.news = removed
    result.warnings = lambda: [
        f"{version.name} broke a guardrail, and was taken out of the bandit."
        for version in run.arms
        if version.identity in after.removed
    ]
    return result


def enter(run: Run) -> Run:
    run = run.replace(slices=(), notes=run.notes | {"stage/rounds": 0.0})
    return _next_round(run, dict.fromkeys(_arms(run), 1.0))


def _arms(run: Run) -> list[int]:
    return [a for a in range(CANDIDATE, len(run.arms)) if run.arms[a].identity not in run.removed]


def _findings(scene: LookContext, ledger: CohortSums | None, arm: int) -> list[MetricResult]:
    if ledger:
        tracks = [_for_arm(track, ledger.enrolled, arm) for track in ledger.metrics]
        ledger = structs.replace(ledger, metrics=tracks)
    return evaluate(scene, Comparison(ledger, matched=False, arm=arm))


def _for_arm(track: MetricSums, enrolled: Mapping[int, int], arm: int) -> MetricSums:
    """Routers cannot know one arm's chance of an event, so its share of the units stands in. The
    windows are left out: an arm's units arrive at other times than the control's."""
    ours, control = enrolled.get(arm, 0), enrolled.get(CONTROL, 0)
    counts = {
        a: sum(by_arm.get(a, 0) for by_arm in track.bad_events.values()) for a in (arm, CONTROL)
    }
    strikes: BadEventCounts = {ours / (ours + control): counts} if ours and control else {}
    return MetricSums(track.arms, (0.0, 0.0), strikes, track.histograms, track.unreadable)


def _chances(run: Run, ledger: CohortSums | None, arms: list[int]) -> dict[int, float]:
    """An arm with few units is taken to be average, with the doubt that goes with so few."""
    sums = [ledger.metrics[0].arm(arm) if ledger else Sums() for arm in arms]
    known = [arm for arm in sums if arm.units >= _LEAST_UNITS]
    if not known:
        return dict.fromkeys(arms, 1 / len(arms))
    values, units = sum(arm.n for arm in known), sum(arm.units for arm in known)
    mean = sum(arm.total for arm in known) / values
    deviation = math.sqrt(sum(arm.squares_about(mean) for arm in known) * units) / values
    sign = 1 if run.plan.metrics[0].higher_is_better else -1
    weights = [arm.units / (arm.units + _LEAST_UNITS) for arm in sums]
    means = [sign * w * ((arm.mean or 0) - mean) for arm, w in zip(sums, weights, strict=True)]
    errors = [deviation / math.sqrt(arm.units + _LEAST_UNITS) for arm in sums]
    seed = int(digest([run.salt, run.stage, run.notes["stage/rounds"]]), 16)
    return dict(zip(arms, chances_of_best(means, errors, seed), strict=True))


def _next_round(run: Run, chances: Mapping[int, float]) -> Run:
    rounds = run.notes["stage/rounds"] + 1
    width, slices = fraction(run.current) / ROUNDS, list(run.slices[:-2])
    kept = {arm: chance for arm, chance in chances.items() if chance >= _LEAST_CHANCE}
    end = slices[-1].end if slices else 0.0
    # The arm that ends the last round begins this one, which saves a slice.
    for arm in sorted(kept, key=lambda arm: not (slices and slices[-1].arm == arm)):
        end = min(end + width * kept[arm] / sum(kept.values()), fraction(run.current))
        if slices and slices[-1].arm == arm:
            slices.pop()
        slices.append(Slice(end=end, arm=arm))
    slices += [Slice(end=max(1 - end, end), arm=UNENROLLED), Slice(end=1, arm=CONTROL)]
    return run.replace(slices=tuple(slices), notes=run.notes | {"stage/rounds": rounds})


def _without(run: Run, arms: list[int]) -> Run:
    if not arms:
        return run
    slices = tuple(s.replace(arm=UNENROLLED) if s.arm in arms else s for s in run.slices)
    return run.replace(slices=slices, removed=(*run.removed, *(run.arms[a].identity for a in arms)))


def _pick(run: Run, arm: int) -> Run:
    """The others stay as challengers, for a later bandit stage. One that did harm does not."""
    others = tuple(run.arms[other] for other in _arms(run) if other != arm)
    return run.replace(candidate=run.arms[arm], challengers=others, slices=())


def _too_few(run: Run, ledger: CohortSums | None, best: int, arms: int) -> list[Blocker]:
    have = ledger.metrics[0].arm(best).units if ledger else 0
    least = max(LEAST_UNITS / arms, _LEAST_UNITS)
    if have >= least:
        return []
    name, needed = run.plan.metrics[0].name, numbers.units(run.plan, least)
    text = f"the leading arm has {name} for {have:,.0f} of the {needed} needed"
    return [Blocker("AwaitingEvidence", lambda: text)]


def _harms(run: Run, harmful: Mapping[int, list[MetricResult]]) -> str:
    return "; ".join(
        f"{run.arms[arm].name}, on which {numbers.listed(f.breach() for f in found if f.breach)}"
        for arm, found in harmful.items()
    )


def _why(run: Run, ledger: CohortSums | None, best: int, chance: float) -> str:
    metric, sums = run.plan.metrics[0], ledger.metrics[0].arm(best) if ledger else Sums()
    return (
        f"the bandit picked it, with {metric.name} at {numbers.level(metric, sums.mean or 0)} "
        f"among {numbers.units(run.plan, sums.units)} and a {chance:.0%} chance of being the best"
    )


RULES = Rules(
    review,
    opening=lambda run: (
        f"Trying {numbers.listed(arm.name for arm in run.arms[1:])} "
        f"on up to {run.current.percent:g}%"
    ),
    place=lambda run: "in the bandit stage",
    enter=enter,
)
