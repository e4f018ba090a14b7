"""What each command does. One that cannot apply is recorded with the reason, and dropped."""

from collections.abc import Callable, Iterator
from typing import Any

from rampgate.lifecycle.edits import entrants_of, start
from rampgate.lifecycle.phases import StatusUpdate
from rampgate.lifecycle.scaling import capacity, unrouted
from rampgate.lifecycle.versions import same_backend, version_of
from rampgate.routing import rollback_target
from rampgate.spec.state import Preview, Run
from rampgate.spec.status import Command, Commands, PreviewCommand, Rollback, Status, Veto

MAX_PREVIEWS = 50


class Refused(Exception):
    """The command does not apply. The message says why."""


def waiting(commands: Commands) -> Iterator[tuple[str, Command]]:
    """Those other than rollback, in the order in which they apply: the cautious one last."""
    for name in _HANDLERS:
        if command := getattr(commands, name):
            yield name, command


def obey(draft: StatusUpdate, name: str, command: Command) -> None:
    before = draft.status, draft.state
    try:
        if refusal := why_not(name, command, draft.status.replace(state=draft.state)):
            raise Refused(refusal)
        _record(draft, name, command)
        _HANDLERS[name](draft, command)
    except Refused as refusal:
        draft.status, draft.state = before
        decline(draft, name, command, str(refusal))


def decline(draft: StatusUpdate, name: str, command: Command, why: str) -> None:
    draft.note("command", "CommandIgnored", f"Ignored {name}: {why}.", by=command.by)


def why_not(name: str, command: Command, status: Status) -> str | None:
    """Why a command other than rollback cannot apply to this status."""
    run = status.state.run if status.state and status.phase != "Promoted" else None
    if command.run is None and name in ("approve", "retry", "promote"):
        return f"it must name the run that it means, such as run: {status.run}"
    if command.run not in (None, status.run):
        return f"it is for run {command.run}, and this is run {status.run}"
    if name == "retry":
        return None
    if run is None:
        return f"no run is under way (the phase is {status.phase})"
    return _why_not_now(name, command, run)


def _why_not_now(name: str, command: Command, run: Run) -> str | None:
    if name == "approve" and not (run.current.approval and run.entered_at is not None):
        return f"the run is in a {run.current.kind} stage, and awaits no approval"
    if name == "promote" and not (command.reason or "").strip():
        return "it overrides the evidence, so it needs a reason"
    if name == "promote" and run.veto is not None:
        return "a veto stands; lift it first"
    if name == "promote" and run.plan.verdict_stage is None:
        return "a plan with no canary stage never promotes"
    return None


def has_effect(status: Status, rollback: Rollback) -> bool:
    ends_run = status.state and status.state.run and status.phase != "Promoted"
    return bool(ends_run or rollback_target(status, rollback.to))


def roll_back(draft: StatusUpdate, rollback: Rollback) -> None:
    status = draft.status.replace(state=draft.state)
    if not has_effect(status, rollback):
        serving = draft.state.serving.name
        known = rollback.to in (None, serving)
        why = f"{serving} already serves alone" if known else f"{rollback.to} is no earlier version"
        decline(draft, "rollback", rollback, why)
        return
    target, run = rollback_target(status, rollback.to), draft.state.run
    _record(draft, "rollback", rollback)
    if target:
        what = f"Rolled back from {draft.state.serving.name} to {target.name}"
    else:
        what = f"Rolled back {run.candidate.name} at {run.share * 100:g}%" if run else ""
    message = f"{what} on command{_credit(rollback)}"
    if rollback.to not in (None, (target or draft.state.serving).name):
        message += f" {rollback.to} is no earlier version, so {draft.state.serving.name} serves."
    draft.roll_back(target, "ManualRollback", message, by=rollback.by)


def _record(draft: StatusUpdate, name: str, command: Command) -> None:
    lifts = isinstance(command, Veto) and command.lift
    reason, said = ("LiftVeto", "Lift the veto") if lifts else (name.title(), name.title())
    draft.note(
        "command", reason, f"{said}{_credit(command)}", by=command.by, override=name == "promote"
    )


def _credit(command: Command) -> str:
    who = f" by {command.by}" if command.by else ""
    why = f": {command.reason.strip().rstrip('.')}" if command.reason else ""
    return f"{who}{why}."


def _run(draft: StatusUpdate) -> Run:
    assert draft.state.run, "why_not lets no such command through between runs"
    return draft.state.run


def _pause(draft: StatusUpdate, command: Command) -> None:
    draft.keep(run=_run(draft).replace(paused=True))


def _resume(draft: StatusUpdate, command: Command) -> None:
    draft.keep(run=_run(draft).replace(paused=False))


def _approve(draft: StatusUpdate, command: Command) -> None:
    draft.keep(run=_run(draft).replace(approved=_run(draft).stage))


def _veto(draft: StatusUpdate, veto: Veto) -> None:
    draft.keep(
        run=_run(draft).replace(veto=None if veto.lift else veto.reason or "no reason given")
    )


def _preview(draft: StatusUpdate, invite: PreviewCommand) -> None:
    current = (preview for preview in draft.state.previews if preview.expires > draft.now)
    invited = Preview(digest=invite.digest, expires=invite.expires)
    draft.keep(previews=(*current, invited)[-MAX_PREVIEWS:])


def _promote(draft: StatusUpdate, command: Command) -> None:
    run = _run(draft)
    if not capacity(draft.snapshot, run):
        raise Refused(f"{run.candidate.name} has no ready pod")
    if awaited := unrouted(draft.snapshot, run):
        raise Refused(awaited.why)
    message = f"Promoted {run.candidate.name} with no verdict, as an override{_credit(command)}"
    draft.promote(run, "ForcedPromotion", message, hold_back=False, by=command.by, override=True)


def _retry(draft: StatusUpdate, command: Command) -> None:
    rollout, state = draft.snapshot.rollout, draft.state
    if draft.obstacle and draft.obstacle.reason == "CandidateRejected":
        draft.obstacle = None
    if rollout is None or draft.obstacle:
        raise Refused(
            draft.obstacle.message.rstrip(".") if draft.obstacle else "the spec is invalid"
        )
    if state.returning:
        raise Refused("a rollback is still under way")
    stable = version_of(rollout.stable, rollout, draft.snapshot)
    entrants = [v for v in entrants_of(draft, rollout) if not same_backend(v, state.serving)]
    if not entrants and draft.is_rejected(stable):
        entrants = [stable]
    if not entrants:
        raise Refused(f"{state.serving.name} serves, and the spec has no other candidate")
    pardoned = {identity for v in entrants for identity in (v.identity, v.backend.identity())}
    draft.keep(rejected=tuple(i for i in state.rejected if i not in pardoned))
    start(draft, rollout, entrants)


_HANDLERS: dict[str, Callable[[StatusUpdate, Any], None]] = {
    "resume": _resume,
    "pause": _pause,
    "veto": _veto,
    "approve": _approve,
    "preview": _preview,
    "promote": _promote,
    "retry": _retry,
}
