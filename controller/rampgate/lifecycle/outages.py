"""Traffic goes only where it can be served, and the status says when clients are not answered.

1. While the serving version is unavailable, a good one stands in: an earlier version that was not
   rolled back, or else a candidate that users have met. Nothing is rejected or promoted by that.
2. An outage is in the status from its first look. It is announced once it has lasted, or at once
   if traffic moves.
3. It ends once all has been well for a while, which doubles each time that it comes back. Only
   then does the serving version get its users again.
4. A serving version that has been deleted, and that the spec no longer names, is not waited for.

Failed requests alone move no traffic here. That is for guardrails, which compare, and for people.
"""

from dataclasses import replace
from typing import NamedTuple

from rampgate.evidence.client_counts import RecentCounts, unmatched_key
from rampgate.evidence.look_context import Evidence, RoutingDelay
from rampgate.lifecycle.availability import has_all_pods, is_starting, why_deleted, why_unavailable
from rampgate.lifecycle.handover import follow_handover
from rampgate.lifecycle.phases import MESSAGE_LENGTH, Cause, StatusUpdate
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.messages import availability as messages
from rampgate.routing import Routing, fallback_of, routing_of, shares_by_version
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, GradualRollback, LastEnding, Outage, State, Version
from rampgate.spec.status import OutageStatus, Phase

ANNOUNCED_AFTER = 3.0
GUARDRAILS_ACT_WITHIN = 15.0
"""A version that guardrails watch is theirs to take out, and their alert says more."""
SHORTEST_RECOVERY = 5.0
RELAPSE_WITHIN = 900.0
MOST_DOUBLINGS = 6
LONGEST_WAIT_FOR_PODS = 120.0
"""For all of the serving version's pods, before it gets its users back with those that it has."""
DELETED_AFTER = 10.0
"""Objects that are being replaced or restored are missing for a moment."""


class Trouble(NamedTuple):
    reason: Reason
    message: str
    announced_after: float = ANNOUNCED_AFTER


def note_unavailable(update: StatusUpdate) -> None:
    """Keep in the state which versions could not serve, for routers and the senders of commands."""
    snapshot, state = update.snapshot, update.state
    causes = {v.identity: _why_no_return(update, v) for v in (state.serving, *state.earlier)}
    unavailable = {identity: cause for identity, cause in causes.items() if cause}
    is_up = not (snapshot.unready or why_unavailable(snapshot, state.serving))
    starting = None if is_up else state.starting
    update.state = state.replace(unavailable=unavailable or None, starting=starting)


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
    if cause := state.why_unavailable(state.serving):
        return replace(evidence, unrouted=RoutingDelay(messages.cannot_serve(state.serving, cause)))
    if stand_in := state.standing_in:
        return replace(evidence, unrouted=RoutingDelay(messages.stands_in(stand_in, state.serving)))
    return evidence


def follow_outage(update: StatusUpdate) -> OutageStatus | None:
    """Begin, go on with or end one, and give what the status is to show of it."""
    _leave_deleted_version(update)
    note_unavailable(update)
    usual = _usual_version(update)
    cause = why_unavailable(update.snapshot, usual)
    stand_in = _stand_in(update, usual, cause)
    trouble = _trouble(update, usual, cause, stand_in)
    outage = update.state.outage
    if trouble:
        outage = (outage or Outage(reason=trouble.reason, since=update.now)).replace(
            reason=trouble.reason, passed_at=None
        )
    elif outage:
        outage = outage.replace(passed_at=outage.passed_at or update.now)
    else:
        return None
    moved = stand_in is not None and stand_in.identity != outage.stand_in
    outage = outage.replace(
        stand_in=stand_in.identity if stand_in else None,
        stands_in_for=usual.backend.identity() if stand_in else None,
    )
    if trouble:
        return _go_on(update, outage, trouble, moved)
    return _recover(update, outage, usual, stand_in)


def _go_on(update: StatusUpdate, outage: Outage, trouble: Trouble, moved: bool) -> OutageStatus:
    message = trouble.message[:MESSAGE_LENGTH]
    is_due = update.now - outage.since >= trouble.announced_after
    if moved or (is_due and trouble.reason not in outage.announced):
        update.record("hold", Cause(trouble.reason, message, alert=True))
        outage = outage.replace(announced=tuple(dict.fromkeys((*outage.announced, trouble.reason))))
    update.state = update.state.replace(outage=outage)
    return OutageStatus(reason=trouble.reason, message=message, since=outage.since)


