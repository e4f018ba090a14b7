"""One pass over a rollout: `prepare`, then `take_look` if a run is under way, then `finish`.

The pass is in steps because only the middle one needs the database, and a rollback must not.
"""

from rampgate.decision import bake
from rampgate.decision.look import look
from rampgate.evidence.look_context import Evidence
from rampgate.lifecycle import checkpoints, commands, revisions, serving_version
from rampgate.lifecycle.conditions import conditions, conditions_of_obstacle
from rampgate.lifecycle.edits import follow_spec
from rampgate.lifecycle.failover import note_unavailable, with_outage
from rampgate.lifecycle.handover import show_handover
from rampgate.lifecycle.outages import follow_outage
from rampgate.lifecycle.phases import MESSAGE_LENGTH, Cause, Obstacle, StatusUpdate
from rampgate.lifecycle.progress import awaited, follow_progress
from rampgate.lifecycle.scaling import contenders, end_mixed_run, follow_workloads, with_capacity
from rampgate.lifecycle.snapshot import Snapshot, version_of
from rampgate.lifecycle.status_size import make_room
from rampgate.lifecycle.suspension import follow_suspension, is_suspended
from rampgate.messages import lifecycle as messages
from rampgate.messages.availability import breach_unattended, not_up_yet
from rampgate.messages.commands import NEW_RUN_BEGUN, ROLLBACK_OUTRANKS, standing_holds
from rampgate.messages.explain import explain
from rampgate.routing import rollback_target
from rampgate.spec.base import digest
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Bake, Run, State
from rampgate.spec.status import BakeStatus, Phase, Rollback, StageStatus, Status

REPEAT_HOLD_AFTER = 3600.0
MOST_WARNINGS = 30


def prepare(snapshot: Snapshot, now: float, entropy: str) -> StatusUpdate:
    """Apply the commands and the spec. `snapshot.problem` keeps a new run from starting."""
    status = snapshot.status.replace(commands=None, phase=snapshot.status.phase or "Idle")
    state = status.state or _first_state(snapshot, entropy)
    update = StatusUpdate(snapshot, status, state, now, entropy)
    if status.state is None:
        revisions.recover(update)
    if snapshot.problem:
        update.obstacle = Obstacle(Cause(Reason.INVALID_SPEC, snapshot.problem), snapshot.problem)
    checkpoints.drop_void(update)
    note_unavailable(update)
    waiting = commands.waiting(update)
    for name, command in waiting:
        if name in commands.HOLDS:
            commands.obey(update, name, command)
    # Routers have already obeyed a rollback, so it goes before the spec. But one that names no run
    # and has no effect may be meant for a candidate that the spec is about to start.
    rollbacks = [command for _, command in waiting if isinstance(command, Rollback)]
    late = [r for r in rollbacks if r.run is None and not commands.has_effect(snapshot.status, r)]
    outranks = [commands.roll_back(update, each) for each in rollbacks if each not in late]
    end_mixed_run(update)
    follow_spec(update)
    serving_version.follow_edits(update)
    follow_suspension(update)
    _show_new_run(update)
    outranks += [commands.roll_back(update, each) for each in late]
    for name, command in waiting:
        if name == "rollback" or name in commands.HOLDS:
            continue
        if any(outranks):
            commands.refuse(update, name, command, ROLLBACK_OUTRANKS)
        elif update.status.run != snapshot.status.run:
            commands.refuse(update, name, command, NEW_RUN_BEGUN)
        else:
            commands.obey(update, name, command)
    _show_new_run(update)
    return update


def take_look(update: StatusUpdate, run: Run, evidence: Evidence) -> None:
    """Look at the evidence of `state.measured_run`, and act on the decision."""
    if update.state.bake:
        _watch_bake(update, update.state.bake, run, evidence)
        return
    snapshot = update.snapshot
    run, evidence = with_capacity(snapshot, run, evidence, update.now)
    seen = look(run, with_outage(update, evidence), update.now)
    decision, told = seen.decision, explain(seen)
    troubles = []
    if decision.reason == Reason.AWAITING_CAPACITY:
        troubles = list(dict.fromkeys([*_troubles(update), *awaited(snapshot, seen.run)]))
    cause = Cause(decision.reason, " ".join([told.message, *troubles]), alert=decision.alert)

    update.set_run(seen.run)
    update.reject(*(arm for arm in run.arms if arm.identity in seen.run.removed))
    update.dismiss(*(arm for arm in contenders(run) if arm not in contenders(seen.run)))
    update.status = update.status.replace(metrics=told.metrics)
    update.warnings += told.warnings
    _show_run(update, seen.run, told.progress, told.seconds_left)

    if decision.kind == "promote":
        update.promote(seen.run, cause, run_goes_on=seen.entered)
        update.state = update.state.replace(promotion_warnings=told.warnings or None)
    elif decision.kind == "rollback":
        _roll_back(update, cause)
    elif decision.kind in ("stop", "finish"):
        update.end("Promoted" if update.status.phase == "Promoted" else "Stopped", cause)
    else:
        _go_on(update, "Holding" if decision.kind == "hold" else "Progressing", cause)
        if seen.entered or seen.run.removed != run.removed:
            update.record("transition", cause)
        elif decision.kind == "hold":
            _record_hold(update, cause)
        follow_progress(update, seen)


