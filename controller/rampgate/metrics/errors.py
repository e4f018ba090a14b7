"""`errors`: the share of requests that fail, of those whose clients waited for the end.

Requests that clients abandon are counted apart. An excess of them is harm too: it can breach the
guardrail, and holds the run until it is shown to be chance.
"""

import math
from collections.abc import Mapping

from rampgate.evidence.batch import Endings
from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import (
    CallsUnfinished,
    ClientsLeaving,
    ControlBroken,
    HiddenByOutage,
    RequestsTurnedAway,
)
from rampgate.facts.results import Blocker, Comparison, MetricResult
from rampgate.metrics.base import UNREAD_TOLERANCE, MetricKind
from rampgate.metrics.exchange import ExchangeReader, ResponseReader
from rampgate.responses.json_documents import Unreadable
from rampgate.spec.sources import ErrorsSource
from rampgate.spec.state import CONTROL
from rampgate.stats.estimate import Estimate, compare
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums

_BROKEN = 0.2
"""A control that fails more than this share of its requests proves nothing about a candidate."""
_LONGEST_CALL = 300.0
"""A stage in which calls have been piling up for longer than this has calls that hang."""


def error_value(
    status: int, broken: bool, abandoned: bool, statuses: frozenset[int]
) -> float | None:
    """1 for a failed request. None if the client left before it was known to be one or not. It
    needs no body, so a router calls it directly. The arguments are those of `succeeded`."""
    if status in statuses:
        return 1.0
    if abandoned:
        return None
    return 1.0 if broken or not status else 0.0


class ErrorsMetric(MetricKind[ErrorsSource]):
    reads_body = False
    compares_with_earlier = True
    counts_failures = True

    def value(self, response: ResponseReader, exchange: ExchangeReader) -> float | None:
        if response.pending:
            raise Unreadable("it is a job that has not ended")
        if response.unrecognised and response.succeeded:
            raise Unreadable(response.unrecognised)
        status = response.raw.status
        return error_value(status, response.broken, response.abandoned, self.source.codes)

    def measure(self, result: MetricResult, context: LookContext, comparison: Comparison) -> None:
        super().measure(result, context, comparison)
        if cohort := comparison.sums:
            result.endings = cohort.endings
            result.problem = (
                result.problem or _clients_leaving(result, cohort) or _turned_away(result, cohort)
            )
            hanging = _hanging(result, cohort, context.evidence.coverage.in_flight)
            result.uncounted_harm += hanging
            if result.limit and hanging > result.limit.amount:
                lasts = context.stage_age > _LONGEST_CALL
                result.problem = result.problem or CallsUnfinished(result, lasts, hanging)

    def distrust(
        self, result: MetricResult, sums: MetricSums, context: LookContext
    ) -> Blocker | None:
        """Nothing is proved against a control that is broken, or whose past outage hides what the
        candidate does now."""
        control = result.control
        if not (control and control.mean is not None and control.units >= LEAST_UNITS / 5):
            return None
        broken = max(_BROKEN, 1.5 * (self.metric.declared_baseline or 0))
        if control.mean > broken:
            return ControlBroken(result, control.mean)
        # A dominant unit cannot be taken out of a window.
        recent = None if result.dominant else _recent(sums, result.arm)
        if recent is None or result.limit is None:
            return None
        if recent.control > broken:
            return ControlBroken(result, recent.control)
        had_outage = control.mean - recent.control > result.limit.amount
        if had_outage and recent.difference > result.limit.amount:
            return HiddenByOutage(result, recent)
        return None


def _recent(sums: MetricSums, arm: int) -> Estimate | None:
    """The shortest window that has enough units, with each unit's first values in it."""
    for window in sums.windows:
        control = window.firsts.get(CONTROL)
        if control and control.units >= LEAST_UNITS:
            return compare(control, window.firsts.get(arm) or Sums())
    return None


def _turned_away(result: MetricResult, cohort: CohortSums) -> Blocker | None:
    """A status that the policy does not count is no error, and no answer either."""
    if not (result.sums and result.enough_units and cohort.endings):
        return None
    shares = []
    for arm in (CONTROL, result.arm):
        ended = cohort.endings.get(arm, Endings())
        set_aside = sum(unit.n - unit.y for unit in result.dominant.get(arm, ()))
        uncounted = ended.failed - result.sums.arm(arm).total - set_aside
        shares.append(max(uncounted, 0) / max(ended.total - set_aside, 1))
    control, candidate = shares
    if candidate - control <= _BROKEN and candidate <= 1 - _BROKEN:
        return None
    return RequestsTurnedAway(result, candidate, control)


def _hanging(result: MetricResult, cohort: CohortSums, in_flight: Mapping[int, int]) -> float:
    """The share of the candidate's calls that have yet to end, beyond the control's and chance.
    Each may still time out. A model that is merely slower has a constant excess, which fades."""
    ours, theirs = in_flight.get(result.arm, 0), in_flight.get(CONTROL, 0)
    if not ours:
        return 0.0
    calls = ours + cohort.endings.get(result.arm, Endings()).total
    others = theirs + cohort.endings.get(CONTROL, Endings()).total
    if not others:
        return 0.0
    noise = 2 * math.sqrt(ours / calls**2 + theirs / others**2)
    return max(ours / calls - theirs / others - noise, 0.0)


def _clients_leaving(result: MetricResult, cohort: CohortSums) -> Blocker | None:
    control, candidate = cohort.endings.get(CONTROL), cohort.endings.get(result.arm)
    if not (control and candidate and candidate.abandoned and control.total) or result.dominant:
        return None
    ours = candidate.abandoned / candidate.total
    theirs = control.abandoned / control.total
    noise = 2 * math.sqrt(theirs * (1 - theirs) * (1 / candidate.total + 1 / control.total))
    tolerated = max(UNREAD_TOLERANCE, result.limit.amount if result.limit else 0)
    if ours - theirs <= tolerated + noise:
        return None
    return ClientsLeaving(result, ours, theirs, candidate.total)
