"""`latency`: a percentile of the time to answer, tested as the share of requests that are slow.

The margin is frozen as a threshold in milliseconds, and as the share of requests that may newly
fall beyond it before the percentile does. Routers count slow requests by unit against that
threshold. But the question is about the two arms' percentiles over the same hours, so where
stable's has moved since, threshold and margin are worked out again from the arms' histograms.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator

from rampgate.evidence.batch import BIN_WIDTH, bin_of, bin_value
from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import (
    LatencyFell,
    LatencySaturated,
    NoRoomBelowBaseline,
    PendingLimit,
    TooFewOfStable,
)
from rampgate.facts.remarks import FarFromBaseline, Percentiles, Remark, SlowThreshold, TailTooLong
from rampgate.facts.results import Blocker, Comparison, MetricResult
from rampgate.metrics.base import FAR_FROM_BASELINE, LEAST_EVENTS, LEAST_VALUES, MetricKind
from rampgate.metrics.exchange import ExchangeReader, ResponseReader, Scores
from rampgate.spec.metrics import Metric
from rampgate.spec.sources import LatencySource
from rampgate.spec.state import CONTROL, UNENROLLED, Limit
from rampgate.stats.distributions import Bins, count_of, percentile, share_beyond
from rampgate.stats.estimate import Estimate, combine
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums

LEAST_SLOW_SHARE = 0.1
"""The least margin, as a part of the share of requests beyond the percentile."""
_MOST_DRIFT = 0.05


def slow_value(milliseconds: float, threshold: float | None, succeeded: bool) -> float | None:
    """1 for a slow request. One that was cut short counts only if it was slow already."""
    if threshold is None:
        return None
    if milliseconds > threshold:
        return 1.0
    return 0.0 if succeeded else None


class LatencyMetric(MetricKind[LatencySource]):
    compares_with_earlier = True

    def __init__(self, metric: Metric, index: int = 0) -> None:
        super().__init__(metric, index)
        self.reads_body = self.source.of == "firstToken"
        self.tail = (100 - self.source.percentile) / 100
        """The share of requests beyond the percentile."""

    def score(self, exchange: ExchangeReader, scores: Scores) -> None:
        threshold = exchange.raw.thresholds.get(self.index)
        for response in exchange.responses:
            milliseconds, reached = self._timing(response)
            if reached:
                scores.bins.append((self.index, response.arm, bin_of(milliseconds)))
            scores.values[response.arm][self.index] = slow_value(milliseconds, threshold, reached)

    def _timing(self, response: ResponseReader) -> tuple[float, bool]:
        """The milliseconds, and whether what they time did come about."""
        first_token = response.parsed.first_token if self.reads_body else None
        if first_token is None:
            return response.raw.milliseconds, response.succeeded
        left_while_reading = response.abandoned and response.raw.status < 400
        return first_token, response.succeeded or left_while_reading

    def freeze(self, stable: MetricSums) -> Limit | PendingLimit:
        bins = stable.bins(CONTROL, UNENROLLED)
        count = count_of(bins)
        needed = max(round(LEAST_EVENTS / self.tail), LEAST_VALUES)
        if count < needed:
            return TooFewOfStable(self.metric, count, "successful requests", count, needed)
        baseline = percentile(bins, self.source.percentile)
        if declared := self.metric.declared_baseline:
            # A declared baseline that stable itself does not keep to leaves the candidate no room.
            beyond = share_beyond(bins, self.threshold(declared))
            if self._room(beyond) >= LEAST_SLOW_SHARE * self.tail:
                baseline = declared
        if self.threshold(baseline) <= 0:
            return NoRoomBelowBaseline(self.metric, count, baseline)
        return self.limit(baseline, share_beyond(bins, self.threshold(baseline)))

    def threshold(self, baseline: float) -> float:
        """The milliseconds that the candidate's percentile may rise to, or must fall to."""
        assert self.metric.amount
        amount = self.metric.amount.absolute(baseline) or 0.0
        return baseline + amount if self.metric.margin else baseline - amount

    def limit(self, baseline: float, beyond: float) -> Limit:
        """`beyond` is the share of stable's requests that are slower than the threshold.

        Where stable's own tail is so long that hardly a request lies between the percentile and
        the threshold, the margin would be 0. The least margin that can be tested stands in for it.
        """
        amount = max(self._room(beyond), LEAST_SLOW_SHARE * self.tail)
        return Limit(amount=amount, baseline=baseline, threshold=self.threshold(baseline))

    def _room(self, beyond: float) -> float:
        return self.tail - beyond if self.metric.margin else beyond - self.tail

    def largest_limit(self) -> float | None:
        return self.tail if self.metric.margin else None

    def measure(self, result: MetricResult, context: LookContext, comparison: Comparison) -> None:
        super().measure(result, context, comparison)
        sums, frozen = result.sums, result.limit
        if not (sums and frozen and frozen.baseline and result.estimate):
            return
        # A dominant unit cannot be taken out of a histogram. So with one, histograms only count
        # against a candidate, and only where stable has fallen far below the frozen threshold.
        if result.dominant and result.estimate.control > (self.tail - frozen.amount) / 2:
            return
        stable = self.control_source(sums, comparison)
        control, candidate = stable.bins(CONTROL), sums.bins(result.arm)
        if count_of(control) < LEAST_UNITS or not candidate:
            return
        baseline = _interpolated_percentile(control, self.source.percentile)
        threshold = self.threshold(baseline)
        if threshold <= 0:
            return
        limit = self.limit(baseline, _count_beyond(control, threshold) / count_of(control))
        arms = (control, stable.arm(CONTROL)), (candidate, sums.arm(result.arm))
        estimate = _beyond(threshold, self.tail, *arms, result.estimate)
        disagrees = (
            self.metric.margin and estimate.difference > limit.amount and not result.past_margin
        )
        if disagrees or (not result.dominant and self._has_moved(frozen.baseline, control)):
            result.estimate = estimate
            result.limit = limit.replace(baseline=frozen.baseline)
            if isinstance(result.problem, LatencySaturated):
                result.problem = None
        elif result.dominant:
            # Few of the others' requests reach the threshold. That is no news if few were meant to.
            expected = self.tail - frozen.amount
            moved = self._has_moved(frozen.baseline, control)
            if moved or expected > LEAST_SLOW_SHARE * self.tail:
                sure = moved or expected * result.units >= LEAST_EVENTS
                result.problem = result.problem or LatencyFell(result, sure)

    def _has_moved(self, baseline: float, bins: Bins) -> bool:
        """Whether stable's percentile is a third of the margin from `baseline`, beyond chance."""
        tolerance = min(abs(self.threshold(baseline) - baseline) / 3, _MOST_DRIFT * baseline)
        noise = 2 * math.sqrt(self.tail * (1 - self.tail) / count_of(bins))
        slower = share_beyond(bins, baseline + tolerance) > self.tail + noise
        return slower or share_beyond(bins, baseline - tolerance) < self.tail - noise

    def window_margin(self, frozen: float, result: MetricResult, control: float) -> float | None:
        """The more of stable's requests are near the threshold, the more cross it at the margin."""
        return frozen * max(control / self.tail, 1.0)

    def baseline_wrong(self, result: MetricResult, measured: float) -> Blocker | None:
        """The margin follows stable's own percentile, whatever was declared."""
        return None

    def distrust(
        self, result: MetricResult, sums: MetricSums, context: LookContext
    ) -> Blocker | None:
        """Once most requests are slow in both arms, a slower candidate can hardly add to them."""
        if not (result.estimate and self.metric.margin):
            return None
        recent = (window.totals.get(CONTROL, (0.0, 0.0)) for window in sums.windows)
        slow = max([result.estimate.control, *(y / n for n, y in recent if n >= LEAST_UNITS)])
        return LatencySaturated(result, slow) if slow > (1 + self.tail) / 2 else None

    def warnings(self, result: MetricResult, context: LookContext) -> Iterator[Remark]:
        yield from super().warnings(result, context)
        if result.limit and result.limit.amount <= LEAST_SLOW_SHARE * self.tail:
            yield TailTooLong(result, result.limit.amount)

    def far_from(self, declared: float, result: MetricResult) -> FarFromBaseline | None:
        bins = result.sums.bins(CONTROL) if result.sums else []
        if not bins:
            return None
        measured = percentile(bins, self.source.percentile)
        replaced = result.limit is not None and result.limit.baseline != declared
        if replaced or abs(measured - declared) > FAR_FROM_BASELINE * declared:
            return FarFromBaseline(result, measured, declared, measured_is_used=replaced)
        return None

    def notes(self, result: MetricResult, context: LookContext) -> Iterator[Remark]:
        if result.sums is None:
            return
        arms = [result.sums.bins(arm) for arm in (CONTROL, result.arm)]
        if all(arms):
            control, candidate = (percentile(bins, self.source.percentile) for bins in arms)
            yield Percentiles(self.source.percentile, control, candidate)
        if result.limit and result.limit.threshold:
            yield SlowThreshold(result.limit.threshold)


