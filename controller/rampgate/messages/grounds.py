"""The numbers behind a decision, as the clause that follows "Rolled back at 5%"."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rampgate.facts import grounds as facts
from rampgate.facts.results import MetricResult
from rampgate.messages.numbers import (
    change,
    counted,
    level,
    lift,
    listed,
    number,
    percent,
    size,
    units,
)
from rampgate.spec.metrics import Metric, Primary
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import roughly
from rampgate.stats.estimate import Estimate

_CASES_NAMED = 5


def describe(plan: PolicySpec, grounds: facts.Grounds | None) -> str:
    match grounds:
        case facts.GuardrailsBreached(breached):
            return "; ".join(breach(plan, result) for result in breached)
        case facts.VerdictPassed(decisive):
            return _verdict_passed(plan, [result for result in decisive if result.estimate])
        case facts.WithinBudget(results):
            return _within_budget(plan, [each for each in results if each.gates and each.estimate])
        case facts.NullResult(primary, most_gain):
            return _null_result(plan, primary, most_gain)
        case facts.ShadowClean([], _):
            return "the shadow stage found no fault"
        case facts.ShadowClean(guardrails, pairs):
            requests = counted(pairs, "mirrored request")
            return f"no estimate was past its margin over {requests} ({_changes(guardrails)})"
        case facts.CasesPassed():
            return "no case regressed"
        case facts.CasesRegressed(regressions):
            return f"{counted(len(regressions), 'case')} regressed ({some_cases(regressions)})"
        case facts.Votes():
            return _votes(plan, grounds)
        case facts.ArmsBreached(arms, others_remain):
            harms = "; ".join(
                f"{name}, on which {listed(breach(plan, result) for result in breached)}"
                for name, breached in arms
            )
            return f"removed {harms}" if others_remain else harms
        case facts.ArmPicked(mean, count, chance):
            metric = plan.metrics[0]
            return (
                f"the bandit picked it, with {metric.name} at {level(metric, mean)} "
                f"among {units(plan, count)} and a {chance:.0%} chance of being the best"
            )
        case facts.LongRunEffect():
            held = (f"still breached: {breach(plan, result)}" for result in grounds.held)
            return "; ".join([_long_run(plan, grounds), *held])
        case None:
            return ""
    raise NotImplementedError(type(grounds))


def subject(result: MetricResult) -> str:
    """What is measured: a metric's name, with latency's threshold."""
    if result.limit and result.limit.threshold:
        return f"{result.metric.name} over {number(result.limit.threshold)} ms"
    return result.metric.name


def movement(result: MetricResult, estimate: Estimate | None = None) -> str:
    """Such as: refusals rose from 5.0% to 10.0% (+5.0 pp, +100.0% relative, margin 2 pp)."""
    metric = result.metric
    estimate = estimate or result.estimate
    assert estimate
    before, after = level(metric, estimate.control), level(metric, estimate.candidate)
    margin = f"margin {size(metric, result.limit.amount)}" if result.limit and metric.margin else ""
    if metric.drift:
        return f"{metric.name} put the two models' predictions {after} apart ({margin})"
    if metric.disagreement and not estimate.control:
        return f"{metric.name} showed the models differing on {after} of pairs ({margin})"
    moved = f"stood at {after} in both arms"
    if estimate.candidate != estimate.control:
        verb = "rose" if estimate.candidate > estimate.control else "fell"
        moved = f"{verb} from {before} to {after}"
    amount = lift(metric, estimate.difference, estimate.relative)
    if isinstance(metric, Primary) and metric.covariate:
        amount += f" once adjusted for earlier {metric.covariate}"
    details = filter(None, (amount, margin))
    return f"{subject(result)} {moved} ({', '.join(details)})"


def breach(plan: PolicySpec, result: MetricResult) -> str:
    found, provider = result.breach, result.metric.provider
    assert found
    if provider and result.value is not None:
        read = f"{result.metric.name} read {number(result.value, 4)}"
        if provider.max is not None and result.value > provider.max:
            return f"{read}, above its max of {provider.max:g}"
        return f"{read}, below its min of {provider.min:g}"
    if found.unfinished:
        return f"at least {percent(found.unfinished)} of the candidate's calls have never ended"
    if found.turned_away:
        return (
            f"the candidate turned away {percent(found.turned_away)} of its requests, with a "
            f"status that {result.metric.name} does not count"
        )
    when = f" within a recent {roughly(found.minutes * 60)}" if found.minutes else ""
    against = ", against stable in the earlier stages" if found.against_earlier else ""
    if not (found.abandoned and found.estimate):
        tested = replace(result, limit=found.limit) if found.limit else result
        return f"{_movement_among(plan, tested, found.estimate)}{when}{against}"
    left = found.estimate
    return (
        f"clients gave up on {percent(left.candidate)} of the candidate's requests and "
        f"{percent(left.control)} of stable's, which breaches {result.metric.name}, among "
        f"{units(plan, left.candidate_units)}{when}{against}"
    )


def not_checked(
    results: Sequence[MetricResult], left_out: Sequence[Metric] = (), live: bool = True
) -> str:
    """What a promotion does not rest on. Empty if it rests on all that the plan measures. A log
    has no answers to read, and has `left_out` the metrics that compare no two arms."""
    gaps = [f"{metric.name}, which a log cannot show" for metric in left_out]
    for result in results:
        if result.metric.only_warns:
            gaps.append(f"{result.metric.name}, which only warns")
        elif result.only_warns:
            gaps.append(f"{result.metric.name}, whose judge is not calibrated")
    reads_content = any(r.metric.source.about_content and not r.only_warns for r in results)
    if live and not reads_content:
        gaps.append("what the answers say")
    return f"not checked: {'; '.join(gaps)}" if gaps else ""


def some_cases(phrases: Sequence[str]) -> str:
    """A phrase may end in a judge's own sentence."""
    more = f"; and {len(phrases) - _CASES_NAMED} more" if len(phrases) > _CASES_NAMED else ""
    return "; ".join(phrase.rstrip(".") for phrase in phrases[:_CASES_NAMED]) + more


