"""How many replicas each workload should have: ready, then shift, confirm, drain, scale down."""

from dataclasses import replace

from rampgate.evidence.look_context import Evidence, RoutingDelay
from rampgate.lifecycle import sizing
from rampgate.lifecycle.availability import why_no_endpoint
from rampgate.lifecycle.handover import follow_handover, note_partial
from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.lifecycle.revisions import exposure
from rampgate.lifecycle.shared_pods import follow_rejected_pods, why_one_version
from rampgate.lifecycle.snapshot import Pods, Snapshot
from rampgate.messages import lifecycle as messages
from rampgate.messages.capacity import ready_pods, sample_is_limited
from rampgate.messages.shared_pods import arms_mixed
from rampgate.spec.backend import Workload
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Run, State, Version
from rampgate.spec.status import Status

AUTOSCALER_SECONDS = 120.0
"""An autoscaler that adds no pod for this long is taken to have enough for its load."""


def capacity(snapshot: Snapshot, run: Run) -> float:
    """The share of all traffic that the run's candidates are ready to take."""
    return min(_capacity(snapshot, run, version) for version in contenders(run))


def with_capacity(
    snapshot: Snapshot, run: Run, evidence: Evidence, now: float
) -> tuple[Run, Evidence]:
    """Both as a look needs them: with what the candidates can take, and where traffic can go."""
    ready, room, limit = capacity(snapshot, run), 1.0, None
    if size := sizing.sizing_of(snapshot):
        room = sizing.room_beside(size, run.share)
        limit = sizing.room_beside(size, 0) if size.max_surge else None
        state = snapshot.status.state
        if state and not run.share and state.capacity_of(run.control) < 1:
            ready = 0.0  # Stable is still taking back the users of the last run.
    elif _awaits_load(snapshot, run):
        wait = run.capacity_wait
        unchanged = (
            wait and sum(pods.ready for pods in contenders_pods(snapshot, run)) <= wait.ready
        )
        has_enough = wait and unchanged and now - wait.since >= AUTOSCALER_SECONDS
        ready = room = min(1.0, max(ready, run.share * (2 if has_enough else 1)))
    evidence = replace(evidence, capacity=ready, room=room, unrouted=unrouted(snapshot, run))
    return run.replace(sample_limit=limit), evidence


def _awaits_load(snapshot: Snapshot, run: Run) -> bool:
    """Whether the candidates have every pod that was asked for, and only load can bring more."""
    short = (v for v in contenders(run) if _capacity(snapshot, run, v) < 1)
    workloads = (snapshot.pods(version.backend) for version in short)
    return all(p and p.autoscaled and p.ready >= max(p.desired, 1) for p in workloads)


def why_unready(snapshot: Snapshot, version: Version) -> str | None:
    """Why it lacks pods that it was asked for, as a clause. None if it lacks none."""
    pods = snapshot.pods(version.backend)
    if pods is None:
        return why_no_endpoint(snapshot, version)
    is_unasked = sizing.revision_pods(snapshot, version) and not pods.desired
    if is_unasked:
        return None
    if not pods.problem and pods.ready >= max(pods.desired, 1):
        return why_no_endpoint(snapshot, version)
    return pods.problem or pods.trouble or ready_pods(pods.ready, pods.desired)


def unrouted(snapshot: Snapshot, run: Run) -> RoutingDelay | None:
    """Routers matter until the first stage, whereas a route can fail at any."""
    if exposed := exposure(snapshot, run):
        return exposed
    if cause := _why_incomparable(snapshot, run):
        return RoutingDelay(cause)
    has_route = snapshot.rollout and snapshot.rollout.traffic
    if snapshot.unready and (has_route or run.entered_at is None):
        return RoutingDelay(snapshot.unready)
    known = snapshot.status.state and snapshot.status.state.run
    if has_route and not (known and known.id == run.id):
        return RoutingDelay()
    return None


def end_mixed_run(update: StatusUpdate) -> None:
    """End a run whose arms have come to share pods, since nothing tells which of its evidence is
    whose. The next run has none of that, and waits until the arms are apart."""
    run = update.state.run
    cause = run and run.entered_at is not None and _why_incomparable(update.snapshot, run)
    if cause:
        update.give_way(Cause(Reason.ARMS_MIXED, arms_mixed(update.status.run, cause)))


def _why_incomparable(snapshot: Snapshot, run: Run) -> str | None:
    causes = (why_one_version(snapshot, run.control, arm) for arm in contenders(run))
    return next(filter(None, causes), None)


def follow_workloads(update: StatusUpdate) -> None:
    """Note what has been scaled, and what is now to be."""
    update.state = update.state.replace(sizing=sizing.sizing_of(update.snapshot))
    follow_handover(update)
    _follow_return(update)
    _park(update)
    _follow_revisions(update)
    follow_rejected_pods(update)
    snapshot = update.snapshot
    busy = _in_use(update.state)
    dismissed = {
        _place(version): version
        for version in update.state.dismissed
        if _place(version) not in busy and (pods := _ours(snapshot, version)) and pods.desired
    }
    update.state = update.state.replace(dismissed=tuple(dismissed.values()))


