"""`outcome`: an event that the application posts for a unit. `attribution` gives it its values."""

import math
from collections.abc import Iterator

from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.look_context import LookContext, OutcomeFeed
from rampgate.facts.blockers import CandidateUnreported, FeedSilent, NoEvents, OutcomesLate
from rampgate.facts.remarks import OutcomesMissedWindow, OutcomesUnmatched, Remark
from rampgate.facts.results import Blocker, MetricResult
from rampgate.metrics.base import MetricKind
from rampgate.routing import CANARY
from rampgate.spec.sources import OutcomeSource
from rampgate.spec.state import CONTROL
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums

_MISSED_POSTS = 7.0
"""A feed that should have posted this many outcomes, and posted none, is taken for dead."""
_EXPECTED = 10
"""An arm that should have this many units with an outcome, and has none, is not reported on."""


class OutcomeMetric(MetricKind[OutcomeSource]):
    reads_body = False

    def distrust(
        self, result: MetricResult, sums: MetricSums, context: LookContext
    ) -> Blocker | None:
        control = sums.arm(CONTROL)
        feed = context.evidence.feeds.get(self.metric.name)
        if feed and self._is_dead(feed, control if control.n else sums.arm(result.arm), context):
            silence = None if feed.last_report is None else max(context.now - feed.last_report, 0)
            return FeedSilent(result, self.source.event, silence)
        pooled = context.evidence.cohorts.get(CANARY)
        if feed and pooled and pooled.metrics[self.index] is sums:
            blocker = self._late(feed, result) or self._silent_arm(feed, result)
            if blocker:
                return blocker
        all_zero = control.n and not (control.yy or control.origin)
        if all_zero and self.source.aggregate != "mean":
            return NoEvents(result, self.source.event, control.units)
        return None

    def _silent_arm(self, feed: OutcomeFeed, result: MetricResult) -> Blocker | None:
        """A candidate whose users are never reported on has no bad outcomes at all."""
        estimate = result.estimate
        if not (feed.reporting and estimate) or feed.reporting.get(result.arm) or result.harm >= 0:
            return None
        share = feed.reporting.get(CONTROL, 0) / estimate.control_units
        expected = share * estimate.candidate_units
        return CandidateUnreported(result, self.source.event) if expected >= _EXPECTED else None

    def _late(self, feed: OutcomeFeed, result: MetricResult) -> Blocker | None:
        """An outcome that comes late with no time may have happened within its window."""
        estimate, limit = result.estimate, result.limit
        if not (feed.late and estimate and limit):
            return None
        missed = feed.late.get(result.arm, 0) / estimate.candidate_units
        missed -= feed.late.get(CONTROL, 0) / estimate.control_units
        # Users who return after their windows have late outcomes in both arms alike.
        variance = feed.late_squares.get(result.arm, 0) / estimate.candidate_units**2
        variance += feed.late_squares.get(CONTROL, 0) / estimate.control_units**2
        beyond_chance = max(self.metric.harm(missed) - 2 * math.sqrt(variance), 0.0)
        result.uncounted_harm += beyond_chance
        harm = result.harm + beyond_chance
        # A primary wins on more than half of its effect.
        boundary = limit.amount if self.metric.margin else -limit.amount / 2
        if result.enough_units and result.harm <= boundary < harm:
            return OutcomesLate(result, estimate.difference + missed)
        return None

    def warnings(self, result: MetricResult, context: LookContext) -> Iterator[Remark]:
        yield from super().warnings(result, context)
        feed = context.evidence.feeds.get(self.metric.name)
        if (
            feed
            and feed.posted
            and feed.reporting is not None
            and not any(feed.reporting.values())
            and result.enough_units
        ):
            yield OutcomesUnmatched(result, feed.posted)
        if feed and any(feed.late.values()):
            yield OutcomesMissedWindow(result, sum(map(abs, feed.late.values())))

    def _is_dead(self, feed: OutcomeFeed, arm: Sums, context: LookContext) -> bool:
        """Rare events leave long gaps, so silence is measured in the posts that it has missed."""
        if feed.last_report is None or not arm.n:
            return feed.unheard >= LEAST_UNITS / 5
        # For an outcome that is not yes-or-no, this is at most the share of units that have one.
        squares = arm.squares_about(0.0)
        posting = arm.total**2 / squares / arm.units if squares else 0.0
        if feed.unheard * posting > _MISSED_POSTS:
            return True
        if feed.unheard > max(LEAST_UNITS, arm.units / 10):
            return True
        # Windows that close soon after a feed dies were heard in part, and would count as zeros.
        window = self.source.window
        silence = context.now - feed.last_report
        heard_for = feed.last_report - context.started_at
        missed = 2 * arm.units * posting * silence / max(heard_for, window)
        return feed.open > 0 and silence > max(window / 4, 30.0) and missed > 2 * _MISSED_POSTS