def _recover(
    update: StatusUpdate, outage: Outage, usual: Version, stand_in: Version | None
) -> OutageStatus | None:
    """One that was never announced is only remembered, in case it is straight back."""
    assert outage.passed_at is not None
    well_for = update.now - outage.passed_at
    lacks_pods = stand_in and not has_all_pods(update.snapshot, usual)
    needed = max(_recovery_seconds(update), LONGEST_WAIT_FOR_PODS if lacks_pods else 0)
    is_over = well_for >= needed
    update.state = update.state.replace(outage=None if is_over else outage)
    if not outage.announced:
        return None
    if is_over:
        lasted = outage.passed_at - outage.since
        update.record("hold", Cause(Reason.RECOVERED, messages.recovered(usual, lasted)))
        if stand_in:
            follow_handover(update)  # Under maxSurge it has taken the other's pods.
        return None
    message = messages.recovering(usual, stand_in)
    return OutageStatus(reason=Reason.RECOVERING, message=message, since=outage.since)


def _recovery_seconds(update: StatusUpdate) -> float:
    lately = (entry for entry in update.state.journal if update.now - entry.time < RELAPSE_WITHIN)
    relapses = sum(entry.reason == Reason.RECOVERED for entry in lately)
    return float(SHORTEST_RECOVERY * 2 ** min(relapses, MOST_DOUBLINGS))


def _routing(update: StatusUpdate, stand_in: Version | None) -> Routing:
    if stand_in:
        return Routing(update.state, stand_in)
    routing = routing_of(update.status.replace(state=update.state.replace(outage=None)))
    assert routing, "a state always has one"
    return routing


def _usual_version(update: StatusUpdate) -> Version:
    """The one that would serve if there were no outage. That is stable, unless it has given up
    its pods and has yet to get any user back."""
    routing = _routing(update, None)
    answering = {version.identity: version for version, _ in shares_by_version(routing)}
    if routing.stable.identity in answering or not update.state.leaving:
        return routing.stable
    return update.state.leaving.version


# Who stands in.


def _stand_in(update: StatusUpdate, usual: Version, cause: str | None) -> Version | None:
    """`usual` is the version that would serve, and `cause` why it cannot."""
    snapshot, outage = update.snapshot, update.state.outage
    if not (cause or (outage and outage.stands_in_for == usual.backend.identity())):
        return None
    able = [
        version
        for version in _good_versions(update, usual)
        if not _why_not_now(update, version) and _can_be_seen(snapshot, version)
    ]
    present = next((v for v in able if outage and v.identity == outage.stand_in), None)
    if not cause:
        return None if present is None or _failing(update, present) else present
    pods = snapshot.pods(usual.backend)
    # Endpoints are listed a moment after their pods turn ready.
    lagging = pods and pods.answering and not (outage and outage.announced)
    if lagging and not why_deleted(snapshot, usual):
        return None
    return present or next(iter(able), None)


def _can_be_seen(snapshot: Snapshot, version: Version) -> bool:
    pods = snapshot.pods(version.backend)
    return not (pods and pods.problem)


def _good_versions(update: StatusUpdate, usual: Version) -> list[Version]:
    """In the order in which they would stand in. Those that the spec names come first."""
    state = update.state
    served = [state.serving, *state.earlier]
    served.sort(key=lambda v: (v != state.returning_to, not _is_named(update.snapshot, v)))
    if state.run and _candidate_may_stand_in(update, usual):
        served.append(state.run.candidate)
    return [v for v in served if v.identity != usual.identity and not update.is_rejected(v)]


def _candidate_may_stand_in(update: StatusUpdate, usual: Version) -> bool:
    """One that no user has met may only where stable has never served: after a restore with no
    status, it is probably the version that was promoted."""
    state, run = update.state, update.state.run
    assert run
    if run.paused or run.veto is not None:
        return False
    if any(metric.verdict == "breached" for metric in update.status.metrics):
        return False
    if run.share or state.standing_in == run.candidate:
        return True
    is_awaited = is_starting(update.snapshot, usual) and not _failing(update, usual)
    return bool(state.starting) and not is_awaited


