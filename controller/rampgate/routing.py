"""Who serves whom, as a pure function of a status.

Routers call this on the status that they watch, which is why a rollback needs no controller. A
unit's id is hashed to its key, the key to a bucket, and the allocation gives the bucket its arm.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Literal

from rampgate.spec.base import Empty, digest
from rampgate.spec.policy import CaptureSettings, PolicySpec, Unit
from rampgate.spec.stages import CanaryStage, Stage
from rampgate.spec.state import (
    CANDIDATE,
    CONTROL,
    UNENROLLED,
    Bake,
    Handover,
    Limit,
    Run,
    Slice,
    State,
    Version,
)
from rampgate.spec.status import Rollback, Status

BASELINE = "baseline"
"""The cohort of all stable traffic, kept while a run is measuring."""

CANARY = "canary"
"""The cohort in which every canary stage up to 50% pools."""

BAKE = "bake-"
"""Begins the name of each of a bake's cohorts."""

RAMP = "ramp-"
"""Begins the name of the cohort of a share above 50% that is on the way to a stage's own."""

Mode = Literal["split", "shadow", "interleave"]


@dataclass(frozen=True, slots=True)
class Cohort:
    """Evidence that is analysed together."""

    name: str
    """What batches and the database call it."""
    stage: Stage | None = None
    """Where it is one stage's alone."""

    @property
    def paired(self) -> bool:
        """Whether both models answer each request."""
        return bool(self.stage and (self.stage.shadow or self.stage.interleave))

    @property
    def enrolled_share(self) -> float:
        """The chance that one of its enrolled units is the candidate's."""
        if self.stage and self.stage.canary:
            return self.stage.fraction
        return 1 - self.stage.fraction if self.stage and self.stage.holdback else 0.5


@dataclass(frozen=True, slots=True)
class Allocation:
    """How units are divided at this point of a run."""

    mode: Mode
    """In a split each arm's backend serves its units. In the other modes stable serves, and the
    requests of units in the candidate's slice go to the candidate too."""
    cohort: str
    """Names the evidence that pools. A unit has one arm within a cohort."""
    salt: str
    slices: tuple[Slice, ...]
    """Buckets past the last slice are unenrolled."""
    share: float
    """The chance that a unit is the candidate's."""
    counted_from: float = 0.0
    """Requests before this time are a warm-up."""

    def arm(self, bucket: float) -> int:
        return next((part.arm for part in self.slices if bucket < part.end), UNENROLLED)


@dataclass(frozen=True, slots=True)
class Routing:
    state: State
    stable: Version
    """Serves unenrolled units, and is the fallback. In a holdback it is the promoted candidate,
    and during a bake's return the previous version."""
    run: Run | None = None
    allocation: Allocation | None = None

    @property
    def revision(self) -> str:
        """Changes when traffic moves. Routers report it, which confirms a shift."""
        if not (self.run and self.allocation):
            return digest([self.stable.identity])
        slices = [part.dump() for part in self.allocation.slices]
        return digest([self.stable.identity, self.run.id, self.allocation.cohort, slices])


def routing_of(status: Status) -> Routing | None:
    """None until the controller has seen the rollout."""
    state = status.state
    if state is None:
        return None
    stand_in = state.standing_in
    if (rollback := rollback_in_force(status)) and not unable_target(status, rollback):
        target = rollback_target(status, rollback.to)
        kept = stand_in if stand_in in state.earlier else state.serving
        for version in (target, kept):
            if version and state.capacity_of(version) == 1:
                return Routing(state, version)
    if stand_in:
        return Routing(state, stand_in)
    if state.leaving and not (state.bake and _is_previous(state, state.leaving.version)):
        return _leaving(state, state.leaving)
    if state.returning and state.returning.share and (target := state.returning_to):
        return _handover(state, target, state.key, 0, state.returning.share)
    if state.bake and not state.run:
        return _baking(state, state.bake)
    allocation = allocation_of(state.run) if state.run else None
    if state.run and allocation and allocation.mode != "split" and _needs_no_pairs(state.run):
        allocation = None
    return Routing(state, state.serving, state.run, allocation)


def _is_previous(state: State, version: Version) -> bool:
    return any(each.identity == version.identity for each in state.earlier[:1])


def _needs_no_pairs(run: Run) -> bool:
    """Second calls cost money, so none is made for a run that could not use them."""
    return run.is_held or bool(run.shadow_passed)


def awaiting_pods(status: Status) -> Version | None:
    """The version that the waiting rollback leads to, if the controller must scale it up first."""
    rollback, state = rollback_in_force(status), status.state
    if not (rollback and state):
        return None
    target = rollback_target(status, rollback.to) or state.serving
    return target if state.capacity_of(target) < 1 else None


def rollback_in_force(status: Status) -> Rollback | None:
    """The waiting rollback that routers obey."""
    return status.pending.rollback and rollback_as_meant(status, status.pending.rollback)