def _follow_revisions(update: StatusUpdate) -> None:
    snapshot, run = update.snapshot, update.state.run
    note_partial(update)
    # A revision that lost is scaled down, so it holds no conversations.
    withdrawn = (v for v in update.state.withdrawn or () if not sizing.revision_pods(snapshot, v))
    update.state = update.state.replace(withdrawn=tuple(withdrawn) or None)
    scale = sizing.with_scale(snapshot, update.current())
    update.status = update.status.replace(replicas=scale.replicas, selector=scale.selector)
    samples = run and run.entered_at is not None and (run.current.shadow or run.current.interleave)
    if run and samples and run.sample_limit and run.sample_limit < run.current.fraction:
        update.warnings.append(sample_is_limited(run.current.fraction, run.sample_limit))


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
        if sizing.revision_pods(snapshot, version):
            continue
        workload = version.backend.workload
        # An autoscaler does not wake a workload from zero, and is left alone otherwise.
        if pods.desired < least and not (pods.autoscaled and pods.desired):
            wanted[workload] = max(least, wanted.get(workload, 0))
    named = {workload: replicas for workload, replicas in wanted.items() if workload}
    return named | sizing.revisions_to_scale(snapshot, status, drained)


def _needs(snapshot: Snapshot, status: Status, state: State) -> list[tuple[Version, int]]:
    needs = []
    if state.run:
        needs += [(v, sizing.pods_for(state.run.wanted, _full(v))) for v in contenders(state.run)]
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


def contenders_pods(snapshot: Snapshot, run: Run) -> list[Pods]:
    return list(filter(None, (snapshot.pods(version.backend) for version in contenders(run))))


def _full(version: Version) -> int:
    workload = version.backend.workload
    return workload.replicas if workload and workload.replicas else 0


def _capacity(snapshot: Snapshot, run: Run, version: Version) -> float:
    if why_no_endpoint(snapshot, version):
        return 0.0
    pods = snapshot.pods(version.backend)
    if pods is None:
        return 1.0
    if (size := sizing.sizing_of(snapshot)) and sizing.revision_pods(snapshot, version):
        return sizing.ready_share(pods, size.replicas)
    full = _full(version) if pods.scalable else 0
    if pods.autoscaled:
        # It has only the pods that its load has called for, so stable's are the better guess.
        control = snapshot.pods(run.control.backend)
        full = max(full or (control.ready if control else 0), pods.desired)
    return min(1.0, pods.ready / (full or pods.desired or 1))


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
    leaving = state.leaving.version if state.leaving else None
    moving = (state.returning_to, leaving, state.standing_in)
    versions = (state.serving, state.passthrough, *moving, *arms, *state.set_aside)
    return {_place(version) for version in versions if version}


def _park(update: StatusUpdate) -> None:
    """Mark the versions that have been retired long enough. Status says so before their pods go,
    so that a router never sends a rollback's traffic to a workload with none."""
    snapshot, earlier = update.snapshot, list(update.state.earlier)
    for index, version in enumerate(earlier):
        revision = sizing.revision_pods(snapshot, version)
        pods = revision or _ours(snapshot, version)
        if pods and version.parked_replicas is None and _is_due(update, version):
            earlier[index] = version.replace(parked_replicas=pods.desired or 1)
            dismissed = (*update.state.dismissed, *(() if revision else (version,)))
            update.state = update.state.replace(earlier=tuple(earlier), dismissed=dismissed)
            update.record("transition", Cause(Reason.SCALING_DOWN, messages.scaling_down(version)))


def _is_due(update: StatusUpdate, version: Version) -> bool:
    snapshot, state, rollout = update.snapshot, update.state, update.snapshot.rollout
    is_revision = sizing.revision_pods(snapshot, version) is not None
    if is_revision and state.sizing and state.sizing.max_surge and (state.run or state.returning):
        # Its room is needed now, even if an edit that is undone would want it back.
        return _place(version) not in _in_use(state.replace(checkpoints=()))
    serving = snapshot.pods(state.serving.backend)
    in_doubt = state.outage or state.why_unavailable(state.serving) or state.accepted_template
    is_needed = state.returning or state.bake or in_doubt or (serving and not serving.ready)
    if rollout is None or is_needed or _place(version) in _in_use(state):
        return False
    delay = rollout.scale_down_after
    if delay is None:
        return is_revision
    return (version.retired_at or 0) <= update.now - delay


def _follow_return(update: StatusUpdate) -> None:
    returning, target = update.state.returning, update.state.returning_to
    if not (returning and target) or update.state.leaving:
        return
    pods = update.snapshot.pods(target.backend)
    needed = target.parked_replicas or 1
    ready = pods.ready if pods else needed
    if pods and update.state.sizing and sizing.revision_pods(update.snapshot, target):
        needed, ready = update.state.sizing.replicas, min(ready, pods.desired)
    elif pods and pods.autoscaled:
        needed = min(needed, pods.desired or needed)
    if cause := why_no_endpoint(update.snapshot, target):
        ready = 0
    if ready >= needed and not cause:
        message = messages.scaled_up(update.state.serving, target)
        update.go_back(target)
        update.end("RolledBack", Cause(Reason.SCALED_UP, message))
        return
    share = max(returning.share, ready / max(needed, 1))
    update.state = update.state.replace(returning=returning.replace(share=share))
    if pods and not pods.ready:
        cause = None  # The count of pods says more.
    trouble = (pods.problem or pods.trouble) if pods else None
    message = messages.scaling_up(target, ready, needed, trouble or cause)
    update.status = update.status.replace(message=message)
