"""`status.state`: what the controller must remember, and what routers route by.

Times are seconds since the epoch. Later releases must be able to read what is written here, so a
new field needs a default.
"""

from typing import Literal

from pydantic import ConfigDict, Field

from rampgate.spec.backend import Backend
from rampgate.spec.base import Model
from rampgate.spec.policy import Match, PolicySpec, ProtocolName, Unit
from rampgate.spec.stages import Stage

CONTROL = 0
CANDIDATE = 1
"""Arms are numbered. In a bandit stage the challengers follow the candidate."""
UNENROLLED = -1


class Record(Model):
    """Part of a status. Unknown fields pass, so an old router can follow a new controller."""

    model_config = ConfigDict(extra="ignore")


class Version(Record):
    """A backend as it was when Rampgate last saw it in the spec."""

    backend: Backend
    identity: str
    trusted: bool = False
    """Whether it may see clients' credentials."""
    retired_at: float | None = None
    """When it stopped serving."""
    parked_replicas: int | None = None
    """Set once Rampgate scales it to zero: the replicas that it needs to serve again."""

    @property
    def name(self) -> str:
        return self.backend.name


class Limit(Record):
    """A metric's margin or effect, frozen in the unit in which it is tested."""

    amount: float
    """For latency, the share of requests that may newly fall beyond `threshold`."""
    baseline: float | None = None
    threshold: float | None = None
    """For latency, the milliseconds beyond which a request is slow."""


class Slice(Record):
    """The buckets from the previous slice's end up to this one's belong to one arm."""

    end: float
    arm: int


class Run(Record):
    """One trial of one candidate."""

    id: str
    salt: str
    plan: PolicySpec
    control: Version
    candidate: Version
    challengers: tuple[Version, ...] = ()
    entrants: tuple[str, ...] = ()
    """The identities of the candidate and the challengers that the run began with."""
    by_weights: bool = False
    started_at: float

    stage: int = 0
    """The index of the current stage."""
    entered_at: float | None = None
    """When the stage's traffic began. None until the first stage has begun."""
    share: float = 0.0
    """The share of units, from 0 to 1, that the candidate serves. It never falls."""
    wanted: float = 0.0
    """The share of all traffic, mirrored or live, that the candidate must be ready to take."""
    limits: dict[str, Limit] = Field(default_factory=dict)
    """By metric name. Stable is measured until every metric that needs a limit has one."""
    slices: tuple[Slice, ...] = ()
    """In a bandit stage, the buckets given out so far."""
    removed: tuple[str, ...] = ()
    """The identities of the arms that a bandit took out because they broke a guardrail."""
    won: bool = False
    """The verdict has been taken, in the candidate's favour."""
    notes: dict[str, float] = Field(default_factory=dict)
    """What a stage must remember between looks."""

    paused: bool = False
    veto: str | None = None
    """The reason for a standing veto."""
    approved: int | None = None
    """The index of the approval stage that was last approved."""

    @property
    def current(self) -> Stage:
        return self.plan.stages[self.stage]

    @property
    def arms(self) -> tuple[Version, ...]:
        return (self.control, self.candidate, *self.challengers)

    @property
    def measuring(self) -> bool:
        return any(m.amount and m.name not in self.limits for m in self.plan.metrics)


class Preview(Record):
    """A tester's pass to the candidate. Only the token's SHA-256 is kept."""

    digest: str
    expires: float


class LastEnding(Record):
    """Why things are as they are, between runs."""

    reason: str
    message: str
    tried: tuple[str, ...] = ()
    """The identities that the last run tried. They start no new run until a retry."""


class GradualRollback(Record):
    """A rollback to a version that is being scaled up again."""

    identity: str
    share: float = 0.0
    """The share of units that it has the capacity for so far."""


class HistoryEntry(Record):
    """One line of the history."""

    id: str
    time: float
    run: int
    kind: Literal["transition", "hold", "command"]
    """A transition starts or ends a run or a stage. A hold begins or ends waiting."""
    phase: str
    """The phase that followed."""
    reason: str
    message: str
    by: str | None = None
    override: bool = False
    """A person overruled the evidence."""
    alert: bool = False
    """Someone should look."""


class State(Record):
    key: str
    """Keys the hash under which unit ids are stored. It outlives runs, as covariates must."""
    declared: str
    """The identity, less its pod template, that `spec.stable` last had. A change is an edit."""
    serving: Version
    earlier: tuple[Version, ...] = ()
    """The versions that served before, latest first."""
    rejected: tuple[str, ...] = ()
    """The identities that were rolled back."""
    returning: GradualRollback | None = None
    run: Run | None = None
    rest: LastEnding | None = None
    dismissed: tuple[Version, ...] = ()
    """Versions whose workloads are to be scaled to zero once their traffic has drained."""
    passthrough: Version | None = None
    unit: Unit | None = None
    protocol: ProtocolName = "json"
    match: Match = Match()
    previews: tuple[Preview, ...] = ()
    serial: int = 0
    """How many entries the history has had."""
    journal: tuple[HistoryEntry, ...] = ()
    """The latest entries. Written with the change that they describe and copied to the database
    afterwards, they survive a crash or an outage in between."""

    @property
    def versions(self) -> tuple[Version, ...]:
        """Every version that is remembered, some perhaps twice."""
        arms = self.run.arms if self.run else ()
        passthrough = (self.passthrough,) if self.passthrough else ()
        return (self.serving, *arms, *passthrough, *self.earlier, *self.dismissed)

    @property
    def returning_to(self) -> Version | None:
        identity = self.returning and self.returning.identity
        return next((version for version in self.earlier if version.identity == identity), None)
