"""Canary stages. Up to 50% their arms are matched and their evidence pools, and the last of those
gives the verdict.

Above 50% the verdict stands, and the question is whether the load is borne. Each such step has a
cohort of its own, compared with the stable traffic that remains. At 100% none remains, so the
metrics that load can break are compared with the earlier control.
"""

from dataclasses import replace

from rampgate.decision import gates
from rampgate.decision.evaluate import after_win, at_horizon, evaluate
from rampgate.decision.stages.base import Review, StageKind
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import Evidence, LookContext
from rampgate.facts.blockers import PastMargin, TooFewUnits, TooLittleLoad
from rampgate.facts.grounds import VerdictPassed, WithinBudget
from rampgate.facts.results import Blocker, Comparison, MetricResult
from rampgate.routing import CANARY, canary_cohort
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Urgency
from rampgate.spec.stages import VERDICT_PERCENT
from rampgate.spec.state import CANDIDATE, Run, StageState
from rampgate.stats.sample_size import LEAST_UNITS


class CanaryKind(StageKind):
    def enter(self, run: Run, capacity: float) -> Run:
        whole = run.current.fraction
        return run.replace(share=max(run.share, whole if capacity >= whole - 1e-9 else capacity))

    def review(self, run: Run, context: LookContext) -> Review:
        if run.share > VERDICT_PERCENT / 100:
            return _capacity_step(run, context)
        plan, step = run.plan, run.current.step
        results = pooled_results(context)
        if run.won:
            review = _after_win(plan, results)
        elif run.stage == plan.verdict_stage:
            held = run.is_held or run.is_ramping
            review = verdict(plan, results, context.stage_age >= step.duration and not held)
            review.blockers += gates.required(results, step.require)
        else:
            blockers = gates.over_budget(results, plan.next_share(run.stage))
            blockers += gates.required_early(plan, results, step.require)
            ending = gates.futility(plan, results)
            review = Review(results, blockers, ending=ending, passed=WithinBudget(results))
        tested = plan.method == "fixed" and results[0].at_verdict and not run.won
        pooled = context.evidence.cohorts.get(CANARY)
        review.alarms = gates.sample_ratio_alarms(pooled, at_horizon=tested)
        return review


def pooled_results(context: LookContext) -> list[MetricResult]:
    return evaluate(context, Comparison(context.evidence.cohorts.get(CANARY)))


def verdict(plan: PolicySpec, results: list[MetricResult], test_is_due: bool) -> Review:
    """A fixed test is taken once, so not before the stage's time is up."""
    decisive = gates.decisive(results)
    if plan.method == "sequential":
        blockers = gates.unsettled(decisive)
        if not (decisive or any(result.enough for result in results)):
            # Every metric only warns. Even so, time alone promotes nothing.
            blockers = [TooFewUnits(result) for result in results]
        ending = gates.futility(plan, results)
        return Review(results, blockers, ending=ending, passed=VerdictPassed(decisive))
    blockers = gates.short_of_horizon(plan, results[0])
    for result in decisive[1:]:
        if not result.enough:
            blockers.append(gates.no_numbers(result) or TooFewUnits(result))
    if blockers or not test_is_due:
        return Review(results, blockers)
    return fixed_verdict(plan, results)


def fixed_verdict(plan: PolicySpec, results: list[MetricResult]) -> Review:
    decisive = gates.decisive(results)
    if blockers := list(filter(None, map(gates.no_numbers, decisive))):
        return Review(results, blockers)
    at_horizon(plan, results)
    return Review(results, ending=gates.futility(plan, results), passed=VerdictPassed(decisive))


def _after_win(plan: PolicySpec, results: list[MetricResult]) -> Review:
    """Nothing is promoted on missing numbers, or past a margin."""
    after_win(plan, results)
    blockers = [each.problem or gates.past_margin(each) for each in results if each.gates]
    passed = VerdictPassed(gates.decisive(results))
    return Review(results, list(filter(None, blockers)), passed=passed)


def _capacity_step(run: Run, context: LookContext) -> Review:
    cohorts = context.evidence.cohorts
    sums = cohorts.get(canary_cohort(run, run.stage))
    earlier = cohorts.get(CANARY) if run.share >= 1 else None
    own = evaluate(context, Comparison(sums, matched=False, above_half=run.share, earlier=earlier))
    # Outcomes of the verdict's units go on arriving, and may yet break a guardrail.
    pooled = _after_win(run.plan, pooled_results(replace(context, stage_state=StageState())))
    blockers = pooled.blockers + _too_little_load(run, sums, context.evidence)
    gating = [result for result in own if result.gates]
    for result in gating:
        if result.problem and result.problem.urgency != Urgency.EVIDENCE:
            blockers.append(result.problem)
        elif result.enough and result.past_margin:
            blockers.append(PastMargin(result))
    if run.share < 1 and run.share == run.current.fraction:
        blockers += gates.required(gating, run.current.step.require)
    return Review(list(map(_graver, own, pooled.results)), blockers, passed=pooled.passed)


def _graver(in_step: MetricResult, pooled: MetricResult) -> MetricResult:
    worse = in_step.enough and in_step.past_margin and not pooled.breach
    return in_step if in_step.breach or worse else pooled


def _too_little_load(run: Run, sums: CohortSums | None, evidence: Evidence) -> list[Blocker]:
    """A step that served nothing has shown nothing. A query between bounds answers for itself."""
    counts = [metric.arm(CANDIDATE).n for metric in sums.metrics] if sums else []
    for counters in evidence.counters.values():
        last = counters.strata[-1:]
        counts += [each.candidate[1] for each in last if abs(each.share - run.share) < 1e-9]
    served = max(counts, default=0)
    if served >= LEAST_UNITS or all(metric.is_threshold for metric in run.plan.metrics):
        return []
    return [TooLittleLoad(served)]
