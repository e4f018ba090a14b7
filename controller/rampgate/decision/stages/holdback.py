"""After promotion a few units stay on the old version, to show what the effect is in the end."""

from rampgate.decision.effect_by_age import effect_by_age
from rampgate.decision.evaluate import after_promotion, evaluate, interval_reach
from rampgate.decision.stages.base import Review, StageKind, breached_with
from rampgate.decision.stages.canary import pooled_results
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import LookContext
from rampgate.facts.grounds import LongRunEffect
from rampgate.facts.remarks import GainFaded
from rampgate.facts.results import Comparison, MetricResult
from rampgate.routing import stage_cohort
from rampgate.spec.stages import Stage
from rampgate.spec.state import Run
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sequential import radius


class HoldbackKind(StageKind):
    follows_promotion = True

    def demand(self, stage: Stage) -> float:
        return 1.0

    def enter(self, run: Run, capacity: float) -> Run:
        return run.replace(share=max(run.share, 1 - run.current.fraction))

    def review(self, run: Run, context: LookContext) -> Review:
        sums = context.evidence.cohorts.get(stage_cohort(run.stage))
        share = 1 - run.current.fraction
        results = evaluate(context, Comparison(sums, matched=False, above_half=share))
        after_promotion(results)
        lead = results[0]
        faded = _fading(context, lead, sums)
        effect = LongRunEffect(lead if lead.estimate else None, faded=faded is not None)
        if lead.estimate and lead.limit and lead.metric.must_win:
            effect.unproven = -lead.harm < interval_reach(run.plan, lead)
        effect.held = breached_with("hold", results)
        return Review(results, passed=effect, warnings=[faded] if faded else [])


def _fading(context: LookContext, lead: MetricResult, sums: CohortSums | None) -> GainFaded | None:
    """Whether the primary's gain is smaller than at the verdict, beyond chance."""
    metric = lead.metric
    then = pooled_results(context)[0].estimate if metric.must_win else None
    if not (then and lead.limit):
        return None
    # The whole holdback is the most precise, and its latest span the furthest from novelty.
    estimates = [lead.estimate]
    if sums and not metric.source.once_per_unit:
        estimates += [span.estimate for span in effect_by_age(sums, matched=False)[-1:]]
    for now in estimates:
        if now is None or now.least_units < LEAST_UNITS:
            continue
        noise = radius(then.variance + now.variance, lead.limit.amount, context.plan.alpha / 2)
        if metric.harm(now.difference - then.difference) > noise:
            return GainFaded(lead, then.difference, now.difference)
    return None
