"""How many replicas each workload should have: ready, then shift, confirm, drain, scale down."""

import math

from rampgate.evidence.look_context import RoutingDelay
from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.lifecycle.shared_pods import follow_rejected_pods, why_one_version
from rampgate.lifecycle.snapshot import Pods, Snapshot
from rampgate.messages import lifecycle as messages
from rampgate.messages.shared_pods import arms_are_one
from rampgate.spec.backend import Workload
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Run, State, Version
from rampgate.spec.status import Status


def capacity(snapshot: Snapshot, run: Run) -> float:
    """The share of all traffic that the run's candidates are ready to take."""
    return min(_capacity(snapshot, version) for version in contenders(run))


def unrouted(snapshot: Snapshot, run: Run) -> RoutingDelay | None:
    """Routers matter until the first stage, whereas a route can fail at any."""
    if cause := _why_incomparable(snapshot, run):
        return RoutingDelay(cause)
    has_route = snapshot.rollout and snapshot.rollout.traffic
    if snapshot.unready and (has_route or run.entered_at is None):
        return RoutingDelay(snapshot.unready)
    known = snapshot.status.state and snapshot.status.state.run
    if has_route and not (known and known.id == run.id):
        return RoutingDelay()
    return None


def _why_incomparable(snapshot: Snapshot, run: Run) -> str | None:
    causes = (why_one_version(snapshot, run.control, arm) for arm in contenders(run))
    return next(filter(None, causes), None)


def follow_workloads(update: StatusUpdate) -> None:
    """Note what has been scaled, and what is now to be."""
    _follow_return(update)
    _park(update)
    follow_rejected_pods(update)
    snapshot, run = update.snapshot, update.state.run
    # A run says what it waits for only once its stage has passed.
    if run and run.entered_at is not None and (cause := _why_incomparable(snapshot, run)):
        update.warnings.append(arms_are_one(cause))
    busy = _in_use(update.state)
    dismissed = {
        _place(version): version
        for version in update.state.dismissed
        if _place(version) not in busy and (pods := _ours(snapshot, version)) and pods.desired
    }
    update.state = update.state.replace(dismissed=tuple(dismissed.values()))


def replicas_to_set(snapshot: Snapshot, status: Status, drained: bool) -> dict[Workload, int]:
    """The replica counts to set, given a status that has been written. `drained` says that every
    router follows that status and has finished its older requests."""
    if status.state is None:
        return {}
    wanted = {v.backend.workload: 0 for v in status.state.dismissed if drained}
    for version, least in _needs(snapshot, status, status.state):
        pods = snapshot.pods(version.backend)
        if pods is None or pods.problem or not pods.scalable:
            continue
        workload = version.backend.workload
        # An autoscaler does not wake a workload from zero, and is left alone otherwise.
        if pods.desired < least and not (pods.autoscaled and pods.desired):
            wanted[workload] = max(least, wanted.get(workload, 0))
    return {workload: replicas for workload, replicas in wanted.items() if workload}


def _needs(snapshot: Snapshot, status: Status, state: State) -> list[tuple[Version, int]]:
    needs = []
    if state.run:
        needs += [(v, math.ceil(_full(v) * state.run.wanted - 1e-9)) for v in contenders(state.run)]
    if status.phase == "Promoted":
        needs.append((state.serving, _full(state.serving)))
    # An edit of spec.stable may name a version that was scaled down.
    edit = snapshot.rollout.stable.identity() if snapshot.rollout else state.declared
    for version in state.earlier:
        called = edit != state.declared and version.backend.identity() == edit
        if called or version is state.returning_to:
            needs.append((version, version.parked_replicas or 0))
    return needs


def contenders(run: Run) -> tuple[Version, ...]:
    undecided = any(stage.bandit for stage in run.plan.stages[run.stage :])
    arms = run.arms[1:] if undecided else ()
    return tuple(arm for arm in arms if arm.identity not in run.removed) or (run.candidate,)


def _full(version: Version) -> int:
    workload = version.backend.workload
    return workload.replicas if workload and workload.replicas else 0


def _capacity(snapshot: Snapshot, version: Version) -> float:
    pods = snapshot.pods(version.backend)
    if pods is None:
        return 1.0
    full = _full(version) if _ours(snapshot, version) else 0
    return min(1.0, pods.ready / (full or 1))


def _ours(snapshot: Snapshot, version: Version) -> Pods | None:
    """Its pods, if their number is Rampgate's to set."""
    pods = snapshot.pods(version.backend)
    return pods if pods and pods.scalable and not (pods.autoscaled or pods.problem) else None


def _place(version: Version) -> tuple[str, str] | None:
    """Two backends may share a workload and describe it differently."""
    workload = version.backend.workload
    return (workload.kind, workload.name) if workload else None


def _in_use(state: State) -> set[tuple[str, str] | None]:
    arms = (state.run.control, *contenders(state.run)) if state.run else ()
    versions = (state.serving, state.passthrough, state.returning_to, *arms, *state.set_aside)
    return {_place(version) for version in versions if version}


def _park(update: StatusUpdate) -> None:
    """Mark the versions that have been retired long enough. Status says so before their pods go,
    so that a router never sends a rollback's traffic to a workload with none."""
    rollout = update.snapshot.rollout
    if (
        rollout is None
        or rollout.scale_down_after is None
        or update.state.returning
        or update.state.bake
    ):
        return
    busy = _in_use(update.state)
    latest = update.now - rollout.scale_down_after
    earlier = list(update.state.earlier)
    for index, version in enumerate(earlier):
        pods = _ours(update.snapshot, version)
        due = version.parked_replicas is None and (version.retired_at or 0) <= latest
        if due and pods and _place(version) not in busy:
            earlier[index] = version.replace(parked_replicas=pods.desired or 1)
            dismissed = (*update.state.dismissed, version)
            update.state = update.state.replace(earlier=tuple(earlier), dismissed=dismissed)
            update.record("transition", Cause(Reason.SCALING_DOWN, messages.scaling_down(version)))


def _follow_return(update: StatusUpdate) -> None:
    returning, target = update.state.returning, update.state.returning_to
    if not (returning and target):
        return
    pods = update.snapshot.pods(target.backend)
    needed = target.parked_replicas or 1
    if pods and pods.autoscaled:
        needed = min(needed, pods.desired or needed)
    if pods is None or pods.ready >= needed:
        message = messages.scaled_up(update.state.serving, target)
        update.go_back(target)
        update.end("RolledBack", Cause(Reason.SCALED_UP, message))
        return
    share = max(returning.share, pods.ready / needed)
    update.state = update.state.replace(returning=returning.replace(share=share))
    message = messages.scaling_up(target, pods.ready, needed, pods.problem)
    update.status = update.status.replace(message=message)
