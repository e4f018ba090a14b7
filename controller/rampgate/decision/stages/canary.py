"""Canary stages up to the verdict: matched arms, whose evidence pools."""

from rampgate.decision import alarms, fixed_horizon, gates
from rampgate.decision.context import LookContext, MetricResult, Review
from rampgate.decision.evaluate import Comparison, evaluate
from rampgate.decision.stages.rules import Rules, fraction
from rampgate.routing import CANARY
from rampgate.spec.state import Run


def pooled_findings(scene: LookContext) -> list[MetricResult]:
    return evaluate(scene, Comparison(scene.evidence.cohorts.get(CANARY)))


def review(run: Run, scene: LookContext) -> Review:
    findings, step = pooled_findings(scene), run.current.step
    if run.won:
        result = after_verdict(scene, findings)
    elif run.stage == run.plan.verdict_stage:
        due = scene.now - scene.entered_at >= step.duration
        result = verdict(scene, findings, at_horizon=due and not run.paused and run.veto is None)
        result.waits += gates.required(scene, findings, step.require)
    else:
        result = _before_verdict(run, scene, findings)
    result.alarms = alarms.sample_ratio(scene, scene.evidence.cohorts.get(CANARY))
    return result


def verdict(scene: LookContext, findings: list[MetricResult], at_horizon: bool) -> Review:
    """A fixed test is taken once, so not before the stage's time is up, as `at_horizon` says."""
    decisive = gates.decisive(findings)
    if scene.plan.method == "sequential":
        waits = gates.settled(scene, decisive)
        if not (decisive or any(finding.enough for finding in findings)):
            # Every metric only warns. Even so, time alone promotes nothing.
            waits = [gates.too_few(scene, finding) for finding in findings]
        passed = gates.success(scene, findings)
        return Review(findings, waits, ending=gates.futility(scene, findings), passed=passed)
    thin = [
        gates.missing(scene, f) or gates.too_few(scene, f) for f in decisive[1:] if not f.enough
    ]
    if waits := list(filter(None, [fixed_horizon.short_of_plan(scene, findings[0]), *thin])):
        return Review(findings, waits)
    return fixed_horizon.verdict(scene, findings) if at_horizon else Review(findings)


def after_verdict(scene: LookContext, findings: list[MetricResult]) -> Review:
    """The win stands. But nothing is promoted on missing numbers, or past a margin."""
    waits = []
    for finding in findings:
        finding.at_verdict = scene.plan.method == "fixed" or finding.verdict == "won"
        if finding.must_win:
            finding.verdict = "won"
        elif finding.gates and (wait := finding.problem or gates.past_margin(scene, finding)):
            waits.append(wait)
        elif finding.gates and finding.verdict == "undecided":
            finding.verdict = "clear"
    return Review(findings, waits, passed=gates.success(scene, findings))


def _before_verdict(run: Run, scene: LookContext, findings: list[MetricResult]) -> Review:
    waits = gates.within_budget(scene, findings, gates.next_share(run.plan, run.stage))
    waits += fixed_horizon.required_early(scene, findings, run.current.step.require)
    passed = gates.safety(scene, findings)
    return Review(findings, waits, ending=gates.futility(scene, findings), passed=passed)


RULES = Rules(
    review,
    opening=lambda run: f"{run.candidate.name} now serves {run.current.percent:g}%",
    place=lambda run: f"at {run.share * 100:g}%",
    enter=lambda run: run.replace(share=max(run.share, fraction(run.current))),
)
