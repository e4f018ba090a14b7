"""The two forms of a provider's metric: a value between bounds, and counters in both arms.

The `providers` package polls for both, so they are the same whichever provider gives them.
"""

import math
from collections.abc import Iterable, Sequence

from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.look_context import Evidence, LookContext, ProviderCounts, Stratum
from rampgate.facts.blockers import (
    CountsNotCurrent,
    NeverQueried,
    NotQueriedInStage,
    QueryError,
    QueryGaveNoNumber,
    QueryTooOld,
)
from rampgate.facts.results import Blocker, Comparison, MetricResult
from rampgate.metrics.base import MetricKind
from rampgate.spec.sources import ProviderSource
from rampgate.spec.state import CONTROL
from rampgate.stats.estimate import combine
from rampgate.stats.sums import Sums

_FRESH = 60.0


class _ProviderMetric(MetricKind[ProviderSource]):
    reads_body = False

    def largest_limit(self) -> float | None:
        """Its counts are of requests, so the number of units does not bound them."""
        return None

    def blocks_start(self, evidence: Evidence) -> Blocker | None:
        """No data is no obstacle here, since the candidate has had no traffic."""
        result = MetricResult(self.metric, None, self.metric.breach_action)
        queried = evidence.query_results.get(self.metric.name)
        counts = evidence.counters.get(self.metric.name)
        if queried and queried.error:
            return QueryError(result, queried.error)
        if counts and counts.problem:
            return QueryError(result, counts.problem)
        return None if queried or counts else NeverQueried(result)


class ThresholdMetric(_ProviderMetric):
    def measure(self, result: MetricResult, context: LookContext, comparison: Comparison) -> None:
        queried = context.evidence.query_results.get(self.metric.name)
        if queried is None or queried.time < context.entered_at:
            result.problem = NotQueriedInStage(result)
        elif queried.error:
            result.problem = QueryError(result, queried.error)
        elif queried.value is None or not math.isfinite(queried.value):
            result.problem = QueryGaveNoNumber(result, queried.value)
        elif context.now - queried.time > max(_FRESH, 3 * context.plan.interval):
            result.problem = QueryTooOld(result, context.now - queried.time)
        else:
            result.value = queried.value
            result.enough = True


class CounterMetric(_ProviderMetric):
    def stable_sums(self, evidence: Evidence, cohorts: Iterable[str]) -> list[MetricSums]:
        counts = evidence.counters.get(self.metric.name) or ProviderCounts()
        events = sum(stratum.control[0] for stratum in counts.strata)
        total = sum(stratum.control[1] for stratum in counts.strata)
        return [MetricSums(arms={CONTROL: Sums.of_events(events, total)})]

    def measure(self, result: MetricResult, context: LookContext, comparison: Comparison) -> None:
        counts = context.evidence.counters.get(self.metric.name) or ProviderCounts()
        sound = [stratum for stratum in counts.strata if stratum.sound]
        result.strata = _in_cohort(sound, comparison)
        result.set_estimate(combine((each.control, each.candidate) for each in result.strata))
        if counts.problem or len(sound) < len(counts.strata):
            result.problem = CountsNotCurrent(result, counts.problem)


def _in_cohort(strata: Sequence[Stratum], comparison: Comparison) -> list[Stratum]:
    if comparison.mirrored:
        return [stratum for stratum in strata if stratum.mirrored][-1:]
    served = [stratum for stratum in strata if not stratum.mirrored and stratum.share > 0]
    if comparison.above_half is None:
        return [stratum for stratum in served if stratum.share <= 0.5]
    return [last for last in served[-1:] if math.isclose(last.share, comparison.above_half)]