def rollback_as_meant(status: Status, rollback: Rollback) -> Rollback | None:
    """None if the run or the version that it names has changed. A candidate that was promoted
    meanwhile is still taken out, by a return to the version before it."""
    state = status.state
    if state is None:
        return rollback
    serving = state.serving
    # A router's cache from 0.1.0 has no run number.
    same_run = rollback.run in (None, status.run) or not status.run
    if same_run and (state.run or status.phase == "Promoted"):
        tested = state.run.arms[CANDIDATE:] if state.run else (serving,)
        known = rollback.run is not None or rollback.version in (None, *(v.name for v in tested))
        return rollback if known else None
    if rollback.version == serving.name and rollback.run in (None, serving.promoted_in):
        target = state.returning_to if not rollback.to else None
        target = target or rollback_target(status.replace(phase="Promoted"), rollback.to)
        if target and target.name != serving.name:
            return rollback.replace(to=target.name)
    moves_nobody = rollback.to in (None, serving.name)
    return (
        rollback
        if same_run and (moves_nobody or rollback.version in (None, serving.name))
        else None
    )


def rollback_target(status: Status, to: str | None) -> Version | None:
    """The earlier version that a rollback returns to. None where it only ends a run."""
    state = status.state
    if state is None or to == state.serving.name or not (to or status.phase == "Promoted"):
        return None
    allowed = (version for version in state.earlier if version.identity not in state.rejected)
    return next((version for version in allowed if to in (None, version.name)), None)


def unable_target(status: Status, rollback: Rollback) -> Version | None:
    """The version that this rollback would give everyone to, if that cannot serve. To take a
    candidate out is always allowed, unless it is all that answers."""
    state = status.state
    if state is None or rollback.force:
        return None
    target = rollback_target(status, rollback.to)
    if target is None and state.run and state.standing_in == state.run.candidate:
        return state.serving if state.why_unavailable(state.serving) else None
    is_new = target is not None and target != state.returning_to
    return target if target and is_new and state.why_unavailable(target) else None


def fallback_of(routing: Routing) -> Version | None:
    """The earlier version that gets a request when stable cannot be connected to."""
    state, stable = routing.state, routing.stable.backend
    for version in state.earlier:
        is_elsewhere = version.backend.address("") != stable.address("")
        if is_elsewhere and version.identity not in state.rejected and state.capacity_of(version):
            return version
    return None


def holders_of(routing: Routing) -> list[Version]:
    """The versions that may hold users' stored state and may still be called, stable first.

    A candidate comes last, and only once it has served users: no shadow answer may reach one.
    """
    state, run = routing.state, routing.run
    retired = (*state.earlier, *(state.withdrawn or ()))
    arms = run.arms if run else ()
    has_served = routing.allocation is not None and routing.allocation.mode == "split"
    barred = {*state.rejected, *(run.removed if run else ())}
    others = (*arms[:CANDIDATE], state.passthrough, *retired, *(arms if has_served else ()))
    holders = {routing.stable.identity: routing.stable}
    for version in others:
        if version and version.identity not in barred and version.parked_replicas is None:
            holders.setdefault(version.identity, version)
    return list(holders.values())


def stage_cohort(index: int) -> str:
    """The cohort of a stage whose evidence pools with no other's."""
    return f"stage-{index}"


def canary_cohort(run: Run, index: int) -> str:
    """Above 50% a rise moves units out of the control, so each share has a cohort of its own."""
    if run.share <= 0.5:
        return CANARY
    is_whole = run.share == run.plan.stages[index].fraction
    return stage_cohort(index) if is_whole else f"{RAMP}{round(run.share * 100)}"


def bake_cohort(attempt: int) -> str:
    return f"{BAKE}{attempt}"


def cohorts_of(plan: PolicySpec) -> dict[str, Cohort]:
    """Every cohort that a plan can have, by name."""
    staged = (Cohort(stage_cohort(index), stage) for index, stage in enumerate(plan.stages))
    return {cohort.name: cohort for cohort in (Cohort(BASELINE), Cohort(CANARY), *staged)}


def cohort_of(run: Run, name: str) -> Cohort | None:
    """None if the run can have no cohort of that name."""
    if run.is_bake:
        return Cohort(name) if re.fullmatch(f"{BAKE}[0-9]{{1,9}}", name) else None
    if re.fullmatch(f"{RAMP}([5-9][0-9]|100)", name):
        return Cohort(name)
    return cohorts_of(run.plan).get(name)


def allocation_of(run: Run) -> Allocation | None:
    """None while no request goes to the candidate."""
    index = run.traffic_stage
    stage = run.plan.stages[index]
    # An approval keeps the stage before it going only if that was a canary or a shadow.
    goes_on = index == run.stage or stage.canary or stage.shadow
    allocate = _ALLOCATIONS.get(stage.kind)
    return allocate(run, index) if allocate and goes_on and run.entered_at is not None else None


def _sampled(mode: Mode, run: Run, index: int, counted_from: float = 0.0) -> Allocation:
    share = min(run.plan.stages[index].fraction, run.sample_limit or 1)
    slices = (Slice(end=share, arm=CANDIDATE),)
    return Allocation(mode, stage_cohort(index), f"{run.salt}/{index}", slices, 0.5, counted_from)


