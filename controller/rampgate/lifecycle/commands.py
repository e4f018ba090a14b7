"""Which commands apply, and what each does. One that cannot apply is recorded, and dropped."""

from collections.abc import Callable, Iterator
from typing import Any

from rampgate.lifecycle.edits import start_run
from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.lifecycle.scaling import capacity, unrouted
from rampgate.lifecycle.snapshot import entrants_of, same_backend, version_of
from rampgate.messages import lifecycle as messages
from rampgate.messages.blockers import routing_delay
from rampgate.routing import rollback_target
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Preview, Run
from rampgate.spec.status import Command, Commands, PreviewCommand, Rollback, Status, Veto

MAX_PREVIEWS = 50


class CommandRefused(Exception):
    """The command does not apply. The message says why."""


def available(status: Status) -> list[str]:
    """The commands to offer a person, the most urgent first: those that would change something.
    `preview`, and a `promote` that overrules the evidence, need more than a click."""
    if status.state is None or status.pending.rollback:
        return []
    run = _run_under_way(status)
    changes = {
        "approve": run and run.approved != run.stage,
        "resume": run and run.paused,
        "pause": run and not run.paused,
        "veto": run,
        "promote": status.state.run and not run,
        "retry": status.phase in ("RolledBack", "Stopped"),
    }
    command = Command(run=status.run, reason="to be given")
    names = [name for name in changes if changes[name] and not why_not(name, command, status)]
    return ["rollback", *names] if has_effect(status, Rollback()) else names


def waiting(commands: Commands) -> Iterator[tuple[str, Command]]:
    """Those other than rollback, in the order in which they apply: the cautious one last."""
    for name in _HANDLERS:
        if command := getattr(commands, name):
            yield name, command


def obey(update: StatusUpdate, name: str, command: Command) -> None:
    before = update.status, update.state
    try:
        if refusal := why_not(name, command, update.current()):
            raise CommandRefused(refusal)
        _record(update, name, command)
        _HANDLERS[name](update, command)
    except CommandRefused as refusal:
        update.status, update.state = before
        ignore(update, name, command, str(refusal))


def ignore(update: StatusUpdate, name: str, command: Command, why: str) -> None:
    message = messages.command_ignored(name, why)
    update.record("command", Cause(Reason.COMMAND_IGNORED, message, command.by))


def why_not(name: str, command: Command, status: Status) -> str | None:
    """Why a command other than rollback cannot apply to this status."""
    if command.run is None and name in ("approve", "retry", "promote"):
        return messages.names_no_run(status.run)
    if command.run is not None and command.run != status.run:
        return messages.names_another_run(command.run, status.run)
    if name == "retry":
        return None
    run = _run_under_way(status)
    if name == "promote" and status.state:
        run = status.state.run  # In a holdback too, which it ends.
    if run is None:
        return messages.no_run(status)
    if name == "approve" and not (run.current.approval and run.entered_at is not None):
        return messages.awaits_no_approval(run)
    return _why_not_promote(command, run) if name == "promote" else None


def _why_not_promote(command: Command, run: Run) -> str | None:
    if not (command.reason or "").strip():
        return messages.NEEDS_REASON
    if run.veto is not None:
        return messages.VETO_STANDS
    return messages.NEVER_PROMOTES if run.plan.verdict_stage is None else None


def has_effect(status: Status, rollback: Rollback) -> bool:
    return bool(_run_under_way(status) or rollback_target(status, rollback.to))


def roll_back(update: StatusUpdate, rollback: Rollback) -> None:
    status = update.current()
    if not has_effect(status, rollback):
        why = messages.nothing_to_roll_back(rollback, update.state.serving)
        ignore(update, "rollback", rollback, why)
        return
    target = rollback_target(status, rollback.to)
    _record(update, "rollback", rollback)
    message = messages.rolled_back_on_command(rollback, update.state, target)
    update.roll_back(target, Cause(Reason.MANUAL_ROLLBACK, message, rollback.by))


def _run_under_way(status: Status) -> Run | None:
    """One that has yet to promote."""
    return status.state.run if status.state and status.phase != "Promoted" else None


def _record(update: StatusUpdate, name: str, command: Command) -> None:
    lifts = isinstance(command, Veto) and command.lift
    reason = Reason.LIFT_VETO if lifts else Reason[name.upper()]
    message = messages.command_given(reason, command)
    update.record("command", Cause(reason, message, command.by, override=name == "promote"))


def _run(update: StatusUpdate) -> Run:
    assert update.state.run, "why_not lets no such command through between runs"
    return update.state.run


def _pause(update: StatusUpdate, command: Command) -> None:
    update.set_run(_run(update).replace(paused=True))


def _resume(update: StatusUpdate, command: Command) -> None:
    update.set_run(_run(update).replace(paused=False))


def _approve(update: StatusUpdate, command: Command) -> None:
    update.set_run(_run(update).replace(approved=_run(update).stage))


def _veto(update: StatusUpdate, veto: Veto) -> None:
    why = veto.reason or messages.NO_REASON_GIVEN
    update.set_run(_run(update).replace(veto=None if veto.lift else why))


def _preview(update: StatusUpdate, command: PreviewCommand) -> None:
    current = (preview for preview in update.state.previews if preview.expires > update.now)
    added = Preview(digest=command.digest, expires=command.expires)
    update.state = update.state.replace(previews=(*current, added)[-MAX_PREVIEWS:])


def _promote(update: StatusUpdate, command: Command) -> None:
    run = _run(update)
    if update.status.phase == "Promoted":
        message = messages.holdback_ended_on_command(run, command)
        update.end("Promoted", Cause(Reason.HOLDBACK_ENDED, message, command.by, override=True))
        return
    if not capacity(update.snapshot, run):
        raise CommandRefused(messages.no_ready_pod(run.candidate.name))
    if delay := unrouted(update.snapshot, run):
        raise CommandRefused(routing_delay(delay))
    message = messages.promoted_on_command(run, command)
    cause = Cause(Reason.FORCED_PROMOTION, message, command.by, override=True)
    update.promote(run, cause, run_goes_on=False)


def _retry(update: StatusUpdate, command: Command) -> None:
    rollout, state = update.snapshot.rollout, update.state
    if update.obstacle and update.obstacle.refuses_retry:
        raise CommandRefused(update.obstacle.refuses_retry)
    update.obstacle = None
    if rollout is None:
        raise CommandRefused(messages.SPEC_INVALID)
    if state.returning:
        raise CommandRefused(messages.STILL_ROLLING_BACK)
    stable = version_of(rollout.stable, rollout, update.snapshot)
    declared = entrants_of(rollout, update.snapshot)
    entrants = [version for version in declared if not same_backend(version, state.serving)]
    if not entrants and update.is_rejected(stable):
        entrants = [stable]
    if not entrants:
        raise CommandRefused(messages.no_other_candidate(state.serving))
    retried = {identity for v in entrants for identity in (v.identity, v.backend.identity())}
    update.state = state.replace(rejected=tuple(i for i in state.rejected if i not in retried))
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
