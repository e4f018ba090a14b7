"""What keeps a run where it is, as clauses that can each stand alone."""

import math
from collections.abc import Mapping, Sequence

from rampgate.evidence.cohort_sums import HeavyUnit
from rampgate.evidence.look_context import OutcomeFeed, PreflightProgress, RoutingDelay
from rampgate.facts import blockers as facts
from rampgate.facts.results import Blocker, MetricResult
from rampgate.messages import grounds
from rampgate.messages.commands import SUSPENDED
from rampgate.messages.numbers import (
    change,
    counted,
    level,
    lift,
    listed,
    number,
    percent,
    planned_percent,
    size,
    units,
)
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import roughly
from rampgate.stats.sample_size import LEAST_UNITS


def clauses(plan: PolicySpec, blockers: Sequence[Blocker]) -> str:
    """The most urgent first. What several metrics lack alike is said once, for them all."""
    names: dict[tuple[str, str], dict[str, None]] = {}
    for blocker in sorted(blockers, key=lambda blocker: blocker.urgency):
        if isinstance(blocker, facts.NoValues | facts.TooFewUnits | facts.TooFewPairs):
            names.setdefault(_lack(plan, blocker), {})[blocker.result.metric.name] = None
        elif not isinstance(blocker, facts.StageRunning):
            names[clause(plan, blocker), ""] = {}
    return "; ".join(
        f"{text} {listed(metrics, joiner)}" if metrics else text
        for (text, joiner), metrics in names.items()
    )


def _lack(
    plan: PolicySpec, blocker: facts.NoValues | facts.TooFewUnits | facts.TooFewPairs
) -> tuple[str, str]:
    """A clause that ends before the metrics' names, and the word that joins those."""
    result = blocker.result
    match blocker:
        case facts.TooFewPairs(_, pairs):
            return f"{pairs:,.0f} of the {LEAST_UNITS} pairs needed are in for", "and"
        case facts.TooFewUnits(_, needed):
            have = result.estimate.least_units if result.estimate else 0
            wanted = units(plan, needed, result.metric)
            return f"{have:,.0f} of the {wanted} needed in each arm are in for", "and"
    if outcome := result.metric.outcome:
        return f"no {roughly(outcome.window)} window has closed in both arms for", "or"
    if result.sums and any(arm.n for arm in result.sums.arms.values()):
        return "only one arm has values for", "and"
    return "no value has arrived for", "or"


def clause(plan: PolicySpec, blocker: Blocker) -> str:
    match blocker:
        case facts.MetricBlocker():
            return _about_metric(plan, blocker)
        case facts.MeasuringBaseline(pending, feeds):
            causes = (_pending(each) + _awaited_outcomes(each, feeds) for each in pending)
            return f"stable is being measured ({', '.join(causes)})"
        case facts.Paused():
            return "it is paused until `rampgate resume`"
        case facts.Suspended():
            return SUSPENDED
        case facts.Vetoed(why):
            return f"a veto stands{f' ({why})' if why else ''} until `rampgate veto --lift`"
        case facts.AwaitingApproval(passed):
            opening = f"{grounds.describe(plan, passed)}, and " if passed else ""
            return f"{opening}it waits for `rampgate approve`"
        case facts.AwaitingCapacity(name, ready, _) if not ready:
            return f"{name} has no ready capacity yet"
        case facts.AwaitingCapacity(name, ready, wanted):
            return f"{name} is ready for {ready:.0%} of the traffic, and needs {wanted:.0%}"
        case facts.AwaitingRouting(delay):
            return routing_delay(delay)
        case facts.RouterCutOff():
            return "a router cannot reach the API server, and would miss the next step"
        case facts.GuardrailHeld(breached):
            return "; ".join(grounds.breach(plan, result) for result in breached)
        case facts.EvidenceLost():
            return "the database has lost this run's evidence, so it needs a rollback and a retry"
        case facts.EvidenceGap(lost, matched, tolerated):
            return (
                f"the evidence of up to {counted(lost, 'request')} is missing, "
                f"over {tolerated:.0%} of the {matched:,} seen"
            )
        case facts.RoutersSilent(seconds):
            return f"no router has reported for {roughly(seconds)}"
        case facts.CatchingUp():
            return "outcomes are still being counted"
        case facts.ScoringBehind(seconds):
            return f"answers have been waiting {roughly(seconds)} to be scored"
        case facts.RoutersOutdated(share):
            return (
                f"{percent(share)} of the evidence is from routers of release 0.1.0, which can "
                "roll a run back but not promote it"
            )
        case facts.SampleRatioMismatch(control, candidate, split):
            return (
                f"the candidate has {units(plan, candidate)} and the control {control:,.0f}, too "
                f"far from the planned {split * 100:.3g}:{100 - split * 100:.3g} for chance, "
                "so one arm is losing some"
            )
        case facts.TooFewMirrored():
            return f"fewer than {LEAST_UNITS} requests have been mirrored"
        case facts.NothingToMirror(left_out):
            return (
                f"all {left_out:,} sampled requests write, act or name stored state, so none can "
                "be mirrored; take this stage out of the policy"
            )
        case facts.TooFewVotes(votes):
            return f"{votes} of the {LEAST_UNITS} votes needed are in"
        case facts.TooFewOnLeadingArm(have, needed):
            lacks = f"{have:,.0f} of the {units(plan, needed)} needed"
            return f"the leading arm has {plan.metrics[0].name} for {lacks}"
        case facts.TooLittleLoad(served):
            return f"this step has {served:,.0f} of the {counted(LEAST_UNITS, 'request')} needed"
        case facts.PreflightRunning(None):
            return "no case has run yet"
        case facts.PreflightRunning(PreflightProgress(done, total)):
            return f"{done:,} of {total:,} are done"
        case facts.PreflightStalled(cause):
            return f"the cases cannot finish: {cause}"
    raise NotImplementedError(type(blocker))


