"""What a kind of metric does, and how most kinds do it.

A kind scores exchanges in a router, freezes its margin from stable's values, measures the two arms
at a look, and says when its numbers cannot be trusted. What a policy must know to be valid, such as
whether the values are a rate and which way is good, is declared on its source in `spec.sources`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.evidence.look_context import Evidence, LookContext
from rampgate.facts.blockers import (
    BaselineWrong,
    MarginTooWide,
    PendingLimit,
    TooFewOfStable,
    UnreadableAnswers,
    ZeroBaseline,
)
from rampgate.facts.remarks import FarFromBaseline, Remark
from rampgate.facts.results import Blocker, Comparison, MetricResult
from rampgate.metrics import by_unit
from rampgate.metrics.exchange import NO_VALUE, ExchangeReader, ResponseReader, Scores
from rampgate.spec.metrics import Metric
from rampgate.spec.sources import Source
from rampgate.spec.state import CONTROL, Limit
from rampgate.stats.estimate import Estimate, compare, compare_enrolled, variance_of_mean
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums

AnySource = TypeVar("AnySource", bound=Source)

LEAST_VALUES = 200
LEAST_EVENTS = 25
"""Of a rate, or beyond a percentile. This many give a baseline to about a fifth."""
FAR_FROM_BASELINE = 0.25
UNREAD_TOLERANCE = 0.01
_NOTHING = 1e-30


class MetricKind(Generic[AnySource]):
    reads_body = True
    """Whether its values need a response's body, and so the scoring process."""
    calls_stable_twice = False
    compares_with_earlier = False
    """Whether load can break it, so that at 100% it is compared with the earlier control."""
    differs_by_nature = False
    """Whether any two models differ on it, so that only proof of the whole margin is a breach."""
    counts_failures = False
    """Whether plain failure, or an excess of abandoned requests, breaches it too."""

    def __init__(self, metric: Metric, index: int) -> None:
        self.metric = metric
        self.index = index
        self.source: AnySource = metric.chosen

    # In a router.

    def score(self, exchange: ExchangeReader, scores: Scores) -> None:
        for response in exchange.responses:
            try:
                scores.values[response.arm][self.index] = self.value(response, exchange)
            except NO_VALUE:
                scores.unreadable.append((self.index, response.arm))

    def value(self, response: ResponseReader, exchange: ExchangeReader) -> float | None:
        """None where the response is not one that the metric is about. Raises Unreadable where
        it should have given a value."""
        return None

    def draws_for_judge(self, request_id: str) -> bool:
        return False

    # Before users meet the candidate.

    def stable_sums(self, evidence: Evidence, cohorts: Iterable[str]) -> list[MetricSums]:
        """Each body of stable's values that a limit could be frozen from."""
        found = [evidence.cohorts[name] for name in cohorts if name in evidence.cohorts]
        return [cohort.metrics[self.index] for cohort in found]

    def freeze(self, stable: MetricSums) -> Limit | PendingLimit:
        """The margin or effect in the unit in which it is tested: from the policy where that says
        enough, and else from stable's values."""
        metric = self.metric
        assert metric.amount, "a query between bounds has no limit"
        if amount := metric.amount.absolute(metric.declared_baseline):
            return Limit(amount=amount, baseline=metric.declared_baseline)
        control = stable.arm(CONTROL)
        count = control.n + stable.unenrolled[0]
        total = control.total + stable.unenrolled[1]
        if count < LEAST_VALUES:
            return TooFewOfStable(metric, count, "values", count, LEAST_VALUES)
        if metric.is_rate and 0 < total < LEAST_EVENTS:
            return TooFewOfStable(metric, count, "events", total, LEAST_EVENTS)
        amount = metric.amount.absolute(total / count)
        if amount and amount > _NOTHING:
            return Limit(amount=amount, baseline=total / count)
        return ZeroBaseline(metric, count, patience=10 * LEAST_VALUES)

    def largest_limit(self) -> float | None:
        """The most that `freeze` can give a rate, where the policy alone tells."""
        metric = self.metric
        if not (metric.is_rate and metric.amount):
            return None
        return metric.amount.absolute(metric.declared_baseline)

    def blocks_start(self, evidence: Evidence) -> Blocker | None:
        """Why it could guard nobody if the first stage began now."""
        return None

    # At a look.

    def measure(self, result: MetricResult, context: LookContext, comparison: Comparison) -> None:
        """Fill in the result's numbers, and its problem if it has one."""
        cohort = comparison.sums
        if cohort is None:
            return
        sums = result.sums = cohort.metrics[self.index]
        control, candidate = self._without_dominant(result, sums, comparison)
        result.control = control
        result.set_estimate(self.estimate(control, candidate, cohort, comparison))
        harmed = by_unit.harmed_alone(result, self.index, context.evidence)
        worse_by_unit = None
        if self.metric.per == "unit":
            by_unit.use_as_estimate(result, candidate, comparison)
        elif self.metric.per is None and self.source.adds_up:
            worse_by_unit = by_unit.worse(result, candidate, comparison, context.plan.alpha)
        if comparison.mirrored:
            result.enough = min(control.n, candidate.n) >= LEAST_UNITS
        distrusted = self.distrust(result, sums, context)
        unread = self.count_unread(result, self.answers(sums, cohort))
        result.problem = distrusted or unread or harmed or worse_by_unit

    def _without_dominant(
        self, result: MetricResult, sums: MetricSums, comparison: Comparison
    ) -> tuple[Sums, Sums]:
        control, candidate = self.control(sums, comparison), sums.arm(comparison.arm)
        if not sums.heaviest:
            return control, candidate
        arms = {CONTROL: self.control_source(sums, comparison), comparison.arm: sums}
        found = {arm: by_unit.dominant_units(source, arm) for arm, source in arms.items()}
        result.dominant = {arm: units for arm, units in found.items() if units}
        return (
            by_unit.without(control, found[CONTROL]),
            by_unit.without(candidate, found[comparison.arm]),
        )

    def control_source(self, sums: MetricSums, comparison: Comparison) -> MetricSums:
        if comparison.earlier and self.compares_with_earlier:
            return comparison.earlier.metrics[self.index]
        return sums

    def control(self, sums: MetricSums, comparison: Comparison) -> Sums:
        return self.control_source(sums, comparison).arm(CONTROL)

    def estimate(
        self, control: Sums, candidate: Sums, cohort: CohortSums, comparison: Comparison
    ) -> Estimate | None:
        burns_in = self.index == 0 and cohort.burn_in and not self.source.once_per_unit
        if not (burns_in and self.metric.is_rate):
            return compare(control, candidate, matched=comparison.matched)
        enrolled = cohort.enrolled.get(CONTROL, 0), cohort.enrolled.get(comparison.arm, 0)
        good = float(self.metric.higher_is_better)
        return compare_enrolled(control, candidate, enrolled, good=good, matched=comparison.matched)

    def distrust(
        self, result: MetricResult, sums: MetricSums, context: LookContext
    ) -> Blocker | None:
        """Why the numbers, however good they look, must not pass a candidate."""
        return None

    def answers(self, sums: MetricSums, cohort: CohortSums) -> MetricSums:
        """Sums whose `n` counts the answers that were read."""
        return sums

    def count_unread(self, result: MetricResult, answers: MetricSums) -> Blocker | None:
        """Answers that give no value may be the very ones that are bad."""
        if not answers.unreadable:
            return None
        candidate = answers.unread_share(result.arm)
        control = answers.unread_share(CONTROL)
        result.unread = max(candidate, control)
        if self.metric.is_rate:
            result.uncounted_harm += max(candidate - control, 0.0)
        tolerated = UNREAD_TOLERANCE + _unread_noise(answers, result.arm)
        if candidate - control <= tolerated and result.unread <= 0.5:
            return None
        return UnreadableAnswers(result, candidate, control, answers.answered(result.arm))

    def could_not_fail(self, result: MetricResult) -> Blocker | None:
        """A guardrail clears only if a dead model would have broken it."""
        estimate, limit = result.estimate, result.limit
        if not (estimate and limit and self.metric.margin and result.enough_units):
            return None
        dead = self.dead_value(result)
        if dead is not None and (room := self.metric.harm(dead - estimate.control)) <= limit.amount:
            sure = room + 2 * math.sqrt(estimate.variance / 2) <= limit.amount
            return MarginTooWide(result, sure, dead)
        return self.baseline_wrong(result, estimate.control)

    def dead_value(self, result: MetricResult) -> float | None:
        """The metric's value for a model that is of no use. None if nothing bounds it."""
        if self.metric.is_rate:
            return 0.0 if self.metric.higher_is_better else 1.0
        never_negative = result.control is not None and result.control.low >= 0
        return 0.0 if self.metric.higher_is_better and never_negative else None

    def baseline_wrong(self, result: MetricResult, measured: float) -> Blocker | None:
        """A relative margin is then twice what was meant, or stable is itself what is broken."""
        metric, declared = self.metric, self.metric.declared_baseline
        if declared is None or not metric.margin or metric.shadow_only or metric.per == "unit":
            return None
        inflated = metric.margin.relative and abs(declared) > 2 * abs(measured)
        broken = metric.is_rate and metric.harm(measured - declared) > FAR_FROM_BASELINE
        if (inflated or broken) and self.far_from(declared, result):
            return BaselineWrong(result, measured, declared)
        return None

    def window_margin(self, frozen: float, result: MetricResult, control: float) -> float | None:
        """The margin in a window whose control has this value. Windows count by request, so they
        say nothing of a metric that is compared by unit."""
        return None if self.metric.per == "unit" else frozen

    # For people.

    def warnings(self, result: MetricResult, context: LookContext) -> Iterator[Remark]:
        declared = self.metric.declared_baseline
        comparable = result.estimate and result.enough and not self.metric.shadow_only
        if declared is not None and comparable and (far := self.far_from(declared, result)):
            yield far

    def far_from(self, declared: float, result: MetricResult) -> FarFromBaseline | None:
        """Stable itself has drifted, or the policy was written for other traffic."""
        estimate = result.estimate
        assert estimate
        variance = variance_of_mean(result.sums.arm(CONTROL)) if result.sums else 0.0
        scale = abs(declared)
        if self.metric.is_rate:
            variance = max(variance, declared * (1 - declared) / estimate.control_units)
            scale = min(declared, 1 - declared)
        tolerated = max(FAR_FROM_BASELINE * scale, 4 * math.sqrt(variance))
        if abs(estimate.control - declared) <= tolerated:
            return None
        return FarFromBaseline(result, estimate.control, declared)

    def notes(self, result: MetricResult, context: LookContext) -> Iterable[Remark]:
        """What a reader of its numbers needs beside them."""
        return ()


def _unread_noise(answers: MetricSums, arm: int) -> float:
    """By how much the two arms' unread shares may differ by chance."""
    share = answers.unread_share(CONTROL)
    ours = answers.answered(arm)
    theirs = answers.answered(CONTROL)
    if not (ours and theirs):
        return math.inf
    return 2 * math.sqrt(share * (1 - share) * (1 / ours + 1 / theirs))
