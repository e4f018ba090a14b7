"""Runs each rollout's router pods, and keeps its Services pointing at them."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from rampgate.cluster import services
from rampgate.cluster.routers import manifests, problems
from rampgate.cluster.routers.deployment import PROVISIONS_ANNOTATION, awaiting, provisions, trim
from rampgate.cluster.routers.manifests import routers_key
from rampgate.cluster.routers.ports import RouterPorts, ports_for
from rampgate.cluster.routers.rollout_watch import status_after_deletion
from rampgate.cluster.routers.service_writes import ServiceWriter
from rampgate.cluster.routers.upgrades import UPGRADING_LABEL, RouterUpgrades
from rampgate.errors import Unreachable, UserError
from rampgate.kube import calls
from rampgate.kube.apply import Desired, apply_desired
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import DEPLOYMENTS, ROLLOUT_LABEL, SERVICES, Object, dig, key_of, label
from rampgate.kube.informer import Informer, cancel
from rampgate.messages import adoption as messages
from rampgate.messages.availability import NO_READY_ROUTER
from rampgate.messages.lifecycle import sentence
from rampgate.spec.base import REVISION_LABEL
from rampgate.spec.pod_template import variables_of
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec, RouterSpec
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 900
"""After this long, the objects that are not watched are put right again."""
_RETRY_SECONDS = 5
_SYNCS_AT_ONCE = 8
_UNUSED_SECONDS = 30
"""How long a deleted rollout's routers outlast their last Service, which may be coming back."""


