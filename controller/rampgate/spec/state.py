"""`status.state`: what the controller must remember, and what routers route by.

Times are seconds since the epoch. Later releases must be able to read what is written here, so a
new field needs a default.
"""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from rampgate.spec.backend import Backend
from rampgate.spec.base import Model
from rampgate.spec.first_release import additions_apart, additions_restored, with_typed_notes
from rampgate.spec.packing import packed, unpacked
from rampgate.spec.policy import Match, PolicySpec, ProtocolName, Unit
from rampgate.spec.reasons import Reason, ReasonField
from rampgate.spec.stages import Stage

CONTROL = 0
CANDIDATE = 1
"""Arms are numbered. In a bandit stage the challengers follow the candidate."""
UNENROLLED = -1

_WHEN_SET = ("paused", "specs", "checkpoints", "runsBegun")
"""Stored only when set, so that a state of release 0.1.0 is written back as it was."""

BAKE_SUFFIX = "-bake"
"""After a run's id, it makes that of its bake."""


_QUOTATION = re.compile(
    r'(?:(?<= on stable\)): it |(?<=the judge is unsure) of "|(?<=it reports an error) \().*',
    re.DOTALL,
)
Message = Annotated[str, AfterValidator(lambda text: _QUOTATION.sub(" …", text))]
"""Viewers read it. Release 0.1.0 quoted preflight answers in some, which are cut at the quote."""


class Record(Model):
    """Part of a status. Unknown fields pass, so an old router can follow a new controller."""

    model_config = ConfigDict(extra="ignore")


class SpecRecord(Record):
    """A record that holds part of a spec, which is stored as `first_release` describes."""

    @model_serializer(mode="wrap")
    def _for_first_release(self, dump: SerializerFunctionWrapHandler) -> Any:
        return additions_apart(self, dump(self))

    @model_validator(mode="before")
    @classmethod
    def _with_additions(cls, stored: Any) -> Any:
        return additions_restored(stored) if isinstance(stored, dict) else stored


class Version(SpecRecord):
    """A backend as it was when Rampgate last saw it in the spec."""

    backend: Backend
    identity: str
    template: str | None = None
    """The hash of the pod template that is part of its identity."""
    promoted_in: int | None = None
    """The number of the run whose candidate it was, once it serves."""
    promoted_over: str | None = None
    """What `State.declared` was at that promotion, by which its spec is known again."""
    trusted: bool = False
    """Whether it may see clients' credentials."""
    skips_embeddings: bool | None = None
    """None for a version first seen by release 0.1.0, whose default match had /embeddings."""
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


class Census(Record):
    """The units that a stage had gained at one age, from which their growth is forecast."""

    age: float
    gained: float


class WindowStart(Record):
    """A provider's counts, as (events, total) in each arm, when a window last restarted."""

    metric: str
    minutes: int
    time: float
    control: tuple[float, float]
    candidate: tuple[float, float]


class StageState(Record):
    """What the current stage remembers between looks. Each stage begins with a new one."""

    units_before: float = 0
    """Those that an arm of the canary had when the stage began."""
    census: Census | None = None
    growth: float | None = None
    """The power of time by which the units have been growing."""
    windows: tuple[WindowStart, ...] = ()
    rounds: int = 0
    """How many a bandit has given out."""
    approved_at: float | None = None

    def window_start(self, metric: str, minutes: int) -> WindowStart | None:
        return next((w for w in self.windows if (w.metric, w.minutes) == (metric, minutes)), None)


class CapacityWait(Record):
    """When a candidate that is short of pods last made progress, and the best that it has had."""

    since: float
    desired: int = 0
    ready: int = 0
    share: float = 0.0


class Run(SpecRecord):
    """One experiment with one candidate."""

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
    capacity_wait: CapacityWait | None = None
    sample_limit: float | None = None
    """The largest share of units that a shadow or an interleaving stage has the pods for."""
    limits: dict[str, Limit] = Field(default_factory=dict)
    """By metric name. Stable is measured until every metric that needs a limit has one."""
    slices: tuple[Slice, ...] = ()
    """In a bandit stage, the buckets given out so far."""
    removed: tuple[str, ...] = ()
    """The identities of the arms that a bandit took out because they broke a guardrail."""
    won: bool = False
    """The verdict has been taken, in the candidate's favour."""
    shadow_passed: bool | None = None
    """Its shadow stage needs no more evidence, so nothing is mirrored while the run waits."""
    stage_state: StageState = StageState()
    approval_wait: float = 0.0
    """The seconds spent awaiting approvals or suspended, which the deadline does not count."""

    paused: bool = False
    veto: str | None = None
    """The reason for a standing veto."""
    approved: int | None = None
    """The index of the approval stage that was last approved."""
    suspended_at: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_first_release(cls, stored: Any) -> Any:
        return (
            with_typed_notes(stored) if isinstance(stored, dict) and "notes" in stored else stored
        )

    @property
    def is_bake(self) -> bool:
        return self.id.endswith(BAKE_SUFFIX)

    @property
    def is_held(self) -> bool:
        """By a person: with a pause, a veto or `suspend`."""
        return self.paused or self.veto is not None or self.suspended_at is not None

    @property
    def is_ramping(self) -> bool:
        """It has entered a canary stage, and awaits the pods for the whole of its share."""
        entered = self.entered_at is not None and self.current.canary is not None
        return entered and self.share < self.current.fraction

    @property
    def percent(self) -> float:
        """The share in force: mirrored in a shadow stage, held back in a holdback, else served."""
        stage = self.current
        if self.entered_at is None or stage.canary or not stage.percent:
            return round(self.share * 100, 9)
        is_limited = self.sample_limit is not None and (stage.shadow or stage.interleave)
        return min(stage.percent, 100 * (self.sample_limit or 1)) if is_limited else stage.percent

    @property
    def traffic_stage(self) -> int:
        """The index of the latest stage that is no approval, or 0."""
        stages = self.plan.stages[: self.stage + 1]
        return max((index for index, stage in enumerate(stages) if not stage.approval), default=0)

    @property
    def current(self) -> Stage:
        return self.plan.stages[self.stage]

    @property
    def arms(self) -> tuple[Version, ...]:
        return (self.control, self.candidate, *self.challengers)

    @property
    def measuring(self) -> bool:
        return any(m.amount and m.name not in self.limits for m in self.plan.metrics)


