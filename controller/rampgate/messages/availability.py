"""What is said of versions that cannot serve, and of clients that are not answered."""

from collections.abc import Sequence

from rampgate.evidence.client_counts import ClientCounts
from rampgate.messages.numbers import percent
from rampgate.spec.backend import Service
from rampgate.spec.quantities import roughly
from rampgate.spec.reasons import Reason
from rampgate.spec.state import Version
from rampgate.spec.status import OutageStatus, RollbackTarget, Status

# Why a version cannot serve.
UNREACHABLE = "no router can connect to it"


def no_service(service: Service) -> str:
    return f"the Service {service.name} does not exist"


def no_port(service: Service) -> str:
    return f"the Service {service.name} has no port {service.port}"


def no_endpoint(service: str, trouble: str | None) -> str:
    return f"the Service {service} has no ready endpoint{f' ({trouble})' if trouble else ''}"


def no_pods(version: Version, desired: int, trouble: str | None) -> str:
    workload = version.backend.workload
    assert workload, "only a workload has pods"
    lack = "has no ready pod" if desired else "is scaled to zero"
    return f"{workload.kind} {workload.name} {lack}{f' ({trouble})' if trouble else ''}"


def cannot_serve(version: Version, cause: str) -> str:
    return f"{version.name} cannot serve: {cause}"


def not_up_yet(version: Version, cause: str) -> str:
    return f"Nothing serves yet. {cannot_serve(version, cause)}."


def stands_in(stand_in: Version, serving: Version) -> str:
    return f"{stand_in.name} stands in for {serving.name}"


# An outage.
NO_READY_ROUTER = "no router pod is ready"

LABELS = {
    Reason.UNAVAILABLE: "Unavailable",
    Reason.CLIENTS_FAILING: "Clients failing",
    Reason.FAILED_OVER: "Failed over",
    Reason.RECOVERING: "Recovering",
}


def label(outage: OutageStatus) -> str:
    return LABELS.get(outage.reason, "Outage")


def headline(outage: OutageStatus) -> str:
    return {
        Reason.CLIENTS_FAILING: "Clients' requests are failing",
        Reason.FAILED_OVER: "Another version stands in for one that cannot serve",
        Reason.RECOVERING: "An outage has just passed",
    }.get(outage.reason, "Clients are not being answered")


def message_besides(status: Status) -> str | None:
    """For a screen that has begun with the outage. The status's message may be no more."""
    if status.outage and status.reason == status.outage.reason:
        last = status.state and status.state.rest
        return last.message if last else None
    return status.message


def warnings_besides(status: Status) -> list[str]:
    said = status.outage.message if status.outage else None
    return [warning for warning in status.warnings if warning != said]


def no_router(cause: str) -> str:
    return f"Clients are not being answered: {cause}."


def unavailable(
    version: Version, cause: str, scaled_down: Version | None, may_be_stale: bool
) -> str:
    way_out = "No other good version is running."
    if may_be_stale:
        way_out = "If another version served before the status was lost, spec.stable is stale."
    if scaled_down:
        name = scaled_down.name
        way_out = f"`rampgate rollback --to {name}` would scale {name} up and return to it."
    return f"Clients are not being answered. {cannot_serve(version, cause)}. {way_out}"


def clients_failing(failing: Sequence[tuple[Version, ClientCounts]]) -> str:
    return f"Clients' requests are failing: {'; '.join(_failures(*each) for each in failing)}."


def _failures(version: Version, counts: ClientCounts) -> str:
    requests = f"of its last {counts.total:,.0f} requests"
    if counts.failed >= counts.turned_away:
        share = percent(counts.failed / counts.total)
        return f"{version.name} gave a 5xx or no answer to {share} {requests}"
    share = percent((counts.failed + counts.turned_away) / counts.total)
    return f"{version.name} refused, or left waiting until the client gave up, {share} {requests}"


def failed_over(usual: Version, cause: str, stand_in: Version, may_be_stale: bool) -> str:
    facts = f"{cannot_serve(usual, cause)}. {stand_in.name} serves everyone until it can."
    if not may_be_stale:
        return facts
    return (
        f"{facts} If {stand_in.name} was promoted before the status was lost, spec.stable is "
        f"stale: name {stand_in.name} there."
    )


def diverted(usual: Version, previous: Version) -> str:
    return (
        f"{usual.name} cannot be connected to, so routers give its requests to {previous.name}. "
        f"Each request tries {usual.name} first."
    )


def recovering(usual: Version, stand_in: Version | None) -> str:
    if stand_in:
        return (
            f"{usual.name} can serve again. {stand_in.name} keeps the users until that has lasted "
            "a while."
        )
    return f"{usual.name} serves, and no trouble is seen now. The outage ends if that lasts."


def recovered(usual: Version, lasted: float) -> str:
    return f"The outage is over, after {roughly(lasted)}. {usual.name} serves."


def serving_deleted(deleted: Version, cause: str, target: Version) -> str:
    return (
        f"Going back to {target.name}: {cause}, and the spec no longer names {deleted.name}. "
        f"{deleted.name} is not rejected, so naming it as candidate starts a run."
    )


# An edit of the serving version's pods.


def serving_edited(serving: Version) -> str:
    return (
        f"The pod template of {serving.name} was edited while it served, so its users get pods "
        "that no run has tested. Undo the edit and release it as a candidate, or accept it with "
        "`rampgate promote --force --reason TEXT`."
    )


def edit_accepted(serving: Version) -> str:
    return f"{serving.name} serves with its edited pods, which a person has accepted."


# The version that a rollback would return to.


def rollback_outlook(target: RollbackTarget) -> str:
    if not target.can_serve:
        return f"A rollback would go to {target.name}, which cannot serve: {target.note}."
    return f"A rollback would go to {target.name}, which {target.note or 'has no known fault'}."


def rollback_note(status: Status) -> str | None:
    """Where a rollback would move users, unless a warning has said it."""
    target = status.rollback_target
    if not (target and status.phase in ("Progressing", "Holding", "Promoted")):
        return None
    outlook = rollback_outlook(target)
    return None if outlook in status.warnings else outlook


SCALED_DOWN = "must be scaled up first"
FAILING = "it is failing its requests"


def breach_unattended(target: Version, cause: str) -> str:
    return f"A guardrail is breached, and the rollback waits, since {cannot_serve(target, cause)}."
