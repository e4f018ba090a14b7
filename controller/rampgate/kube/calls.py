"""Calls to the API server as plain values, for the blocking and the asyncio client alike.

Objects stay JSON. The generated model classes cost a second to import, and drop the fields that
they do not know.
"""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from rampgate.errors import Unreachable, UserError
from rampgate.spec.base import API_VERSION, GROUP
from rampgate.spec.resources import Key

Object = dict[str, Any]
MANAGER = "rampgate"
ROLLOUT_LABEL = f"{GROUP}/rollout"
"""On the objects that are made for a rollout, and on each Service that leads to its routers."""
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
MOST_RETRIES = 10
"""How often kubectl tries again when the API server asks it to."""


class ApiRefused(UserError):
    """The API server answered, and said no."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True, slots=True)
class ApiCall:
    method: str
    path: str
    body: Object | None = None
    content_type: str = "application/json"
    missing_ok: bool = False
    """A 404 is an empty answer, not a refusal."""

    @property
    def content(self) -> bytes | None:
        return None if self.body is None else json.dumps(self.body).encode()

    def answer(self, code: int, data: bytes) -> Object:
        if code < 300:
            found: Object = json.loads(data)
            return found
        if code == 404 and self.missing_ok:
            return {}
        raise failure(code, data)


def failure(code: int, data: bytes) -> UserError:
    try:
        message = str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        message = data[:300].decode(errors="replace").strip()
    if code == 401:
        return ApiRefused(code, f"the cluster does not accept your credentials ({message})")
    if code == 500 and message.startswith("failed to create typed patch object"):
        return ApiRefused(422, message)  # A server-side apply with a field that the kind lacks.
    if code == 429 or code >= 500:
        return Unreachable(f"the Kubernetes API answered {code}: {message}")
    return ApiRefused(code, message)


@dataclass(frozen=True, slots=True)
class Kind:
    """One kind of object. An empty namespace means all of them, or that the kind has none."""

    api_version: str
    name: str
    plural: str

    def path(self, namespace: str = "", *parts: str, **query: object) -> str:
        scope = ("namespaces", namespace) if namespace else ()
        steps = (quote(step, safe="") for step in (*scope, self.plural, *parts) if step)
        given = urlencode({name: value for name, value in query.items() if value})
        return "/".join((root_of(self.api_version), *steps)) + (f"?{given}" if given else "")

    def new(self, key: Key, metadata: Object | None = None, **fields: Any) -> Object:
        named = {field: value for field, value in key._asdict().items() if value}
        head = {"apiVersion": self.api_version, "kind": self.name}
        return head | {"metadata": named | (metadata or {})} | fields

    def get(self, key: Key, subresource: str = "") -> ApiCall:
        return ApiCall("GET", self.path(*key, subresource), missing_ok=True)

    def list(self, namespace: str = "", **query: object) -> ApiCall:
        return ApiCall("GET", self.path(namespace, **query))

    def create(self, body: Object) -> ApiCall:
        namespace = body["metadata"].get("namespace", "")
        return ApiCall("POST", self.path(namespace, fieldManager=MANAGER), body)

    def replace(self, body: Object, subresource: str = "") -> ApiCall:
        """Refused with 409 unless the body's resourceVersion is the current one."""
        return ApiCall("PUT", self.path(*key_of(body), subresource, fieldManager=MANAGER), body)

    def patch(self, key: Key, changes: Object, subresource: str = "") -> ApiCall:
        """A JSON merge patch. A resourceVersion in it guards the write."""
        path = self.path(*key, subresource, fieldManager=MANAGER)
        return ApiCall("PATCH", path, changes, "application/merge-patch+json")

    def apply(self, body: Object) -> ApiCall:
        """Server-side apply: fields that others have added stay."""
        path = self.path(*key_of(body), fieldManager=MANAGER, force="true")
        return ApiCall("PATCH", path, body, "application/apply-patch+yaml")

    def delete(self, key: Key) -> ApiCall:
        return ApiCall("DELETE", self.path(*key), missing_ok=True)


def root_of(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def key_of(item: Object) -> Key:
    return Key(item["metadata"].get("namespace", ""), item["metadata"]["name"])


def dig(item: Object | None, *path: str, default: Any = None) -> Any:
    """The value at a path of fields, any of which may be absent."""
    value: Any = item
    for field in path:
        value = value.get(field) if isinstance(value, dict) else None
    return default if value is None else value


def label(item: Object | None, name: str) -> str | None:
    value: str | None = dig(item, "metadata", "labels", name)
    return value


def version_guard(item: Object) -> Object:
    """The metadata that makes a write fail if the object has changed since it was read."""
    return {"resourceVersion": item["metadata"]["resourceVersion"]}


ROLLOUTS = Kind(API_VERSION, "ModelRollout", "modelrollouts")
POLICIES = Kind(API_VERSION, "RolloutPolicy", "rolloutpolicies")
CLUSTER_POLICIES = Kind(API_VERSION, "ClusterRolloutPolicy", "clusterrolloutpolicies")
PODS = Kind("v1", "Pod", "pods")
SERVICES = Kind("v1", "Service", "services")
CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps")
DEPLOYMENTS = Kind("apps/v1", "Deployment", "deployments")
AUTOSCALERS = Kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
