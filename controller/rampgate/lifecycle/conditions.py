"""The status conditions, as kstatus and `kubectl wait` read them."""

from datetime import UTC, datetime

from rampgate.lifecycle.edits import entrants_of
from rampgate.lifecycle.phases import MESSAGE_LENGTH, Obstacle, StatusUpdate
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.lifecycle.versions import same_backend, version_of
from rampgate.spec.status import Condition

_TRANSIENT = ("StableNotReady", "StoreUnavailable")


def conditions(draft: StatusUpdate) -> tuple[Condition, ...]:
    """They speak of the spec's present generation: an earlier run's promotion is not this
    candidate's, and a failure ends when the spec stops asking for what failed."""
    status, obstacle, unready = draft.status, draft.obstacle, draft.snapshot.unready
    under_way = status.phase in ("Progressing", "Holding")
    stalled = (obstacle.reason not in _TRANSIENT) if obstacle else not under_way and _unmet(draft)
    reconciling = not stalled and bool(under_way or obstacle or unready)
    promoted = status.phase == "Promoted" and not (stalled or obstacle)
    cause = obstacle or Obstacle(status.reason or "Idle", status.message or "")
    if unready and not (obstacle or under_way or stalled):
        cause = Obstacle("NotReady", unready)
    return _conditions(draft.snapshot, draft.now, cause, reconciling, stalled, promoted)


def conditions_without_state(
    snapshot: Snapshot, now: float, obstacle: Obstacle
) -> tuple[Condition, ...]:
    transient = obstacle.reason in _TRANSIENT
    return _conditions(snapshot, now, obstacle, transient, not transient, promoted=False)


def _unmet(draft: StatusUpdate) -> bool:
    """Whether the spec asks for a version that lost."""
    rollout, serving = draft.snapshot.rollout, draft.state.serving
    if rollout is None:
        return True
    stable = version_of(rollout.stable, rollout, draft.snapshot)
    entrants = entrants_of(draft, rollout)
    if draft.is_rejected(stable) and draft.status.phase != "Promoted":
        return True
    return bool(entrants) and not any(same_backend(version, serving) for version in entrants)


def _conditions(
    snapshot: Snapshot,
    now: float,
    cause: Obstacle,
    reconciling: bool,
    stalled: bool,
    promoted: bool,
) -> tuple[Condition, ...]:
    truth = {
        "Ready": not (stalled or reconciling),
        "Reconciling": reconciling,
        "Stalled": stalled,
        "Promoted": promoted,
    }
    since = {
        (c.type, c.status == "True"): c.last_transition_time for c in snapshot.status.conditions
    }
    moment = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return tuple(
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=cause.reason,
            message=cause.message[:MESSAGE_LENGTH] if holds or kind == "Ready" else "",
            observed_generation=snapshot.generation,
            last_transition_time=since.get((kind, holds), moment),
        )
        for kind, holds in truth.items()
    )
