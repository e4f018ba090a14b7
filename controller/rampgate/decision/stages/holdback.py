"""After promotion a few units stay on the old version, to show what the effect is in the end."""

from rampgate.decision import gates
from rampgate.decision.context import LookContext, MetricResult, Review
from rampgate.decision.evaluate import Comparison, evaluate
from rampgate.decision.exposure import effect_by_age
from rampgate.decision.stages.canary import pooled_findings
from rampgate.decision.stages.rules import Rules, fraction
from rampgate.messages import numbers
from rampgate.routing import stage_cohort
from rampgate.spec.state import Run
from rampgate.stats.estimate import Estimate
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sequential import radius


def review(run: Run, scene: LookContext) -> Review:
    ledger = scene.evidence.cohorts.get(stage_cohort(run.stage))
    findings = evaluate(
        scene, Comparison(ledger, matched=False, above_half=1 - fraction(run.current))
    )
    if findings and findings[0].must_win and findings[0].verdict != "error":
        # The win is not tried again. What matters now is the interval.
        findings[0].verdict, findings[0].at_verdict = "won", False
    return Review(
        findings,
        passed=lambda: _long_run(run, scene, findings),
        warnings=lambda: [f"{text}." for text in filter(None, [fading(run, scene, findings)])],
    )


def fading(run: Run, scene: LookContext, findings: list[MetricResult]) -> str | None:
    """Says so if the primary's gain is now smaller than at the verdict, beyond chance."""
    if not (findings and findings[0].must_win and (limit := findings[0].limit)):
        return None
    metric, then = findings[0].metric, pooled_findings(scene)[0].estimate
    if then is None:
        return None
    # The whole holdback is the most precise, and its latest span the furthest from novelty.
    for now in (findings[0].estimate, _latest_span(run, scene)):
        if now is None or min(now.control_units, now.candidate_units) < LEAST_UNITS:
            continue
        lost = (then.difference - now.difference) * (1 if metric.higher_is_better else -1)
        if lost > radius(then.variance + now.variance, limit.amount, scene.plan.alpha / 2):
            was, left = (numbers.change(metric, e.difference) for e in (then, now))
            return f"The gain in {metric.name} has faded from {was} in the canary to {left}"
    return None


def _latest_span(run: Run, scene: LookContext) -> Estimate | None:
    ledger = scene.evidence.cohorts.get(stage_cohort(run.stage))
    if ledger is None or run.plan.metrics[0].outcome:
        return None
    spans = effect_by_age(ledger, matched=False)
    return spans[-1].estimate if spans else None


def _long_run(run: Run, scene: LookContext, findings: list[MetricResult]) -> str:
    if not (findings and (estimate := findings[0].estimate)):
        return "too few units were held back to show a long-run effect"
    lead = findings[0]
    who = numbers.units(scene.plan, estimate.control_units, lead.metric)
    text = f"{numbers.movement(lead, estimate)} against the {who} held back"
    if fading(run, scene, findings):
        return f"{text}, so the gain has faded"
    if lead.must_win and lead.limit and -lead.harm < gates.primary_reach(scene, lead):
        return f"{text}, which alone does not prove a lasting gain"
    return text


RULES = Rules(
    review,
    opening=lambda run: f"{run.current.percent:g}% stay on {run.control.name}",
    place=lambda run: "in the holdback",
    demand=lambda stage: 1.0,
    enter=lambda run: run.replace(share=max(run.share, 1 - fraction(run.current))),
)
