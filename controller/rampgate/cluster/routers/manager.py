"""Runs each rollout's router pods, and keeps its Services pointing at them."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from rampgate.cluster import services
from rampgate.cluster.labels import ROUTED_LABEL
from rampgate.cluster.routers import manifests
from rampgate.cluster.routers.manifests import MOUNTED_ANNOTATION, routers_key
from rampgate.cluster.routers.rollout_watch import status_after_deletion
from rampgate.cluster.workloads import is_rolled_out
from rampgate.errors import UserError
from rampgate.kube import calls
from rampgate.kube.apply import Desired, apply_desired
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import DEPLOYMENTS, ROLLOUT_LABEL, SERVICES, Object, dig, key_of, label
from rampgate.kube.informer import Informer, cancel
from rampgate.spec.base import REVISION_LABEL
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec, RouterSpec
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 900
"""After this long, the objects that are not watched are put right again."""
_RETRY_SECONDS = 5
_SYNCS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class _Inputs:
    """All that the routers' objects depend on."""

    router: RouterSpec
    secrets: frozenset[str]
    stable_secrets: frozenset[str]
    ejected: bool
    has_route: bool
    service_versions: tuple[str, ...]
    deployment_generation: int | None
    rolled_out: bool
    any_pod_ready: bool


@dataclass(slots=True)
class _SyncState:
    task: asyncio.Task[None] | None = None
    inputs: _Inputs | None = None
    supporting_objects_for: RouterSpec | None = None
    due: float = 0.0
    problem: str | None = None
    new_secrets: frozenset[str] = frozenset()
    """Those that are mounted, but not in the replaced pods that still linger."""


