"""The workloads behind backends: watched by kind, and shown to decisions as Pods."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import AUTOSCALERS, DEPLOYMENTS, ApiCall, Kind, Object, dig, root_of
from rampgate.kube.informer import Informer
from rampgate.lifecycle.snapshot import Pods
from rampgate.spec.backend import Workload
from rampgate.spec.base import digest
from rampgate.spec.resources import Key

_STATEFUL_SETS = Kind("apps/v1", "StatefulSet", "statefulsets")
_INFERENCE_SERVICES = Kind("serving.kserve.io/v1beta1", "InferenceService", "inferenceservices")
_USUAL = {kind.name: kind for kind in (DEPLOYMENTS, _STATEFUL_SETS, _INFERENCE_SERVICES)}
_SCALING_FIELDS = {"replicas", "minReplicas", "maxReplicas", "scaleTarget", "scaleMetric"}
_REDISCOVER = 10

WorkloadKey = tuple[str, Key]
"""A kind's name, and an object of it."""


def template_of(item: Object) -> str:
    """A hash of what the pods run. A restart or a change of scale is no new version."""
    spec = dig(item, "spec", default={})
    if template := spec.get("template"):
        notes = dig(template, "metadata", "annotations", default={})
        kept = {name: text for name, text in notes.items() if not _marks_restart(name)}
        return digest([template.get("spec"), dig(template, "metadata", "labels"), kept])
    fields = spec.get("predictor") or spec
    return digest({name: value for name, value in fields.items() if name not in _SCALING_FIELDS})


def _marks_restart(annotation: str) -> bool:
    return annotation.lower().endswith(("restartedat", "restarted-at", "/last-reloaded-from"))


def is_settled(item: Object) -> bool:
    """Whether every pod that exists runs the current template."""
    status, generation = dig(item, "status", default={}), dig(item, "metadata", "generation")
    seen = status.get("observedGeneration")
    if isinstance(seen, int) and seen < generation:
        return False
    if "updatedReplicas" in status or dig(item, "spec", "template"):
        return bool(status.get("updatedReplicas", 0) >= status.get("replicas", 0))
    return True


def _summary(kind: Kind, item: Object) -> Object:
    """All that is kept of a workload, since a cluster may have thousands."""
    status = dig(item, "status", default={})
    conditions = {(c.get("type"), c.get("status")) for c in status.get("conditions") or ()}
    up = bool(conditions & {("Ready", "True"), ("Available", "True")})
    desired = dig(item, "spec", "replicas", default=1)
    counted = kind.api_version == "apps/v1" or "readyReplicas" in status
    uncounted = status.get("availableReplicas", status.get("replicas", desired))
    return {
        "metadata": {f: item["metadata"].get(f) for f in ("namespace", "name", "resourceVersion")},
        "template": template_of(item),
        "settled": is_settled(item),
        "desired": desired,
        "ready": status.get("readyReplicas", 0) if counted else uncounted * (up or not conditions),
    }


def _scale_target(item: Object) -> Object:
    return {"metadata": item["metadata"], "target": item["spec"]["scaleTargetRef"]}


@dataclass(frozen=True, slots=True)
class _Watched:
    cache: Informer
    scalable: bool


class WorkloadWatch:
    """A kind is watched, in all namespaces, from when a rollout first names it."""

    def __init__(self, api: AsyncKubeClient, changed: Callable[[WorkloadKey], None]) -> None:
        self._api, self._changed = api, changed
        self._kinds: dict[tuple[str, str], _Watched] = {}
        self._unknown: dict[tuple[str, str], tuple[float, str]] = {}
        self._rolled_out: dict[WorkloadKey, str] = {}
        self._autoscaled: dict[WorkloadKey, set[Key]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.autoscalers = Informer(api, AUTOSCALERS, self._autoscaler_changed, trim=_scale_target)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def pods(self, namespace: str, workload: Workload) -> Pods:
        try:
            watched = await self._watched(workload)
        except UserError as error:
            return Pods(problem=str(error))
        target, cache = (workload.kind, Key(namespace, workload.name)), watched.cache
        if not cache.listed:
            return Pods(problem=f"cannot list {cache.kind.plural}: {cache.problem}")
        if not (item := cache.get(target[1])):
            return Pods(problem=f"{workload.kind} {workload.name} does not exist")
        current = self._rolled_out.get(target) == item["template"]
        pods = Pods(item["template"], item["desired"], item["ready"] if current else 0)
        return replace(pods, autoscaled=target in self._autoscaled, scalable=watched.scalable)

    async def scale(self, namespace: str, workload: Workload, replicas: int) -> None:
        kind, key = (await self._watched(workload)).cache.kind, Key(namespace, workload.name)
        await self._api.send(kind.patch(key, {"spec": {"replicas": replicas}}, "scale"))

    async def _watched(self, workload: Workload) -> _Watched:
        usual = _USUAL.get(workload.kind)
        api_version = workload.api_version or (usual and usual.api_version)
        if not api_version:
            raise UserError(f"workload.apiVersion is needed for a {workload.kind}; add it")
        name = (api_version, workload.kind)
        if name not in self._kinds:
            kind, scalable = await self._discover(name)
            if name not in self._kinds:  # Another look may have come first.
                listener, trim = partial(self._workload_changed, kind), partial(_summary, kind)
                self._kinds[name] = _Watched(
                    Informer(self._api, kind, listener, trim=trim), scalable
                )
                self._tasks.append(asyncio.create_task(self._kinds[name].cache.follow()))
        await self._kinds[name].cache.tried.wait()
        return self._kinds[name]

    async def _discover(self, name: tuple[str, str]) -> tuple[Kind, bool]:
        """The kind, and whether it has a scale subresource."""
        asked, problem = self._unknown.get(name, (-_REDISCOVER, ""))
        if time.monotonic() - asked < _REDISCOVER:
            raise UserError(problem)
        api_version, kind = name
        found = await self._api.send(ApiCall("GET", root_of(api_version), missing_ok=True))
        kinds = {item["name"]: item["kind"] for item in found.get("resources", ())}
        for plural in kinds:
            if kinds[plural] == kind and "/" not in plural:
                return Kind(api_version, kind, plural), f"{plural}/scale" in kinds
        self._unknown[name] = (time.monotonic(), f"this cluster has no {kind} in {api_version}")
        raise UserError(self._unknown[name][1])

    def _workload_changed(self, kind: Kind, key: Key, _: object, item: Object | None) -> None:
        if item is None:
            self._rolled_out.pop((kind.name, key), None)
        elif item["settled"]:
            self._rolled_out[kind.name, key] = item["template"]
        self._changed((kind.name, key))

    def _autoscaler_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        if dig(before, "target") == dig(item, "target"):
            return
        for version in filter(None, (before, item)):
            target = (version["target"]["kind"], Key(key.namespace, version["target"]["name"]))
            owners = self._autoscaled.pop(target, set()) ^ {key}
            if owners:
                self._autoscaled[target] = owners
            self._changed(target)
