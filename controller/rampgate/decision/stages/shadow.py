"""Mirrored traffic: both models answer the same requests, and no user sees the candidate's."""

from rampgate.decision import gates
from rampgate.decision.evaluate import evaluate, set_aside
from rampgate.decision.stages.base import Review, StageKind
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import NoLimit, NothingToMirror, TooFewMirrored, TooFewPairs
from rampgate.facts.grounds import ShadowClean
from rampgate.facts.remarks import RequestsShed
from rampgate.facts.results import Blocker, Comparison, MetricResult
from rampgate.routing import stage_cohort
from rampgate.spec.state import CANDIDATE, Run
from rampgate.stats.sample_size import LEAST_UNITS

_MOST_SHED = 0.1


class ShadowKind(StageKind):
    exposes = False

    def review(self, run: Run, context: LookContext) -> Review:
        plan, require = run.plan, run.current.step.require
        results = paired_results(context, run.stage)
        canary_follows = plan.verdict_stage is not None
        blockers: list[Blocker] = []
        for result in results:
            if result.metric.source.needs_live_users:
                set_aside(result)
            elif blocker := _unproven(result, canary_follows):
                blockers.append(blocker)
        blockers += gates.required_early(plan, results, require)
        sums = context.evidence.cohorts.get(stage_cohort(run.stage))
        mirrored = sums.requests.get(CANDIDATE, 0) if sums else 0
        # For a plan none of whose metrics a shadow stage waits for.
        if not (blockers or any(result.enough for result in results)) and mirrored < LEAST_UNITS:
            blockers.append(TooFewMirrored())
        left_out = sum(sums.left_out.values()) if sums else 0
        if left_out >= LEAST_UNITS and not mirrored:
            blockers = [NothingToMirror(left_out)]
        review = Review(results, blockers, passed=_clean(results))
        if plan.primary and (not canary_follows or plan.primary.name in require):
            review.ending = gates.futility(plan, results)
        shed = context.evidence.coverage.shed
        if shed > _MOST_SHED * (shed + mirrored):
            review.warnings = [RequestsShed(shed)]
        return review


def paired_results(context: LookContext, stage: int) -> list[MetricResult]:
    sums = context.evidence.cohorts.get(stage_cohort(stage))
    return evaluate(context, Comparison(sums, mirrored=True))


def with_shadow_results(
    run: Run, context: LookContext, results: list[MetricResult]
) -> list[MetricResult]:
    """A metric that only a shadow stage measures goes on showing what the last one found."""
    shadows = [index for index, stage in enumerate(run.plan.stages[: run.stage]) if stage.shadow]
    if not shadows or run.current.shadow or not any(each.metric.shadow_only for each in results):
        return results
    pairs = zip(results, paired_results(context, shadows[-1]), strict=True)
    return [then if now.metric.shadow_only else now for now, then in pairs]


def _unproven(result: MetricResult, canary_follows: bool) -> Blocker | None:
    metric = result.metric
    if result.only_warns or (metric.must_win and canary_follows):
        return None
    if metric.source.comes_late and canary_follows:
        return gates.past_margin(result)  # The canary will wait for its values.
    if metric.amount and not result.limit:
        return NoLimit(result)
    if blocker := gates.no_numbers(result) or gates.past_margin(result):
        return blocker
    return None if result.enough else TooFewPairs(result, _pairs(result))


def _pairs(result: MetricResult) -> float:
    counts = [arm.n for arm in result.sums.arms.values() if arm.n] if result.sums else []
    return min(counts, default=result.units)


def _clean(results: list[MetricResult]) -> ShadowClean:
    tested = [r for r in results if r.estimate and r.metric.margin and not r.only_warns]
    return ShadowClean(tested, max(map(_pairs, tested), default=0))
