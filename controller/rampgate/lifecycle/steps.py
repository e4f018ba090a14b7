"""One pass over a rollout: `prepare`, then `weigh` if a run is under way, then `finish`.

The pass is in steps because only the middle one needs the database, and a rollback must not.
"""

from dataclasses import replace

from rampgate.decision.look import look
from rampgate.decision.result import Look
from rampgate.evidence.look_context import Evidence
from rampgate.lifecycle import commands
from rampgate.lifecycle.conditions import conditions, conditions_without_state
from rampgate.lifecycle.edits import follow_spec
from rampgate.lifecycle.phases import MESSAGE_LENGTH, Obstacle, StatusUpdate
from rampgate.lifecycle.scaling import capacity, contenders, follow_workloads, unrouted
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.lifecycle.versions import version_of
from rampgate.routing import rollback_target
from rampgate.spec.base import digest
from rampgate.spec.stages import Stage
from rampgate.spec.state import LastEnding, Run, State
from rampgate.spec.status import StageStatus, Status

REPEAT_HOLD_AFTER = 3600.0


def prepare(snapshot: Snapshot, now: float, entropy: str) -> StatusUpdate:
    """Apply the commands and the spec. `snapshot.problem` keeps a new run from starting."""
    status = snapshot.status.replace(commands=None)
    draft = StatusUpdate(
        snapshot, status, status.state or _first_state(snapshot, entropy), now, entropy
    )
    draft.show(phase=status.phase or "Idle")
    if snapshot.problem:
        draft.obstacle = Obstacle("InvalidSpec", snapshot.problem)

    # Routers have already obeyed a rollback that has an effect, so it goes first. One that has
    # none may be meant for a candidate that the spec is about to start.
    rollback = snapshot.status.pending.rollback
    early = rollback and commands.has_effect(snapshot.status, rollback)
    if rollback and early:
        commands.roll_back(draft, rollback)
    if snapshot.rollout:
        follow_spec(draft, snapshot.rollout)
    _show_new_run(draft)
    if rollback and not early:
        commands.roll_back(draft, rollback)

    for name, command in commands.waiting(snapshot.status.pending):
        if rollback:
            commands.decline(draft, name, command, "a rollback outranks it")
        elif draft.status.run != snapshot.status.run:
            commands.decline(draft, name, command, "a new run has begun since")
        else:
            commands.obey(draft, name, command)
    _show_new_run(draft)
    return draft


def take_look(draft: StatusUpdate, run: Run, evidence: Evidence) -> None:
    """Take one look at the evidence, and act on it."""
    ready, awaited = capacity(draft.snapshot, run), unrouted(draft.snapshot, run)
    seen = look(run, replace(evidence, capacity=ready, unrouted=awaited), draft.now)
    if seen.reason == "AwaitingCapacity" and (troubles := _troubles(draft)):
        seen = replace(seen, message=" ".join([seen.message, *troubles]))
    draft.keep(run=seen.run)
    draft.reject(*(arm for arm in run.arms if arm.identity in seen.run.removed))
    draft.dismiss(*(arm for arm in contenders(run) if arm not in contenders(seen.run)))
    draft.show(metrics=seen.metrics)
    draft.warnings += seen.warnings
    _show_run(draft, seen.run, seen.progress, seen.seconds_left)
    if seen.verdict == "promote":
        holds_back = seen.run.current.holdback is not None
        draft.promote(seen.run, seen.reason, seen.message, hold_back=holds_back)
    elif seen.verdict == "rollback":
        target = rollback_target(draft.status.replace(state=draft.state), None)
        draft.roll_back(target, seen.reason, seen.message)
    elif seen.verdict in ("stop", "finish"):
        promoted = draft.status.phase == "Promoted"
        draft.end("Promoted" if promoted else "Stopped", seen.reason, seen.message)
    else:
        _carry_on(draft, run, seen)


def hold(draft: StatusUpdate, run: Run, reason: str, message: str) -> None:
    """Hold, because no look can be taken."""
    _carry_on(draft, run, Look(run, "hold", reason, message, alert=True))