def _shadow(run: Run, index: int) -> Allocation:
    if run.current.shadow and run.entered_at is not None:
        return _sampled("shadow", run, index, run.entered_at + run.current.shadow.warmup)
    return _sampled("shadow", run, index)


def _bandit(run: Run, index: int) -> Allocation:
    return Allocation("split", stage_cohort(index), f"{run.salt}/{index}", run.slices, 0.5)


def _canary(run: Run, index: int) -> Allocation:
    return _split(run.salt, canary_cohort(run, index), run.share)


def _holdback(run: Run, index: int) -> Allocation:
    return _split(run.salt, stage_cohort(index), 1 - run.current.fraction)


_ALLOCATIONS: dict[str, Callable[[Run, int], Allocation]] = {
    "shadow": _shadow,
    "interleave": partial(_sampled, "interleave"),
    "bandit": _bandit,
    "canary": _canary,
    "holdback": _holdback,
}
"""For each kind of stage that moves traffic, given the run and the stage's index."""


def _baking(state: State, bake: Bake) -> Routing:
    """The previous version has the units that have yet to leave it. After a breach it has as many
    as its pods can take, which without `maxSurge` is everyone."""
    run, leaving = state.measured_run, state.leaving
    previous = leaving.share if leaving else 0.0
    if run and bake.breach:
        previous = max(previous, state.capacity_of(run.control))
    slices = (Slice(end=1 - previous, arm=CANDIDATE),) if previous < 1 else ()
    rest = (Slice(end=1, arm=CONTROL if bake.breach else UNENROLLED),) if previous else ()
    cohort, salt = bake_cohort(bake.attempt), leaving.salt if leaving else bake.id
    allocation = Allocation("split", cohort, salt, (*slices, *rest), 1, bake.counted_from)
    return Routing(state, run.control if run and previous else state.serving, run, allocation)


def _leaving(state: State, leaving: Handover) -> Routing:
    start, end = (1 - leaving.share, 1.0) if leaving.from_top else (0.0, leaving.share)
    return _handover(state, leaving.version, leaving.salt, start, end)


def _handover(state: State, other: Version, salt: str, start: float, end: float) -> Routing:
    """Units move as pods come up, and `other` has the buckets from `start` to `end`. It is a split
    whose evidence nobody keeps."""
    plan = PolicySpec(
        unit=state.unit or Unit(request=Empty()),
        protocol=state.protocol,
        match=state.match,
        stages=(Stage(canary=CanaryStage(percent=50)),),
        capture=CaptureSettings(samples=0),
    ).with_implied_guardrail()
    run = Run(
        id="handover",
        salt=salt,
        plan=plan,
        control=state.serving,
        candidate=other,
        started_at=0,
        limits={metric.name: Limit(amount=1) for metric in plan.metrics},
    )
    before = (Slice(end=start, arm=UNENROLLED),) if start else ()
    slices = (*before, Slice(end=end, arm=CANDIDATE))
    allocation = Allocation("split", run.id, salt, slices, end - start)
    return Routing(state, state.serving, run, allocation)


def _split(salt: str, cohort: str, share: float) -> Allocation:
    """Matched cohorts: the candidate's buckets grow from one end, the control's from the other."""
    slices = (
        Slice(end=share, arm=CANDIDATE),
        Slice(end=max(share, 1 - share), arm=UNENROLLED),
        Slice(end=1, arm=CONTROL),
    )
    return Allocation("split", cohort, salt, slices, share)


def unit_key(key: str, unit: bytes) -> int:
    """The signed 64-bit number that stands for a unit everywhere past the router."""
    return int.from_bytes(blake2b(unit, key=key.encode(), digest_size=8).digest(), signed=True)


def bucket(salt: str, unit: int) -> float:
    """Where in [0, 1) a unit key falls under this salt."""
    hashed = blake2b(unit.to_bytes(8, signed=True), key=salt.encode(), digest_size=6)
    return int.from_bytes(hashed.digest()) / 2**48


def unit_text(value: object) -> bytes | None:
    """A JSON value as an id, such that 42, 42.0 and "42" are one unit. None if it is no id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        return None
    return str(value).strip().encode(errors="replace") or None


def shares_by_arm(routing: Routing) -> dict[int, float]:
    """By arm, the share of all units whose answers it gives. UNENROLLED stands for
    `routing.stable`, which has those in no arm, and everyone unless units are split."""
    allocation = routing.allocation
    if allocation is None or allocation.mode != "split":
        return {UNENROLLED: 1.0}
    found = defaultdict[int, float](float)
    start = 0.0
    for part in allocation.slices:
        found[part.arm] += part.end - start
        start = part.end
    found[UNENROLLED] += 1 - start
    return dict(found)


def shares_by_version(routing: Routing) -> list[tuple[Version, float]]:
    """The versions that answer users, in the order of their buckets, each with its share."""
    versions: dict[str, Version] = {}
    shares = defaultdict[str, float](float)
    for arm, share in shares_by_arm(routing).items():
        version = routing.run.arms[arm] if routing.run and arm != UNENROLLED else routing.stable
        if share > 1e-9:
            versions.setdefault(version.identity, version)
            shares[version.identity] += share
    return [(version, shares[identity]) for identity, version in versions.items()]
