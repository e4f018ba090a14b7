"""Canary stages above 50%. The verdict stands, and the question is whether the load is borne.

Each step has a cohort of its own, compared with the stable traffic that remains. At 100% none
remains, so errors and latency, which load can break, are compared with the earlier control.
"""

from dataclasses import replace

from rampgate.decision import gates
from rampgate.decision.context import Blocker, LookContext, MetricResult, Review
from rampgate.decision.evaluate import Comparison, evaluate
from rampgate.decision.stages import canary
from rampgate.messages import numbers
from rampgate.routing import CANARY, stage_cohort
from rampgate.spec.state import CANDIDATE, Run
from rampgate.stats.sample_size import LEAST_UNITS


def review(run: Run, scene: LookContext) -> Review:
    cohorts = scene.evidence.cohorts
    cohort = Comparison(cohorts.get(stage_cohort(run.stage)), matched=False, above_half=run.share)
    if run.share >= 1:
        cohort.before = cohorts.get(CANARY)
    own = evaluate(scene, cohort)
    # Outcomes of the verdict's units go on arriving, and may yet break a guardrail.
    pooled = canary.after_verdict(scene, canary.pooled_findings(replace(scene, notes={})))
    waits = pooled.waits + _too_little_load(run, scene)
    for finding in own:
        problem = (
            finding.problem if finding.problem and finding.problem.kind != "evidence" else None
        )
        wait = problem or (gates.past_margin(scene, finding) if finding.enough else None)
        if wait and finding.gates:
            waits.append(wait)
    if run.share < 1:
        waits += gates.required(scene, [f for f in own if f.gates], run.current.step.require)
    findings = [_graver(step, verdict) for step, verdict in zip(own, pooled.findings, strict=True)]
    return Review(findings, waits, passed=pooled.passed)


def _graver(step: MetricResult, verdict: MetricResult) -> MetricResult:
    return (
        step
        if step.breach or (step.enough and step.past_margin and not verdict.breach)
        else verdict
    )


def _too_little_load(run: Run, scene: LookContext) -> list[Blocker]:
    """A step that served nothing has shown nothing. Threshold queries answer for themselves."""
    ledger = scene.evidence.cohorts.get(stage_cohort(run.stage))
    counts = [track.arm(CANDIDATE).n for track in ledger.metrics] if ledger else []
    counts += [
        stratum.candidate[1]
        for counters in scene.evidence.counters.values()
        for stratum in counters.strata[-1:]
        if abs(stratum.share - run.share) < 1e-9
    ]
    served = max(counts, default=0)
    if served >= LEAST_UNITS or all(metric.is_threshold for metric in run.plan.metrics):
        return []
    needed = numbers.counted(LEAST_UNITS, "request")
    return [
        Blocker("AwaitingEvidence", lambda: f"this step has {served:,.0f} of the {needed} needed")
    ]


RULES = replace(canary.RULES, review=review)