def routing_delay(delay: RoutingDelay) -> str:
    return delay.cause or "the route is being prepared for this run"


def _about_metric(plan: PolicySpec, blocker: facts.MetricBlocker) -> str:
    result = blocker.result
    name = result.metric.name
    match blocker:
        case facts.NoLimit():
            return f"{name} has no baseline yet"
        case facts.PastMargin():
            return f"{grounds.movement(result)}, which may yet be chance"
        case facts.NotCleared(_, share):
            return _not_cleared(result, share)
        case facts.NotWon():
            assert result.estimate and result.limit
            so_far = lift(result.metric, result.estimate.difference, result.estimate.relative)
            sought = size(result.metric, result.limit.amount)
            return f"{name} has yet to show a gain of {sought} ({so_far})"
        case facts.ClientsLeaving(_, candidate, control):
            return (
                f"clients left before the end of {percent(candidate)} of the candidate's "
                f"requests and {percent(control)} of stable's, so it may be hanging"
            )
        case facts.UnreadableAnswers(_, candidate, control):
            return (
                f"{name} could not be read from {percent(candidate)} of the candidate's answers "
                f"and {percent(control)} of stable's{_how_to_read(result.metric)}"
            )
        case facts.ControlBroken(_, failing):
            return (
                f"stable itself fails {percent(failing)} of requests, so {name} proves nothing; "
                "if that is usual, declare it as the `baseline` or list fewer `statuses`"
            )
        case facts.RequestsTurnedAway(_, candidate, control):
            return (
                f"{percent(candidate)} of the candidate's requests and {percent(control)} of "
                f"stable's got no answer, with a status that {name} does not count"
            )
        case facts.CallsUnfinished(excess=excess):
            return (
                f"at least {size(result.metric, excess)} more of the candidate's calls than of "
                "stable's have yet to end, and may time out"
            )
        case facts.HiddenByOutage(_, recent):
            return (
                f"stable's earlier failures flatter the candidate, whose {name} have lately been "
                f"{percent(recent.candidate)} against {percent(recent.control)}"
            )
        case facts.MarginTooWide(dead=dead):
            return _margin_too_wide(result, dead)
        case facts.OneClassLabelled(_, label):
            return (
                f"every label of {name} is {label}, so a model that always says so would pass; "
                "post the other labels too"
            )
        case facts.BaselineWrong(_, measured, declared):
            return (
                f"stable's {name} is {level(result.metric, measured)}, so far from the baseline of "
                f"{level(result.metric, declared)} that its margin has lost its meaning"
            )
        case facts.DominantUnitHarmed(_, unit, share):
            return (
                f"{unit_name(unit)} makes {percent(share)} of the candidate's requests, and "
                f"has {name} at {level(result.metric, unit.y / unit.n)}"
            )
        case facts.WorseByUnit(_, by_unit):
            before, after = (level(result.metric, v) for v in (by_unit.control, by_unit.candidate))
            return (
                f"{name} went from {before} to {after} by user, which is past its margin; write "
                "`per: unit` or `per: request` to say which counts"
            )
        case facts.OutcomesLate(_, difference):
            return (
                f"{name} would be {change(result.metric, difference)} with the outcomes that came "
                "after their windows with no time; post each with its `time`"
            )
        case facts.LatencySaturated(_, slow):
            return (
                f"{grounds.subject(result)} reached {percent(slow)} on stable too, so a slower "
                "candidate would not show; a retry measures stable again"
            )
        case facts.LatencyFell():
            return (
                f"stable has become too fast for {grounds.subject(result)} to show a slower "
                "candidate, and one caller swamps the histograms; a retry measures stable again"
            )
        case facts.JudgeUncalibrated():
            where = where_answers_are_kept(plan)
            return f"the judge of {name} is not calibrated, which `rampgate review` does{where}"
        case facts.NoGrades(_, cause):
            return f"{name} is getting no verdicts: {cause}"
        case facts.FeedSilent(_, event, seconds):
            since = "yet" if seconds is None else f"for {roughly(seconds)}"
            return f"{name} has had no {event} report {since}, and silence is not taken for 0"
        case facts.CandidateUnreported(_, event):
            return (
                f"{name} has had no {event} outcome for any of the candidate's users, who may not "
                "be reported on; if they are, post one with `value: 0`"
            )
        case facts.NoEvents(_, event, count):
            return f"{name} has had no {event} event among the control's {units(plan, count)}"
        case facts.NeverQueried():
            return f"{name} has not been read yet"
        case facts.NotQueriedInStage():
            return f"{name} has no reading in this stage"
        case facts.QueryError(_, cause):
            return f"the query for {name} failed: {cause}"
        case facts.QueryGaveNoNumber(_, value):
            return f"the query for {name} gave {'no data' if value is None else value}"
        case facts.QueryTooOld(_, seconds):
            return f"the last reading of {name} is {roughly(seconds)} old"
        case facts.CountsNotCurrent(_, problem):
            return f"{name} is not current: {problem or 'its counts are not numbers'}"
    raise NotImplementedError(type(blocker))


