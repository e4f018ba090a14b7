"""Makes each rollout's revisions, shows them to decisions, and cleans them up."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from rampgate.cluster.revisions import manifests
from rampgate.cluster.revisions.exposure import exposing, pinned_to
from rampgate.cluster.revisions.template import Template, distinct_ports, ports_of
from rampgate.cluster.revisions.template_watch import Reading, TemplateWatch
from rampgate.cluster.revisions.writer import RevisionWriter, Write
from rampgate.cluster.services import ServiceIndex
from rampgate.errors import Unreachable, UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import (
    CONFIG_MAPS,
    DEPLOYMENTS,
    ROLLOUT_LABEL,
    SERVICES,
    ApiCall,
    Kind,
    Object,
    key_of,
    label,
    version_guard,
)
from rampgate.kube.informer import Informer
from rampgate.lifecycle import revisions as lifecycle
from rampgate.lifecycle.snapshot import Revision, Revisions, Snapshot, Standing
from rampgate.messages import revisions as messages
from rampgate.spec.backend import Backend, Service, Workload
from rampgate.spec.base import REVISION_LABEL
from rampgate.spec.resources import Key
from rampgate.spec.rollout import ContainerPort, DeclaredRollout, RevisionBackend, RolloutSpec
from rampgate.spec.status import Status, TemplateStatus

_ORPHAN_SECONDS = 600
"""How long a Service or a copy outlives its Deployment, which a restore may bring back last."""
_DRAIN_SECONDS = 3
"""For routers and gateways to learn of a deletion, before a candidate's pods are stopped."""
_LONGEST_NAME = 63


