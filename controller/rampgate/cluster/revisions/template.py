"""The team's Deployment and its ConfigMaps, and which revision they make.

A revision's name is a hash of all that its pods run with. So the same commit always makes the
same revision, and the controller and `rampgate wait` each work it out for themselves.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from rampgate.cluster.workloads import marks_restart
from rampgate.errors import UserError
from rampgate.kube.calls import (
    CONFIG_MAPS,
    DEPLOYMENTS,
    ROLLOUT_LABEL,
    ApiRefused,
    Object,
    dig,
    label,
)
from rampgate.kube.client import KubeClient
from rampgate.lifecycle.revision_names import revision_name
from rampgate.messages import revisions as messages
from rampgate.spec.base import GROUP, digest
from rampgate.spec.resources import Key
from rampgate.spec.rollout import ContainerPort
from rampgate.spec.status import TemplateStatus

SHARED_ANNOTATION = f"{GROUP}/shared"
"""On a ConfigMap, with the value "true": all revisions read it as it is, and none has a copy."""
SHARED_LIST_ANNOTATION = f"{GROUP}/shared-config-maps"
"""On the template: the names of further such ConfigMaps, with commas between them."""
_KEPT_BY_THE_CLUSTER = {"kube-root-ca.crt", "openshift-service-ca.crt"}
CONTENT_FIELDS = ("data", "binaryData")


@dataclass(frozen=True)
class Template:
    rollout: Key
    deployment: Object
    config_maps: Mapping[str, Object]
    """By name, all that `config_map_names` gives. One that does not exist is empty."""

    @property
    def name(self) -> str:
        return str(self.deployment["metadata"]["name"])

    @property
    def generation(self) -> int:
        return int(self.deployment["metadata"]["generation"])

    @property
    def pod(self) -> Object:
        pod: Object = self.deployment["spec"]["template"]
        return pod

    @cached_property
    def copied(self) -> dict[str, Object]:
        """The ConfigMaps that belong to a revision. An absent one stays absent for it."""
        return {
            name: item
            for name, item in self.config_maps.items()
            if dig(item, "metadata", "annotations", SHARED_ANNOTATION) != "true"
        }

    @cached_property
    def revision(self) -> str:
        metadata = dig(self.pod, "metadata", default={})
        annotations = metadata.get("annotations", {}).items()
        lasting = {name: text for name, text in annotations if not marks_restart(name)}
        uses = [use for use in config_map_uses(self.pod) if use["name"] in self.copied]
        contents = [_content_used(use, self.copied[use["name"]]) for use in uses]
        parts = [self.pod["spec"], metadata.get("labels"), lasting, contents]
        return revision_name(self.rollout, digest([self.rollout.name, parts]))

    @property
    def status(self) -> TemplateStatus:
        revision = None if self.problem else self.revision
        return TemplateStatus(name=self.name, generation=self.generation, revision=revision)

    @cached_property
    def problem(self) -> str | None:
        """Why it makes no revision."""
        if label(self.deployment, ROLLOUT_LABEL):
            return messages.template_is_rampgates(self.name)
        for use in config_map_uses(self.pod):
            if self.copied.get(use["name"]) == {} and not use.get("optional"):
                return messages.config_map_missing(self.name, use["name"])
        return None


def read_template_status(api: KubeClient, rollout: Key, name: str) -> TemplateStatus:
    """What a status must say if it is to speak of the template as it is now."""
    try:
        if not (deployment := api.send(DEPLOYMENTS.get(rollout._replace(name=name)))):
            return TemplateStatus(name=name)
        names = config_map_names(deployment)
        found = {each: api.send(CONFIG_MAPS.get(rollout._replace(name=each))) for each in names}
    except ApiRefused as error:
        raise UserError(messages.template_unreadable(name, error)) from None
    return Template(rollout, deployment, found).status


def config_map_names(deployment: Object) -> list[str]:
    """Those that the pods use, less those that are known to be shared without reading them."""
    listed = dig(deployment, "metadata", "annotations", SHARED_LIST_ANNOTATION, default="")
    shared = {name.strip() for name in listed.split(",")} | _KEPT_BY_THE_CLUSTER
    return sorted({use["name"] for use in config_map_uses(deployment["spec"]["template"])} - shared)


def config_map_uses(pod: Object) -> Iterator[Object]:
    """Each reference to a ConfigMap in a pod template. They all have `name` and `optional`."""
    found = []
    for volume in pod["spec"].get("volumes", ()):
        sources = dig(volume, "projected", "sources", default=())
        found += [source.get("configMap") for source in (volume, *sources)]
    for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
        found += [each.get("configMapRef") for each in container.get("envFrom", ())]
        found += [dig(each, "valueFrom", "configMapKeyRef") for each in container.get("env", ())]
    return (use for use in found if use and use.get("name"))


def with_config_maps(pod: Object, names: Mapping[str, str]) -> Object:
    """A copy of the pod template in which those ConfigMaps have other names."""
    renamed = copy.deepcopy(pod)
    for use in config_map_uses(renamed):
        use["name"] = names.get(use["name"], use["name"])
    return renamed


def _content_used(use: Object, config_map: Object) -> Object:
    """A key that the pod does not read is no part of the revision."""
    keys = [use["key"]] if "key" in use else [item["key"] for item in use.get("items", ())]
    return {
        key: [field, value]
        for field in CONTENT_FIELDS
        for key, value in dig(config_map, field, default={}).items()
        if key in keys or not keys
    }


def restarts_of(pod: Object) -> dict[str, str]:
    """The annotations by which `kubectl rollout restart` and its like replace pods."""
    annotations = dig(pod, "metadata", "annotations", default={})
    return {name: text for name, text in annotations.items() if marks_restart(name)}


def ports_of(pod: Object) -> tuple[ContainerPort, ...]:
    """The TCP ports of the containers, and then of the sidecars."""
    initial = pod["spec"].get("initContainers", ())
    sidecars = (each for each in initial if each.get("restartPolicy") == "Always")
    return distinct_ports(
        *(
            ContainerPort(name=port.get("name"), container_port=port["containerPort"])
            for container in (*pod["spec"]["containers"], *sidecars)
            for port in container.get("ports", ())
            if port.get("protocol", "TCP") == "TCP"
        )
    )


def distinct_ports(*ports: ContainerPort) -> tuple[ContainerPort, ...]:
    """Of two ports with one name the first keeps it, as a Service's `targetPort` has it."""
    kept: list[ContainerPort] = []
    for port in ports:
        is_named = port.name and all(port.name != each.name for each in kept)
        if is_named:
            kept.append(port)
        elif all(port.container_port != each.container_port for each in kept):
            kept.append(port.replace(name=None))
    return tuple(kept)
