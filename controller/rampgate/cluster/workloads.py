"""The workloads behind backends: watched by kind, and shown to decisions as Pods."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import AUTOSCALERS, ApiCall, Kind, Object, dig, root_of
from rampgate.kube.informer import Informer
from rampgate.lifecycle.snapshot import Pods
from rampgate.spec.backend import Workload
from rampgate.spec.base import digest
from rampgate.spec.resources import Key

_API_VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "InferenceService": "serving.kserve.io/v1beta1",
}
_SCALING_FIELDS = {"replicas", "minReplicas", "maxReplicas", "scaleTarget", "scaleMetric"}
_REDISCOVER_SECONDS = 10

WorkloadKey = tuple[str, Key]
"""A kind's name, and an object of it."""


class WorkloadWatch:
    """A kind is watched, in all namespaces, from when a rollout first names it."""

    def __init__(self, api: AsyncKubeClient, changed: Callable[[WorkloadKey], None]) -> None:
        self._api = api
        self._changed = changed
        self._informers: dict[tuple[str, str], Informer] = {}
        self._scalable: set[Kind] = set()
        self._missing_at: dict[tuple[str, str], float] = {}
        self._rolled_out: dict[WorkloadKey, str] = {}
        self.autoscalers = Informer(
            api, AUTOSCALERS, self._autoscaler_changed, trim=_trim_autoscaler, index=_scaled_by
        )

    async def close(self) -> None:
        await asyncio.gather(*(informer.stop() for informer in self._informers.values()))

    async def pods(self, namespace: str, workload: Workload) -> Pods:
        try:
            informer = await self._informer(workload)
        except UserError as error:
            return Pods(problem=str(error))
        if not informer.listed:
            return Pods(problem=f"cannot list {informer.kind.plural}: {informer.problem}")
        key = Key(namespace, workload.name)
        if not (item := informer.get(key)):
            return Pods(problem=f"{workload.kind} {workload.name} does not exist")
        current = self._rolled_out.get((workload.kind, key)) == item["template"]
        ready = item["ready"] if current else 0
        autoscaled = bool(self.autoscalers.keys_with((workload.kind, key)))
        scalable = informer.kind in self._scalable
        labels = item["pod_labels"]
        return Pods(item["template"], item["desired"], ready, autoscaled, scalable, labels=labels)

    async def scale(self, namespace: str, workload: Workload, replicas: int) -> None:
        kind = (await self._informer(workload)).kind
        changes = {"spec": {"replicas": replicas}}
        await self._api.send(kind.patch(Key(namespace, workload.name), changes, "scale"))

    async def _informer(self, workload: Workload) -> Informer:
        api_version = workload.api_version or _API_VERSIONS.get(workload.kind)
        if not api_version:
            raise UserError(f"workload.apiVersion is needed for a {workload.kind}; add it")
        name = (api_version, workload.kind)
        if name not in self._informers:
            kind = await self._discover(*name)
            listener = partial(self._workload_changed, kind)
            informer = Informer(self._api, kind, listener, trim=partial(_trim, kind))
            self._informers.setdefault(name, informer).start()  # Another look may have come first.
        await self._informers[name].tried.wait()
        return self._informers[name]

    async def _discover(self, api_version: str, name: str) -> Kind:
        missing_at = self._missing_at.get((api_version, name), -math.inf)
        if time.monotonic() - missing_at >= _REDISCOVER_SECONDS:
            found = await self._api.send(ApiCall("GET", root_of(api_version), missing_ok=True))
            kinds = {item["name"]: item["kind"] for item in found.get("resources", ())}
            for plural in kinds:
                if kinds[plural] == name and "/" not in plural:
                    kind = Kind(api_version, name, plural)
                    if f"{plural}/scale" in kinds:
                        self._scalable.add(kind)
                    return kind
            self._missing_at[api_version, name] = time.monotonic()
        raise UserError(f"this cluster has no {name} in {api_version}")

    def _workload_changed(self, kind: Kind, key: Key, _: object, item: Object | None) -> None:
        if item is None:
            self._rolled_out.pop((kind.name, key), None)
        elif item["rolled_out"]:
            self._rolled_out[kind.name, key] = item["template"]
        self._changed((kind.name, key))

    def _autoscaler_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        for workload in {*_scaled_by(key, before)} ^ {*_scaled_by(key, item)}:
            self._changed(workload)


def template_of(item: Object) -> str:
    """A hash of what the pods run. A restart or a change of scale is no new version."""
    spec = dig(item, "spec", default={})
    if template := spec.get("template"):
        annotations = dig(template, "metadata", "annotations", default={})
        kept = {name: text for name, text in annotations.items() if not _marks_restart(name)}
        return digest([template.get("spec"), dig(template, "metadata", "labels"), kept])
    fields = spec.get("predictor") or spec
    return digest({name: value for name, value in fields.items() if name not in _SCALING_FIELDS})


def _marks_restart(annotation: str) -> bool:
    return annotation.lower().endswith(("restartedat", "restarted-at", "/last-reloaded-from"))


def is_rolled_out(item: Object) -> bool:
    """Whether every pod that exists runs the current template."""
    status = dig(item, "status", default={})
    seen = status.get("observedGeneration")
    if isinstance(seen, int) and seen < dig(item, "metadata", "generation"):
        return False
    if "updatedReplicas" in status or dig(item, "spec", "template"):
        return bool(status.get("updatedReplicas", 0) >= status.get("replicas", 0))
    return True


def _trim(kind: Kind, item: Object) -> Object:
    """All that is kept of a workload, since a cluster may have thousands."""
    desired = dig(item, "spec", "replicas", default=1)
    return {
        "template": template_of(item),
        "pod_labels": {**dig(item, "spec", "template", "metadata", "labels", default={})},
        "rolled_out": is_rolled_out(item),
        "desired": desired,
        "ready": _ready_pods(kind, dig(item, "status", default={}), desired),
    }


def _ready_pods(kind: Kind, status: Object, desired: int) -> object:
    """A custom kind may not count them, and then its conditions speak for all of its pods."""
    conditions = {(c.get("type"), c.get("status")) for c in status.get("conditions") or ()}
    if kind.api_version == "apps/v1" or "readyReplicas" in status:
        return status.get("readyReplicas", 0)
    if conditions and not conditions & {("Ready", "True"), ("Available", "True")}:
        return 0
    return status.get("availableReplicas", status.get("replicas", desired))


def _trim_autoscaler(item: Object) -> Object:
    return {"target": item["spec"]["scaleTargetRef"]}


def _scaled_by(key: Key, autoscaler: Object | None) -> list[WorkloadKey]:
    target = dig(autoscaler, "target")
    return [(target["kind"], Key(key.namespace, target["name"]))] if target else []
