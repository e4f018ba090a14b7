"""What is happening to a rollout, how urgent that is, and what can be done about it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from rampgate.decision.stages.kinds import stage_kind
from rampgate.lifecycle import commands
from rampgate.lifecycle.command_queue import meaning
from rampgate.messages import availability, bake_status, numbers
from rampgate.messages.lifecycle import bake_message
from rampgate.routing import rollback_in_force, rollback_target, routing_of, shares_by_arm
from rampgate.spec.reasons import Reason, Urgency
from rampgate.spec.state import CONTROL, HistoryEntry, Run
from rampgate.spec.status import Status

PHASES = {
    "Idle": ("Idle", "quiet"),
    "Progressing": ("Progressing", "live"),
    "Holding": ("Holding", "warn"),
    "Promoted": ("Promoted", "good"),
    "RolledBack": ("Rolled back", "bad"),
    "Stopped": ("Stopped", "quiet"),
}
"""Each phase's label and tone."""
_HOLD_LABELS: dict[Reason | None, str] = {
    Reason.AWAITING_APPROVAL: "Awaits approval",
    Reason.PAUSED: "Paused",
    Reason.VETOED: "Vetoed",
}
_BUTTONS = {
    "approve": ("Approve", "The run goes on past this stage.", "primary"),
    "resume": ("Resume", "This pause holds no run any longer.", ""),
    "pause": ("Pause", "This run and any later one hold until a resume. Guardrails still act.", ""),
    "veto": ("Veto", "This run and any later one hold until the veto is lifted.", ""),
    "promote": ("End holdback", "The users who were held back get the promoted version.", ""),
    "retry": ("Retry", "The spec's candidate gets a fresh run, from the first stage.", ""),
}


class ListPriority(IntEnum):
    OUTAGE = -1
    ALARM = 0
    """Something is wrong, and users may still meet it."""
    ROLLED_BACK = 1
    WAITING = 2
    RUNNING = 3
    SETTLED = 4


@dataclass(frozen=True, slots=True)
class StatusBadge:
    label: str
    tone: str
    priority: ListPriority
    changed_at: float | None


@dataclass(frozen=True, slots=True)
class CommandButton:
    command: str
    label: str
    effect: str
    """What confirming it will do."""
    style: str
    fields: dict[str, Any]


def badge(status: Status) -> StatusBadge:
    journal = status.state.journal if status.state else ()
    changed_at = next((entry.time for entry in reversed(journal) if entry.kind != "command"), None)
    alerting = next((e.alert for e in reversed(journal) if e.reason == status.reason), False)
    return StatusBadge(*_classify(status, alerting), changed_at)


def _classify(status: Status, alerting: bool) -> tuple[str, str, ListPriority]:
    label, tone = PHASES.get(status.phase or "", ("Not started", "warn"))
    running = bool(status.state and status.state.run)
    if status.outage:
        return availability.label(status.outage), "bad", ListPriority.OUTAGE
    if rollback_in_force(status) or status.reason == Reason.SCALING_UP:
        return "Rolling back", "bad", ListPriority.ALARM
    if status.bake and status.bake.alert:
        return bake_status.label(status.bake), "bad", ListPriority.ALARM
    if running and alerting:
        return label, "bad", ListPriority.ALARM
    if status.phase == "RolledBack":
        # It has been dealt with once the spec no longer asks for what lost.
        unmet = any(c.type == "Stalled" and c.status == "True" for c in status.conditions)
        return label, tone, ListPriority.ROLLED_BACK if unmet else ListPriority.SETTLED
    if status.phase == "Holding" and status.reason and _ends_by_itself(status.reason):
        return label, "live", ListPriority.RUNNING
    if status.phase in ("Holding", None):
        return _HOLD_LABELS.get(status.reason, label), tone, ListPriority.WAITING
    if _is_blocked(status):
        return "Blocked", "warn", ListPriority.WAITING
    if status.bake:
        return bake_status.label(status.bake), tone, ListPriority.RUNNING
    return label, tone, ListPriority.RUNNING if running else ListPriority.SETTLED


def _ends_by_itself(hold: Reason) -> bool:
    """Events that have never come may be misnamed, and then no amount of traffic brings them."""
    return hold.urgency in (Urgency.EVIDENCE, Urgency.TIME) and hold != Reason.AWAITING_EVENTS


