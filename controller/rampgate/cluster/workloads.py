"""The workloads behind backends: watched by kind, and shown to decisions as Pods."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rampgate.cluster.pods import PodList, PodLister, one_line, selector_text
from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import AUTOSCALERS, ApiCall, Kind, Object, dig, root_of
from rampgate.kube.informer import Informer
from rampgate.lifecycle.snapshot import Pods
from rampgate.spec.backend import Workload
from rampgate.spec.base import REVISION_LABEL, digest
from rampgate.spec.resources import Key

_API_VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "InferenceService": "serving.kserve.io/v1beta1",
}
_SCALING_FIELDS = {"replicas", "minReplicas", "maxReplicas", "scaleTarget", "scaleMetric"}
_REDISCOVER_SECONDS = 10
_KSERVE_COMPONENTS = ("predictor", "transformer", "explainer")
_KSERVE_SECONDS = 5
"""How long KServe is given to notice an edit. Until it does, its status speaks of the old pods."""

WorkloadKey = tuple[str, Key]
"""A kind's name, and an object of it."""


class _Scaled(NamedTuple):
    """A change of scale that the watch, or the workload's controller, has yet to show."""

    version: int
    replicas: int
    before: int
    """The most pods that it may still be starting for an earlier scale."""


class WorkloadWatch:
    """A kind is watched, in all namespaces, from when a rollout first names it."""

    def __init__(self, api: AsyncKubeClient, changed: Callable[[WorkloadKey], None]) -> None:
        self._api = api
        self._changed = changed
        self._informers: dict[tuple[str, str], Informer] = {}
        self._scalable: set[Kind] = set()
        self._missing_at: dict[tuple[str, str], float] = {}
        self._rolled_out: dict[WorkloadKey, str] = {}
        self._scaled: dict[WorkloadKey, _Scaled] = {}
        self._lister = PodLister(api)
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
            return Pods(problem=f"{workload.kind} {workload.name} does not exist", missing=True)
        current = self._rolled_out.get((workload.kind, key)) == item["template"]
        ready = item["ready"] if current else 0
        scaled = self._unobserved_scale((workload.kind, key), item)
        desired = scaled.replicas if scaled and _version(item) < scaled.version else item["desired"]
        is_revision = REVISION_LABEL in item["pod_labels"]
        listed = PodList()
        if item["selector"] and (is_revision or item["ready"] < desired):
            version = f"{_version(item)}/{desired}"
            listed = await self._lister.list(namespace, item["selector"], version, desired)
        live = max(listed.live, item["live"], scaled.before if scaled else 0)
        surplus = max(live - desired, 0) + max(listed.terminating, item["terminating"])
        trouble = listed.trouble or item["trouble"] if ready < desired else None
        return Pods(
            item["template"],
            desired,
            ready,
            autoscaled=bool(self.autoscalers.keys_with((workload.kind, key))),
            scalable=informer.kind in self._scalable,
            labels=item["pod_labels"],
            surplus=None if listed.problem else surplus,
            trouble=trouble or listed.problem,
            former_template=item["former_template"],
            rolling=item["ready"] - ready,
        )

    async def scale(self, namespace: str, workload: Workload, replicas: int) -> None:
        informer, key = await self._informer(workload), Key(namespace, workload.name)
        before = dig(informer.get(key), "desired", default=0)
        if earlier := self._scaled.get((workload.kind, key)):
            before = max(before, earlier.before, earlier.replicas)
        changes = {"spec": {"replicas": replicas}}
        scale = await self._api.send(informer.kind.patch(key, changes, "scale"))
        self._scaled[workload.kind, key] = _Scaled(_version(scale), replicas, before)

    def _unobserved_scale(self, workload: WorkloadKey, item: Object) -> _Scaled | None:
        scaled = self._scaled.get(workload)
        if scaled and _version(item) >= scaled.version and item["observed"]:
            del self._scaled[workload]
        return self._scaled.get(workload)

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

    def _workload_changed(
        self, kind: Kind, key: Key, before: Object | None, item: Object | None
    ) -> None:
        if item is None:
            self._rolled_out.pop((kind.name, key), None)
            self._scaled.pop((kind.name, key), None)
            self._lister.forget(key.namespace, dig(before, "selector"))
        elif kind.name == "InferenceService" and before and before["template"] != item["template"]:
            asyncio.get_running_loop().call_later(_KSERVE_SECONDS, self._look_again, kind, key)
        elif item["rolled_out"]:
            self._rolled_out[kind.name, key] = item["template"]
        self._changed((kind.name, key))

    def _look_again(self, kind: Kind, key: Key) -> None:
        if item := self._informers[kind.api_version, kind.name].get(key):
            self._workload_changed(kind, key, item, item)

    def _autoscaler_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        for workload in {*_scaled_by(key, before)} ^ {*_scaled_by(key, item)}:
            self._changed(workload)


