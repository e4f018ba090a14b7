"""What a person should know about a run, though it changes no decision."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from rampgate.evidence.cohort_sums import HeavyUnit
from rampgate.facts.results import Blocker, MetricResult
from rampgate.spec.sources import JudgeSource


class Remark(Struct):
    """One of a status's warnings, or part of a metric's note."""


class AnonymousRequests(Remark):
    share: float


class RouterProblem(Remark):
    problem: str


class UnknownEvents(Remark):
    counts: Mapping[str, int]


class UnitDominates(Remark):
    unit: HeavyUnit
    share: float
    in_control: bool


class RequestsShed(Remark):
    count: int


class RequestsLeftOut(Remark):
    acting: int
    naming_state: int


class ArmTakenOut(Remark):
    name: str


class PreflightRemarks(Remark):
    remarks: Sequence[str]


class CannotPass(Remark):
    """The units that are `expected` in an arm by the deadline are too few for a verdict."""

    expected: float
    needed: dict[str, float]
    """By metric name."""


class CannotRaise(Remark):
    """They are too few even to leave this share."""

    expected: float
    needed: float
    share: float


class MetricRemark(Remark):
    result: MetricResult


class BreachOnlyWarns(MetricRemark):
    pass


class Untrusted(MetricRemark):
    problem: Blocker


class PartlyUnread(MetricRemark):
    pass


class JudgeOnlyWarns(MetricRemark):
    source: JudgeSource
    labels: int


class FarFromBaseline(MetricRemark):
    measured: float
    declared: float
    measured_is_used: bool = False


class OutcomesMissedWindow(MetricRemark):
    missed: float


class OutcomesUnmatched(MetricRemark):
    posted: int


class TailTooLong(MetricRemark):
    tested_at: float


class GainFaded(MetricRemark):
    at_verdict: float
    now: float


class Percentiles(Remark):
    percentile: float
    control: float
    candidate: float


class SlowThreshold(Remark):
    milliseconds: float


class GradesToReview(Remark):
    count: int
