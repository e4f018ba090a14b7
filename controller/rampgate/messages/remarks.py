"""A status's warnings, which are sentences, and the parts of a metric's note, which are not."""

from rampgate.facts import remarks as facts
from rampgate.messages import blockers, grounds
from rampgate.messages.numbers import (
    change,
    counted,
    level,
    listed,
    number,
    percent,
    planned_percent,
    size,
    units,
)
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec


def describe(plan: PolicySpec, remark: facts.Remark) -> str:
    match remark:
        case facts.MetricRemark():
            return _about_metric(plan, remark)
        case facts.AnonymousRequests(share):
            return (
                f"{percent(share)} of requests have no unit id in the {plan.unit.kind} "
                f"{plan.unit.chosen}, so they go to stable and are not evidence."
            )
        case facts.RouterProblem(problem):
            return f"A router reports: {problem.rstrip('.')}."
        case facts.UnknownEvents(counts):
            events = listed(f"{name!r} ({count:,})" for name, count in counts.items())
            return f"Outcomes were posted whose event no metric names: {events}."
        case facts.UnitDominates(unit, share, in_control):
            arm = "control" if in_control else "candidate"
            return (
                f"One caller, {blockers.unit_name(unit)}, makes {percent(share)} of the {arm}'s "
                "requests, so it is left out of the comparison and judged by itself."
            )
        case facts.RequestsShed(count):
            return (
                f"{counted(count, 'request')} went unmirrored, because the candidate was too "
                "slow or their bodies too large, so the shadow evidence leaves them out."
            )
        case facts.RequestsLeftOut(acting, naming_state):
            causes = {
                "a copy would write or act": acting,
                "only one model holds the stored state that is named": naming_state,
            }
            parts = (f"{counted(n, 'request')}, because {why}" for why, n in causes.items() if n)
            return f"The comparison leaves out {', and '.join(parts)}."
        case facts.ArmTakenOut(name):
            return f"{name} broke a guardrail, and was taken out of the bandit."
        case facts.PreflightRemarks(phrases):
            return f"Preflight: {grounds.some_cases(phrases)}."
        case facts.CannotPass(expected, by_metric):
            needs = listed(f"{name} needs about {count:,.0f}" for name, count in by_metric.items())
            return (
                f"At this traffic the plan can never pass: it will have about "
                f"{units(plan, expected)} an arm by the deadline, and {needs}; "
                "`rampgate plan` shows the margins that would work."
            )
        case facts.CannotRaise(expected, needed, share):
            return (
                f"At this traffic the run can never leave {planned_percent(share)}: it will have "
                f"about {units(plan, expected)} an arm by the deadline, and the next share needs "
                f"about {needed:,.0f}; give the policy a larger share here or a stage between, "
                "and retry."
            )
        case facts.Percentiles(rank, control, candidate):
            before, after = number(control), number(candidate)
            return f"p{rank:g} {before} ms on stable, {after} ms on the candidate"
        case facts.SlowThreshold(milliseconds):
            return f"slow is over {number(milliseconds)} ms"
        case facts.GradesToReview(count):
            return f"{counted(count, 'verdict')} to review"
    raise NotImplementedError(type(remark))


def _about_metric(plan: PolicySpec, remark: facts.MetricRemark) -> str:
    result = remark.result
    metric = result.metric
    match remark:
        case facts.BreachOnlyWarns():
            return f"Past its margin, which only warns: {grounds.breach(plan, result)}."
        case facts.Untrusted(_, problem):
            return f"No verdict can rest on {metric.name} yet: {blockers.clause(plan, problem)}."
        case facts.PartlyUnread():
            share = percent(result.unread)
            return f"{metric.name} could not be read from up to {share} of answers."
        case facts.JudgeOnlyWarns(_, judge, labels):
            return (
                f"The judge of {metric.name} only warns until it agrees with people on "
                f"{judge.min_agreement:.0%} of at least {judge.min_labels} labels, and does "
                f"better than chance on both good and bad answers; it has {labels}, and "
                f"`rampgate review` adds more{blockers.where_answers_are_kept(plan)}."
            )
        case facts.FarFromBaseline(_, measured, declared, measured_is_used):
            consequence = ", so the measured figure is used" if measured_is_used else ""
            return (
                f"Stable's {metric.name} is {_baseline(metric, measured)}, far from the policy's "
                f"baseline of {_baseline(metric, declared)}{consequence}."
            )
        case facts.OutcomesMissedWindow(_, missed):
            return (
                f"Outcomes worth {number(missed)} are not counted in {metric.name}: they came "
                "after their windows, with no `time` to say when they happened."
            )
        case facts.OutcomesUnmatched(_, posted) if metric.label:
            return (
                f"None of the {counted(posted, 'label')} posted for {metric.name} names a "
                "request of this run; `request` must be the response's x-rampgate-request-id."
            )
        case facts.OutcomesUnmatched(_, posted):
            return (
                f"None of the {counted(posted, 'outcome')} posted for {metric.name} names a unit "
                f"of this run; `unit` must be the id that requests have in their {plan.unit.kind}."
            )
        case facts.TailTooLong(_, tested_at):
            return (
                f"Stable's {metric.name} has so long a tail that {metric.amount} covers almost no "
                f"request, so it is tested at {size(metric, tested_at)} of requests and will be "
                "slow to settle; a wider amount or a lower percentile would be faster."
            )
        case facts.GainFaded(_, at_verdict, now):
            was, left = change(metric, at_verdict), change(metric, now)
            return f"The gain in {metric.name} has faded from {was} in the canary to {left}."
    raise NotImplementedError(type(remark))


def _baseline(metric: Metric, value: float) -> str:
    return f"{number(value)} ms" if metric.latency else level(metric, value)
