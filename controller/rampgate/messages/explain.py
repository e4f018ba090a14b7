"""A look, or a logged experiment's conclusion, as people are told of it: one sentence with its
numbers, each metric's status, and the warnings.

This costs more than deciding does, so a simulation's millions of looks go unexplained.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rampgate.decision import forecast, warnings
from rampgate.decision.conclude import Conclusion
from rampgate.decision.evaluate import evaluate
from rampgate.decision.look import Look
from rampgate.decision.stages.shadow import with_shadow_results
from rampgate.facts.blockers import StageRunning
from rampgate.facts.grounds import Blocked, DeadlinePassed, Decision, DecisionKind
from rampgate.facts.results import Comparison
from rampgate.messages import blockers, grounds, remarks
from rampgate.messages.metric_status import metric_status
from rampgate.messages.numbers import listed, planned_percent, units
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import format_duration, roughly
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, Run
from rampgate.spec.status import MetricStatus

_OPENINGS: dict[DecisionKind, str] = {
    "rollback": "Rolled back",
    "stop": "Stopped",
    "hold": "Holding",
    "progress": "Running",
    "promote": "Promoted",
    "finish": "Finished",
}

_STAGES = {
    "preflight": ("in preflight", "Putting the preflight cases to {candidate}"),
    "shadow": ("in shadow", "Mirroring {percent} to {candidate}"),
    "interleave": ("in interleaving", "Interleaving {candidate}'s lists for {percent}"),
    "bandit": ("in the bandit stage", "Trying {entrants} on up to {percent}"),
    "canary": ("at {share}", "{candidate} now serves {share}"),
    "approval": ("{share_so_far}", "Waiting for `rampgate approve`"),
    "holdback": ("in the holdback", "{percent} stay on {control}"),
}
"""For each kind of stage: where a run in it is, and what begins as a run enters it."""


@dataclass(frozen=True, slots=True)
class Explanation:
    message: str
    metrics: tuple[MetricStatus, ...] = ()
    warnings: tuple[str, ...] = ()
    progress: float | None = None
    seconds_left: float | None = None


def explain(look: Look) -> Explanation:
    context = look.context
    reviewed = look.review.run or look.run
    results = look.review.results or evaluate(context, Comparison(None))
    results = with_shadow_results(reviewed, context, results)
    found = [
        *warnings.about_traffic(context.evidence),
        *warnings.about_metrics(context, results),
        forecast.hopeless(reviewed, context, results),
        *look.review.warnings,
    ]
    progress, seconds_left = _timing(look)
    return Explanation(
        _message(look, seconds_left),
        tuple(metric_status(context, result) for result in results),
        tuple(remarks.describe(context.plan, remark) for remark in found if remark),
        progress,
        seconds_left,
    )


def explain_conclusion(
    conclusion: Conclusion, place: str = "", left_out: Sequence[Metric] = ()
) -> Explanation:
    """`place` is where or when it was reached, as in "at 10:30"."""
    context, results = conclusion.context, conclusion.results
    endings = []
    if conclusion.short_of:
        planned = units(context.plan, conclusion.short_of)
        endings.append(f"the data ends short of the planned {planned} an arm")
    if conclusion.decision.kind == "promote":
        endings.append(grounds.not_checked(results, left_out, live=False))
    found = warnings.about_metrics(context, results)
    return Explanation(
        _sentence(context.plan, conclusion.decision, place, "; ".join(filter(None, endings))),
        tuple(metric_status(context, result) for result in results),
        tuple(remarks.describe(context.plan, remark) for remark in found),
    )


def _timing(look: Look) -> tuple[float | None, float | None]:
    """How much of the stage is behind the run, and the seconds that it still needs."""
    if look.entered:
        return 0.0, look.run.current.step.duration or None
    if not look.blockers or look.run.entered_at is None:
        return None, None
    left = forecast.seconds_left(look.run, look.context, look.blockers)
    age = max(look.context.stage_age, 0)
    return (age / (age + left), left) if left else (None, None)


def _message(look: Look, seconds_left: float | None) -> str:
    run, decision = look.run, look.decision
    place, beginning = _stage_phrases(run)
    if decision.kind == "promote":
        endings = grounds.not_checked(look.review.results), beginning if look.entered else ""
        return _sentence(run.plan, decision, run.candidate.name, "; ".join(filter(None, endings)))
    if decision.kind == "finish":
        return _sentence(run.plan, decision, "the holdback")
    if look.entered:
        why = _why(run.plan, decision)
        return f"{beginning}: {why}." if why else f"{beginning}."
    if run.entered_at is None:
        return _sentence(run.plan, decision, "before the first stage")
    if decision.reason == Reason.SHADOW_PASSED:
        ending = "the plan has no canary stage, so it ends here"
        return _sentence(run.plan, decision, place, ending)
    return _sentence(run.plan, decision, place, _time_left(look, seconds_left))


def _stage_phrases(run: Run) -> tuple[str, str]:
    share = planned_percent(run.share)
    names = {
        "candidate": run.candidate.name,
        "control": run.control.name,
        "entrants": listed(arm.name for arm in run.arms[CANDIDATE:]),
        "percent": f"{run.percent:g}%",
        "share": share,
        "share_so_far": f"at {share}" if run.share else "before the canary",
    }
    place, beginning = _STAGES[run.current.kind]
    return place.format_map(names), beginning.format_map(names)


def _time_left(look: Look, seconds_left: float | None) -> str:
    if seconds_left and all(isinstance(blocker, StageRunning) for blocker in look.blockers):
        return f"{roughly(seconds_left)} of the stage is left"
    if seconds_left:
        return f"about {roughly(seconds_left)} more at this traffic"
    at_least = look.run.current.step.duration - look.context.stage_age
    return f"at least {roughly(at_least)} more" if look.blockers and at_least > 0 else ""


def _sentence(plan: PolicySpec, decision: Decision, place: str, ending: str = "") -> str:
    opening = " ".join(filter(None, (_OPENINGS[decision.kind], place)))
    return f"{opening}: {'; '.join(filter(None, (_why(plan, decision), ending)))}."


def _why(plan: PolicySpec, decision: Decision) -> str:
    match decision.grounds:
        case DeadlinePassed(waiting_for):
            missing = blockers.clauses(plan, waiting_for) or "the stage had not run its time"
            return f"the deadline of {format_duration(plan.deadline)} passed while {missing}"
        case Blocked(waiting_for):
            return blockers.clauses(plan, waiting_for)
    return grounds.describe(plan, decision.grounds)