def _interpolated_percentile(bins: Bins, percent: float) -> float:
    """A bin is 1% wide, which is much beside a margin of 15%. Its requests are spread evenly."""
    middle = percentile(bins, percent)
    place = bisect_left(bins, (middle,))
    wanted = count_of(bins) * percent / 100 - count_of(bins[:place])
    return middle * math.exp((wanted / bins[place][1] - 0.5) * BIN_WIDTH)


def _count_beyond(bins: Bins, threshold: float) -> float:
    """With that part of the threshold's own bin which lies beyond it."""
    middle = bin_value(bin_of(threshold))
    start, end = bisect_left(bins, (middle,)), bisect_left(bins, (middle, math.inf))
    part = 0.5 - math.log(threshold / middle) / BIN_WIDTH
    return part * count_of(bins[start:end]) + count_of(bins[end:])


def _beyond(
    threshold: float,
    tail: float,
    control: tuple[Bins, Sums],
    candidate: tuple[Bins, Sums],
    frozen: Estimate,
) -> Estimate:
    """The arms' shares of requests beyond a threshold that routers did not count against.

    A request that was slow and has not finished is in the sums and in no bin. It counts as slow.
    """
    counts = []
    for bins, sums in (control, candidate):
        finished = count_of(bins)
        total = max(finished, sums.n)
        counts.append((total - finished + _count_beyond(bins, threshold), total))
    estimate = combine([(counts[0], counts[1])])
    assert estimate
    # The threshold follows the control's percentile, so the noise of that counts too.
    unseen = tail * (1 - tail) - estimate.control * (1 - estimate.control)
    variance = estimate.variance + max(unseen, 0.0) / counts[0][1]
    variance *= _design_effect(control[1], candidate[1], frozen.variance)
    return Estimate(
        estimate.control, estimate.candidate, estimate.difference, variance,
        frozen.control_units, frozen.candidate_units,
    )  # fmt: skip


def _design_effect(control: Sums, candidate: Sums, variance: float) -> float:
    """How much it widens the variance that a unit's requests are alike. The counts at the frozen
    threshold show that, if there are enough on each side of it. If not, they are taken to be as
    alike as they can be."""
    requests = control.n + candidate.n
    most = (control.nn + candidate.nn) / requests
    slow = control.total + candidate.total
    if min(slow, requests - slow) < LEAST_EVENTS:
        return most
    independent = slow / requests * (1 - slow / requests) * (1 / control.n + 1 / candidate.n)
    return min(max(variance / independent, 1.0), most)
