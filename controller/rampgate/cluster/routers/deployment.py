"""A routers' Deployment as the watch keeps it, and what its pods can be relied on to have.

A Secret, a variable or a port comes with a rolling restart. Until the last old pod has gone, no
traffic may depend on it. Each is a "provision", written as a word such as `variable:KEY`.
"""

from collections.abc import Iterable

from rampgate.cluster.routers import manifests
from rampgate.cluster.routers.ports import RouterPorts, ports_in
from rampgate.cluster.workloads import is_rolled_out
from rampgate.kube.calls import Object, dig
from rampgate.messages import adoption as messages
from rampgate.spec.base import GROUP
from rampgate.spec.pod_template import variables_of

PROVISIONS_ANNOTATION = f"{GROUP}/mounted"
"""The provisions that all of its pods had when the Deployment was last written."""


def provisions(
    secrets: Iterable[str], variables: Iterable[str] = (), ports: RouterPorts | None = None
) -> frozenset[str]:
    """A Secret's is its NAME/KEY alone, as release 0.1.0 wrote it."""
    words = {*secrets, *(f"variable:{name}" for name in variables)}
    return frozenset(words | (_port_words(ports) - _port_words(RouterPorts()) if ports else set()))


def _port_words(ports: RouterPorts) -> set[str]:
    return {
        *(f"proxy:{number}" for number in ports.proxied),
        *(f"relay:{number}" for number in ports.relayed),
        *(f"name:{name}" for name, _ in ports.names),
    }


def awaiting(provision: str) -> str:
    kind, _, name = provision.rpartition(":")
    return messages.restarting_for(kind or "secret", name)


def trim(deployment: Object) -> Object:
    rolled_out = is_rolled_out(deployment)
    template = deployment["spec"]["template"]
    ports = ports_in(deployment)
    secrets = manifests.mounted_in(deployment)
    in_template = provisions(secrets, variables_of(template), ports)
    notes = dig(deployment, "metadata", "annotations", default={})
    noted = notes.get(PROVISIONS_ANNOTATION, "").split()
    conditions = dig(deployment, "status", "conditions", default=())
    failures = (each.get("message") for each in conditions if each["type"] == "ReplicaFailure")
    return {
        "replicas": deployment["spec"]["replicas"],
        "ready": dig(deployment, "status", "readyReplicas", default=0),
        "rolled_out": rolled_out and "observedGeneration" in deployment.get("status", ()),
        "ports": ports,
        "secrets": secrets,
        "provided": in_template if rolled_out else in_template.intersection(noted),
        "failure": next(failures, None),
        "release": notes.get(manifests.RELEASE_ANNOTATION),
        "settings": notes.get(manifests.SETTINGS_ANNOTATION),
        "left": bool(dig(template, "metadata", "annotations", manifests.LAST_STATUS_ANNOTATION)),
    }