class RequestCounts(Record):
    """How an arm's requests ended."""

    succeeded: int = 0
    """Those that were recognised as successes."""
    failed: int = 0
    """Those that count as errors."""
    abandoned: int = 0
    """Those that the client gave up on."""
    unread: int = 0
    """Those whose answers were not read."""

    @property
    def abandoned_share(self) -> float:
        return self.abandoned / (self.succeeded + self.failed + self.abandoned + self.unread or 1)


class ArmStatus(Record):
    units: int = 0
    """How many units have a value."""
    requests: int | None = None
    """How many requests those made."""
    value: float | None = None
    """The metric's value."""
    endings: RequestCounts | None = None


class BakeBreach(Record):
    metric: str
    abandoned: bool
    """The shares are of abandoned requests, not of failed ones."""
    time: float
    usual: float
    seen: float


class Bake(Record):
    """The watch that is kept on the serving version just after its promotion."""

    id: str
    """That of its evidence, as a run has one."""
    plan: PolicySpec
    """The run's, with only its errors guardrails."""
    limits: dict[str, Limit]
    measured: dict[str, ArmStatus]
    """The run's control on each of them."""
    started_at: float
    attempt: int = 0
    """Rises each time that the evidence starts afresh."""
    counted_from: float
    breach: BakeBreach | None = None
    """While it is set, the previous version serves everyone, to show whether it does better."""


class Preview(Record):
    """A tester's pass to the candidate. Only the token's SHA-256 is kept."""

    digest: str
    expires: float


class LastEnding(Record):
    """Why things are as they are, between runs."""

    reason: ReasonField
    message: Message
    tried: tuple[str, ...] = ()
    """The identities that the last run tried. They start no new run until a retry."""


class Checkpoint(Record):
    """How things stood just before an edit, kept in case the edit is undone at once."""

    time: float
    specs: tuple[str, ...]
    declared: str
    serving: Version
    run: Run | None = None
    bake: Bake | None = None
    rest: LastEnding | None = None
    promotion_warnings: tuple[str, ...] | None = None
    shown: dict[str, Any]
    """The fields of the status that describe the run."""


class GradualRollback(Record):
    """A rollback to a version that is being scaled up again."""

    identity: str
    share: float = 0.0
    """The share of units that it has the capacity for so far."""


class Handover(Record):
    """A version that no longer serves, and keeps some units until the serving one has its pods."""

    version: Version
    salt: str
    share: float
    from_top: bool = False
    """Its buckets are the last ones, not the first."""
    since: float
    """When units last moved."""


class Sizing(Record):
    """The size of a rollout that has `workloadRef`."""

    replicas: int
    max_surge: int | None = None
    partial: dict[str, float] = Field(default_factory=dict)
    """By identity, the serving and earlier revisions that lack their full size by design: the
    share of all traffic that each can take."""

    @property
    def most_pods(self) -> float:
        return math.inf if self.max_surge is None else self.replicas + self.max_surge


class Outage(Record):
    """Clients are not answered, or are answered by another version than the one that should."""

    reason: ReasonField
    since: float
    announced: tuple[ReasonField, ...] = ()
    """Those that the history has, and of which notifiers were told."""
    passed_at: float | None = None
    """Since when nothing has been wrong."""
    stand_in: str | None = None
    """The identity of the version that serves everyone meanwhile."""
    stands_in_for: str | None = None
    """The identity, less its pod template, of the version that cannot."""


class HistoryEntry(Record):
    """One line of the history."""

    id: str
    time: float
    run: int
    kind: Literal["transition", "hold", "command"]
    """A transition starts or ends a run or a stage. A hold begins or ends waiting."""
    phase: str
    """The phase that followed."""
    reason: ReasonField
    message: Message
    by: str | None = None
    override: bool = False
    """A person overruled the evidence."""
    alert: bool = False
    """Someone should look."""