def _is_named(snapshot: Snapshot, version: Version) -> bool:
    """A spec that cannot be read may name any."""
    if snapshot.rollout is None:
        return True
    named = snapshot.rollout.backend_paths().values()
    return version.backend.identity() in {backend.identity() for backend in named}


def _leave_deleted_version(update: StatusUpdate) -> None:
    """As after `helm rollback`. That is no verdict, so the version may have a run again."""
    snapshot, state = update.snapshot, update.state
    cause = why_deleted(snapshot, state.serving)
    has_lasted = state.outage and update.now - state.outage.since >= DELETED_AFTER
    if not (cause and has_lasted) or state.returning or _is_named(snapshot, state.serving):
        return
    good = [v for v in _good_versions(update, state.serving) if v in state.earlier]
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


# What is wrong.


def _trouble(
    update: StatusUpdate, usual: Version, cause: str | None, stand_in: Version | None
) -> Trouble | None:
    """The worst that there is."""
    state, routing = update.state, _routing(update, stand_in)
    if update.snapshot.routers_down and not state.starting:
        return Trouble(Reason.UNAVAILABLE, messages.NO_ROUTERS)
    if cause and not stand_in:
        return _unavailable(update, usual, cause)
    if failing := _clients_failing(update, routing):
        return failing
    if cause and stand_in:
        untested = state.run is not None and stand_in == state.run.candidate
        stale = untested and bool(state.starting)
        return Trouble(Reason.FAILED_OVER, messages.failed_over(usual, cause, stand_in, stale))
    return _diverted(update, routing)


def _unavailable(update: StatusUpdate, version: Version, cause: str) -> Trouble | None:
    """A first version that is still starting is no outage, until clients fail on it."""
    state = update.state
    if state.starting and not (state.outage or _failing(update, version)):
        return None
    scaled_down = (v for v in _good_versions(update, version) if v.parked_replicas is not None)
    way_out = next((v for v in scaled_down if not state.why_unavailable(v)), None)
    return Trouble(Reason.UNAVAILABLE, messages.unavailable(version, cause, way_out))


def _clients_failing(update: StatusUpdate, routing: Routing) -> Trouble | None:
    state, run = update.state, routing.run
    answering = (version for version, _ in shares_by_version(routing))
    versions = {v.identity: v for v in (*answering, state.passthrough) if v}
    failing = [(v, found.window) for v in versions.values() if (found := _failing(update, v))]
    if not failing:
        return None
    guarded = run.arms[0 if state.bake else CANDIDATE :] if run else ()
    wait = GUARDRAILS_ACT_WITHIN if all(v in guarded for v, _ in failing) else ANNOUNCED_AFTER
    return Trouble(Reason.CLIENTS_FAILING, messages.clients_failing(failing), wait)


def _diverted(update: StatusUpdate, routing: Routing) -> Trouble | None:
    """Routers have failed over by themselves, as they do for each request that cannot connect."""
    counts = update.snapshot.clients.get(routing.stable.identity)
    previous = fallback_of(routing)
    if not (counts and previous and counts.is_diverted(_stands(update.state, Reason.FAILED_OVER))):
        return None
    if failing := _failing(update, previous):
        message = messages.diverted(routing.stable, previous)
        failures = messages.clients_failing([(previous, failing.window)])
        return Trouble(Reason.CLIENTS_FAILING, f"{failures} {message}")
    wait = GUARDRAILS_ACT_WITHIN if update.state.bake else ANNOUNCED_AFTER
    return Trouble(Reason.FAILED_OVER, messages.diverted(routing.stable, previous), wait)


def _failing(update: StatusUpdate, version: Version) -> RecentCounts | None:
    was_failing = _stands(update.state, Reason.CLIENTS_FAILING)
    keys = (version.identity, unmatched_key(version.identity))
    counted = filter(None, map(update.snapshot.clients.get, keys))
    return next((counts for counts in counted if counts.is_failing(was_failing)), None)


def _stands(state: State, reason: Reason) -> bool:
    return state.outage is not None and reason in state.outage.announced
