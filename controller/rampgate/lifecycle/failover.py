"""Traffic is never sent to what cannot serve while a good version can.

While the serving version is unavailable, a good one stands in: an earlier version that was not
rolled back, or else a candidate that users have met. Nothing is rejected or promoted by that. A
serving version that has been deleted, and that the spec no longer names, is not waited for.

Failed requests alone move no traffic here. That is for guardrails, which compare, and for people.
"""

from dataclasses import replace

from rampgate.evidence.look_context import Evidence, RoutingDelay
from rampgate.lifecycle.availability import (
    failing_counts,
    is_starting,
    why_deleted,
    why_unavailable,
)
from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.messages import availability as messages
from rampgate.spec.reasons import Reason
from rampgate.spec.state import GradualRollback, LastEnding, Version
from rampgate.spec.status import Phase

DELETED_AFTER = 10.0
"""Objects that are being replaced or restored are missing for a moment."""


def note_unavailable(update: StatusUpdate) -> None:
    """Keep in the state which versions could not serve, for routers and the senders of commands."""
    snapshot, state = update.snapshot, update.state
    causes = {v.identity: _why_no_return(update, v) for v in (state.serving, *state.earlier)}
    unavailable = {identity: cause for identity, cause in causes.items() if cause}
    is_up = not (snapshot.unready or why_unavailable(snapshot, state.serving))
    is_at_zero = snapshot.rollout is not None and snapshot.rollout.replicas == 0
    update.state = state.replace(
        unavailable=unavailable or None,
        starting=None if is_up else state.starting,
        scaled_to_zero=is_at_zero or (None if is_up else state.scaled_to_zero),
    )


def _why_no_return(update: StatusUpdate, version: Version) -> str | None:
    """A version that Rampgate has scaled down is scaled up again by a rollback."""
    if update.state.capacity_of(version) < 1:
        return why_deleted(update.snapshot, version)
    return _why_not_now(update, version)


def _why_not_now(update: StatusUpdate, version: Version) -> str | None:
    is_unreachable = version in update.state.earlier and (
        version.identity in update.snapshot.unreachable
    )
    cause = why_unavailable(update.snapshot, version)
    return cause or (messages.UNREACHABLE if is_unreachable else None)


def with_outage(update: StatusUpdate, evidence: Evidence) -> Evidence:
    """No stage begins, and nothing is promoted, while the control is not there to compare with."""
    state = update.state
    if cause := why_unavailable(update.snapshot, state.serving):
        return replace(evidence, unrouted=RoutingDelay(messages.cannot_serve(state.serving, cause)))
    if stand_in := state.standing_in:
        return replace(evidence, unrouted=RoutingDelay(messages.stands_in(stand_in, state.serving)))
    return evidence


def stand_in_for(update: StatusUpdate, usual: Version, cause: str | None) -> Version | None:
    """`usual` is the version that would serve, and `cause` why it cannot."""
    snapshot, outage = update.snapshot, update.state.outage
    has_one = outage is not None and outage.stands_in_for == usual.backend.identity()
    if not (cause or has_one) or update.state.scaled_to_zero:
        return None
    able = [
        version
        for version in good_versions(update, usual)
        if not _why_not_now(update, version) and _can_be_seen(snapshot, version)
    ]
    present = next((v for v in able if outage and v.identity == outage.stand_in), None)
    if not cause:
        return None if present is None or failing_counts(update.snapshot, present) else present
    pods = snapshot.pods(usual.backend)
    # Endpoints are listed a moment after their pods turn ready.
    lagging = pods and pods.answering and not (outage and outage.announced)
    if lagging and not why_deleted(snapshot, usual):
        return None
    return present or next(iter(able), None)


def _can_be_seen(snapshot: Snapshot, version: Version) -> bool:
    pods = snapshot.pods(version.backend)
    return not (pods and pods.problem)


def good_versions(update: StatusUpdate, usual: Version) -> list[Version]:
    """In the order in which they would stand in. After a revert, the spec says which."""
    snapshot, state = update.snapshot, update.state
    served = [state.serving, *state.earlier]
    if _why_dropped(snapshot, usual):
        served.sort(key=lambda version: not _is_named(snapshot, version))
    served.sort(key=lambda version: version != state.returning_to)
    if state.run and _candidate_may_stand_in(update, usual):
        served.append(state.run.candidate)
    return [v for v in served if v.identity != usual.identity and not update.is_rejected(v)]


def _candidate_may_stand_in(update: StatusUpdate, usual: Version) -> bool:
    """One that no user has met may only where stable has never served: after a restore with no
    status, it is probably the version that was promoted."""
    state, run = update.state, update.state.run
    assert run
    if state.standing_in == run.candidate:
        return True  # A pause or a veto keeps things as they are. Only a rollback takes it out.
    if run.is_held or any(metric.verdict == "breached" for metric in update.status.metrics):
        return False
    if run.share:
        return True
    is_awaited = is_starting(update.snapshot, usual) and not failing_counts(update.snapshot, usual)
    return bool(state.starting) and not is_awaited


def _why_dropped(snapshot: Snapshot, version: Version) -> str | None:
    """What was deleted, if the spec has dropped the version too."""
    return None if _is_named(snapshot, version) else why_deleted(snapshot, version)


def _is_named(snapshot: Snapshot, version: Version) -> bool:
    """A spec that cannot be read may name any."""
    if snapshot.rollout is None:
        return True
    named = snapshot.rollout.backend_paths().values()
    return version.backend.identity() in {backend.identity() for backend in named}


def leave_deleted_version(update: StatusUpdate) -> None:
    """As after `helm rollback`. That is no verdict, so the version may have a run again."""
    snapshot, state = update.snapshot, update.state
    cause = _why_dropped(snapshot, state.serving)
    has_lasted = state.outage and update.now - state.outage.since >= DELETED_AFTER
    if not (cause and has_lasted) or state.returning:
        return
    good = [v for v in good_versions(update, state.serving) if v in state.earlier]
    target = next((v for v in good if not _why_no_return(update, v)), None)
    if target is None:
        return
    message = messages.serving_deleted(state.serving, cause, target)
    phase: Phase = "RolledBack" if update.status.phase == "Promoted" else "Idle"
    update.drop_checkpoints(*state.checkpoints)
    if target.parked_replicas is None:
        update.go_back(target)
        update.end(phase, Cause(Reason.SERVING_DELETED, message, alert=True))
    else:
        update.state = update.state.replace(returning=GradualRollback(identity=target.identity))
        update.end("Holding", Cause(Reason.SCALING_UP, message, alert=True))
    ending = LastEnding(reason=Reason.SERVING_DELETED, message=message)
    update.state = update.state.replace(rest=ending)
