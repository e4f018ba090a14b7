"""What a look decides, and on what grounds."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from rampgate.facts.results import Blocker, MetricResult
from rampgate.spec.reasons import Reason

DecisionKind = Literal["progress", "hold", "promote", "rollback", "stop", "finish"]
"""`progress` means that only time is missing, or that a stage has just begun. `promote` leaves the
run in its holdback stage if it has one, and `finish` then ends that."""


class Grounds(Struct):
    """The numbers behind a decision."""


class Decision(Struct):
    kind: DecisionKind
    reason: Reason
    grounds: Grounds | None
    alert: bool = False
    """Someone should look, though the run goes on or holds."""


class Blocked(Grounds):
    blockers: Sequence[Blocker]


class DeadlinePassed(Blocked):
    pass


class GuardrailsBreached(Grounds):
    breached: list[MetricResult]


class VerdictPassed(Grounds):
    decisive: list[MetricResult]


class WithinBudget(Grounds):
    results: Sequence[MetricResult]


class NullResult(Grounds):
    primary: MetricResult
    most_gain: float
    """That the evidence allows."""


class ShadowClean(Grounds):
    guardrails: list[MetricResult]
    pairs: float


class CasesPassed(Grounds):
    pass


class CasesRegressed(Grounds):
    regressions: Sequence[str]


class Votes(Grounds):
    stable: int
    candidate: int
    outcome: Literal["won", "lost", "undecided"]


class ArmsBreached(Grounds):
    breached: list[tuple[str, list[MetricResult]]]
    """Each version's name, with the guardrails that it broke."""
    others_remain: bool


class ArmPicked(Grounds):
    mean: float
    units: float
    chance: float
    """Of being the best."""


class LongRunEffect(Grounds):
    lead: MetricResult | None
    """The first metric, or None if too few units were held back."""
    faded: bool = False
    unproven: bool = False
    held: Sequence[MetricResult] = ()
    """The breached guardrails that only hold."""
