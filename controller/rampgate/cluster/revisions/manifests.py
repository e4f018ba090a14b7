"""A revision's objects, and what is read back from them.

They have no owner reference, by which a restore or a deletion would collect what serves, and none
of the template's own labels, by which Argo CD or Helm would prune them.
"""

import json

from rampgate.cluster.revisions.template import (
    CONTENT_FIELDS,
    Template,
    ports_of,
    restarts_of,
    with_config_maps,
)
from rampgate.kube.calls import (
    CONFIG_MAPS,
    DEPLOYMENTS,
    ROLLOUT_LABEL,
    SERVICES,
    Object,
    dig,
    label,
)
from rampgate.lifecycle.snapshot import Standing
from rampgate.spec.base import GROUP, MODEL_LABEL, REVISION_LABEL, digest
from rampgate.spec.resources import Key
from rampgate.spec.rollout import ContainerPort

STANDING_LABEL = f"{GROUP}/standing"
SINCE_LABEL = f"{GROUP}/since"
"""These two outlive a lost status. As annotations they would change a Deployment's generation."""
ORIGINALS_ANNOTATION = f"{GROUP}/config-maps"
"""The team's name of each ConfigMap, by the name of its copy, as JSON."""
RESTART_ANNOTATION = f"{GROUP}/restart"
"""A hash of the template's last restart that was passed on."""
_LONGEST_ORIGINAL = 180
_ONE_AT_A_TIME = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}


def _labels(rollout: Key, revision: str) -> Object:
    return {ROLLOUT_LABEL: rollout.name, REVISION_LABEL: revision}


def copy_names(template: Template) -> dict[str, str]:
    """By the name of the original."""
    names = {}
    for name in template.copied:
        stem = name if len(name) <= _LONGEST_ORIGINAL else digest(name)
        names[name] = f"{template.revision}-{stem}"
    return names


def config_maps(template: Template) -> list[Object]:
    metadata = {"labels": _labels(template.rollout, template.revision)}
    copies = []
    for original, name in copy_names(template).items():
        if item := template.copied[original]:
            content = {field: item[field] for field in CONTENT_FIELDS if field in item}
            key = template.rollout._replace(name=name)
            copies.append(CONFIG_MAPS.new(key, metadata, immutable=True, **content))
    return copies


def deployment(template: Template, surge_is_limited: bool) -> Object:
    """It has no pods until it is scaled. It selects by the revision alone, and its ReplicaSets
    have an owner, so the team's Deployment never takes them for its own."""
    rollout, revision, names = template.rollout, template.revision, copy_names(template)
    pod = with_config_maps(template.pod, names)
    pod["metadata"]["labels"] |= {REVISION_LABEL: revision, MODEL_LABEL: rollout.name}
    annotations = {
        ORIGINALS_ANNOTATION: json.dumps({copy: original for original, copy in names.items()}),
        RESTART_ANNOTATION: digest(restarts_of(pod)),
    }
    own = template.deployment["spec"]
    spec = {
        "replicas": 0,
        "selector": {"matchLabels": {REVISION_LABEL: revision}},
        "template": pod,
        "strategy": _ONE_AT_A_TIME if surge_is_limited else own["strategy"],
        "minReadySeconds": own.get("minReadySeconds", 0),
        "progressDeadlineSeconds": own["progressDeadlineSeconds"],
        "revisionHistoryLimit": 1,
    }
    metadata = {"labels": _labels(rollout, revision), "annotations": annotations}
    return DEPLOYMENTS.new(rollout._replace(name=revision), metadata, spec=spec)


def service(rollout: Key, revision: str, ports: tuple[ContainerPort, ...]) -> Object:
    by_number = {port.container_port: port for port in reversed(ports)}
    spec = {
        "selector": {REVISION_LABEL: revision},
        "ports": [
            {"name": port.name or f"unnamed-tcp-port-{number}", "port": number}
            for number, port in sorted(by_number.items())
        ],
    }
    metadata = {"labels": _labels(rollout, revision)}
    return SERVICES.new(rollout._replace(name=revision), metadata, spec=spec)


def restart(template: Template, revision: Object, surge_is_limited: bool) -> Object | None:
    """The patch that passes the template's restart on to a revision, if that is still to do. An
    annotation that is taken away again, as Flux and Helm do, restarts nothing."""
    restarts = restarts_of(template.pod)
    if not restarts or digest(restarts) == revision["restart"]:
        return None
    spec: Object = {"template": {"metadata": {"annotations": restarts}}}
    if surge_is_limited:
        spec["strategy"] = _ONE_AT_A_TIME
    return {"metadata": {"annotations": {RESTART_ANNOTATION: digest(restarts)}}, "spec": spec}


def marking(standing: Standing | None, now: float) -> Object:
    """The patch that notes a revision's standing on its Deployment."""
    since = standing and str(int(now))
    return {"metadata": {"labels": {STANDING_LABEL: standing, SINCE_LABEL: since}}}


def standing_of(revision: Object) -> tuple[Standing | None, float]:
    """With the time since which it has had it."""
    standing = next((each for each in Standing if each == label(revision, STANDING_LABEL)), None)
    since = label(revision, SINCE_LABEL) or ""
    return standing, float(since) if since.isdecimal() else 0.0


def trim(item: Object) -> Object:
    """All that is kept of a Deployment. A template is read when it changes."""
    if not label(item, REVISION_LABEL):
        return {"uid": item["metadata"]["uid"]}
    pod = item["spec"]["template"]
    return {
        "uid": item["metadata"]["uid"],
        "created": item["metadata"]["creationTimestamp"],
        "restart": dig(item, "metadata", "annotations", RESTART_ANNOTATION),
        "replicas": item["spec"]["replicas"],
        "ports": ports_of(pod),
        "pod_labels": pod["metadata"]["labels"],
    }


def template_of(revision: Object) -> Object:
    """The pod template of a revision's Deployment, as the team wrote it."""
    originals = json.loads(
        dig(revision, "metadata", "annotations", ORIGINALS_ANNOTATION, default="{}")
    )
    pod = with_config_maps(revision["spec"]["template"], originals)
    for name in (REVISION_LABEL, MODEL_LABEL):
        pod["metadata"]["labels"].pop(name, None)
    return pod