@dataclass(frozen=True, slots=True)
class _Inputs:
    """All that the routers' objects depend on."""

    router: RouterSpec
    secrets: frozenset[str]
    stable_secrets: frozenset[str]
    ports: RouterPorts
    pod_ports: RouterPorts
    """Those, with any that a Service still needs on its way to them."""
    ejected: bool
    name_is_free: bool
    awaits_upgrade: bool
    is_upgrading: bool
    has_route: bool
    service_versions: tuple[str, ...]
    backends_with_pods: frozenset[Key]
    """With a change in these, the pods that an adopted Service once selected may have gone."""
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
    newly_provided: frozenset[str] = frozenset()
    """What is in all running pods, but not in the replaced pods that still linger."""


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
        self._writer = ServiceWriter(api, index)
        self._release = manifests.release_of(settings)
        self._upgrades = RouterUpgrades(self._release, wake)
        routers_only = f"{ROLLOUT_LABEL},!{REVISION_LABEL}"
        self.deployments = Informer(
            api, DEPLOYMENTS, self._deployment_changed, labels=routers_only, trim=trim
        )
        self._left_running: dict[Key, float] = {}
        """Routers of deleted rollouts, and when each was last seen to be needed."""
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
        variables = variables_of(rollout.router.pod_template)
        for path, backend in rollout.backend_paths().items():
            headers = {f"headers.{name}": value for name, value in backend.headers.items()}
            for value in backend.sources:
                if value.env and value.env not in variables:
                    field = next((name for name in headers if headers[name] is value), "tls")
                    return (
                        f"spec.{path}.{field}: router pods have no variable {value.env}; "
                        "write {secret: {name: NAME, key: KEY}}, or add it in router.podTemplate"
                    )
        backends = rollout.backend_paths().values()
        return next(problems.label_problems(key, rollout, backends, self._services.get), None)

    def unready(self, key: Key, rollout: RolloutSpec, status: Status) -> str | None:
        """See `Snapshot.unready`."""
        if rollout.by_weights:
            return None
        # A mistake in spec.stable must be open to correction, whatever is wrong with a Service.
        edited = status.state and status.state.declared != rollout.stable.identity()
        if unadopted := problems.unadopted(self._services, key, rollout):
            return None if edited and not rollout.workload_ref else unadopted
        found = self.deployments.get(routers_key(key))
        sync = self._syncs.get(key, _SyncState())
        if sync.problem:
            return f"the routers cannot be set up: {sync.problem}"
        if not (found and found["ready"]):
            cause = dig(found, "failure") or f"see the Deployment {routers_key(key).name}"
            return f"no router pod is ready yet; {cause}"
        backends = rollout.backend_paths().values()
        variables = (source.env for each in backends for source in each.sources if source.env)
        ports = None if edited else ports_for(rollout)
        needed = provisions(manifests.secrets_of(backends), variables, ports)
        if missing := needed - (found["provided"] - sync.newly_provided):
            return awaiting(min(missing))
        if not (self._services.get(key) or self._services.of_routers(key)):
            return f"the Service {key.name} is being created"
        unserved = problems.of_services(self._services, key, rollout, status)
        return None if edited else next(unserved, None)

    def warnings(self, key: Key, rollout: RolloutSpec) -> Iterator[str]:
        """What a person should know, and keeps nothing from being Ready."""
        if rollout.by_weights:
            return
        if self._upgrades.is_waiting(key):
            yield messages.WAITS_FOR_UPGRADE
        yield from map(sentence, problems.before_commit(self._services, key, rollout))

    def why_unreached(self, key: Key, rollout: RolloutSpec | None, settling: bool) -> str | None:
        """See `Snapshot.no_router`. A `settling` template may bring a Service's new port."""
        leading_here = self._services.of_routers(key)
        if leading_here and not dig(self.deployments.get(routers_key(key)), "ready"):
            return NO_READY_ROUTER
        if rollout is None:
            return None
        return next(problems.dead_ends(self._services, key, rollout, with_ports=not settling), None)

    def sync(
        self, key: Key, rollout: RolloutSpec, status: Status, has_pods: Callable[[Key], bool]
    ) -> None:
        """Called after every look, so it is free when nothing has changed. `has_pods` says
        whether a Service has a ready one."""
        if rollout.by_weights:
            return
        sync = self._syncs.setdefault(key, _SyncState())
        inputs = self._inputs(key, rollout, status, has_pods)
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
        self._upgrades.withdraw(key)
        found = self.deployments.get(routers_key(key))
        ports = found["ports"] if found else RouterPorts()
        for service in self._writer.written(key):
            try:
                await self._writer.hand_over(service, key, status, ports)
            except (calls.ApiRefused, Unreachable):
                raise
            except UserError as error:
                if found:
                    await self._leave_running(key, status)
                    return messages.routers_stay(key, str(error), _plurals())
        declared = filter(services.is_declared, self._services.of_routers(key))
        names = [key_of(each).name for each in declared]
        if found and names:
            await self._leave_running(key, status)
            return messages.routers_stay_for(names)
        await self._remove(key)
        return None

    async def remove_unused(self, rollouts: Container[Key]) -> None:
        """The routers of a deleted rollout go once no Service leads to them."""
        now = time.monotonic()
        for key, needed_at in list(self._left_running.items()):
            if key in rollouts or self._services.of_routers(key):
                self._left_running[key] = now
            elif now - needed_at >= _UNUSED_SECONDS:
                self._left_running[key] = now
                try:
                    await self._remove(key)
                except UserError as error:
                    log.warning("Removing routers: %s", error, extra={"rollout": str(key)})

    async def close(self) -> None:
        await cancel(*(sync.task for sync in self._syncs.values()))

    def _inputs(
        self, key: Key, rollout: RolloutSpec, status: Status, has_pods: Callable[[Key], bool]
    ) -> _Inputs:
        backends = services.backends_of(rollout, status.state)
        called = {key._replace(name=each.service.name) for each in backends if each.service}
        deployment = self.deployments.get(routers_key(key))
        related = filter(None, (self._services.get(key), *self._services.of_routers(key)))
        running: RouterPorts | None = dig(deployment, "ports")
        targets = self._writer.steered_targets(key)
        in_use = (n for n in targets if running and isinstance(n, int) and running.proxies(n))
        return _Inputs(
            router=rollout.router,
            secrets=manifests.secrets_of(backends),
            stable_secrets=manifests.secrets_of((rollout.stable, rollout.passthrough)),
            ports=ports_for(rollout),
            pod_ports=ports_for(rollout, in_use),
            ejected=self._services.is_ejected(key) and not self._services.is_bypassed(key),
            name_is_free=self._services.is_free(key),
            awaits_upgrade=self._upgrades.is_due(deployment) and not self._upgrades.has_turn(key),
            is_upgrading=self._upgrades.is_under_way(deployment),
            has_route=rollout.traffic is not None,
            service_versions=tuple(service["metadata"]["resourceVersion"] for service in related),
            backends_with_pods=frozenset(filter(has_pods, called)),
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
                if self._upgrades.is_due(self.deployments.get(routers_key(key))):
                    self._upgrades.withdraw(key)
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
        try:
            await self._write_deployment(key, inputs)
        finally:  # A pod template that is refused must not keep clients from the pods that run.
            await self._write_services(key, inputs)

    async def _write_services(self, key: Key, inputs: _Inputs) -> None:
        found = self.deployments.get(routers_key(key))
        if found is None:
            return
        if self._services.is_free(key):
            ports = found["ports"] if found["ready"] else inputs.ports
            await self._writer.create(
                manifests.service(key, inputs.router, ports, inputs.has_route)
            )
        await self._writer.point_at_routers(
            key, inputs.router.port, inputs.ports, found, inputs.has_route
        )

    async def _write_deployment(self, key: Key, inputs: _Inputs) -> None:
        found = self.deployments.get(routers_key(key))
        replicas = inputs.router.replicas
        if inputs.ejected:
            replicas = 0
        elif inputs.router.autoscaling and found:
            replicas = max(replicas, found["replicas"])
        if not (found and inputs.awaits_upgrade) or _needs_new_pods(found, inputs):
            await self._apply(key, {DEPLOYMENTS: self._deployment(key, inputs, found, replicas)})
        elif replicas != found["replicas"]:
            changes = {"metadata": calls.version_guard(found), "spec": {"replicas": replicas}}
            await self.deployments.write(DEPLOYMENTS.patch(routers_key(key), changes))

    def _deployment(self, key: Key, inputs: _Inputs, found: Object | None, replicas: int) -> Object:
        variables = variables_of(inputs.router.pod_template)
        provided = provisions(inputs.secrets, variables, inputs.pod_ports)
        provided &= found["provided"] if found else provided
        # A mistyped Secret of stable's stops the new pods, and so the edit, while the old pods
        # serve on. Any other may go missing without keeping a pod from starting.
        secrets = {path: path in inputs.stable_secrets - provided for path in inputs.secrets}
        body = manifests.deployment(
            key, inputs.router, self._settings, secrets, replicas, inputs.pod_ports
        )
        body["metadata"]["annotations"] = {
            PROVISIONS_ANNOTATION: " ".join(sorted(provided)),
            manifests.RELEASE_ANNOTATION: self._release,
            manifests.SETTINGS_ANNOTATION: manifests.settings_of(inputs.router),
        }
        in_turn = self._upgrades.is_due(found) and not inputs.awaits_upgrade
        if in_turn or self._upgrades.is_under_way(found):
            body["metadata"]["labels"][UPGRADING_LABEL] = "true"
        if inputs.router.autoscaling and found:  # The autoscaler may have acted since that count.
            body["metadata"] |= calls.version_guard(found)
        return body

    async def _apply(self, key: Key, desired: Desired) -> None:
        await apply_desired(self._api, key.name, routers_key(key), desired, self.deployments)

    async def _remove(self, key: Key) -> None:
        await self._apply(key, dict.fromkeys(reversed(manifests.ROUTER_KINDS)))

    async def _leave_running(self, key: Key, status: Status) -> None:
        kept = json.dumps(status_after_deletion(status).dump())
        template = {"metadata": {"annotations": {manifests.LAST_STATUS_ANNOTATION: kept}}}
        changes = {"metadata": {"labels": {UPGRADING_LABEL: None}}, "spec": {"template": template}}
        await self._api.send(DEPLOYMENTS.patch(routers_key(key), changes))

    def _deployment_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        rollout = Key(key.namespace, str(label(item or before, ROLLOUT_LABEL)))
        if key != routers_key(rollout):
            return
        self._upgrades.deployment_changed(rollout, item)
        if item and item["left"]:
            self._left_running[rollout] = time.monotonic()
        else:
            self._left_running.pop(rollout, None)
        sync = self._syncs.get(rollout)
        if sync and before and item and (added := item["provided"] - before["provided"]):
            sync.newly_provided |= added
            loop = asyncio.get_running_loop()
            loop.call_later(manifests.LINGER, self._old_pods_gone, rollout, sync, added)
        self._wake(rollout)

    def _old_pods_gone(self, key: Key, sync: _SyncState, added: frozenset[str]) -> None:
        sync.newly_provided -= added
        self._wake(key)


def _needs_new_pods(deployment: Object, inputs: _Inputs) -> bool:
    """For the rollout's own sake. It then takes a new release out of turn, since no controller
    writes the pods of another. Release 0.1.0 noted no settings."""
    noted = deployment["settings"]
    edited = noted != manifests.settings_of(inputs.router) if noted else inputs.router.pod_template
    lacks = inputs.secrets - deployment["secrets"] or inputs.pod_ports != deployment["ports"]
    return bool(edited or lacks or deployment["left"])


def _plurals() -> list[str]:
    return [kind.plural for kind in (SERVICES, *manifests.ROUTER_KINDS)]
