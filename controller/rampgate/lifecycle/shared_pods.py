"""Two arms must be two versions, and a version that was rolled back must stop serving.

Neither holds where one version's Service selects another's pods. Selectors show that before any
pod exists, and endpoints show it where the pods' labels are not known.
"""

from collections.abc import Mapping

from rampgate.lifecycle.phases import Cause, Obstacle, StatusUpdate
from rampgate.lifecycle.snapshot import ServicePort, Snapshot, entrants_of, version_of
from rampgate.messages import shared_pods as messages
from rampgate.spec.compatibility import called_alike, same_request
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Version


def why_one_version(snapshot: Snapshot, control: Version, arm: Version) -> str | None:
    """Why the two cannot be compared, as a clause with the fix."""
    if not same_request(control.backend, arm.backend):
        return None
    ours, theirs = snapshot.service_port(control.backend), snapshot.service_port(arm.backend)
    if ours and theirs:
        names = _in_both(ours, theirs)
        owners = [b for a, b in ((control, arm), (arm, control)) if _selects(snapshot, a, b)]
        if names or owners:
            services = sorted({ours.service, theirs.service})
            pods = messages.pods_named(names, owners[0] if owners else arm)
            return messages.arms_share(arm, control, services, pods)
    if called_alike(control.backend, arm.backend):
        return messages.called_as_control(arm, control)
    return None


def follow_rejected_pods(update: StatusUpdate) -> None:
    """Alert to those that still serve. Their version is remembered, as the spec may drop it."""
    snapshot, serving = update.snapshot, update.state.serving
    ours = snapshot.service_port(serving.backend)
    selected = []
    for version in _rejected(update):
        if ours and (pods := _still_selected(snapshot, serving, ours, version)):
            selected.append(version)
            warning = messages.rejected_still_selected(serving, ours.service, version, pods)
            update.warnings.append(warning)
    if selected and not (update.obstacle or update.state.run or update.state.returning):
        cause = Cause(Reason.REJECTED_PODS_SERVE, messages.still_serves(selected[0]), alert=True)
        update.obstacle = Obstacle(cause)
    update.state = update.state.replace(still_selected=tuple(selected) or None)


def _rejected(update: StatusUpdate) -> list[Version]:
    snapshot = update.snapshot
    known = list(snapshot.status.state.versions) if snapshot.status.state else []
    if rollout := snapshot.rollout:
        known += [version_of(rollout.stable, rollout, snapshot), *entrants_of(rollout, snapshot)]
    return list({v.identity: v for v in known if update.is_rejected(v)}.values())


def _still_selected(
    snapshot: Snapshot, serving: Version, ours: ServicePort, rejected: Version
) -> str | None:
    """The rejected version's pods that the serving one's Service leads to, in words."""
    pods, served_by = snapshot.pods(rejected.backend), snapshot.pods(serving.backend)
    theirs = snapshot.service_port(rejected.backend)
    names = _in_both(ours, theirs) if theirs else []
    alike = same_request(serving.backend, rejected.backend)
    # Pods that are the serving version's own, or were asked something else, were not rejected.
    apart = pods.template != served_by.template if pods and served_by else alike
    if not apart:
        return None
    if pods and pods.labels:
        running = pods.desired and _selects(snapshot, serving, rejected)
        return messages.pods_named(names, rejected) if running else None
    if not (theirs and names) or theirs.service == ours.service:
        return None
    # Where it is the rejected version's Service that selects too much, these are the good pods.
    wider = theirs.selector != ours.selector and selects(theirs.selector, ours.selector)
    if wider or theirs.endpoints > ours.endpoints:
        return None
    return messages.pods_named(names, rejected)


def _selects(snapshot: Snapshot, version: Version, other: Version) -> bool:
    """Whether the version's Service is bound to lead to the other's pods, on the other's port."""
    ours, theirs = snapshot.service_port(version.backend), snapshot.service_port(other.backend)
    if ours is None or (theirs and theirs.target_port != ours.target_port):
        return False
    pods = snapshot.pods(other.backend)
    labels = {**(theirs.selector if theirs else {}), **(pods.labels if pods else {})}
    return selects(ours.selector, labels)


def selects(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """A Service with no selector selects nothing."""
    return bool(selector) and selector.items() <= labels.items()


def _in_both(one: ServicePort, other: ServicePort) -> list[str]:
    return sorted({pod for pod, _ in one.endpoints & other.endpoints})