class RouterManager:
    """Its writes happen in the background, so that no look waits for them. It passes over a
    rollout that is split by a route's weights."""

    def __init__(
        self,
        api: AsyncKubeClient,
        index: services.ServiceIndex,
        settings: manifests.RouterPodSettings,
        wake: Callable[[Key], None],
    ) -> None:
        self._api = api
        self._services = index
        self._settings = settings
        self._wake = wake
        routers_only = f"{ROLLOUT_LABEL},!{REVISION_LABEL}"
        self.deployments = Informer(
            api, DEPLOYMENTS, self._deployment_changed, labels=routers_only, trim=_trim
        )
        self._syncs: dict[Key, _SyncState] = {}
        self._sync_slots = asyncio.Semaphore(_SYNCS_AT_ONCE)

    def refusal(self, key: Key, rollout: RolloutSpec) -> str | None:
        """Why routers cannot serve this spec, with the field's path and the fix."""
        if rollout.by_weights:
            return None
        if not re.fullmatch("[a-z][a-z0-9-]{0,62}", key.name):
            return (
                "metadata.name: also names a Service, so it must start with a letter, "
                "and have no dot and at most 63 characters"
            )
        for path, backend in rollout.backend_paths().items():
            headers = {f"headers.{name}": value for name, value in backend.headers.items()}
            for value in backend.sources:
                if value.env:
                    field = next((name for name in headers if headers[name] is value), "tls")
                    return (
                        f"spec.{path}.{field}: router pods have no variable {value.env}; "
                        "write {secret: {name: NAME, key: KEY}}"
                    )
        return None

    def unready(self, key: Key, rollout: RolloutSpec, status: Status) -> str | None:
        """See `Snapshot.unready`."""
        if rollout.by_weights:
            return None
        if unadopted := self._unadopted(key):
            # Before an adoption, a mistake in spec.stable must still be open to correction.
            edited = status.state and status.state.declared != rollout.stable.identity()
            return None if edited else unadopted
        found = self.deployments.get(routers_key(key))
        sync = self._syncs.get(key, _SyncState())
        if sync.problem:
            return f"the routers cannot be set up: {sync.problem}"
        if not (found and found["ready"]):
            cause = dig(found, "failure") or f"see the Deployment {routers_key(key).name}"
            return f"no router pod is ready yet; {cause}"
        mounted = found["mounted"] - sync.new_secrets
        if missing := manifests.secrets_of(rollout.backend_paths().values()) - mounted:
            return f"the routers are restarting to mount the Secret {min(missing)}, if it exists"
        if not self._services.of_routers(key):
            return f"the Service {key.name} is being created"
        return None

    def sync(self, key: Key, rollout: RolloutSpec, status: Status) -> None:
        """Called after every look, so it is free when nothing has changed."""
        if rollout.by_weights:
            return
        sync = self._syncs.setdefault(key, _SyncState())
        inputs = self._inputs(key, rollout, status)
        due = time.monotonic() >= sync.due
        if sync.task or (inputs == sync.inputs and not due):
            return
        if due:
            sync.supporting_objects_for = None
        sync.task = asyncio.create_task(self._attempt(key, inputs, sync))

    async def release(self, key: Key, status: Status) -> str | None:
        """The rollout is being deleted: leave its clients with the serving version. Called again
        if it raises. It returns what was left for a person to see to."""
        await cancel(self._syncs.pop(key, _SyncState()).task)
        for service in self._services.of_routers(key):
            if label(service, ROUTED_LABEL) and services.serves_without_router(status):
                # The route has left it.
                await self._api.send(SERVICES.delete(key_of(service)))
                continue
            try:
                changes = services.to_serving(service, status, self._services.get, eject=False)
            except services.NothingServes:
                if services.is_managed(service):
                    await self._api.send(SERVICES.delete(key_of(service)))
            except UserError as error:
                if self.deployments.get(routers_key(key)):
                    return await self._leave_running(key, status, error)
            else:
                await self._patch_service(service, changes)
        await self._apply(key, dict.fromkeys(reversed(manifests.ROUTER_KINDS)))
        return None

    async def close(self) -> None:
        await cancel(*(sync.task for sync in self._syncs.values()))

    def _unadopted(self, key: Key) -> str | None:
        advice = f"`rampgate adopt {key.name}` moves its clients onto the routers"
        if self._services.is_ejected(key):
            return f"the Service was ejected, so no command moves its traffic. {advice}"
        if self._services.get(key) and not self._services.of_routers(key):
            return f"the Service {key.name} is not Rampgate's. {advice}"
        return None

    def _inputs(self, key: Key, rollout: RolloutSpec, status: Status) -> _Inputs:
        deployment = self.deployments.get(routers_key(key))
        related = filter(None, (self._services.get(key), *self._services.of_routers(key)))
        return _Inputs(
            router=rollout.router,
            secrets=manifests.secrets_of(services.backends_of(rollout, status.state)),
            stable_secrets=manifests.secrets_of((rollout.stable, rollout.passthrough)),
            ejected=self._services.is_ejected(key),
            has_route=rollout.traffic is not None,
            service_versions=tuple(service["metadata"]["resourceVersion"] for service in related),
            deployment_generation=dig(deployment, "metadata", "generation"),
            rolled_out=bool(dig(deployment, "rolled_out")),
            any_pod_ready=bool(dig(deployment, "ready")),
        )

    async def _attempt(self, key: Key, inputs: _Inputs, sync: _SyncState) -> None:
        pause = _RESYNC_SECONDS
        try:
            async with self._sync_slots:
                await self._write_objects(key, inputs, sync)
            sync.problem = None
        except UserError as error:
            if str(error) != sync.problem:
                log.warning("Setting up routers: %s", error, extra={"rollout": str(key)})
            # A conflict or an outage passes, and is nothing for the rollout's author to mend.
            if isinstance(error, calls.ApiRefused) and error.code != 409:
                sync.problem = str(error)
            pause = _RETRY_SECONDS
            asyncio.get_running_loop().call_later(pause + 0.1, self._wake, key)
        finally:
            sync.task = None
            sync.inputs = inputs
            sync.due = time.monotonic() + pause
        self._wake(key)

    async def _write_objects(self, key: Key, inputs: _Inputs, sync: _SyncState) -> None:
        if sync.supporting_objects_for != inputs.router:
            await self._apply(key, manifests.supporting_objects(key, inputs.router))
            sync.supporting_objects_for = inputs.router
        await self._apply(key, {DEPLOYMENTS: self._deployment(key, inputs)})
        if not self._services.get(key):
            body = manifests.service(key, inputs.router, inputs.has_route)
            await self._services.informer.write(SERVICES.create(body))
        for service in self._services.of_routers(key):
            managed = services.is_managed(service)
            changes = services.to_routers(service, key, inputs.router.port if managed else None)
            if changes and (managed or inputs.any_pod_ready):
                await self._patch_service(service, changes)
            if label(service, ROUTED_LABEL) and not inputs.has_route:
                await self._patch_service(service, {"metadata": {"labels": {ROUTED_LABEL: None}}})

    def _deployment(self, key: Key, inputs: _Inputs) -> Object:
        found = self.deployments.get(routers_key(key))
        replicas = inputs.router.replicas
        if inputs.ejected:
            replicas = 0
        elif inputs.router.autoscaling and found:
            replicas = max(replicas, found["replicas"])
        mounted = found["mounted"] & inputs.secrets if found else inputs.secrets
        # A mistyped Secret of stable's stops the new pods, and so the edit, while the old pods
        # serve on. Any other may go missing without keeping a pod from starting.
        secrets = {path: path in inputs.stable_secrets - mounted for path in inputs.secrets}
        body = manifests.deployment(key, inputs.router, self._settings, secrets, replicas)
        body["metadata"]["annotations"] = {MOUNTED_ANNOTATION: " ".join(sorted(mounted))}
        if inputs.router.autoscaling and found:  # The autoscaler may have acted since that count.
            body["metadata"] |= calls.version_guard(found)
        return body

    async def _apply(self, key: Key, desired: Desired) -> None:
        await apply_desired(self._api, key.name, routers_key(key), desired, self.deployments)

    async def _patch_service(self, service: Object, changes: Object) -> None:
        await self._services.informer.write(SERVICES.patch(key_of(service), changes))

    async def _leave_running(self, key: Key, status: Status, why: UserError) -> str:
        kept = json.dumps(status_after_deletion(status).dump())
        template = {"metadata": {"annotations": {manifests.LAST_STATUS_ANNOTATION: kept}}}
        await self._api.send(DEPLOYMENTS.patch(routers_key(key), {"spec": {"template": template}}))
        kinds = ",".join(kind.plural for kind in (SERVICES, *manifests.ROUTER_KINDS))
        return (
            f"The routers stay, since {why}. Once no client calls them: "
            f"kubectl -n {key.namespace} delete {kinds} -l {ROLLOUT_LABEL}={key.name}"
        )

    def _deployment_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        rollout = Key(key.namespace, str(label(item or before, ROLLOUT_LABEL)))
        sync = self._syncs.get(rollout)
        if sync and before and item and (added := item["mounted"] - before["mounted"]):
            sync.new_secrets |= added
            loop = asyncio.get_running_loop()
            loop.call_later(manifests.LINGER, self._old_pods_gone, rollout, sync, added)
        self._wake(rollout)

    def _old_pods_gone(self, key: Key, sync: _SyncState, secrets: frozenset[str]) -> None:
        sync.new_secrets -= secrets
        self._wake(key)


def _trim(deployment: Object) -> Object:
    rolled_out = is_rolled_out(deployment)
    in_template = manifests.mounted_in(deployment)
    noted = dig(deployment, "metadata", "annotations", MOUNTED_ANNOTATION, default="").split()
    conditions = dig(deployment, "status", "conditions", default=())
    failures = (each.get("message") for each in conditions if each["type"] == "ReplicaFailure")
    return {
        "replicas": deployment["spec"]["replicas"],
        "ready": dig(deployment, "status", "readyReplicas", default=0),
        "rolled_out": rolled_out and "observedGeneration" in deployment.get("status", ()),
        "mounted": in_template if rolled_out else in_template.intersection(noted),
        "failure": next(failures, None),
    }