class RevisionManager:
    def __init__(
        self,
        api: AsyncKubeClient,
        services: ServiceIndex,
        leading: Callable[[], bool],
        wake: Callable[[Key], None],
    ) -> None:
        self._api = api
        self._services = services
        self._wake = wake
        self._deployments = Informer(
            api, DEPLOYMENTS, self._deployment_changed, trim=manifests.trim, index=_rollout_of
        )
        self._config_maps = Informer(
            api, CONFIG_MAPS, self._config_map_changed, trim=lambda item: {}, index=_rollout_of
        )
        self._templates = TemplateWatch(api, self._deployments, self._config_maps, wake)
        self._writer = RevisionWriter(api, leading, wake)
        self._orphaned_at: dict[Key, dict[str, float]] = {}

    async def close(self) -> None:
        await self._writer.close()
        await asyncio.gather(self._deployments.stop(), self._config_maps.stop())

    def forget(self, key: Key) -> None:
        self._templates.forget(key)
        self._writer.forget(key)
        self._orphaned_at.pop(key, None)

    # What decisions see.

    async def read(self, key: Key, spec: DeclaredRollout, status: Status, make: bool) -> Revisions:
        """With `make`, a template that has settled begins to get its revision."""
        assert spec.workload_ref
        found, name = Revisions(key, spec.replicas), spec.workload_ref.name
        if len(key.name) > _LONGEST_NAME:
            return replace(found, problem=messages.NAME_TOO_LONG)
        reading = None
        try:
            await self._start()
            reading = await self._templates.read(key, name)
        except Unreachable as error:
            found = replace(found, waiting=messages.template_unreadable(name, error))
        except UserError as error:
            found = replace(found, problem=messages.template_unreadable(name, error))
        found = replace(found, existing=self._existing(key, spec, status))
        return self._with_template(found, spec, status, reading, make) if reading else found

    def resolved(
        self, spec: DeclaredRollout, found: Revisions, status: Status
    ) -> RolloutSpec | None:
        """The spec with its backends and its ports. None until there is a version to serve."""
        if not (rollout := lifecycle.with_revisions(spec, found, status.state)):
            return None
        live = filter(None, (rollout.stable, rollout.candidate))
        items = (self._deployments.get(found.rollout._replace(name=each.name)) for each in live)
        ports = [port for item in items if item for port in item.get("ports", ())]
        called = rollout.stable if found.owns(rollout.stable) else rollout.candidate
        if not (called and called.service):
            return rollout
        under_test = ContainerPort(container_port=called.service.port)
        router = spec.router.replace(ports=distinct_ports(*ports, under_test))
        return rollout.replace(router=router, port=under_test.container_port)

    async def _start(self) -> None:
        """Both kinds are watched in all namespaces, from when a rollout first has a template."""
        informers = (self._deployments, self._config_maps)
        for informer in informers:
            informer.start()
        for informer in informers:
            await informer.tried.wait()
            if informer.problem and not informer.listed:
                raise informer.problem

    def _existing(self, key: Key, spec: DeclaredRollout, status: Status) -> dict[str, Revision]:
        """Oldest first."""
        services = self._services.in_namespace(key.namespace)
        called = {v.name: v.backend.service for v in status.state.versions} if status.state else {}
        pinned = pinned_to(services)
        found = {}
        for item in sorted(self._owned(self._deployments, key), key=lambda each: each["created"]):
            name = key_of(item).name
            port = _port_under_test(spec, item["ports"])
            # The port may have been renamed in the same commit as the template.
            if port is None and (service := called.get(name)):
                port = service.port
            if port := port or next((each.container_port for each in item["ports"]), None):
                standing, since = manifests.standing_of(item)
                exposed_by = exposing(services, item, port)
                backend = _backend(spec, name, port)
                found[name] = Revision(
                    backend, item["replicas"], standing, since, exposed_by, pinned.get(name)
                )
        return found

    def _with_template(
        self, found: Revisions, spec: DeclaredRollout, status: Status, reading: Reading, make: bool
    ) -> Revisions:
        key, template, name = found.rollout, reading.template, reading.revision
        is_known = bool(name and status.template and status.template.revision == name)
        if not (reading.settled or is_known):
            return replace(found, waiting=messages.settling(reading.name))
        seen = template.status if template else TemplateStatus(name=reading.name)
        found = replace(found, template=seen)
        if not (template and name):
            return replace(found, problem=reading.problem)
        own = template.deployment["spec"]
        found = replace(found, template_replicas=own["replicas"])
        if own.get("paused") and status.state and name not in _names_in_use(status):
            return replace(found, template=None, waiting=messages.paused(reading.name))
        ports = ports_of(template.pod)
        if not (port := _port_under_test(spec, ports)):
            return replace(found, problem=messages.no_such_port(reading.name, spec.port, ports))
        missing = list(self._missing(template, spec, port))
        if not missing and name in found.existing:
            return replace(found, wanted=found.existing[name].backend)
        if make:
            self._writer.send(key, missing)
        if refusal := self._writer.refusal(key, name):
            return replace(found, problem=messages.cannot_make(name, refusal))
        return replace(found, template=None, waiting=messages.being_made(name))

    # Writes.

    def sync(self, snapshot: Snapshot, status: Status) -> None:
        """Called after every look. It writes nothing when nothing is to be done."""
        found, spec = snapshot.revisions, snapshot.rollout
        if found and spec and status.state:
            repairs = self._repairs(found, spec)
            marks = self._marks(snapshot, status)
            self._writer.send(snapshot.key, [*marks, *repairs, *self._removals(snapshot, status)])

    async def release(self, key: Key, status: Status) -> None:
        """The rollout is being deleted, and only the serving version gets new requests. That
        stays, at its full size. Called again if it raises."""
        self.forget(key)
        kept = lifecycle.left_serving(key, status)
        if kept is None:
            return
        spared = kept.union(pinned_to(self._services.in_namespace(key.namespace)))
        selector = f"{ROLLOUT_LABEL}={key.name},{REVISION_LABEL}"
        owned = {}
        for kind in (SERVICES, CONFIG_MAPS, DEPLOYMENTS):
            listed = await self._api.send(kind.list(key.namespace, labelSelector=selector))
            owned[kind] = listed["items"]
        running = {_revision(item) for item in owned[DEPLOYMENTS] if item["spec"]["replicas"]}
        for item in (each for each in owned[DEPLOYMENTS] if _revision(each) in kept):
            changes = manifests.marking(Standing.SERVING, time.time())
            replicas = max(lifecycle.full_size(status), item["spec"]["replicas"])
            changes["spec"] = {"replicas": replicas}
            await self._api.send(DEPLOYMENTS.patch(key_of(item), changes))
        if running - spared:
            await asyncio.sleep(_DRAIN_SECONDS)
        for kind, items in owned.items():
            for item in (each for each in items if _revision(each) not in spared):
                await self._api.send(kind.delete(key_of(item)))

    def _missing(self, template: Template, spec: DeclaredRollout, port: int) -> Iterator[Write]:
        """The Deployment comes first, since it is by that that the others are cleaned up."""
        key, name = template.rollout, template.revision
        ports = ports_of(template.pod) or (ContainerPort(container_port=port),)
        if not self._has(self._deployments, key, name):
            body = manifests.deployment(template, spec.max_surge is not None)
            yield Write(name, self._deployments, DEPLOYMENTS.create(body))
        for body in manifests.config_maps(template):
            if not self._has(self._config_maps, key, key_of(body).name):
                yield Write(name, self._config_maps, CONFIG_MAPS.create(body))
        yield from self._service(key, name, ports)

    def _service(self, key: Key, name: str, ports: tuple[ContainerPort, ...]) -> Iterator[Write]:
        informer, body = self._services.informer, manifests.service(key, name, ports)
        if not (found := self._has(informer, key, name)):
            yield Write(name, informer, SERVICES.create(body))
        elif _leads_to(found) != _leads_to(body):
            cleared = dict.fromkeys(found["spec"].get("selector", ()))
            changes = body["spec"] | {"selector": cleared | body["spec"]["selector"]}
            yield Write(name, informer, SERVICES.patch(key_of(body), {"spec": changes}))

    def _repairs(self, found: Revisions, spec: RolloutSpec) -> Iterator[Write]:
        """Each revision has its Service, and has had the template's last restart."""
        key = found.rollout
        reading = self._templates.last(key)
        template = reading.template if reading and found.wanted else None
        for name, revision in found.existing.items():
            item, service = self._has(self._deployments, key, name), revision.backend.service
            if not (item and service):
                continue
            ports = item["ports"] or (ContainerPort(container_port=service.port),)
            yield from self._service(key, name, ports)
            changes = template and manifests.restart(template, item, spec.max_surge is not None)
            if changes:
                yield Write(name, self._deployments, DEPLOYMENTS.patch(key_of(item), changes))

    def _marks(self, snapshot: Snapshot, status: Status) -> Iterator[Write]:
        for name, standing in lifecycle.changed_standings(snapshot, status):
            call = DEPLOYMENTS.patch(
                snapshot.key._replace(name=name), manifests.marking(standing, time.time())
            )
            yield Write(name, self._deployments, call)

    def _removals(self, snapshot: Snapshot, status: Status) -> Iterator[Write]:
        key, now = snapshot.key, time.monotonic()
        services = self._services.in_namespace(key.namespace)
        parts = [(self._services.informer, each) for each in services if _is_of(each, key)]
        parts += [(self._config_maps, each) for each in self._owned(self._config_maps, key)]
        deployments = [(self._deployments, each) for each in self._owned(self._deployments, key)]
        orphans = {_revision(item) for _, item in parts} - {_revision(d) for _, d in deployments}
        orphans -= _names_in_use(status)
        known = self._orphaned_at.get(key, {})
        since = self._orphaned_at[key] = {name: known.get(name, now) for name in orphans}
        gone = {name for name in orphans if now - since[name] >= _ORPHAN_SECONDS}
        gone.update(lifecycle.surplus(snapshot, status))
        for informer, item in (*parts, *deployments):
            if _revision(item) in gone:
                yield Write(_revision(item), informer, _deletion(informer.kind, item))

    # The watches.

    def _owned(self, informer: Informer, key: Key) -> list[Object]:
        return [informer.items[each] for each in informer.keys_with(key)]

    def _has(self, informer: Informer, key: Key, name: str) -> Object | None:
        item = informer.get(key._replace(name=name))
        return item if item and _is_of(item, key) else None

    def _deployment_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        owners = {*_rollout_of(key, before), *_rollout_of(key, item)}
        for rollout in owners if before is None else ():
            # A restore brings revisions back one by one, and the next may be the one that served.
            if (reading := self._templates.last(rollout)) and not reading.settled:
                self._templates.unsettle(rollout, reading)
        for rollout in owners.union(self._templates.readers_of(key, is_config_map=False)):
            self._wake(rollout)

    def _config_map_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        readers = self._templates.readers_of(key, is_config_map=True)
        for rollout in {*_rollout_of(key, before), *readers}:
            self._wake(rollout)