def template_of(item: Object) -> str:
    """A hash of what the pods run. A restart or a change of scale is no new version."""
    spec = dig(item, "spec", default={})
    if template := spec.get("template"):
        annotations = dig(template, "metadata", "annotations", default={})
        kept = {name: text for name, text in annotations.items() if not marks_restart(name)}
        return digest([template.get("spec"), dig(template, "metadata", "labels"), kept])
    if spec.get("transformer") or spec.get("explainer"):
        return digest([_less_scaling(spec.get(name) or {}) for name in _KSERVE_COMPONENTS])
    return digest(_less_scaling(spec.get("predictor") or spec))


def _former_template_of(item: Object) -> str | None:
    """Release 0.1.0 knew an InferenceService by its predictor alone."""
    predictor = dig(item, "spec", "predictor")
    former = digest(_less_scaling(predictor)) if predictor else None
    return former if former and former != template_of(item) else None


def _less_scaling(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if name not in _SCALING_FIELDS}


def marks_restart(annotation: str) -> bool:
    return annotation.lower().endswith(("restartedat", "restarted-at", "/last-reloaded-from"))


def is_rolled_out(item: Object) -> bool:
    """Whether every pod that exists runs the current template."""
    status = dig(item, "status", default={})
    if dig(item, "spec", "predictor"):
        return _kserve_is_rolled_out(status)
    if not _is_observed(item):
        return False
    if "updatedReplicas" in status or dig(item, "spec", "template"):
        return bool(status.get("updatedReplicas", 0) >= status.get("replicas", 0))
    return True


def _is_observed(item: Object) -> bool:
    seen = dig(item, "status", "observedGeneration")
    return not isinstance(seen, int) or seen >= dig(item, "metadata", "generation")


def _kserve_is_rolled_out(status: Object) -> bool:
    """KServe copies `observedGeneration` from a child object, so that says nothing."""
    components = dig(status, "components", default={}).values()
    return dig(status, "modelStatus", "transitionStatus", default="UpToDate") == "UpToDate" and all(
        each.get("latestReadyRevision") == each.get("latestCreatedRevision") for each in components
    )


def _trim(kind: Kind, item: Object) -> Object:
    """All that is kept of a workload, since a cluster may have thousands."""
    desired = dig(item, "spec", "replicas", default=1)
    status = dig(item, "status", default={})
    return {
        "template": template_of(item),
        "former_template": _former_template_of(item),
        "selector": selector_text(dig(item, "spec", "selector", default={})),
        "observed": _is_observed(item),
        "live": status.get("replicas", 0),
        "terminating": status.get("terminatingReplicas", 0),
        "trouble": _own_trouble(status),
        "pod_labels": {**dig(item, "spec", "template", "metadata", "labels", default={})},
        "rolled_out": is_rolled_out(item),
        "desired": desired,
        "ready": _ready_pods(kind, status, desired),
    }


def _own_trouble(status: Object) -> str | None:
    """What it says where no pod can: that a quota refuses them, or that a model does not load."""
    failing = {("ReplicaFailure", "True"), ("PredictorReady", "False"), ("Ready", "False")}
    conditions = (c for c in status.get("conditions") or () if _state_of(c) in failing)
    for found in (dig(status, "modelStatus", "lastFailureInfo", default={}), *conditions):
        if words := ": ".join(filter(None, (found.get("reason"), found.get("message")))):
            return one_line(f"its workload reports {words}")
    return None


def _state_of(condition: Object) -> tuple[object, object]:
    return condition.get("type"), condition.get("status")


def _version(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


def _ready_pods(kind: Kind, status: Object, desired: int) -> object:
    """A custom kind may not count them, and then its conditions speak for all of its pods."""
    conditions = set(map(_state_of, status.get("conditions") or ()))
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