def _roll_back(update: StatusUpdate, cause: Cause) -> None:
    """A breach in a holdback is no reason to give everyone to a version that cannot serve."""
    target = rollback_target(update.current(), None)
    if target and (why_not := update.state.why_unavailable(target)):
        hold(update, Reason.GUARDRAIL_HELD, breach_unattended(target, why_not))
    else:
        update.roll_back(target, cause)


def _watch_bake(update: StatusUpdate, watched: Bake, run: Run, evidence: Evidence) -> None:
    pods = update.snapshot.pods(run.control.backend)
    has_pods = update.state.capacity_of(run.control) > 0 and (pods is None or pods.ready > 0)
    can_serve = has_pods and not update.state.why_unavailable(run.control)
    watched, outcome, breach = bake.watch(watched, evidence, update.now, can_serve)
    update.state = update.state.replace(bake=watched)
    if outcome and breach:
        message = messages.bake_message(outcome, breach, run.candidate.name, run.control.name)
        if outcome == "confirmed":
            update.roll_back(run.control, Cause(Reason.GUARDRAIL_BREACHED, message))
        else:
            reason = Reason.SHARED_OUTAGE if outcome == "shared" else Reason.BAKE_BREACHED
            _record_hold(update, Cause(reason, message, alert=True))
    if bake.is_over(watched, evidence, update.now):
        update.end_bake()


def _bake_alert(update: StatusUpdate) -> Cause | None:
    """What a bake last had to say stands until it has had time to look again."""
    state = update.state
    if state.bake and state.bake.breach:
        names = state.serving.name, state.earlier[0].name
        message = messages.bake_message("suspected", state.bake.breach, *names)
        return Cause(Reason.BAKE_BREACHED, message)
    if not (state.bake and state.bake.attempt and update.now < state.bake.counted_from):
        return None
    reasons = (Reason.BAKE_BREACHED, Reason.SHARED_OUTAGE)
    alerts = (entry for entry in reversed(state.journal) if entry.reason in reasons)
    return next((Cause(entry.reason, entry.message) for entry in alerts), None)


def _show_bake(update: StatusUpdate) -> BakeStatus | None:
    if not (watched := update.state.bake):
        return None
    if alert := _bake_alert(update):
        update.warnings.append(alert.message)
    return BakeStatus(
        ends_at=watched.started_at + watched.plan.bake,
        returned=watched.breach is not None,
        alert=alert.reason if alert else None,
    )


def hold(update: StatusUpdate, reason: Reason, message: str) -> None:
    """Hold, because no look can be taken."""
    cause = Cause(reason, message, alert=True)
    _go_on(update, "Holding", cause)
    _record_hold(update, cause)


def finish(update: StatusUpdate) -> Status:
    make_room(update)
    follow_workloads(update)
    revisions.follow_serving(update)
    outage = follow_outage(update)
    update.status = update.status.replace(outage=outage)
    serving_version.show_edit(update)
    target = serving_version.show_rollback_target(update)
    state = update.state
    if not (state.run or state.returning):
        _show_why_idle(update)
    elif update.obstacle:
        update.warnings.append(update.obstacle.cause.message)
    show_handover(update)
    baking = _show_bake(update)
    if update.status.phase == "Promoted" and not state.run:  # A holdback has its own.
        update.warnings += state.promotion_warnings or ()
    stage = update.status.stage
    if stage and not state.run:
        stage = stage.replace(progress=None, seconds_left=None)
    warnings = [*_show_outage(update), *standing_holds(state), *update.warnings, *_troubles(update)]
    barred = state.run or state.returning or (update.obstacle and update.obstacle.refuses_retry)
    retryable = [] if barred or is_suspended(update) else commands.retry_entrants(update)
    serving = state.earlier[0] if baking and baking.returned else state.serving
    return update.status.replace(
        message=update.status.message and update.status.message[: 3 * MESSAGE_LENGTH],
        retryable=retryable[0].name if retryable else None,
        stage=stage,
        bake=baking,
        serving=(state.standing_in or serving).name,
        rollback_target=target,
        previous=state.earlier[0].name if state.earlier else None,
        warnings=tuple(dict.fromkeys(text[:MESSAGE_LENGTH] for text in warnings))[:MOST_WARNINGS],
        observed_generation=update.snapshot.generation,
        conditions=conditions(update),
        state=update.state,
    )


