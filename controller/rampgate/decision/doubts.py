"""Reasons why a metric's numbers, however good they look, must not pass a candidate."""

import math

from rampgate.decision.context import Blocker, LookContext, MetricResult
from rampgate.decision.limits import tail_of
from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.look_context import JudgeState, OutcomeFeed
from rampgate.messages import numbers
from rampgate.spec.metrics import Primary
from rampgate.spec.quantities import roughly
from rampgate.spec.state import CONTROL
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums

_MISSED_REPORTS = 7.0
"""A feed that should have made this many reports, and made none, is taken for dead."""
_UNREAD_TOLERANCE = 0.01


def check(scene: LookContext, finding: MetricResult, track: MetricSums, arm: int) -> None:
    metric = finding.metric
    if metric.outcome:
        finding.problem = _feed(scene, finding, track)
    elif metric.latency:
        finding.problem = _blind(finding, track)
    elif metric.judge:
        finding.problem = _judge(finding, scene.evidence.judges.get(metric.name) or JudgeState())
    if track.unreadable and not finding.problem:
        finding.problem = (_deserted if metric.errors else unreadable)(finding, track, arm)


def unread_share(track: MetricSums, arm: int) -> float:
    unread = track.unreadable.get(arm, 0)
    return unread and unread / (unread + _read(track, arm))


def unread_excess(track: MetricSums, arm: int) -> float:
    if not track.unreadable:
        return 0.0
    return max(unread_share(track, arm) - unread_share(track, CONTROL), 0.0)


def unreadable(finding: MetricResult, track: MetricSums, arm: int) -> Blocker | None:
    """Answers that give no value may be the very ones that are bad."""
    ours, theirs = unread_share(track, arm), unread_share(track, CONTROL)
    if ours - theirs <= _UNREAD_TOLERANCE + _noise(track, arm) and max(ours, theirs) <= 0.5:
        return None
    return Blocker(
        "UnreadableAnswers",
        lambda: (
            f"{finding.metric.name} could not be read from {numbers.percent(ours)} of the "
            f"candidate's answers and {numbers.percent(theirs)} of stable's"
        ),
        "alert" if _answers(track, arm) >= LEAST_UNITS else "fault",
    )


def _deserted(finding: MetricResult, track: MetricSums, arm: int) -> Blocker | None:
    """A hang-up is no error. But where clients give up before the backend's timeout, a candidate
    that hangs would show no errors at all."""
    ours, theirs = unread_share(track, arm), unread_share(track, CONTROL)
    tolerance = max(_UNREAD_TOLERANCE, finding.limit.amount if finding.limit else 0)
    if ours - theirs <= tolerance + _noise(track, arm):
        return None
    return Blocker(
        "ClientsLeaving",
        lambda: (
            f"clients left before any answer on {numbers.percent(ours)} of the candidate's "
            f"requests and {numbers.percent(theirs)} of stable's, so it may be hanging"
        ),
        "alert" if _answers(track, arm) >= LEAST_UNITS else "fault",
    )


def _noise(track: MetricSums, arm: int) -> float:
    """By how much the two arms' unread shares may differ by chance."""
    theirs, answers, others = (
        unread_share(track, CONTROL),
        _answers(track, arm),
        _answers(track, CONTROL),
    )
    if not (answers and others):
        return math.inf
    return 2 * math.sqrt(theirs * (1 - theirs) * (1 / answers + 1 / others))


def _answers(track: MetricSums, arm: int) -> float:
    return track.unreadable.get(arm, 0) + _read(track, arm)


def _read(track: MetricSums, arm: int) -> float:
    return track.arm(arm).n or sum(track.histograms.get(arm, {}).values())


def _blind(finding: MetricResult, track: MetricSums) -> Blocker | None:
    """Once most requests are slow in both arms, a slower candidate can hardly add to them."""
    estimate, metric = finding.estimate, finding.metric
    if not (estimate and metric.margin):
        return None
    recent = (window.totals.get(CONTROL, (0.0, 0.0)) for window in track.windows)
    slow = max([estimate.control, *(y / n for n, y in recent if n >= LEAST_UNITS)])
    if slow <= (1 + tail_of(metric)) / 2:
        return None
    return Blocker(
        "LatencyShifted",
        lambda: (
            f"{numbers.subject(finding)} reached {numbers.percent(slow)} on stable "
            "too, so a slower candidate would not show; a retry measures stable again"
        ),
        "alert" if finding.enough else "evidence",
    )


def _judge(finding: MetricResult, judging: JudgeState) -> Blocker | None:
    name, problem = finding.metric.name, judging.problem
    if not judging.agreement.calibrated:
        finding.action = "warn"
        if isinstance(finding.metric, Primary):
            return Blocker(
                "JudgeUncalibrated",
                lambda: f"the judge of {name} is not calibrated, which `rampgate review` does",
                "alert" if finding.enough else "evidence",
            )
    if problem:
        return Blocker(
            "JudgeUnavailable", lambda: f"{name} is getting no verdicts: {problem}", "fault"
        )
    return None


def _feed(scene: LookContext, finding: MetricResult, track: MetricSums) -> Blocker | None:
    name, outcome, control = finding.metric.name, finding.metric.outcome, track.arm(CONTROL)
    assert outcome
    feed = scene.evidence.feeds.get(name)
    usual = control if control.n else track.arm(finding.arm)
    if feed and _is_dead(scene, feed, usual, outcome.window):
        last = feed.last_report
        since = "yet" if last is None else f"for {roughly(max(scene.now - last, 0))}"
        text = f"{name} has had no {outcome.event} report {since}, and silence is not taken for 0"
        return Blocker("FeedSilent", lambda: text, "fault")
    if control.n and not (control.yy or control.origin or outcome.aggregate == "mean"):
        return Blocker(
            "AwaitingEvents",
            lambda: (
                f"{name} has had no {outcome.event} event among the control's "
                f"{numbers.units(scene.plan, control.units)}"
            ),
        )
    return None


def _is_dead(scene: LookContext, feed: OutcomeFeed, arm: Sums, window: float) -> bool:
    """Rare events leave long gaps, so silence is measured in the reports that it has missed."""
    if feed.last_report is None or not arm.n:
        return feed.unheard >= LEAST_UNITS / 5
    # For an outcome that is not yes-or-no, this is at most the share of units that have one.
    squares = arm.squares_about(0.0)
    reporting = arm.total**2 / squares / arm.units if squares else 0.0
    if feed.unheard * reporting > _MISSED_REPORTS or feed.unheard > max(
        LEAST_UNITS, arm.units / 10
    ):
        return True
    # Windows that close soon after a feed dies were heard in part, and would count as zeros.
    silence, heard_for = scene.now - feed.last_report, feed.last_report - scene.started_at
    missed = 2 * arm.units * reporting * silence / max(heard_for, window)
    return feed.open > 0 and silence > max(window / 4, 30.0) and missed > 2 * _MISSED_REPORTS
