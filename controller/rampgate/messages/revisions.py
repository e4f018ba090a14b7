"""What is said of a rollout's template and its revisions."""

from collections.abc import Sequence

from rampgate.messages.numbers import listed
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key
from rampgate.spec.rollout import ContainerPort
from rampgate.spec.state import Version

MONITORING_LABEL = f"{GROUP}/monitoring-only"
"""On a Service, with the value "true": it may select a candidate's pods, as it has no clients."""
NAME_TOO_LONG = "metadata.name: also labels the revisions, so it may have at most 63 characters"


# Why the template makes no revision.


def template_missing(name: str) -> str:
    return f"spec.workloadRef: there is no Deployment {name}; apply it"


def template_is_rampgates(name: str) -> str:
    return (
        f"spec.workloadRef: the Deployment {name} has the label {GROUP}/rollout, which marks what "
        "Rampgate has made; name your own Deployment, or take the label off"
    )


def config_map_missing(template: str, name: str) -> str:
    return f"spec.workloadRef: the pods of {template} need the ConfigMap {name}; apply it"


def no_such_port(template: str, port: int | str | None, ports: Sequence[ContainerPort]) -> str:
    if not ports:
        return (
            f"spec.port: the pods of {template} declare no TCP port; "
            "add a containerPort, or write its number here"
        )
    known = listed([each.name or str(each.container_port) for each in ports])
    return f"spec.port: the pods of {template} have no port {port}, only {known}; name one of those"


def template_unreadable(name: str, error: Exception) -> str:
    return f"the Deployment {name} or its ConfigMaps cannot be read: {error}"


def cannot_make(revision: str, refusal: str) -> str:
    return f"spec.workloadRef: the cluster refuses the revision {revision}: {refusal}"


def name_taken(kind: str, name: str) -> str:
    return f"the {kind} {name} is not Rampgate's; rename it"


# Why it does not count yet.


def settling(template: str) -> str:
    return f"the template {template} has just changed, and counts once it has stood a few seconds"


def paused(template: str) -> str:
    return f"the template {template} is paused; `kubectl rollout resume` lets its changes count"


def being_made(revision: str) -> str:
    return f"the revision {revision} is being made"


# Runs.


def template_has_pods(template: str) -> str:
    return (
        f"The template {template} has pods of its own, which take each change untested. "
        "Once your Service leads to the routers, set its replicas to 0."
    )


def exposed(rollout: Key, services: Sequence[str], candidate: str) -> str:
    return (
        f"the Service{'s' if len(services) > 1 else ''} {listed(services)} would send clients "
        f"straight to the pods of {candidate}; select `app.kubernetes.io/component: router` and "
        f"`{GROUP}/rollout: {rollout.name}` there, or, if only monitors call it, label it "
        f'`{MONITORING_LABEL}: "true"`'
    )


def pinned(revision: str, service: str) -> str:
    return (
        f"{revision} keeps its pods, since the Service {service} sends its clients straight to "
        "them. No release or rollback moves those clients."
    )


def serves_untested(revision: Version) -> str:
    return f"{revision.name} serves, with no run."


def template_returned(number: int, serving: Version) -> str:
    return f"Run {number} ended: the template is that of {serving.name} again."


def reverted(serving: Version, target: Version, by_template: bool) -> str:
    if by_template:
        return f"Rolled back from {serving.name}: the template is that of {target.name} again."
    return (
        f"Rolled back from {serving.name}: the spec is again the one that promoted {target.name}."
    )
