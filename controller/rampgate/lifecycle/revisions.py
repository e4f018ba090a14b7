"""A rollout with `workloadRef` as an ordinary one, and what its revisions' objects should say.

Stable is whatever serves, and the candidate is the template's revision, if that is another. So a
template that returns to the serving revision takes the candidate out of the spec, and one that
returns to a rolled-back revision names a rejected candidate.
"""

from collections.abc import Mapping
from dataclasses import replace

from rampgate.evidence.look_context import RoutingDelay
from rampgate.lifecycle.availability import why_unavailable
from rampgate.lifecycle.phases import EARLIER_VERSIONS, Cause, Obstacle, StatusUpdate
from rampgate.lifecycle.rejections import is_rejected
from rampgate.lifecycle.revision_names import is_revision_name
from rampgate.lifecycle.snapshot import Pods, Revision, Revisions, Snapshot, Standing, as_deployed
from rampgate.messages import revisions as messages
from rampgate.messages.lifecycle import sentence
from rampgate.routing import routing_of
from rampgate.spec.backend import Backend, Workload
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.rollout import DeclaredRollout, RolloutSpec
from rampgate.spec.state import Run, State, Version
from rampgate.spec.status import Status


def with_revisions(
    spec: DeclaredRollout, found: Revisions, state: State | None, serving_pods: int = 0
) -> RolloutSpec | None:
    """None until there is a version to serve."""
    if not (stable := _stable(found, state)):
        return None
    candidate = found.wanted
    if candidate is None and state and state.run:
        candidate = state.run.candidate.backend
    rollout = spec.with_backends(stable, None if _same(candidate, stable) else candidate)
    return rollout.replace(replicas=_replicas(found, state, stable, serving_pods))


def _replicas(found: Revisions, state: State | None, stable: Backend, serving_pods: int) -> int:
    """A spec that names no size keeps the one that serves."""
    if found.declared_replicas is not None:
        return found.declared_replicas
    if state and not found.owns(state.serving.backend):
        return max(serving_pods, found.template_replicas, 1)
    if state and state.sizing:
        return state.sizing.replicas
    revision = found.existing.get(stable.name)
    return (revision.replicas if revision else 0) or found.template_replicas or 1


def _same(one: Backend | None, other: Backend) -> bool:
    return one is not None and one.name == other.name


def _stable(found: Revisions, state: State | None) -> Backend | None:
    """The first revision serves untested: also where it follows a `spec.stable`, or a revision
    that never came up."""
    if state is None:
        served = _last_to_serve(found)
        return served.backend if served else found.wanted
    serving = state.serving.backend
    if found.wanted and never_served(found, state):
        return found.wanted
    if revision := found.existing.get(serving.name):
        return revision.backend
    return serving if found.owns(serving) else found.wanted or serving


def never_served(found: Revisions, state: State) -> bool:
    """Whether the first revision was asked for pods, and none has been ready. One that a restore
    has brought back is starting too, but its Deployment says that it has served."""
    revision = found.existing.get(state.serving.name)
    return bool(state.starting and revision and revision.replicas and not revision.standing)


def _last_to_serve(found: Revisions) -> Revision | None:
    """By the revisions' own objects."""
    for standing in (Standing.SERVING, Standing.RETIRED):
        if marked := _marked(found, standing):
            return marked[0]
    return next(
        (each for each in found.existing.values() if each.replicas and not each.standing), None
    )


def _marked(found: Revisions, standing: Standing) -> list[Revision]:
    """Latest first."""
    marked = (each for each in reversed(found.existing.values()) if each.standing == standing)
    return sorted(marked, key=lambda each: -each.since)


def as_watched(found: Revisions, workloads: Mapping[Workload, Pods]) -> Revisions:
    """A new revision counts once its workload is seen too, since that is part of its identity."""
    pods = found.wanted and found.wanted.workload and workloads.get(found.wanted.workload)
    if not (found.wanted and pods and pods.problem):
        return found
    return replace(
        found, wanted=None, template=None, waiting=messages.being_made(found.wanted.name)
    )


def against_status(snapshot: Snapshot, state: State) -> Snapshot:
    """With the backends that follow from this state, which may be later than the source's."""
    if not (snapshot.revisions and snapshot.rollout):
        return snapshot
    pods = snapshot.pods(state.serving.backend)
    size = pods.desired if pods else 0
    rollout = with_revisions(snapshot.rollout, snapshot.revisions, state, size)
    return replace(snapshot, rollout=rollout)


def follow_serving(update: StatusUpdate) -> RolloutSpec | None:
    """Once another revision serves it is stable, and that is no edit of the spec."""
    update.snapshot = against_status(update.snapshot, update.state)
    rollout = update.snapshot.rollout
    declared = update.state.serving.backend.identity()
    if update.snapshot.revisions and rollout and rollout.stable.identity() == declared:
        update.state = update.state.replace(declared=declared)
    return rollout