def finish(draft: StatusUpdate) -> Status:
    follow_workloads(draft)
    state, obstacle = draft.state, draft.obstacle
    if obstacle and (state.run or state.returning):
        draft.warnings.append(obstacle.message)
    elif obstacle:
        earlier = f"\nThe last run: {state.rest.message}" if state.rest and state.rest.tried else ""
        draft.show(reason=obstacle.reason, message=obstacle.message[:MESSAGE_LENGTH] + earlier)
        _note_hold(draft, obstacle.reason, obstacle.message, alert=False)
    elif not (state.run or state.returning):
        rest = state.rest or LastEnding(
            reason="NoCandidate", message=f"{state.serving.name} serves."
        )
        draft.show(reason=rest.reason, message=rest.message)
    if not state.run and draft.status.stage:
        draft.show(stage=draft.status.stage.replace(progress=None, seconds_left=None))
    return draft.status.replace(
        serving=state.serving.name,
        previous=state.earlier[0].name if state.earlier else None,
        warnings=(*draft.warnings, *_troubles(draft)),
        observed_generation=draft.snapshot.generation,
        conditions=conditions(draft),
        state=draft.state,
    )


def unusable(snapshot: Snapshot, now: float, reason: str, message: str) -> Status:
    """The status of a rollout that has never had a version to serve. Commands stay waiting."""
    return snapshot.status.replace(
        phase="Idle",
        reason=reason,
        message=message[:MESSAGE_LENGTH],
        observed_generation=snapshot.generation,
        conditions=conditions_without_state(snapshot, now, Obstacle(reason, message)),
    )


def is_later(stored: Status, status: Status) -> bool:
    """Whether a stored copy knows of decisions that the status, lost or restored, does not."""
    if not (stored.state and status.state):
        return stored.state is not None
    return stored.state.key == status.state.key and stored.state.serial > status.state.serial


def _first_state(snapshot: Snapshot, entropy: str) -> State:
    assert snapshot.rollout, "a rollout with neither a state nor a valid spec is unusable"
    stable = snapshot.rollout.stable
    return State(
        key=digest([entropy, "key"]) + digest(["key", entropy]),
        declared=stable.identity(),
        serving=version_of(stable, snapshot.rollout, snapshot),
    )


def _troubles(draft: StatusUpdate) -> list[str]:
    """What the source has found wrong with the routers and the workloads in use."""
    snapshot, state = draft.snapshot, draft.state
    versions = (state.serving, *(contenders(state.run) if state.run else ()))
    problems = [pods.problem for v in versions if (pods := snapshot.pods(v.backend))]
    texts = filter(None, dict.fromkeys([snapshot.unready, *problems]))
    return [f"{text[0].upper()}{text[1:].rstrip('.')}." for text in texts]


def _carry_on(draft: StatusUpdate, before: Run, seen: Look) -> None:
    if draft.status.phase != "Promoted":
        draft.show(phase="Holding" if seen.verdict == "hold" else "Progressing")
    draft.show(reason=seen.reason, message=seen.message)
    run = seen.run
    entered = run.entered_at is not None and (
        before.entered_at is None or run.stage != before.stage
    )
    if entered or run.removed != before.removed:
        draft.note("transition", seen.reason, seen.message, alert=seen.alert)
    elif seen.verdict == "hold":
        _note_hold(draft, seen.reason, seen.message, seen.alert)


def _note_hold(draft: StatusUpdate, reason: str, message: str, alert: bool) -> None:
    """Once a stage for each reason, so that a run which wavers does not flood the history."""
    anew = alert and draft.snapshot.status.reason != reason
    for entry in reversed(draft.state.journal):
        if entry.kind != "hold" or (anew and draft.now - entry.time > REPEAT_HOLD_AFTER):
            break
        if entry.reason == reason:
            return
    draft.note("hold", reason, message, alert=alert)


def _show_new_run(draft: StatusUpdate) -> None:
    if draft.state.run and draft.status.stage is None:
        _show_run(draft, draft.state.run)


def _show_run(
    draft: StatusUpdate, run: Run, progress: float | None = None, seconds_left: float | None = None
) -> None:
    own = run.current.percent if run.entered_at is not None else None
    stage = StageStatus(
        index=run.stage,
        kind=run.current.kind,
        percent=own or round(run.share * 100, 9),
        progress=progress,
        seconds_left=seconds_left,
    )
    stages = tuple(map(_title, run.plan.stages))
    draft.show(stage=stage, stages=stages, candidate=run.candidate.name)


def _title(stage: Stage) -> str:
    return f"{stage.kind} {stage.percent:g}%" if stage.percent else stage.kind