def _movement_among(
    plan: PolicySpec, result: MetricResult, estimate: Estimate | None = None
) -> str:
    count = estimate.candidate_units if estimate else result.units
    return f"{movement(result, estimate)} among {units(plan, count, result.metric)}"


def _changes(results: Iterable[MetricResult]) -> str:
    return ", ".join(
        f"{result.metric.name} {change(result.metric, result.estimate.difference)}"
        for result in results
        if result.estimate
    )


def _verdict_passed(plan: PolicySpec, measured: Sequence[MetricResult]) -> str:
    if not measured:
        return "no guardrail stands in the way"
    lead, *others = measured
    rest = f", and the guardrails held ({_changes(others)})" if others else ""
    return f"{_movement_among(plan, lead)}{rest}"


def _within_budget(plan: PolicySpec, measured: Sequence[MetricResult]) -> str:
    if not measured:
        return "no guardrail is broken"
    widest = max(measured, key=lambda result: result.units)
    who = units(plan, widest.units, widest.metric)
    return f"the harm possible after {who} is within budget ({_changes(measured)})"


def _null_result(plan: PolicySpec, primary: MetricResult, most_gain: float) -> str:
    assert primary.limit
    sought = size(primary.metric, primary.limit.amount)
    text = f"{_movement_among(plan, primary)}, which does not show the {sought} gain sought"
    if most_gain <= 0:
        return f"{text} and rules out any gain"
    if math.isfinite(most_gain):
        return f"{text} and rules out a gain above {size(primary.metric, most_gain)}"
    return text


def _votes(plan: PolicySpec, votes: facts.Votes) -> str:
    opening = {
        "won": "it won the interleaving, where",
        "lost": "the candidate lost:",
        "undecided": "the interleaving was undecided, as",
    }[votes.outcome]
    share = percent(votes.candidate / (votes.stable + votes.candidate))
    return (
        f"{opening} {units(plan, votes.candidate)} preferred its items and {votes.stable:,} "
        f"stable's ({share} of the votes)"
    )


def _long_run(plan: PolicySpec, effect: facts.LongRunEffect) -> str:
    lead = effect.lead
    if not (lead and lead.estimate):
        return "too few units were held back to show a long-run effect"
    held_back = units(plan, lead.estimate.control_units, lead.metric)
    text = f"{movement(lead)} against the {held_back} held back"
    if effect.faded:
        return f"{text}, so the gain has faded"
    return f"{text}, which alone does not prove a lasting gain" if effect.unproven else text