def _backend(spec: DeclaredRollout, name: str, port: int) -> Backend:
    backend = (spec.backend or RevisionBackend()).calling(Service(name=name, port=port))
    return backend.replace(workload=Workload(name=name))


def _port_under_test(spec: DeclaredRollout, ports: tuple[ContainerPort, ...]) -> int | None:
    """A pod that declares no port is taken to listen on the number that the spec gives."""
    if not ports:
        return spec.port if isinstance(spec.port, int) else None
    port = spec.port_under_test(ports)
    return port.container_port if port else None


def _names_in_use(status: Status) -> set[str]:
    return lifecycle.in_use(status.state) if status.state else set()


def _revision(item: Object) -> str:
    return label(item, REVISION_LABEL) or ""


def _is_of(item: Object, rollout: Key) -> bool:
    return bool(_revision(item)) and label(item, ROLLOUT_LABEL) == rollout.name


def _rollout_of(key: Key, item: Object | None) -> list[Key]:
    owner = label(item, ROLLOUT_LABEL) if item and _revision(item) else None
    return [key._replace(name=owner)] if owner else []


def _leads_to(service: Object) -> object:
    ports = service["spec"].get("ports", ())
    return service["spec"].get("selector"), {
        (port["port"], port.get("targetPort", port["port"])) for port in ports
    }


def _deletion(kind: Kind, item: Object) -> ApiCall:
    """It fails if the object has changed meanwhile, as one does that is scaled up again."""
    return replace(kind.delete(key_of(item)), body={"preconditions": version_guard(item)})
