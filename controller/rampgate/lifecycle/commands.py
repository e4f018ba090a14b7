"""Which commands apply, and what each does. Each gets a line of history, and a result."""

from collections.abc import Callable
from typing import Any

from rampgate.lifecycle.checkpoints import interrupted_run
from rampgate.lifecycle.command_queue import run_under_way, why_not, why_target_cannot_serve
from rampgate.lifecycle.edits import start_run
from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.lifecycle.rejections import with_retried
from rampgate.lifecycle.scaling import capacity, unrouted
from rampgate.lifecycle.serving_version import accept_edit
from rampgate.lifecycle.snapshot import entrants_of, same_backend, version_of
from rampgate.messages import commands as messages
from rampgate.messages.blockers import routing_delay
from rampgate.messages.lifecycle import no_ready_pod
from rampgate.routing import rollback_as_meant, rollback_target, unable_target
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Preview, Run, Version
from rampgate.spec.status import (
    Command,
    CommandOutcome,
    CommandResult,
    PreviewCommand,
    Rollback,
    Status,
    Veto,
)

MAX_PREVIEWS = 50
MAX_RESULTS = 64
RESULT_LENGTH = 500
HOLDS = ("pause", "resume", "veto")
"""They are about the rollout, whatever becomes of its run, so nothing outranks them."""


class CommandRefused(Exception):
    """The command does not apply. The message says why."""


def available(status: Status) -> list[str]:
    """The commands to offer a person, the most urgent first: those that would change something.
    `preview`, and a `promote` that overrules the evidence, need more than a click."""
    if status.state is None or "rollback" in status.pending.names:
        return []
    run, holds = run_under_way(status), status.state.holds
    changes = {
        "approve": run and run.approved != run.stage,
        "resume": holds.paused,
        "pause": run and not run.paused,
        "veto": run or holds.veto is not None,
        "promote": status.state.run and not run,
        "retry": status.retryable,
    }
    command = Veto(run=status.run, reason="to be given", lift=holds.veto is not None)
    names = [name for name in changes if changes[name] and not why_not(name, command, status)]
    rolls_back = has_effect(status, Rollback()) and not unable_target(status, Rollback())
    return ["rollback", *names] if rolls_back else names


def waiting(update: StatusUpdate) -> list[tuple[str, Command]]:
    """In their order, less those that have a result. It records those refused as they were sent."""
    done = {result.id for result in update.status.results or () if result.id}
    found = []
    for name, command, refusal in update.snapshot.status.pending.in_order():
        if command.id in done:
            continue
        if refusal:
            refuse(update, name, command, refusal)
        else:
            found.append((name, command))
    return found


def obey(update: StatusUpdate, name: str, command: Command) -> None:
    """Any command but a rollback."""
    before = update.status, update.state
    try:
        if refusal := why_not(name, command, update.current()):
            raise CommandRefused(refusal)
        _record(update, name, command)
        _HANDLERS[name](update, command)
    except CommandRefused as refusal:
        update.status, update.state = before
        refuse(update, name, command, str(refusal))
    else:
        _report(update, name, command, "applied", update.state.journal[-1].message)


def refuse(
    update: StatusUpdate, name: str, command: Command, why: str, outcome: CommandOutcome = "refused"
) -> None:
    message = messages.command_ignored(name, why)
    update.record("command", Cause(Reason.COMMAND_IGNORED, message, command.by))
    _report(update, name, command, outcome, message)


def has_effect(status: Status, rollback: Rollback) -> bool:
    target = rollback_target(status, rollback.to)
    if target and status.state:
        return target != status.state.returning_to
    return bool(run_under_way(status))


def roll_back(update: StatusUpdate, given: Rollback) -> bool:
    """Whether it outranks other commands, as any does that is not stale."""
    seen = update.snapshot.status  # What routers have judged it by.
    if (rollback := rollback_as_meant(seen, given)) is None:
        refuse(update, "rollback", given, messages.rollback_is_stale(given, seen))
        return False
    if refusal := why_target_cannot_serve(rollback, update.current()):
        refuse(update, "rollback", rollback, refusal)
        return True
    if rollback.run not in (None, seen.run) and has_effect(update.current(), rollback):
        # It takes out an earlier run's candidate. That is no verdict on this run's.
        update.give_way()
    elif run := interrupted_run(update.status, update.state):
        update.take_up(run)
    status, serving = update.current(), update.state.serving
    target = rollback_target(status, rollback.to)
    if not has_effect(status, rollback):
        outcome: CommandOutcome = "unchanged"
        if not (target or rollback.to in (None, serving.name)):
            outcome = "refused"
        why = messages.nothing_to_roll_back(rollback, update.state)
        refuse(update, "rollback", rollback, why, outcome)
        return True
    _record(update, "rollback", rollback)
    message = messages.rolled_back_on_command(rollback, update.state, target)
    update.roll_back(target, Cause(Reason.MANUAL_ROLLBACK, message, rollback.by))
    update.drop_checkpoints(*update.state.checkpoints)
    _report(update, "rollback", rollback, "applied", update.state.journal[-1].message)
    return True


