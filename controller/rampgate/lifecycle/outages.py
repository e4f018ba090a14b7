"""The status says when clients are not answered as they should be.

An outage is in the status from its first look. It is announced once it has lasted, or at once if
traffic moves. It ends once all has been well for a while, which doubles each time that it comes
back. Only then does a stand-in give the users back.
"""

from typing import NamedTuple

from rampgate.lifecycle.availability import (
    failing_counts,
    has_all_pods,
    is_starting,
    why_unavailable,
)
from rampgate.lifecycle.failover import (
    good_versions,
    leave_deleted_version,
    note_unavailable,
    stand_in_for,
)
from rampgate.lifecycle.handover import follow_handover
from rampgate.lifecycle.phases import MESSAGE_LENGTH, Cause, StatusUpdate
from rampgate.messages import availability as messages
from rampgate.routing import Routing, fallback_of, routing_of, shares_by_version
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, Outage, Version
from rampgate.spec.status import OutageStatus

ANNOUNCED_AFTER = 3.0
GUARDRAILS_ACT_WITHIN = 15.0
"""A version that guardrails watch is theirs to take out, and their alert says more."""
SHORTEST_RECOVERY = 5.0
RELAPSE_WITHIN = 900.0
MOST_DOUBLINGS = 6
LONGEST_WAIT_FOR_PODS = 120.0
"""For all of the serving version's pods, before it gets its users back with those that it has."""


class Trouble(NamedTuple):
    reason: Reason
    message: str
    announced_after: float = ANNOUNCED_AFTER


def follow_outage(update: StatusUpdate) -> OutageStatus | None:
    """Begin, go on with or end one, and give what the status is to show of it."""
    leave_deleted_version(update)
    note_unavailable(update)
    usual = _usual_version(update)
    cause = why_unavailable(update.snapshot, usual)
    stand_in = stand_in_for(update, usual, cause)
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


# What is wrong.


def _trouble(
    update: StatusUpdate, usual: Version, cause: str | None, stand_in: Version | None
) -> Trouble | None:
    """The worst that there is."""
    state, routing = update.state, _routing(update, stand_in)
    if update.snapshot.no_router and not state.starting:
        return Trouble(Reason.UNAVAILABLE, messages.no_router(update.snapshot.no_router))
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
    """A version that is starting, or was told to stop, is no outage until clients fail on it."""
    state = update.state
    is_expected = state.starting or state.scaled_to_zero
    if is_expected and not failing_counts(update.snapshot, version):
        return None
    scaled_down = (v for v in good_versions(update, version) if v.parked_replicas is not None)
    way_out = next((v for v in scaled_down if not state.why_unavailable(v)), None)
    stale = bool(state.starting) and not is_starting(update.snapshot, version)
    return Trouble(Reason.UNAVAILABLE, messages.unavailable(version, cause, way_out, stale))


def _clients_failing(update: StatusUpdate, routing: Routing) -> Trouble | None:
    state, run = update.state, routing.run
    answering = (version for version, _ in shares_by_version(routing))
    versions = {v.identity: v for v in (*answering, state.passthrough) if v}
    failing = [
        (v, found.window)
        for v in versions.values()
        if (found := failing_counts(update.snapshot, v))
    ]
    if not failing:
        return None
    guarded = run.arms[0 if state.bake else CANDIDATE :] if run else ()
    wait = GUARDRAILS_ACT_WITHIN if all(v in guarded for v, _ in failing) else ANNOUNCED_AFTER
    return Trouble(Reason.CLIENTS_FAILING, messages.clients_failing(failing), wait)


def _diverted(update: StatusUpdate, routing: Routing) -> Trouble | None:
    """Routers have failed over by themselves, as they do for each request that cannot connect."""
    counts = update.snapshot.clients.get(routing.stable.identity)
    previous = fallback_of(routing)
    if not (
        counts and previous and counts.is_diverted(update.state.has_announced(Reason.FAILED_OVER))
    ):
        return None
    if failing := failing_counts(update.snapshot, previous):
        message = messages.diverted(routing.stable, previous)
        failures = messages.clients_failing([(previous, failing.window)])
        return Trouble(Reason.CLIENTS_FAILING, f"{failures} {message}")
    wait = GUARDRAILS_ACT_WITHIN if update.state.bake else ANNOUNCED_AFTER
    return Trouble(Reason.FAILED_OVER, messages.diverted(routing.stable, previous), wait)