def unusable(snapshot: Snapshot, now: float, reason: Reason, message: str) -> Status:
    """The status of a rollout that has never had a version to serve. Commands stay waiting."""
    return snapshot.status.replace(
        phase="Idle",
        reason=reason,
        message=message[:MESSAGE_LENGTH],
        observed_generation=snapshot.generation,
        conditions=conditions_of_obstacle(snapshot, now, Cause(reason, message)),
    )


def _first_state(snapshot: Snapshot, entropy: str) -> State:
    assert snapshot.rollout, "a rollout with neither a state nor a valid spec is unusable"
    stable = snapshot.rollout.stable
    return State(
        key=digest([entropy, "key"]) + digest(["key", entropy]),
        declared=stable.identity(),
        serving=version_of(stable, snapshot.rollout, snapshot),
        starting=True,
    )


def _troubles(update: StatusUpdate) -> list[str]:
    """What the source has found wrong with the routers and the workloads in use."""
    snapshot, state = update.snapshot, update.state
    versions = (state.serving, *(contenders(state.run) if state.run else ()))
    workloads = filter(None, (snapshot.pods(version.backend) for version in versions))
    clauses = dict.fromkeys(
        [snapshot.unready, *(pods.problem or pods.trouble for pods in workloads)]
    )
    return [messages.sentence(clause) for clause in clauses if clause]


def _go_on(update: StatusUpdate, phase: Phase, cause: Cause) -> None:
    """A run that goes on after its promotion stays Promoted."""
    if update.status.phase != "Promoted":
        update.status = update.status.replace(phase=phase)
    update.set_reason(cause)


def _record_hold(update: StatusUpdate, cause: Cause) -> None:
    """Once a stage for each reason, so that a run which wavers does not flood the history."""
    anew = cause.alert and update.snapshot.status.reason != cause.reason
    for entry in reversed(update.state.journal):
        if entry.kind != "hold" or (anew and update.now - entry.time > REPEAT_HOLD_AFTER):
            break
        if entry.reason == cause.reason:
            return
    update.record("hold", cause)


def _show_why_idle(update: StatusUpdate) -> None:
    last = update.state.rest
    if update.obstacle:
        cause = update.obstacle.cause
        message = cause.message[:MESSAGE_LENGTH]
        if last and last.tried:
            message = messages.with_last_run(message, last)
        update.set_reason(Cause(cause.reason, message))
        _record_hold(update, cause)
    elif last:
        update.set_reason(Cause(last.reason, last.message))
    else:
        serving = update.state.serving
        cause_of_wait = update.state.starting and update.state.why_unavailable(serving)
        message = not_up_yet(serving, cause_of_wait) if cause_of_wait else messages.serves(serving)
        update.set_reason(Cause(Reason.NO_CANDIDATE, message))


def _show_outage(update: StatusUpdate) -> list[str]:
    """One that has been announced is the status's reason, unless that is needed for a run or an
    obstacle. Otherwise it is the first warning, which this returns."""
    state, outage = update.state, update.status.outage
    if outage is None:
        return []
    is_busy = state.measured_run or state.returning or update.obstacle
    if is_busy or not state.has_announced(outage.reason):
        return [outage.message]
    last = state.rest if state.tried else None
    message = messages.with_last_run(outage.message, last) if last else outage.message
    update.set_reason(Cause(outage.reason, message))
    return []


def _show_new_run(update: StatusUpdate) -> None:
    if update.state.run and update.status.stage is None:
        _show_run(update, update.state.run)


def _show_run(
    update: StatusUpdate, run: Run, progress: float | None = None, seconds_left: float | None = None
) -> None:
    stage = StageStatus(
        index=run.stage,
        kind=run.current.kind,
        percent=run.percent,
        progress=progress,
        seconds_left=seconds_left,
    )
    titles = tuple(each.title for each in run.plan.stages)
    update.status = update.status.replace(stage=stage, stages=titles, candidate=run.candidate.name)
