"""How many pods each revision has, under `workloadRef`.

Each revision keeps the pods that its users need. What is left of `replicas` plus `maxSurge` goes
first to the revision that is gaining users, and then to the one that a rollback would return to.
Shares round up to whole pods, so one pod of surge is enough for any split, and for the next step.
"""

import math
from collections import Counter
from collections.abc import Iterator

from rampgate.lifecycle.revisions import exposure, pinned
from rampgate.lifecycle.snapshot import Pods, Snapshot
from rampgate.routing import routing_of, shares_by_version
from rampgate.spec.backend import Workload
from rampgate.spec.base import MODEL_LABEL, REVISION_LABEL
from rampgate.spec.state import Sizing, State, Version
from rampgate.spec.status import Status


def sizing_of(snapshot: Snapshot) -> Sizing | None:
    """None without `workloadRef`. While the spec cannot be read, the last size stands."""
    stored = snapshot.status.state.sizing if snapshot.status.state else None
    rollout = snapshot.rollout
    if rollout is None:
        return stored
    if rollout.workload_ref is None or rollout.replicas is None:
        return None
    partial = stored.partial if stored else {}
    return Sizing(replicas=rollout.replicas, max_surge=rollout.surge, partial=partial)


def revision_pods(snapshot: Snapshot, version: Version) -> Pods | None:
    """None for a version that is no revision, such as one that served before `workloadRef`."""
    pods = snapshot.pods(version.backend)
    return pods if pods and REVISION_LABEL in pods.labels and sizing_of(snapshot) else None


def pods_for(share: float, replicas: int) -> int:
    """A share that came of dividing by `replicas` must give back a whole number."""
    return math.ceil(round(replicas * share, 7))


def ready_share(pods: Pods, replicas: int) -> float:
    """The share of all traffic that they can take. Pods that are about to go do not count."""
    return min(1.0, min(pods.ready, pods.desired) / max(replicas, 1))


def has_pods_for(snapshot: Snapshot, version: Version, share: float) -> bool:
    """False only for a revision that has too few."""
    sizing, pods = sizing_of(snapshot), revision_pods(snapshot, version)
    return not (sizing and pods) or ready_share(pods, sizing.replicas) >= share - 1e-9


def room_beside(sizing: Sizing, share: float) -> float:
    """The share that a candidate can have pods for, while stable serves all but `share`."""
    if sizing.max_surge is None or not sizing.replicas:
        return 1.0
    spare = sizing.replicas + sizing.max_surge - pods_for(1 - share, sizing.replicas)
    return min(1.0, spare / sizing.replicas)


def planned_replicas(snapshot: Snapshot, status: Status) -> dict[Workload, int]:
    """What every revision should come to, given who serves whom in this status."""
    state, routing = status.state, routing_of(status)
    if not (state and routing and state.sizing):
        return {}
    sizing = state.sizing
    planned = {w: 0 for w, pods in snapshot.workloads.items() if REVISION_LABEL in pods.labels}
    for version, share in shares_by_version(routing):
        if (workload := version.backend.workload) in planned and workload:
            planned[workload] = pods_for(share, sizing.replicas)
    for revision in pinned(snapshot):
        if (workload := revision.backend.workload) in planned and workload:
            planned[workload] = max(planned[workload], min(revision.replicas, sizing.replicas))
    for workload, wish in _wishes(snapshot, state, sizing):
        if workload in planned and workload:
            spare = max(sizing.most_pods - sum(planned.values()), 0)
            planned[workload] = max(planned[workload], int(min(wish, planned[workload] + spare)))
    return planned


def _wishes(
    snapshot: Snapshot, state: State, sizing: Sizing
) -> Iterator[tuple[Workload | None, int]]:
    """The pods that each could use, the most pressing first."""
    full, run, rollout = sizing.replicas, state.run, snapshot.rollout
    if state.leaving:
        yield state.serving.backend.workload, full
    if state.returning_to:
        yield state.returning_to.backend.workload, full
    if rollout and (state.starting or not revision_pods(snapshot, state.serving)):
        # A first revision, which follows a `spec.stable` or one that never came up.
        yield rollout.stable.workload, full
    if run and (run.entered_at is not None or not exposure(snapshot, run)):
        # One pod at the least, for testers, and to show early whether it starts.
        asked = max(pods_for(run.wanted, full), min(full, 1))
        yield run.candidate.backend.workload, asked
    yield state.serving.backend.workload, full
    for version in state.earlier:
        if version.parked_replicas is None:
            yield version.backend.workload, full
    for version in (*state.set_aside, *([state.leaving.version] if state.leaving else ())):
        if pods := snapshot.pods(version.backend):
            yield version.backend.workload, min(pods.desired, full)


def revisions_to_scale(snapshot: Snapshot, status: Status, drained: bool) -> dict[Workload, int]:
    """The next step towards the plan. Pods go only once their requests have drained, and come only
    once there is room for them beside those that are still stopping."""
    if not (status.state and status.state.sizing):
        return {}
    sizing = status.state.sizing
    planned = planned_replicas(snapshot, status)
    room = free_room(snapshot, sizing)
    steps = {}
    for workload in _most_pressing_first(snapshot, status.state, sizing, planned):
        desired, replicas = snapshot.workloads[workload].desired, planned[workload]
        if replicas > desired:
            replicas = int(min(replicas, desired + room))
            room -= replicas - desired
        elif not drained:
            replicas = min(desired, sizing.replicas)
        if replicas != desired:
            steps[workload] = replicas
    return steps


def free_room(snapshot: Snapshot, sizing: Sizing) -> float:
    """How many more pods may start now. None may while those that exist cannot be counted."""
    if sizing.max_surge is None:
        return math.inf
    revisions = (pods for pods in snapshot.workloads.values() if REVISION_LABEL in pods.labels)
    counts = [math.inf if pods.existing is None else pods.existing for pods in revisions]
    return max(sizing.most_pods - sum(counts), 0)


def _most_pressing_first(
    snapshot: Snapshot, state: State, sizing: Sizing, planned: dict[Workload, int]
) -> list[Workload]:
    """The serving revision leads, since it has users already when an autoscaler asks for more."""
    wished = (workload for workload, _ in _wishes(snapshot, state, sizing))
    order = dict.fromkeys([state.serving.backend.workload, *wished, *planned])
    return [workload for workload in order if workload and workload in planned]


def is_resizing(snapshot: Snapshot, status: Status) -> bool:
    """Whether a step is left. No watch tells when pods have stopped, or requests have drained."""
    planned = planned_replicas(snapshot, status)
    return any(snapshot.workloads[each].desired != planned[each] for each in planned)


def with_scale(snapshot: Snapshot, status: Status) -> Status:
    """With what the scale subresource shows: the pods that answer users. An autoscaler that saw
    idle or mirrored pods too would size the rollout by load that `replicas` does not carry."""
    routing = routing_of(status)
    if not (routing and routing.state.sizing):
        return status.replace(replicas=None, selector=None)
    revisions = Counter[str]()
    for version, _ in shares_by_version(routing):
        if pods := revision_pods(snapshot, version):
            revisions[pods.labels[REVISION_LABEL]] = pods.desired
    selector = f"{MODEL_LABEL}={snapshot.key.name}"
    if revisions:
        selector += f",{REVISION_LABEL} in ({','.join(sorted(revisions))})"
    return status.replace(replicas=revisions.total(), selector=selector)