class State(SpecRecord):
    key: str
    """Keys the hash under which unit ids are stored. It outlives runs, as covariates must."""
    declared: str
    """The identity, less its pod template, that `spec.stable` last had. A change is an edit."""
    specs: tuple[str, ...] = ()
    """Hashes of the versions that the spec names, last, and named before edits that changed
    nothing."""
    serving: Version
    earlier: tuple[Version, ...] = ()
    """The versions that served before, latest first."""
    rejected: tuple[str, ...] = ()
    """The identities that were rolled back, and the other marks by which they are known."""
    rejected_long_ago: str | None = None
    """A Bloom filter of the marks for which `rejected` has no room, in base 64."""
    retried: tuple[str, ...] | None = None
    """Marks that the filter holds, and that a retry has since lifted."""
    paused: bool = False
    veto: str | None = None
    """A pause and a veto wait here between runs. During a run they are the run's."""
    checkpoints: tuple[Checkpoint, ...] = ()
    runs_begun: int = 0
    returning: GradualRollback | None = None
    leaving: Handover | None = None
    sizing: Sizing | None = None
    starting: bool | None = None
    """Set until the rollout has first been able to answer a client."""
    scaled_to_zero: bool | None = None
    """Set from when `replicas` is 0 until the serving version has a ready pod again."""
    outage: Outage | None = None
    unavailable: dict[str, str] | None = None
    """By identity, the serving and earlier versions that could not serve: why not."""
    accepted_template: str | None = None
    """The serving version's pod template, if someone has since edited that."""
    run: Run | None = None
    rest: LastEnding | None = None
    bake: Bake | None = None
    promotion_warnings: tuple[Message, ...] | None = None
    """Those that stood at the last promotion. They are shown for as long as it does."""
    dismissed: tuple[Version, ...] = ()
    """Versions whose workloads are to be scaled to zero once their traffic has drained."""
    still_selected: tuple[Version, ...] | None = None
    """Rejected versions whose pods the serving version's Service still selects."""
    withdrawn: tuple[Version, ...] | None = None
    """Candidates that served users and were not rolled back. They may hold conversations."""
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

    @model_serializer(mode="wrap")
    def _for_first_release(self, dump: SerializerFunctionWrapHandler) -> Any:
        fields = additions_apart(self, dump(self)).items()
        return packed({name: value for name, value in fields if value or name not in _WHEN_SET})

    @model_validator(mode="before")
    @classmethod
    def _unpacked(cls, stored: Any) -> Any:
        return unpacked(stored) if isinstance(stored, dict) else stored

    @property
    def holds(self) -> "Run | State":
        """Whichever has the standing pause and veto."""
        return self.run or self

    @property
    def set_aside(self) -> tuple[Version, ...]:
        """The versions that would serve again if an edit were undone."""
        runs = (each.run.arms if each.run else (each.serving,) for each in self.checkpoints)
        return tuple(version for arms in runs for version in arms)

    @property
    def versions(self) -> tuple[Version, ...]:
        """Every version that is remembered, some perhaps twice."""
        arms = self.run.arms if self.run else ()
        passthrough = (self.passthrough,) if self.passthrough else ()
        retired = (
            *self.earlier,
            *self.dismissed,
            *(self.still_selected or ()),
            *(self.withdrawn or ()),
            *((self.leaving.version,) if self.leaving else ()),
        )
        return (self.serving, *arms, *passthrough, *retired, *self.set_aside)

    @property
    def measured_run(self) -> Run | None:
        """What routers gather evidence for: the run, or a bake in the form of one."""
        if self.run or not (self.bake and self.earlier):
            return self.run
        return Run(
            id=self.bake.id,
            salt=self.key,
            plan=self.bake.plan,
            control=self.earlier[0],
            candidate=self.serving,
            started_at=self.bake.started_at,
            entered_at=self.bake.started_at,
            share=1,
            limits=self.bake.limits,
        )

    @property
    def tried(self) -> tuple[str, ...]:
        """The identities of the run under way, or else of the last one."""
        if self.run:
            return self.run.entrants
        return self.rest.tried if self.rest else ()

    def capacity_of(self, version: Version) -> float:
        """The share of all traffic that Rampgate has left the serving or an earlier version."""
        if version.parked_replicas is not None:
            return 0.0
        return self.sizing.partial.get(version.identity, 1.0) if self.sizing else 1.0

    def has_announced(self, reason: Reason) -> bool:
        """In the outage that stands."""
        return self.outage is not None and reason in self.outage.announced

    def why_unavailable(self, version: Version) -> str | None:
        return (self.unavailable or {}).get(version.identity)

    @property
    def standing_in(self) -> Version | None:
        """The version that serves everyone for the length of an outage."""
        if not (self.outage and self.outage.stand_in) or self.outage.stand_in in self.rejected:
            return None
        versions = (self.serving, *self.earlier, *((self.run.candidate,) if self.run else ()))
        return next((each for each in versions if each.identity == self.outage.stand_in), None)

    @property
    def returning_to(self) -> Version | None:
        identity = self.returning and self.returning.identity
        return next((version for version in self.earlier if version.identity == identity), None)
