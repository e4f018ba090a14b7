"""Each thing that can keep a run where it is. Unless it says otherwise, its reason is
AwaitingEvidence."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from rampgate.evidence.cohort_sums import HeavyUnit
from rampgate.evidence.look_context import OutcomeFeed, PreflightProgress, RoutingDelay
from rampgate.facts.grounds import Grounds
from rampgate.facts.results import Blocker, MetricResult
from rampgate.spec.metrics import Metric
from rampgate.spec.reasons import Reason, Urgency
from rampgate.stats.estimate import Estimate
from rampgate.stats.sample_size import LEAST_UNITS

_SILENCE_ALERTS_AFTER = 120.0


class StageRunning(Blocker):
    reason = Reason.STAGE_RUNNING


class Paused(Blocker):
    reason = Reason.PAUSED


class Suspended(Blocker):
    reason = Reason.SUSPENDED


class Vetoed(Blocker):
    reason = Reason.VETOED
    why: str


class AwaitingApproval(Blocker):
    reason = Reason.AWAITING_APPROVAL
    passed: Grounds | None


class AwaitingCapacity(Blocker):
    reason = Reason.AWAITING_CAPACITY
    candidate: str
    ready: float
    wanted: float


class AwaitingRouting(Blocker):
    reason = Reason.AWAITING_ROUTING
    delay: RoutingDelay

    @property
    def urgency(self) -> Urgency:
        return Urgency.FAULT if self.delay.cause else Urgency.TIME


class RouterCutOff(Blocker):
    """It would miss the next stage, and users would meet both models."""

    reason = Reason.AWAITING_ROUTING


class GuardrailHeld(Blocker):
    reason = Reason.GUARDRAIL_HELD
    breached: list[MetricResult]


# The evidence as a whole is in doubt.


class EvidenceLost(Blocker):
    reason = Reason.EVIDENCE_LOST


class EvidenceGap(Blocker):
    reason = Reason.EVIDENCE_GAP
    lost: float
    matched: int
    tolerated: float


class RoutersSilent(Blocker):
    reason = Reason.ROUTERS_SILENT
    seconds: float

    @property
    def urgency(self) -> Urgency:
        return Urgency.ALERT if self.seconds > _SILENCE_ALERTS_AFTER else Urgency.FAULT


class CatchingUp(Blocker):
    reason = Reason.CATCHING_UP


class ScoringBehind(Blocker):
    reason = Reason.CATCHING_UP
    seconds: float


class RoutersOutdated(Blocker):
    reason = Reason.ROUTERS_OUTDATED
    share: float


class SampleRatioMismatch(Blocker):
    reason = Reason.SAMPLE_RATIO_MISMATCH
    control: int
    candidate: int
    split: float


# A stage has seen too little.


class TooFewMirrored(Blocker):
    pass


class NothingToMirror(Blocker):
    left_out: int


class TooFewVotes(Blocker):
    votes: int


class TooFewOnLeadingArm(Blocker):
    have: float
    needed: float


class TooLittleLoad(Blocker):
    served: float


class PreflightRunning(Blocker):
    reason = Reason.PREFLIGHT_RUNNING
    progress: PreflightProgress | None


class PreflightStalled(Blocker):
    reason = Reason.PREFLIGHT_STALLED
    cause: str


# A margin or an effect is not frozen yet.


class PendingLimit(Struct):
    """Stable has not been measured well enough for a metric."""

    metric: Metric
    values: float

    @property
    def stuck(self) -> bool:
        """More traffic is unlikely to help."""
        return False


class TooFewOfStable(PendingLimit):
    counted: Literal["values", "events", "successful requests"]
    have: float
    needed: int


class ZeroBaseline(PendingLimit):
    """A relative amount of nothing is nothing."""

    patience: int
    """How many values may come before it is taken to stay so."""

    @property
    def stuck(self) -> bool:
        return self.values >= self.patience


class NoRoomBelowBaseline(PendingLimit):
    baseline: float

    @property
    def stuck(self) -> bool:
        return True


class MeasuringBaseline(Blocker):
    reason = Reason.MEASURING_BASELINE
    pending: list[PendingLimit]
    feeds: Mapping[str, OutcomeFeed]
    """Of the outcomes among them, whose values wait for windows and not for traffic."""
    flowing: bool

    @property
    def urgency(self) -> Urgency:
        return Urgency.TIME if self.flowing else Urgency.FAULT


class BaselineUnusable(MeasuringBaseline):
    reason = Reason.BASELINE_UNUSABLE

    @property
    def urgency(self) -> Urgency:
        return Urgency.ALERT


# A metric has not shown enough.


class MetricBlocker(Blocker):
    result: MetricResult


class NoLimit(MetricBlocker):
    reason = Reason.MEASURING_BASELINE


class NoValues(MetricBlocker):
    pass


class TooFewUnits(MetricBlocker):
    needed: float = LEAST_UNITS


class TooFewPairs(MetricBlocker):
    pairs: float


class PastMargin(MetricBlocker):
    """Its estimate is, and that may yet be chance."""


class NotCleared(MetricBlocker):
    share: float = 1.0
    """That at which the harm possible must stay within the margin."""


class NotWon(MetricBlocker):
    pass


# A metric's numbers cannot be trusted.


class UnreadableAnswers(MetricBlocker):
    reason = Reason.UNREADABLE_ANSWERS
    candidate: float
    control: float
    answers: float
    """The candidate's, read or not."""

    @property
    def urgency(self) -> Urgency:
        return Urgency.ALERT if self.answers >= LEAST_UNITS else Urgency.FAULT


