"""Git says what should serve: a spec that returns to an earlier good version is a rollback."""

from rampgate.lifecycle.availability import why_unavailable
from rampgate.lifecycle.phases import Cause, StatusUpdate
from rampgate.lifecycle.snapshot import same_backend
from rampgate.messages import revisions as messages
from rampgate.spec.reasons import Reason
from rampgate.spec.state import State, Version


def follow_revert(update: StatusUpdate, stable: Version, entrants: list[Version]) -> None:
    """A template names an earlier version outright. In the other form, a spec has come back if its
    candidate was promoted over its `stable`, and then that candidate is what it means."""
    state = update.state
    good = [version for version in state.earlier if not update.is_rejected(version)]
    if update.snapshot.revisions:
        meant = [v for v in good if any(same_backend(v, each) for each in entrants)]
    elif same_backend(stable, state.serving):
        return
    else:
        named = {version.identity for version in entrants}
        meant = [v for v in (state.serving, *good) if v.identity in named]
        meant = [v for v in meant if _promoted_over(state, v) == stable.backend.identity()]
    if not meant:
        return
    update.state = state.replace(declared=stable.backend.identity())
    if meant[0] not in (state.serving, state.returning_to):
        _go_back(update, meant[0])


def _promoted_over(state: State, version: Version) -> str | None:
    """Release 0.1.0 did not note it, and then it is taken to be the version before."""
    if version.promoted_over or not version.promoted_in:
        return version.promoted_over
    served = (state.serving, *state.earlier)
    return next((v.backend.identity() for v in served[served.index(version) + 1 :]), None)


def _go_back(update: StatusUpdate, target: Version) -> None:
    """With no run. Its pods may be gone, or still starting, and then users follow them."""
    state = update.state
    pods = update.snapshot.pods(target.backend)
    cannot_serve = (pods and not pods.ready) or why_unavailable(update.snapshot, target)
    if target.parked_replicas is None and cannot_serve:
        awaited = target.replace(parked_replicas=max(pods.desired if pods else 0, 1))
        earlier = tuple(awaited if each == target else each for each in state.earlier)
        update.state = state.replace(earlier=earlier)
        target = awaited
    if update.status.phase != "Promoted":
        update.give_way()  # This is no verdict on its candidate.
    message = messages.reverted(state.serving, target, update.snapshot.revisions is not None)
    update.roll_back(target, Cause(Reason.REVERTED, message))
    if ending := update.state.rest:
        update.state = update.state.replace(rest=ending.replace(tried=(target.identity,)))
