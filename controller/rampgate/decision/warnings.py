"""Warnings: what a person should know about a run, though it changes no decision."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rampgate.evidence.batch import ACTS, NAMES_STATE
from rampgate.evidence.look_context import Evidence, LookContext
from rampgate.facts.remarks import (
    AnonymousRequests,
    BreachOnlyWarns,
    OutcomesUnmatched,
    PartlyUnread,
    Remark,
    RequestsLeftOut,
    RouterProblem,
    UnitDominates,
    UnknownEvents,
    Untrusted,
)
from rampgate.facts.results import MetricResult
from rampgate.metrics.kinds import kind_of
from rampgate.spec.reasons import Urgency
from rampgate.spec.state import CONTROL
from rampgate.stats.sample_size import LEAST_UNITS

_MANY_ANONYMOUS = 0.1
_MANY_UNREAD = 0.01


def about_traffic(evidence: Evidence) -> Iterator[Remark]:
    coverage = evidence.coverage
    enough = coverage.matched >= LEAST_UNITS / 5
    if enough and coverage.anonymous > _MANY_ANONYMOUS * coverage.matched:
        yield AnonymousRequests(coverage.anonymous / coverage.matched)
    yield from map(RouterProblem, coverage.problems)
    if coverage.unknown_events:
        yield UnknownEvents(coverage.unknown_events)
    left_out: Counter[str] = Counter()
    for cohort in evidence.cohorts.values():
        left_out.update(cohort.left_out)
    if left_out:
        yield RequestsLeftOut(left_out[ACTS], left_out[NAMES_STATE])


def about_metrics(context: LookContext, results: Sequence[MetricResult]) -> Iterator[Remark]:
    yield from {each.unit.key: each for result in results for each in _dominant(result)}.values()
    for result in results:
        if result.breach and result.only_warns:
            yield BreachOnlyWarns(result)
        if result.problem and result.problem.urgency != Urgency.EVIDENCE and not result.gates:
            yield Untrusted(result, result.problem)
        # A judge's unsure grades are shown as waiting for review.
        if result.unread > _MANY_UNREAD and not (result.problem or result.metric.judge):
            yield PartlyUnread(result)
        feed = context.evidence.feeds.get(result.metric.name)
        if feed and feed.posted and feed.unmatched == feed.posted:
            yield OutcomesUnmatched(result, feed.posted)
        yield from kind_of(result.metric).warnings(result, context)


def _dominant(result: MetricResult) -> Iterator[UnitDominates]:
    for arm, units in result.dominant.items():
        values = result.sums.arm(arm).n if result.sums else 0
        # A control that stands in from an earlier stage has no values here.
        if values >= sum(unit.n for unit in units):
            yield from (UnitDominates(unit, unit.n / values, arm == CONTROL) for unit in units)