def retry_entrants(update: StatusUpdate) -> list[Version]:
    """The versions to which a retry would give a run."""
    if (rollout := update.snapshot.rollout) is None:
        return []
    stable = version_of(rollout.stable, rollout, update.snapshot)
    declared = entrants_of(rollout, update.snapshot)
    entrants = [version for version in declared if not same_backend(version, update.state.serving)]
    return entrants or ([stable] if update.is_rejected(stable) else [])


def _record(update: StatusUpdate, name: str, command: Command) -> None:
    lifts = isinstance(command, Veto) and command.lift
    reason = Reason.LIFT_VETO if lifts else Reason[name.upper()]
    message = messages.command_given(reason, command)
    update.record("command", Cause(reason, message, command.by, override=name == "promote"))


def _report(
    update: StatusUpdate, name: str, command: Command, outcome: CommandOutcome, message: str
) -> None:
    result = CommandResult(
        id=command.id, command=name, outcome=outcome, message=message[:RESULT_LENGTH]
    )
    results = (*(update.status.results or ()), result)
    update.status = update.status.replace(results=results[-MAX_RESULTS:])


def _run(update: StatusUpdate) -> Run:
    assert update.state.run, "why_not lets no such command through between runs"
    return update.state.run


def _pause(update: StatusUpdate, command: Command) -> None:
    update.set_holds(paused=True, veto=update.state.holds.veto)


def _resume(update: StatusUpdate, command: Command) -> None:
    update.set_holds(paused=False, veto=update.state.holds.veto)


def _veto(update: StatusUpdate, veto: Veto) -> None:
    why = veto.reason or messages.NO_REASON_GIVEN
    update.set_holds(paused=update.state.holds.paused, veto=None if veto.lift else why)


def _approve(update: StatusUpdate, command: Command) -> None:
    update.set_run(_run(update).replace(approved=_run(update).stage))


def _preview(update: StatusUpdate, command: PreviewCommand) -> None:
    current = (preview for preview in update.state.previews if preview.expires > update.now)
    added = Preview(digest=command.digest, expires=command.expires)
    update.state = update.state.replace(previews=(*current, added)[-MAX_PREVIEWS:])


def _promote(update: StatusUpdate, command: Command) -> None:
    if (run := update.state.run) is None:
        accept_edit(update, command)
        return
    if update.status.phase == "Promoted":
        message = messages.holdback_ended_on_command(run, command)
        update.end("Promoted", Cause(Reason.HOLDBACK_ENDED, message, command.by, override=True))
        return
    if not capacity(update.snapshot, run):
        raise CommandRefused(no_ready_pod(run.candidate.name))
    if delay := unrouted(update.snapshot, run):
        raise CommandRefused(routing_delay(delay))
    message = messages.promoted_on_command(run, command)
    cause = Cause(Reason.FORCED_PROMOTION, message, command.by, override=True)
    update.promote(run, cause, run_goes_on=False)


def _retry(update: StatusUpdate, command: Command) -> None:
    rollout, state = update.snapshot.rollout, update.state
    if update.obstacle and update.obstacle.refuses_retry:
        raise CommandRefused(update.obstacle.refuses_retry)
    if rollout is None:
        raise CommandRefused(messages.SPEC_INVALID)
    if rollout.suspend:
        raise CommandRefused(messages.SUSPENDED)
    if state.returning or (state.bake and state.bake.breach):
        raise CommandRefused(messages.STILL_ROLLING_BACK)
    if not (entrants := retry_entrants(update)):
        raise CommandRefused(messages.no_other_candidate(state.serving))
    if command.version not in (None, entrants[0].name):
        raise CommandRefused(messages.names_another_version(command.version, entrants[0].name))
    update.obstacle = None
    update.state = with_retried(state, entrants)
    update.drop_checkpoints(*state.checkpoints)
    start_run(update, rollout, entrants)


_HANDLERS: dict[str, Callable[[StatusUpdate, Any], None]] = {
    "resume": _resume,
    "pause": _pause,
    "veto": _veto,
    "approve": _approve,
    "preview": _preview,
    "promote": _promote,
    "retry": _retry,
}
