"""The commits that take a declared Service off the routers, with no request failed."""

import json

from rampgate.cluster import repointing
from rampgate.cluster.revisions.manifests import ORIGINALS_ANNOTATION, template_of
from rampgate.cluster.revisions.template import CONTENT_FIELDS
from rampgate.cluster.routers.ports import RouterPorts
from rampgate.cluster.services import listed_ports, selector_in
from rampgate.errors import UserError
from rampgate.kube.calls import CONFIG_MAPS, DEPLOYMENTS, Object, dig, key_of
from rampgate.kube.rollouts import KubeRollouts
from rampgate.messages import adoption as messages
from rampgate.spec.resources import Key
from rampgate.spec.rollout import DeclaredRollout


def commits(
    cluster: KubeRollouts,
    key: Key,
    spec: DeclaredRollout,
    declared: list[Object],
    ports: RouterPorts,
    theirs: tuple[Object, int],
) -> list[str]:
    """`theirs` is the serving version's Service and port."""
    steps = []
    selector = selector_in(theirs[0])
    model_targets: set[int | str] = set()
    if spec.workload_ref:
        revision = _deployment(cluster, key_of(theirs[0]))
        template = _deployment(cluster, key._replace(name=spec.workload_ref.name))
        steps.append(_restoring(cluster, template, revision, spec.replicas))
        selector = dig(template, "spec", "selector", "matchLabels") or dig(
            template_of(revision), "metadata", "labels"
        )
        model_targets = _targets_in(revision)
    moves = []
    for service in declared:
        present = listed_ports(service)
        moved = repointing.ports_to_serving(service, ports, theirs)
        pairs = zip(present, moved, strict=True)
        moved = [old if old["targetPort"] in model_targets else new for old, new in pairs]
        fields = messages.service_fields(selector, moved if moved != present else ())
        moves.append(messages.restore_selector(key_of(service).name, fields))
    last = messages.delete_rollout(key.namespace, key.name, spec.workload_ref is not None)
    return [*steps, "\n".join(moves), last]


def _deployment(cluster: KubeRollouts, key: Key) -> Object:
    if not (found := cluster.api.send(DEPLOYMENTS.get(key))):
        raise UserError(f"the Deployment {key.name} does not exist, so there is no way back to it")
    return found


def _restoring(
    cluster: KubeRollouts, template: Object, revision: Object, replicas: int | None
) -> str:
    count = max(replicas or 0, revision["spec"]["replicas"], 1)
    names = key_of(template).name, key_of(revision).name
    lines = [messages.restore_template(*names, count, template_of(revision))]
    originals = dig(revision, "metadata", "annotations", ORIGINALS_ANNOTATION, default="{}")
    for copy, original in json.loads(originals).items():
        if _content(cluster, copy) != _content(cluster, original):
            lines.append(messages.restore_config_map(original, copy))
    return "\n".join(lines)


def _content(cluster: KubeRollouts, name: str) -> list[object]:
    found = cluster.api.send(CONFIG_MAPS.get(Key(cluster.namespace, name)))
    return [found.get(field) for field in CONTENT_FIELDS]


def _targets_in(deployment: Object) -> set[int | str]:
    """The numbers and names of its container ports."""
    containers = deployment["spec"]["template"]["spec"]["containers"]
    ports = [port for container in containers for port in container.get("ports", ())]
    return {port[field] for port in ports for field in ("name", "containerPort") if field in port}
