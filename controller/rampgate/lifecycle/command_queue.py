"""A command on its way: how its sender leaves it in status, and finds what came of it.

The sender writes only over the status that it has read, and the controller does the same. So a
command is checked against the status that it will apply to, and none overwrites another. A
rollback that would be refused is never left where routers read, since those of 0.1.0 obey any.
`rampgate rollback` starts through this file, so it imports nothing slow.
"""

import secrets

from rampgate.errors import UserError
from rampgate.messages import commands as messages
from rampgate.routing import rollback_as_meant, rollback_in_force, rollback_target, unable_target
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Run
from rampgate.spec.status import (
    Command,
    CommandResult,
    Commands,
    CommandSet,
    QueuedCommands,
    Rollback,
    Status,
    Veto,
)

LONGEST_QUEUE = 20


def new_id() -> str:
    return secrets.token_hex(8)


def meaning(name: str, status: Status, to: str | None = None) -> dict[str, str | int | None]:
    """The fields by which a command names what its sender sees in this public status."""
    if name in ("approve", "promote"):
        return {"run": status.run, "stage": status.stage.index if status.stage else None}
    if name == "retry":
        return {"run": status.run, "version": status.retryable}
    if name != "rollback":
        return {"run": status.run}
    under_way = status.phase in ("Progressing", "Holding") and status.reason != Reason.SCALING_UP
    if under_way or status.phase == "Promoted":
        return {"run": status.run, "version": status.candidate}
    return {"run": status.run, "version": status.serving if to else None}


def with_commands(status: Status, given: CommandSet) -> Commands | None:
    """What waits once these have been added. One whose id is known is not added again."""
    for name, command in given.named():
        if not (command.id and result_of(status, command.id)):
            status = status.replace(commands=_with_command(status, name, command))
    return status.commands


def result_of(status: Status, command_id: str) -> CommandResult | None:
    """None if the status knows of no such command."""
    for result in status.results or ():
        if result.id == command_id:
            return result
    for name, command, refusal in status.pending.in_order():
        if command.id == command_id and refusal:
            message = messages.command_ignored(name, refusal)
            return CommandResult(id=command_id, command=name, outcome="refused", message=message)
        if command.id == command_id:
            message = messages.command_waits(name)
            return CommandResult(id=command_id, command=name, outcome="waiting", message=message)
    return None


def why_not(name: str, command: Command, status: Status) -> str | None:
    """Why a command other than rollback cannot apply to this status."""
    if command.run is None and name in ("approve", "retry", "promote"):
        return messages.names_no_run(status.run)
    if command.run is not None and command.run != status.run:
        return messages.names_another_run(command.run, status.run)
    if name == "retry" or _holds_between_runs(name, command, status):
        return None
    run = run_under_way(status)
    if name == "promote" and status.state:
        run = status.state.run  # In a holdback too, which it ends.
        if run is None and status.state.accepted_template:  # It accepts an edit of the pods.
            return None if (command.reason or "").strip() else messages.NEEDS_REASON
    if run is None:
        return messages.no_run(status)
    # An override stands for any stage of the run, but not for the holdback that follows it.
    one_stage = name == "approve" or status.phase == "Promoted"
    if one_stage and command.stage is not None and command.stage != run.stage:
        return messages.names_another_stage(command.stage, run)
    if name == "approve" and not (run.current.approval and run.entered_at is not None):
        return messages.awaits_no_approval(run)
    return _why_not_promote(command, run) if name == "promote" else None


def run_under_way(status: Status) -> Run | None:
    """One that has yet to promote."""
    return status.state.run if status.state and status.phase != "Promoted" else None


def _holds_between_runs(name: str, command: Command, status: Status) -> bool:
    """A hold can be lifted for as long as it stands, and given to a run that may yet go on."""
    if status.state is None or name not in ("pause", "resume", "veto"):
        return False
    if name == "resume":
        return status.state.holds.paused
    if isinstance(command, Veto) and command.lift:
        return status.state.holds.veto is not None
    return any(checkpoint.run for checkpoint in status.state.checkpoints)


def _why_not_promote(command: Command, run: Run) -> str | None:
    if not (command.reason or "").strip():
        return messages.NEEDS_REASON
    if run.veto is not None:
        return messages.VETO_STANDS
    if run.suspended_at is not None:
        return messages.SUSPENDED
    return messages.NEVER_PROMOTES if run.plan.verdict_stage is None else None


def _with_command(status: Status, name: str, command: Command) -> Commands:
    waiting = status.pending
    queue = waiting.queue or ()
    if isinstance(command, Rollback):
        refusal = _why_not_roll_back(command, status)
        if not refusal:
            return _with_rollback(status, command)
    else:
        # What waits before it may change the answer, and then only the controller can give it.
        refusal = None if waiting.names else why_not(name, command, status)
    if len(queue) >= LONGEST_QUEUE:
        raise UserError(refusal or messages.queue_is_full(len(queue)))
    if refusal:
        refused = QueuedCommands.model_validate({name: command, "refusal": refusal})
        return waiting.replace(queue=(*queue, refused))
    if earlier := {each: given for each, given in waiting.named() if each != "rollback"}:
        queue = (*queue, QueuedCommands.model_validate(earlier))
    fields = {"rollback": waiting.rollback, "queue": queue or None, name: command}
    return Commands.model_validate(fields)


def _with_rollback(status: Status, rollback: Rollback) -> Commands:
    """It always finds room. A repeat leaves users where the one before it has sent them."""
    waiting, in_force = status.pending, rollback_in_force(status)
    rollback = rollback_as_meant(status, rollback) or rollback
    if in_force and not rollback.to:
        same = {"run": in_force.run, "version": in_force.version, "to": in_force.to}
        rollback = rollback.model_copy(update=same) if in_force.to else rollback
    queue = waiting.queue or ()
    if waiting.rollback and len(queue) < 2 * LONGEST_QUEUE:
        queue = (*queue, QueuedCommands(rollback=waiting.rollback))
    return waiting.replace(rollback=rollback, queue=queue or None)


def _why_not_roll_back(rollback: Rollback, status: Status) -> str | None:
    if not (meant := rollback_as_meant(status, rollback)):
        return messages.rollback_is_stale(rollback, status)
    choices = _versions_to_return_to(status)
    if meant.to is None or meant.to in choices:
        return why_target_cannot_serve(meant, status)
    return messages.no_such_version(meant.to, choices)


def why_target_cannot_serve(rollback: Rollback, status: Status) -> str | None:
    """With what can be done instead."""
    state, target = status.state, unable_target(status, rollback)
    if not (state and target):
        return None
    allowed = (v for v in state.earlier if v.identity not in state.rejected)
    others = [version.name for version in allowed if not state.why_unavailable(version)]
    return messages.target_cannot_serve(target, state.why_unavailable(target), others)


def _versions_to_return_to(status: Status) -> list[str]:
    """The serving version and the earlier ones, less those that waiting rollbacks take out."""
    if status.state is None:
        return []
    served = [status.state.serving.name]
    for _, command, refusal in status.pending.in_order():
        meant = isinstance(command, Rollback) and not refusal and rollback_as_meant(status, command)
        if meant and (target := rollback_target(status, meant.to)):
            served.append(target.name)
    allowed = (v.name for v in status.state.earlier if v.identity not in status.state.rejected)
    return list(dict.fromkeys([served[-1], *(name for name in allowed if name not in served)]))
