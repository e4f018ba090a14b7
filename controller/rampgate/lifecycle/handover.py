"""Users follow the pods.

A revision may be given everyone while it has pods for only some: stable after a rollback under
`maxSurge`, or a candidate that was promoted by force. The version that had the other users then
keeps them, as `state.leaving`, and gives them up as the serving revision's pods become ready.
"""

from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.lifecycle.sizing import planned_replicas, ready_share, revision_pods
from rampgate.messages import capacity as messages
from rampgate.messages.lifecycle import sentence
from rampgate.routing import routing_of, shares_by_version
from rampgate.spec.reasons import Reason
from rampgate.spec.rollout import DEFAULT_PROGRESS_DEADLINE
from rampgate.spec.state import Handover, Sizing, State, Version


def follow_handover(update: StatusUpdate) -> None:
    state = update.state
    if state.sizing and state.bake and state.bake.breach:
        return  # Nobody moves to a version that is under suspicion.
    leaving = _still_leaving(update, state.sizing) if state.sizing else None
    pods = update.snapshot.pods(state.serving.backend)
    if leaving and pods and pods.ready and update.now - leaving.since >= _deadline(update):
        message = messages.handover_cut_short(state.serving, leaving.version)
        update.record("hold", Cause(Reason.PROGRESS_DEADLINE_EXCEEDED, message, alert=True))
        leaving = None
    update.state = update.state.replace(leaving=leaving)


def show_handover(update: StatusUpdate) -> None:
    """Between runs it is part of the message, which would otherwise say that all is done."""
    state = update.state
    if state.leaving is None:
        return
    text = sentence(messages.handing_over(state.serving, state.leaving))
    if state.run or state.returning:
        update.warnings.append(text)
    else:
        update.status = update.status.replace(message=f"{update.status.message} {text}")


def why_short_of_pods(update: StatusUpdate) -> str | None:
    """Why the serving revision cannot be said to carry all traffic yet, as a clause. A team moves
    its clients over when the rollout first turns Ready, so the first must have its full size."""
    state, seen = update.state, update.snapshot.status
    if state.leaving:
        return messages.handing_over(state.serving, state.leaving)
    pods = revision_pods(update.snapshot, state.serving)
    was_ready = any((each.type, each.status) == ("Ready", "True") for each in seen.conditions)
    if not (pods and state.sizing) or was_ready or seen.run or pods.ready >= state.sizing.replicas:
        return None
    return messages.first_pods(state.serving, pods.ready, state.sizing.replicas)


def _still_leaving(update: StatusUpdate, sizing: Sizing) -> Handover | None:
    snapshot, state = update.snapshot, update.state
    pods = revision_pods(snapshot, state.serving)
    if pods is None or _is_split(state) or _had_full_size(update, state.serving):
        return None
    held = _held_by_another(update)
    held_by = snapshot.pods(held.version.backend) if held else None
    if held is None or (held_by and not held_by.ready):
        return None
    share = min(held.share, round(1 - ready_share(pods, sizing.replicas), 12))
    before = snapshot.status.state.leaving if snapshot.status.state else None
    unmoved = before and before.version.identity == held.version.identity and share >= before.share
    since = before.since if before and unmoved else update.now
    return held.replace(share=share, since=since) if share > 0 else None


def _held_by_another(update: StatusUpdate) -> Handover | None:
    """The users whom the last routing gave to a version other than the one that now serves."""
    routing = routing_of(update.snapshot.status.replace(commands=None))
    if routing is None:
        return None
    shares = shares_by_version(routing)
    others = [each for each in shares if each[0].identity != update.state.serving.identity]
    if not others:
        return None
    version, share = max(others, key=lambda each: each[1])
    is_split = len(shares) > 1 and routing.allocation is not None
    return Handover(
        version=version,
        salt=routing.allocation.salt if routing.allocation and is_split else update.state.key,
        share=round(share, 12),
        from_top=shares[-1][0] is version,
        since=update.now,
    )


def _is_split(state: State) -> bool:
    """Whether a run, or a return to an earlier version, has users of its own to place."""
    return bool((state.run and state.run.share) or (state.returning and state.returning.share))


def _had_full_size(update: StatusUpdate, version: Version) -> bool:
    """Then it has given up no pod, and takes everyone at once even if it has lost some."""
    before = update.snapshot.status.state
    if before is None or before.sizing is None:
        return before is None or before.serving.identity == version.identity
    awake = (v.identity for v in (before.serving, *before.earlier) if v.parked_replicas is None)
    return version.identity in awake and version.identity not in before.sizing.partial


def _deadline(update: StatusUpdate) -> float:
    rollout = update.snapshot.rollout
    return rollout.progress_deadline if rollout else DEFAULT_PROGRESS_DEADLINE


def note_partial(update: StatusUpdate) -> None:
    """Say which revisions could not take everyone, before their pods go. Routers that are given a
    rollback to one of them then leave it to the controller."""
    snapshot, state = update.snapshot, update.state
    if state.sizing is None:
        return
    full, planned = state.sizing.replicas, planned_replicas(snapshot, update.current())
    has_none = state.standing_in or (state.bake and state.bake.breach)
    serves_some = state.leaving or _is_split(state) or has_none
    partial = {}
    for version in (state.serving, *state.earlier):
        pods, workload = revision_pods(snapshot, version), version.backend.workload
        if not (pods and workload) or version.parked_replicas is not None:
            continue
        share = min(ready_share(pods, full), planned[workload] / max(full, 1))
        is_short = planned[workload] < full or (share < 1 and not _had_full_size(update, version))
        if is_short and (serves_some or version is not state.serving):
            partial[version.identity] = share
    update.state = state.replace(sizing=state.sizing.replace(partial=partial))