def unit_name(unit: HeavyUnit) -> str:
    """A live run knows only the keyed hash of its id."""
    return f"unit {unit.id!r}" if unit.id else f"unit {unit.key % 2**64:016x}"


def where_answers_are_kept(plan: PolicySpec) -> str:
    return "" if plan.capture.samples else " in a run whose `capture.samples` is above 0"


def _how_to_read(metric: Metric) -> str:
    if metric.label is None:
        return ""
    return "; `jsonPath` must give one class, or one score with a `threshold`"


def _margin_too_wide(result: MetricResult, dead: float) -> str:
    metric = result.metric
    assert result.estimate and result.limit
    room = metric.harm(dead - result.estimate.control)
    fix = f"write one below {size(metric, room / 2)}" if room > 0 else "the metric measures nothing"
    return (
        f"{metric.name} could not fail: stable is at {level(metric, result.estimate.control)}, and "
        f"a useless model's {level(metric, dead)} is within the margin of "
        f"{size(metric, result.limit.amount)}, so {fix}"
    )


def _not_cleared(result: MetricResult, share: float) -> str:
    metric = result.metric
    assert result.limit
    most = min(result.upper, 1.0) if metric.is_rate else result.upper
    bound = f"up to {size(metric, most)} " if math.isfinite(most) else ""
    margin = size(metric, result.limit.amount)
    budget = f", too much for a {planned_percent(share)} share" if share < 1 else ""
    return f"{grounds.subject(result)} could still be {bound}worse (margin {margin}){budget}"


def _pending(pending: facts.PendingLimit) -> str:
    metric = pending.metric
    match pending:
        case facts.TooFewOfStable():
            return f"{metric.name} has {pending.have:,.0f} of {pending.needed:,} {pending.counted}"
        case facts.ZeroBaseline():
            return (
                f"{metric.name} has been 0 over {counted(pending.values, 'value')}, and "
                f"{metric.amount} of 0 is 0, so give it an absolute amount or a baseline, and retry"
            )
        case facts.NoRoomBelowBaseline():
            baseline = number(pending.baseline)
            return f"{metric.name} is {baseline} ms, which leaves no room for {metric.amount}"
    raise NotImplementedError(type(pending))


def _awaited_outcomes(pending: facts.PendingLimit, feeds: Mapping[str, OutcomeFeed]) -> str:
    outcome, feed = pending.metric.outcome, feeds.get(pending.metric.name)
    if pending.stuck or not (outcome and feed):
        return ""
    if feed.never_heard:
        return f", as no {outcome.event} report has come"
    if feed.open:
        return f", and {feed.open:,} more wait for their {roughly(outcome.window)} window"
    return ""
