"""The status conditions, as kstatus and `kubectl wait` read them."""

from datetime import UTC, datetime

from rampgate.lifecycle.handover import why_short_of_pods
from rampgate.lifecycle.phases import MESSAGE_LENGTH, Cause, StatusUpdate
from rampgate.lifecycle.snapshot import Snapshot, entrants_of, same_backend, version_of
from rampgate.messages import lifecycle as messages
from rampgate.spec.reasons import Reason, Urgency
from rampgate.spec.status import Condition, OutageStatus


def conditions(update: StatusUpdate) -> tuple[Condition, ...]:
    """They speak of the spec's present generation: an earlier run's promotion is not this
    candidate's, and a failure ends when the spec stops asking for what failed."""
    status, snapshot = update.status, update.snapshot
    if status.outage:
        return _conditions_of_outage(update, status.outage)
    if update.obstacle:
        return conditions_of_obstacle(snapshot, update.now, update.obstacle.cause)
    under_way = status.phase in ("Progressing", "Holding")
    stalled = not under_way and _asks_for_loser(update)
    cause = Cause(status.reason or Reason.NO_CANDIDATE, status.message or "")
    unready = snapshot.unready or update.state.why_unavailable(update.state.serving)
    unready = unready or why_short_of_pods(update)
    if unready and not (under_way or stalled):
        cause = Cause(Reason.NOT_READY, messages.sentence(unready))
    reconciling = not stalled and bool(under_way or unready)
    promoted = status.phase == "Promoted" and not stalled
    return _conditions(snapshot, update.now, cause, reconciling, stalled, promoted)


def conditions_of_obstacle(snapshot: Snapshot, now: float, cause: Cause) -> tuple[Condition, ...]:
    """For a spec that cannot be carried out."""
    stalled = cause.reason.urgency == Urgency.ALERT
    return _conditions(snapshot, now, cause, not stalled, stalled, promoted=False)


def _conditions_of_outage(update: StatusUpdate, outage: OutageStatus) -> tuple[Condition, ...]:
    """A deploy tool takes Stalled for a failed release, which a moment's trouble is not. Nor is
    a run that has yet to end."""
    has_lasted = update.state.has_announced(outage.reason)
    stalled = has_lasted and update.status.phase not in ("Progressing", "Holding")
    cause = Cause(outage.reason, outage.message)
    return _conditions(update.snapshot, update.now, cause, not stalled, stalled, promoted=False)


def _asks_for_loser(update: StatusUpdate) -> bool:
    rollout = update.snapshot.rollout
    if rollout is None:
        return True
    stable = version_of(rollout.stable, rollout, update.snapshot)
    if update.is_rejected(stable) and update.status.phase != "Promoted":
        return True
    entrants = entrants_of(rollout, update.snapshot)
    return bool(entrants) and not any(same_backend(v, update.state.serving) for v in entrants)


def _conditions(
    snapshot: Snapshot, now: float, cause: Cause, reconciling: bool, stalled: bool, promoted: bool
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