def _is_blocked(status: Status) -> bool:
    """Between runs, the reason is other than the last run's only if the spec cannot be followed."""
    state = status.state
    if state is None:
        return status.reason in (Reason.INVALID_SPEC, Reason.STORE_UNAVAILABLE)
    at_rest = state.rest.reason if state.rest else Reason.NO_CANDIDATE
    return not state.run and status.reason != at_rest


def latest_word(status: Status) -> str | None:
    """The message, unless an outage or a bake's alert has overtaken it."""
    state = status.state
    if status.outage:
        return status.outage.message
    if state and state.bake and state.bake.breach:
        names = state.serving.name, state.earlier[0].name
        return bake_message("suspected", state.bake.breach, *names)
    journal = state.journal if state else ()
    alert = status.bake.alert if status.bake else None
    return next((e.message for e in reversed(journal) if e.reason == alert), status.message)


def is_override(entry: HistoryEntry) -> bool:
    """Whether a person, and not the evidence, decided."""
    return entry.override or entry.reason == Reason.MANUAL_ROLLBACK


def headline(status: Status, present: bool = True) -> str:
    """Who serves users. Of an earlier run, only how it ended."""
    state = status.state
    if status.outage and present:
        return availability.headline(status.outage)
    if rollback_in_force(status) and (routing := routing_of(status)):
        return f"Routers are sending everyone to {routing.stable.name}"
    if state and state.returning_to:
        return f"Returning from {status.serving} to {state.returning_to.name}"
    if state and state.run:
        return _under_way(status, state.run)
    if status.bake and present:
        return bake_status.headline(status, status.bake)
    candidate = status.candidate or "The candidate"
    if status.phase == "Promoted":
        return f"{candidate} was promoted" + (" and serves everyone" if present else "")
    serves = f"{status.serving} serves everyone" if status.serving else "Nothing serves yet"
    ending = {"RolledBack": "was rolled back", "Stopped": "was not promoted"}.get(
        status.phase or ""
    )
    if status.reason == Reason.SHADOW_PASSED:
        ending = "passed in shadow"
    if ending and status.candidate:
        return f"{candidate} {ending}" + (f"; {serves}" if present else "")
    return serves if present else f"The run of {candidate} ended with no verdict"


def _under_way(status: Status, run: Run) -> str:
    routing = routing_of(status)
    assert routing, "a run is part of a state, which always has a routing"
    name = run.candidate.name
    who = "requests" if run.plan.unit.request else "users"
    percent = numbers.planned_percent(run.current.fraction)
    served = 100 * sum(share for arm, share in shares_by_arm(routing).items() if arm > CONTROL)
    if stage_kind(run.current).follows_promotion:
        return f"{name} was promoted; {percent} of {who} stay on {run.control.name}"
    if routing.allocation and routing.allocation.mode == "interleave":
        return f"{percent} of {who} see {name}'s results mixed with {run.control.name}'s"
    if routing.allocation and run.current.bandit:
        return f"{len(run.arms) - 1} candidates compete for {numbers.number(served)}% of {who}"
    if served:
        return f"{name} serves {numbers.number(served)}% of {who}"
    return f"{name} is being tested{' in shadow' if routing.allocation else ''}; no user sees it"


def buttons(status: Status) -> list[CommandButton]:
    return [_button(status, command) for command in commands.available(status)]


def _button(status: Status, command: str) -> CommandButton:
    if command == "rollback":
        return _rollback_button(status)
    fields = meaning(command, status)
    if command == "veto" and status.state and status.state.holds.veto is not None:
        effect = "This veto holds no run any longer."
        return CommandButton(command, "Lift veto", effect, "", fields | {"lift": True})
    return CommandButton(command, *_BUTTONS[command], fields)


def _rollback_button(status: Status) -> CommandButton:
    assert status.state, "no command is available without one"
    earlier = rollback_target(status, None)
    target = earlier or status.state.serving
    rejected = status.state.serving.name if earlier else status.candidate
    if status.state.run and status.state.run.current.bandit:
        rejected = "Each candidate"
    when = "at once" if status.state.capacity_of(target) == 1 else "once it has been scaled up"
    effect = f"Everyone goes to {target.name} {when}. {rejected} stays out until a retry."
    if status.bake and status.bake.returned:
        effect = f"Everyone stays on {target.name}. {rejected} stays out until a retry."
    style = "risky" if earlier else "danger"
    shown = status.rollback_target
    if shown and not shown.can_serve:
        effect = f"{availability.rollback_outlook(shown)} {rejected} stays out until a retry."
        style = "risky"
    return CommandButton("rollback", "Roll back", effect, style, meaning("rollback", status))
