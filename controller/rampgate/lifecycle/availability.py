"""Whether a version could serve, as far as its Service, its workload and its requests show.

What cannot be seen counts for nothing here: a version is unavailable only where that is known.
"""

from rampgate.evidence.client_counts import RecentCounts, unmatched_key
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.messages import availability as messages
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Version


def why_unavailable(snapshot: Snapshot, version: Version) -> str | None:
    """As a clause. Ready endpoints outrank the workload, since they are what gets the requests."""
    port, pods = snapshot.service_port(version.backend), snapshot.pods(version.backend)
    if port and port.ready:
        return None
    if deleted := why_deleted(snapshot, version):
        return deleted
    if pods and not pods.problem and not pods.answering:
        return messages.no_pods(version, pods.desired, pods.trouble)
    return why_no_endpoint(snapshot, version)


def why_deleted(snapshot: Snapshot, version: Version) -> str | None:
    """Why no number of replicas would make it serve."""
    backend = version.backend
    if backend.service and backend.service.name in snapshot.missing_services:
        return messages.no_service(backend.service)
    port, pods = snapshot.service_port(backend), snapshot.pods(backend)
    return pods.problem if pods and pods.missing and not (port and port.ready) else None


def why_no_endpoint(snapshot: Snapshot, version: Version) -> str | None:
    """Why its Service leads nowhere. One that has no EndpointSlice yet goes by its workload."""
    backend = version.backend
    if backend.service and backend.service.name in snapshot.missing_services:
        return messages.no_service(backend.service)
    if backend.service and backend.service in snapshot.missing_ports:
        return messages.no_port(backend.service)
    port = snapshot.service_port(backend)
    if port is None or port.ready or (port.ready is None and backend.workload):
        return None
    return messages.no_endpoint(port.service, port.trouble)


def failing_counts(snapshot: Snapshot, version: Version) -> RecentCounts | None:
    """Its latest requests, if too many of them fail."""
    state = snapshot.status.state
    was_failing = state is not None and state.has_announced(Reason.CLIENTS_FAILING)
    keys = (version.identity, unmatched_key(version.identity))
    counted = filter(None, map(snapshot.clients.get, keys))
    return next((counts for counts in counted if counts.is_failing(was_failing)), None)


def is_starting(snapshot: Snapshot, version: Version) -> bool:
    """Whether it may have pods, ready or not. Those of a Service that `adopt` has yet to make are
    serving already."""
    port, pods = snapshot.service_port(version.backend), snapshot.pods(version.backend)
    return bool(pods.desired if pods else port is None or port.endpoints)


def has_all_pods(snapshot: Snapshot, version: Version) -> bool:
    pods = snapshot.pods(version.backend)
    return pods is None or pods.answering >= pods.desired