class ClientsLeaving(UnreadableAnswers):
    reason = Reason.CLIENTS_LEAVING


class _AlertsWithEnoughUnits(MetricBlocker):
    @property
    def urgency(self) -> Urgency:
        return Urgency.ALERT if self.result.enough_units else Urgency.EVIDENCE


class _AlertsIfSure(MetricBlocker):
    sure: bool

    @property
    def urgency(self) -> Urgency:
        return Urgency.ALERT if self.sure else Urgency.EVIDENCE


class LatencySaturated(_AlertsWithEnoughUnits):
    reason = Reason.LATENCY_SHIFTED
    slow: float
    """The share of stable's requests that are."""


class LatencyFell(_AlertsIfSure):
    reason = Reason.LATENCY_SHIFTED


class ControlBroken(MetricBlocker):
    reason = Reason.CONTROL_BROKEN
    failing: float


class RequestsTurnedAway(MetricBlocker):
    reason = Reason.REQUESTS_TURNED_AWAY
    candidate: float
    control: float


class CallsUnfinished(_AlertsIfSure):
    reason = Reason.CALLS_UNFINISHED
    excess: float


class HiddenByOutage(MetricBlocker):
    recent: Estimate


class MarginTooWide(_AlertsIfSure):
    reason = Reason.MARGIN_TOO_WIDE
    dead: float
    """The metric's value for a model that is of no use."""


class OneClassLabelled(_AlertsWithEnoughUnits):
    reason = Reason.MARGIN_TOO_WIDE
    label: str


class BaselineWrong(MetricBlocker):
    reason = Reason.BASELINE_WRONG
    measured: float
    declared: float


class DominantUnitHarmed(MetricBlocker):
    reason = Reason.DOMINANT_UNIT
    unit: HeavyUnit
    share: float


class WorseByUnit(MetricBlocker):
    reason = Reason.WORSE_BY_UNIT
    by_unit: Estimate


class OutcomesLate(MetricBlocker):
    reason = Reason.OUTCOMES_LATE
    difference: float
    """What it would be with them."""


class JudgeUncalibrated(_AlertsWithEnoughUnits):
    reason = Reason.JUDGE_UNCALIBRATED


class NoGrades(MetricBlocker):
    reason = Reason.JUDGE_UNAVAILABLE
    cause: str


class FeedSilent(MetricBlocker):
    reason = Reason.FEED_SILENT
    event: str
    seconds: float | None
    """None if no outcome has ever come."""


class CandidateUnreported(MetricBlocker):
    reason = Reason.FEED_SILENT
    event: str

    @property
    def urgency(self) -> Urgency:
        return Urgency.ALERT


class NoEvents(MetricBlocker):
    reason = Reason.AWAITING_EVENTS
    event: str
    units: float


class NeverQueried(MetricBlocker):
    @property
    def urgency(self) -> Urgency:
        return Urgency.TIME


class NotQueriedInStage(MetricBlocker):
    pass


class QueryError(MetricBlocker):
    reason = Reason.QUERY_FAILED
    cause: str


class QueryGaveNoNumber(MetricBlocker):
    reason = Reason.QUERY_FAILED
    value: float | None


class QueryTooOld(MetricBlocker):
    reason = Reason.QUERY_FAILED
    seconds: float


class CountsNotCurrent(MetricBlocker):
    reason = Reason.QUERY_FAILED
    cause: str | None
    """None if they are no numbers."""
