"""What is happening to a rollout, how urgent that is, and what can be done about it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from rampgate.routing import rollback_target, routing_of, shares_by_arm
from rampgate.spec.state import CONTROL, Run
from rampgate.spec.status import Status

PHASES = {
    "Idle": ("Idle", "quiet"),
    "Progressing": ("Progressing", "live"),
    "Holding": ("Holding", "warn"),
    "Promoted": ("Promoted", "good"),
    "RolledBack": ("Rolled back", "bad"),
    "Stopped": ("Stopped", "quiet"),
}
_PATIENT = ("AwaitingEvidence", "MeasuringBaseline", "PreflightRunning")
"""Holds that end by themselves."""
_HOLDS = {"AwaitingApproval": "Awaits approval", "Paused": "Paused", "Vetoed": "Vetoed"}


class ListPriority(IntEnum):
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
    urgency: ListPriority
    changed_at: float | None


@dataclass(frozen=True, slots=True)
class CommandButton:
    command: str
    label: str
    effect: str
    """What confirming it will do."""
    style: str = ""
    fields: dict[str, Any] = field(default_factory=dict)


def verdict_of(status: Status) -> StatusBadge:
    journal = status.state.journal if status.state else ()
    latest = next((entry for entry in reversed(journal) if entry.kind != "command"), None)
    hold = next((entry for entry in reversed(journal) if entry.reason == status.reason), None)
    return StatusBadge(
        *_standing(status, bool(hold and hold.alert)), latest.time if latest else None
    )


def _standing(status: Status, alerting: bool) -> tuple[str, str, ListPriority]:
    label, tone = PHASES.get(status.phase or "", ("Not started", "warn"))
    running = bool(status.state and status.state.run)
    if status.pending.rollback or status.reason == "ScalingUp":
        return "Rolling back", "bad", ListPriority.ALARM
    if running and alerting:
        return label, "bad", ListPriority.ALARM
    if status.phase == "RolledBack":
        # It has been dealt with once the spec no longer asks for what lost.
        unmet = any(c.type == "Stalled" and c.status == "True" for c in status.conditions)
        return label, tone, ListPriority.ROLLED_BACK if unmet else ListPriority.SETTLED
    if status.phase == "Holding" and status.reason in _PATIENT:
        return label, "live", ListPriority.RUNNING
    if status.phase in ("Holding", None):
        return _HOLDS.get(status.reason or "", label), tone, ListPriority.WAITING
    if _is_blocked(status):
        return "Blocked", "warn", ListPriority.WAITING
    return label, tone, ListPriority.RUNNING if running else ListPriority.SETTLED


def _is_blocked(status: Status) -> bool:
    """Between runs, the reason is other than the last run's only if the spec cannot be followed."""
    if (state := status.state) is None:
        return status.reason in ("InvalidSpec", "StoreUnavailable")
    return not state.run and status.reason != (state.rest.reason if state.rest else "NoCandidate")


def headline(status: Status, present: bool = True) -> str:
    """Who serves users. Of an earlier run, only how it ended."""
    state, candidate = status.state, status.candidate or "The candidate"
    if status.pending.rollback and (routing := routing_of(status)):
        return f"Routers are sending everyone to {routing.stable.name}"
    if state and state.returning_to:
        return f"Returning from {status.serving} to {state.returning_to.name}"
    if state and state.run:
        return _under_way(status, state.run)
    serves = f"{status.serving} serves everyone" if status.serving else "Nothing serves yet"
    if status.phase == "Promoted":
        return f"{candidate} was promoted" + (" and serves everyone" if present else "")
    endings = {"RolledBack": "was rolled back", "Stopped": "was not promoted"}
    ending = "passed in shadow" if status.reason == "ShadowPassed" else None
    if (ending := ending or endings.get(status.phase or "")) and status.candidate:
        return f"{candidate} {ending}" + (f"; {serves}" if present else "")
    return serves if present else f"The run of {candidate} ended with no verdict"


def _under_way(status: Status, run: Run) -> str:
    routing, name = routing_of(status), run.candidate.name
    assert routing, "a run is part of a state, which always has a routing"
    who = "requests" if run.plan.unit.request else "users"
    percent = f"{run.current.percent or 0:g}%"
    served = 100 * sum(part for arm, part in shares_by_arm(routing).items() if arm > CONTROL)
    if run.current.holdback:
        return f"{name} was promoted; {percent} of {who} stay on {run.control.name}"
    if routing.allocation and routing.allocation.mode == "interleave":
        return f"{percent} of {who} see {name}'s results mixed with {run.control.name}'s"
    if routing.allocation and run.current.bandit:
        return f"{len(run.arms) - 1} candidates compete for {served:.3g}% of {who}"
    if served:
        return f"{name} serves {served:.3g}% of {who}"
    return f"{name} is being tested{' in shadow' if routing.allocation else ''}; no user sees it"


def actions(status: Status) -> Iterator[CommandButton]:
    """The commands that would have an effect now, the most urgent first."""
    if (state := status.state) is None or status.pending.rollback:
        return
    run = state.run if status.phase != "Promoted" else None
    if target := state.serving if run else rollback_target(status, None):
        loser = (
            "Each candidate"
            if run and run.current.bandit
            else status.candidate
            if run
            else status.serving
        )
        when = "at once" if target.parked_replicas is None else "once it has been scaled up"
        effect = f"Everyone goes to {target.name} {when}. {loser} stays out until a retry."
        yield CommandButton("rollback", "Roll back", effect, "danger" if run else "risky")
    if run:
        yield from _during(run, {"run": status.run})
    elif status.phase in ("RolledBack", "Stopped"):
        effect = "The spec's candidate gets a fresh run, from the first stage."
        yield CommandButton("retry", "Retry", effect, fields={"run": status.run})


def _during(run: Run, named: dict[str, Any]) -> Iterator[CommandButton]:
    if run.current.approval and run.entered_at is not None and run.approved != run.stage:
        yield CommandButton(
            "approve", "Approve", "The run goes on past this stage.", "primary", named
        )
    if run.paused:
        yield CommandButton("resume", "Resume", "The run goes on.", fields=named)
    else:
        effect = "The run stays at its present share. Guardrails still act."
        yield CommandButton("pause", "Pause", effect, fields=named)
    if run.veto is None:
        effect = "The run holds, whatever the numbers say, until the veto is lifted."
        yield CommandButton("veto", "Veto", effect, fields=named)
    else:
        yield CommandButton("veto", "Lift veto", "The run goes on.", fields=named | {"lift": True})
