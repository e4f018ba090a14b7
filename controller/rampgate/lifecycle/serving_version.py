"""What the status says of the serving version's pods, and of the version behind it."""

from rampgate.lifecycle.availability import failing_counts
from rampgate.lifecycle.phases import Cause, Obstacle, StatusUpdate
from rampgate.messages import availability as messages
from rampgate.routing import rollback_target
from rampgate.spec.reasons import Reason
from rampgate.spec.status import Command, RollbackTarget


def follow_edits(update: StatusUpdate) -> None:
    """An edit of its pod template reaches all users untested. That stands against the rollout
    until it is undone or accepted, or another version serves."""
    before, state = update.snapshot.status.state, update.state
    if before is None:
        return
    accepted = state.accepted_template
    if state.serving.backend.identity() != _backend_before(update) or before.starting:
        accepted = None
    elif before.serving.template != state.serving.template:
        accepted = accepted or before.serving.template
    if accepted == state.serving.template:
        accepted = None
    update.state = state.replace(accepted_template=accepted)


def accept_edit(update: StatusUpdate, command: Command) -> None:
    update.state = update.state.replace(accepted_template=None)
    message = messages.edit_accepted(update.state.serving)
    update.record("command", Cause(Reason.FORCED_PROMOTION, message, command.by, override=True))


def show_edit(update: StatusUpdate) -> None:
    """It keeps no run from starting, since a run is how to replace those pods."""
    state = update.state
    if state.serving.backend.identity() != _backend_before(update):
        update.state = state.replace(accepted_template=None)
    elif state.accepted_template and not (update.obstacle or state.run or state.returning):
        message = messages.serving_edited(state.serving)
        update.obstacle = Obstacle(Cause(Reason.SERVING_EDITED, message, alert=True))


def _backend_before(update: StatusUpdate) -> str:
    return (update.snapshot.status.state or update.state).serving.backend.identity()


def show_rollback_target(update: StatusUpdate) -> RollbackTarget | None:
    """In a run it is stable, and otherwise the previous version."""
    state = update.state
    in_run = state.run is not None and update.status.phase != "Promoted"
    previous = rollback_target(update.current().replace(phase="Promoted"), None)
    if (version := state.serving if in_run else previous) is None:
        return None
    failing = messages.FAILING if failing_counts(update.snapshot, version) else None
    if cause := state.why_unavailable(version) or failing:
        target = RollbackTarget(name=version.name, can_serve=False, note=cause)
        if update.status.phase == "Promoted":
            update.warnings.append(messages.rollback_outlook(target))
        return target
    note = messages.SCALED_DOWN if state.capacity_of(version) < 1 else None
    return RollbackTarget(name=version.name, can_serve=True, note=note)
