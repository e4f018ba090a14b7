"""Freezes each margin and effect as soon as stable has been measured well enough for it."""

import math

from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.look_context import Evidence, LookContext
from rampgate.facts.blockers import BaselineUnusable, MeasuringBaseline, PendingLimit
from rampgate.facts.results import Blocker
from rampgate.metrics.kinds import kinds_of
from rampgate.routing import BASELINE, stage_cohort
from rampgate.spec.state import Limit, Run

_PATIENCE = 60.0
"""Seconds after which a metric that has no values at all is a fault."""


def freeze_limits(run: Run, evidence: Evidence) -> tuple[Run, list[PendingLimit]]:
    """The run with every limit that can now be frozen, and what the others wait for."""
    if not run.measuring:
        return run, []
    shadows = [stage_cohort(index) for index, stage in enumerate(run.plan.stages) if stage.shadow]
    frozen: dict[str, Limit] = {}
    pending: list[PendingLimit] = []
    for kind in kinds_of(run.plan):
        if not kind.metric.amount or kind.metric.name in run.limits:
            continue
        sources = kind.stable_sums(evidence, [BASELINE, *shadows]) or [MetricSums()]
        best = max(map(kind.freeze, sources), key=_progress)
        if isinstance(best, Limit):
            frozen[kind.metric.name] = best
        else:
            pending.append(best)
    return run.replace(limits=run.limits | frozen) if frozen else run, pending


def _progress(attempt: Limit | PendingLimit) -> float:
    return math.inf if isinstance(attempt, Limit) else attempt.values


def baseline_blocker(pending: list[PendingLimit], context: LookContext) -> Blocker:
    feeds = {
        each.metric.name: feed
        for each in pending
        if each.metric.outcome and (feed := context.evidence.feeds.get(each.metric.name))
    }
    if any(each.stuck for each in pending):
        return BaselineUnusable(pending, feeds, flowing=False)
    coming = {name for name, feed in feeds.items() if feed.open and not feed.never_heard}
    flowing = all(each.values or each.metric.name in coming for each in pending)
    young = context.now - context.started_at < _PATIENCE
    return MeasuringBaseline(pending, feeds, flowing or young)
