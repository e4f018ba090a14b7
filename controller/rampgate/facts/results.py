"""What the evidence says about one metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from msgspec import Struct

from rampgate.evidence.batch import Endings
from rampgate.evidence.cohort_sums import CohortSums, HeavyUnit, MetricSums
from rampgate.evidence.look_context import Stratum
from rampgate.spec.metrics import BreachAction, Metric
from rampgate.spec.reasons import Reason, Urgency
from rampgate.spec.state import CANDIDATE, Limit
from rampgate.spec.status import MetricVerdict
from rampgate.stats.estimate import Estimate
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sums import Sums


@dataclass(slots=True)
class Comparison:
    """Whose evidence is compared, and how it came about."""

    sums: CohortSums | None
    mirrored: bool = False
    """Both arms answered the same requests."""
    matched: bool = True
    """The arms are 1:1 by design."""
    above_half: float | None = None
    """The candidate's share, in a capacity step or a holdback."""
    arm: int = CANDIDATE
    earlier: CohortSums | None = None
    """Stands in for the control where none is left."""


class Blocker(Struct):
    """One thing that keeps a run where it is. `facts.blockers` has the kinds."""

    reason: ClassVar[Reason] = Reason.AWAITING_EVIDENCE

    @property
    def urgency(self) -> Urgency:
        return self.reason.urgency


class Breach(Struct):
    estimate: Estimate | None
    """The comparison that showed it, if there was one."""
    minutes: int | None = None
    """The length of the window that showed it, if the whole run did not."""
    against_earlier: bool = False
    """The control is that of the earlier stages."""
    abandoned: bool = False
    """The estimate is of the requests that clients abandoned."""
    events: tuple[float, float] | None = None
    """Where the exact test showed it: the candidate's units with a bad event, and all units'."""
    plain: bool = False
    """Nearly every request failed, so it took no test."""
    unfinished: float | None = None
    """The share of calls that never end, if that is the failure."""
    turned_away: float | None = None
    """The share of requests that get a status which the metric does not count, if that is."""
    limit: Limit | None = None
    """What it was tested against, if not the result's."""

    @property
    def by_counts(self) -> bool:
        return self.plain or self.events is not None


@dataclass(slots=True)
class MetricResult:
    """The metric's kind measures it, and `decision.evaluate` gives it a verdict."""

    metric: Metric
    limit: Limit | None
    action: BreachAction
    """What a breach does. A judge that is not calibrated only warns, whatever the policy says."""
    arm: int = CANDIDATE

    estimate: Estimate | None = None
    enough_units: bool = False
    """For the normal approximation on which a verdict rests."""
    enough: bool = False
    """For the stage to go by: enough pairs in shadow, and enough units elsewhere."""
    unread: float = 0.0
    """The share of answers that gave no value, in the arm that has the most."""
    uncounted_harm: float = 0.0
    """What the harm may have missed: a rate's unread answers may all have been bad."""
    problem: Blocker | None = None
    """Why the numbers cannot be trusted to pass."""

    sums: MetricSums | None = None
    control: Sums | None = None
    """With `sums`, for a metric whose values are kept by unit."""
    dominant: Mapping[int, Sequence[HeavyUnit]] = field(default_factory=dict)
    """By arm: the units that were set aside. An arm that has none is left out."""
    endings: Mapping[int, Endings] = field(default_factory=dict)
    strata: Sequence[Stratum] = ()
    """For a provider's counters."""
    value: float | None = None
    """For a query between bounds."""
    noise: float | None = None
    """For a distance between distributions: how far sampling alone can move it."""

    verdict: MetricVerdict = "waiting"
    upper: float = math.inf
    """The most harm that the evidence allows. Only a metric with a margin has one."""
    breach: Breach | None = None
    at_verdict: bool = False
    """Its verdict is the one that decides, or decided, the run."""
    set_aside: bool = False
    """It needs live users, and the stage has none."""

    def set_estimate(self, estimate: Estimate | None) -> None:
        self.estimate = estimate
        if estimate:
            self.enough = self.enough_units = estimate.least_units >= LEAST_UNITS

    @property
    def units(self) -> float:
        """The candidate's."""
        return self.estimate.candidate_units if self.estimate else 0

    @property
    def harm(self) -> float:
        return self.metric.harm(self.estimate.difference) if self.estimate else 0.0

    @property
    def past_margin(self) -> bool:
        if not (self.limit and self.metric.margin):
            return False
        # An estimate of exactly the margin is inside it, whatever the subtraction rounded to.
        return self.harm > self.limit.amount * (1 + 1e-9)

    @property
    def only_warns(self) -> bool:
        return self.action == "warn"

    @property
    def gates(self) -> bool:
        """Whether a stage that serves users waits for it to clear."""
        return self.metric.gates and not self.only_warns

    @property
    def spread(self) -> float:
        """How much one unit can be harmed. A rate's may go from 0 to 1. A number has no bound, so
        the range seen in either arm stands in, and at least the margin."""
        assert self.estimate and self.limit
        return max(self.estimate.spread, 1.0 if self.metric.is_rate else self.limit.amount)

    @property
    def unit_variance(self) -> float:
        """That of one unit's mean, as the two arms together show it."""
        assert self.estimate
        return self.estimate.variance * self.estimate.candidate_units / 2