def recover(update: StatusUpdate) -> None:
    """With no status and no copy of it, take what the revisions' objects say of their past."""
    if not (found := update.snapshot.revisions):
        return
    earlier = [
        _version(update.snapshot, each).replace(
            retired_at=each.since, parked_replicas=None if each.replicas else 1
        )
        for each in _marked(found, Standing.RETIRED)[:EARLIER_VERSIONS]
        if not _same(each.backend, update.state.serving.backend)
    ]
    update.state = update.state.replace(earlier=tuple(earlier))
    rejected = _marked(found, Standing.ROLLED_BACK)
    update.reject(*(_version(update.snapshot, each) for each in rejected))


def _version(snapshot: Snapshot, revision: Revision) -> Version:
    return as_deployed(revision.backend, snapshot).replace(trusted=True)


def note_template(update: StatusUpdate) -> None:
    """Status speaks of a template only once it has settled and has its revision."""
    found = update.snapshot.revisions
    if found is None:
        if update.snapshot.rollout:
            update.status = update.status.replace(template=None)
        return
    if found.template:
        update.status = update.status.replace(template=found.template)
    if found.waiting:
        cause = Cause(Reason.AWAITING_TEMPLATE, sentence(found.waiting))
        update.obstacle = update.obstacle or Obstacle(cause, found.waiting)
    if found.template and found.template_replicas:
        update.warnings.append(messages.template_has_pods(found.template.name))
    update.warnings += [
        messages.pinned(revision.backend.name, str(revision.pinned_by))
        for revision in pinned(update.snapshot)
        if not _same(revision.backend, update.state.serving.backend)
    ]


def pinned(snapshot: Snapshot) -> list[Revision]:
    revisions = snapshot.revisions.existing.values() if snapshot.revisions else ()
    return [revision for revision in revisions if revision.pinned_by]


def exposure(snapshot: Snapshot, run: Run) -> RoutingDelay | None:
    """The wait while clients would reach the candidate's pods without the routers."""
    revision = snapshot.revisions and snapshot.revisions.existing.get(run.candidate.name)
    state = snapshot.status.state
    if not (revision and revision.exposed_by) or (state and state.serving == run.candidate):
        return None
    clause = messages.exposed(snapshot.key, revision.exposed_by, run.candidate.name)
    return RoutingDelay(clause, bars_pods=True)


# What becomes of the objects.


def changed_standings(snapshot: Snapshot, status: Status) -> list[tuple[str, Standing | None]]:
    """In the order of their writes: after any of them, the objects name a good revision."""
    found, state = snapshot.revisions, status.state
    if not (found and state):
        return []
    serving: str | None = (state.returning_to or state.serving).name
    own = found.existing.get(state.serving.name)
    if state.starting and own and not own.standing and why_unavailable(snapshot, state.serving):
        serving = None
    retired = {version.name for version in state.earlier}
    changed = []
    for name, revision in found.existing.items():
        standing = Standing.RETIRED if name in retired else None
        if name == serving:
            standing = Standing.SERVING
        elif is_rejected(state, as_deployed(revision.backend, snapshot)):
            standing = Standing.ROLLED_BACK
        if standing != revision.standing:
            changed.append((name, standing))
    order = [*Standing, None]
    return sorted(changed, key=lambda change: order.index(change[1]))


def in_use(state: State) -> set[str]:
    """The names of the versions that have users, or may be given some with no warning."""
    arms = state.measured_run.arms if state.measured_run else ()
    awake = (version for version in state.earlier if version.parked_replicas is None)
    leaving = state.leaving.version if state.leaving else None
    moving = (state.returning_to, leaving, state.standing_in)
    versions = (state.serving, state.passthrough, *moving, *arms, *awake, *state.set_aside)
    return {version.name for version in versions if version}


def surplus(snapshot: Snapshot, status: Status) -> list[str]:
    """The revisions past the history limit whose pods have gone. Those that a rollback can return
    to are kept first, so that no number of failed candidates costs the way back."""
    found, rollout, state = snapshot.revisions, snapshot.rollout, status.state
    if not (found and found.wanted and rollout and state):
        return []
    live = (state.serving, *(state.run.arms if state.run else ()))
    current = {found.wanted.name, *(version.name for version in live)}
    names = dict.fromkeys((*(version.name for version in state.earlier), *reversed(found.existing)))
    old = [name for name in names if name in found.existing and name not in current]
    busy = in_use(state) | {revision.backend.name for revision in pinned(snapshot)}
    return [
        name
        for name in old[rollout.history_limit :]
        if name not in busy and _is_empty(snapshot, found.existing[name])
    ]


def _is_empty(snapshot: Snapshot, revision: Revision) -> bool:
    pods = snapshot.pods(revision.backend)
    return pods is not None and pods.existing == 0 and not (pods.problem or revision.replicas)


def left_serving(rollout: Key, status: Status) -> set[str] | None:
    """The Services that are still called once the rollout is deleted. None if status knows of no
    revision: with that lost, any of them may be what serves."""
    routing = routing_of(status)
    if not (routing and any(is_revision_name(rollout, v.name) for v in routing.state.versions)):
        return None
    versions = filter(None, (routing.stable, routing.state.passthrough))
    return {version.backend.service.name for version in versions if version.backend.service}


def full_size(status: Status) -> int:
    return status.state.sizing.replicas if status.state and status.state.sizing else 0
