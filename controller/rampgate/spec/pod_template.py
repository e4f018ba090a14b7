"""`router.podTemplate`: what a team may add to its routers' pod.

The template can place the pod and add to it. It cannot choose the image or the account, or reach
into the node. An admission policy keeps it to those who may create such a pod themselves.
"""

import json
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator

from rampgate.spec.base import GROUP, FieldError

CONTAINER = "router"
OWN_MOUNTS = {"tmp": "/tmp", "rampgate": "/var/run/rampgate"}
"""The routers' own volumes, and where they are."""
_MOST_BYTES = 64 * 2**10
_OWN_LABELS = tuple(f"app.kubernetes.io/{name}" for name in ("name", "component", "managed-by"))
_POD_FIELDS: dict[str, type] = {
    "affinity": dict,
    "containers": list,
    "dnsConfig": dict,
    "hostAliases": list,
    "imagePullSecrets": list,
    "nodeSelector": dict,
    "priorityClassName": str,
    "securityContext": dict,
    "tolerations": list,
    "topologySpreadConstraints": list,
    "volumes": list,
}
_CONTAINER_FIELDS: dict[str, type] = {
    "name": str,
    "env": list,
    "envFrom": list,
    "volumeMounts": list,
}
_SECURITY_FIELDS: dict[str, type] = {"runAsUser": int, "runAsGroup": int, "fsGroup": int}
_VOLUME_FIELDS: dict[str, type] = {"name": str} | dict.fromkeys(
    ("configMap", "csi", "downwardAPI", "emptyDir", "persistentVolumeClaim", "projected", "secret"),
    dict,
)
_FORMS = {dict: "a map", list: "a list", str: "text", int: "a whole number"}


def _checked(template: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(template, default=str)) > _MOST_BYTES:
        raise ValueError(f"is larger than {_MOST_BYTES // 1024} KiB")
    _check_fields("", template, {"metadata": dict, "spec": dict})
    _check_metadata(template.get("metadata", {}))
    pod = template.get("spec", {})
    _check_fields("spec.", pod, _POD_FIELDS)
    _check_fields("spec.securityContext.", pod.get("securityContext", {}), _SECURITY_FIELDS)
    _named_items("spec.imagePullSecrets", pod.get("imagePullSecrets", []))
    for path, volume in _named_items("spec.volumes", pod.get("volumes", []), OWN_MOUNTS):
        _check_fields(f"{path}.", volume, _VOLUME_FIELDS)
    for path, container in _named_items("spec.containers", pod.get("containers", [])):
        _check_container(path, container)
    return template


def _check_fields(path: str, given: dict[str, Any], allowed: dict[str, type]) -> None:
    for name, value in given.items():
        if name not in allowed:
            fields = ", ".join(allowed)
            raise FieldError(f"{path}{name}", f"cannot be set for routers; these can: {fields}")
        if type(value) is not allowed[name]:
            raise FieldError(f"{path}{name}", f"must be {_FORMS[allowed[name]]}")


def _check_metadata(metadata: dict[str, Any]) -> None:
    _check_fields("metadata.", metadata, {"labels": dict, "annotations": dict})
    for field, values in metadata.items():
        for name, value in values.items():
            path = f"metadata.{field}.{name}"
            if name in _OWN_LABELS or str(name).startswith(f"{GROUP}/"):
                raise FieldError(path, "is Rampgate's own; remove it")
            if not isinstance(value, str):
                raise FieldError(path, "must be text; put it in quotes")


def _check_container(path: str, container: dict[str, Any]) -> None:
    if container["name"] != CONTAINER:
        raise FieldError(f"{path}.name", f"must be {CONTAINER}, since no container can be added")
    _check_fields(f"{path}.", container, _CONTAINER_FIELDS)
    _named_items(f"{path}.env", container.get("env", []))
    for index, mount in enumerate(container.get("volumeMounts", [])):
        place = mount.get("mountPath") if isinstance(mount, dict) else None
        if not isinstance(place, str):
            raise FieldError(f"{path}.volumeMounts[{index}]", "needs a mountPath")
        if any(f"{place}/".startswith(f"{own}/") for own in OWN_MOUNTS.values()):
            raise FieldError(f"{path}.volumeMounts[{index}].mountPath", "is the router's own")


def _named_items(
    path: str, items: list[Any], reserved: Collection[str] = ()
) -> list[tuple[str, dict[str, Any]]]:
    """Each with its path."""
    found = {}
    for index, item in enumerate(items):
        name = item.get("name") if isinstance(item, dict) else None
        if not isinstance(name, str):
            raise FieldError(f"{path}[{index}]", "needs a name")
        if name in reserved or name in found:
            raise FieldError(f"{path}[{index}].name", f"{name} is taken; choose another")
        found[name] = f"{path}[{index}]", item
    return list(found.values())


PodTemplate = Annotated[dict[str, Any], AfterValidator(_checked)]


def variables_of(template: dict[str, Any] | None) -> frozenset[str]:
    """The names of those that a pod template gives the router's container, one by one."""
    containers = (template or {}).get("spec", {}).get("containers", ())
    own = (container for container in containers if container["name"] == CONTAINER)
    return frozenset(variable["name"] for each in own for variable in each.get("env", ()))
