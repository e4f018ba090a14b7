"""The controller's writes to the Services that it created or that were adopted."""

from rampgate.cluster import repointing
from rampgate.cluster.labels import ROUTED_LABEL
from rampgate.cluster.routers.ports import RouterPorts, Target, next_target
from rampgate.cluster.services import (
    ServiceIndex,
    is_declared,
    is_managed,
    rollout_behind,
    steered_port,
)
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUT_LABEL, SERVICES, Object, key_of, label, version_guard
from rampgate.spec.resources import Key
from rampgate.spec.status import Status


class ServiceWriter:
    def __init__(self, api: AsyncKubeClient, index: ServiceIndex) -> None:
        self._api = api
        self._index = index

    def written(self, key: Key) -> list[Object]:
        return [each for each in self._index.of_routers(key) if not is_declared(each)]

    def steered_targets(self, key: Key) -> list[Target]:
        return [port["targetPort"] for port in map(steered_port, self.written(key)) if port]

    async def create(self, body: Object) -> None:
        await self._index.informer.write(SERVICES.create(body))

    async def point_at_routers(
        self, key: Key, number: int, wanted: RouterPorts, deployment: Object, has_route: bool
    ) -> None:
        """`number` is the port of the controller's own Service."""

        def target(port: Object) -> Target:
            running = deployment["ports"]
            return next_target(port["targetPort"], wanted, running, deployment["rolled_out"])

        for cached in self.written(key):
            if is_managed(cached) and (port := steered_port(cached)):
                changes = repointing.own_to_routers(cached, key, number, target(port), wanted)
                await self._patch(cached, changes)
            elif deployment["ready"] and (service := await self._whole(cached, key)):
                changes = repointing.adopted_to_routers(service, key, steered_port(service), target)
                service = await self._patch(service, changes)
                if label(service, ROLLOUT_LABEL):
                    await self._patch(service, repointing.disowning(service))
            if label(cached, ROUTED_LABEL) and not has_route:
                await self._patch(cached, {"metadata": {"labels": {ROUTED_LABEL: None}}})

    async def hand_over(self, cached: Object, key: Key, status: Status, ports: RouterPorts) -> None:
        """Raises UserError if only a router can call the serving version."""
        if label(cached, ROUTED_LABEL) and repointing.serves_without_router(status):
            await self._api.send(SERVICES.delete(key_of(cached)))  # The route has left it.
            return
        try:
            theirs = repointing.serving_service(key.namespace, status, self._index.get)
        except repointing.NothingServes:
            if is_managed(cached):
                await self._api.send(SERVICES.delete(key_of(cached)))
            return
        if service := await self._whole(cached, key):
            changes = repointing.to_serving(service, key, ports, theirs, mark=None)
            # The controller may write only what has the rollout's label, so that comes off last.
            labels = changes["metadata"].pop("labels")
            service = await self._patch(service, changes)
            last = repointing.disowning(service) or {"metadata": version_guard(service)}
            last["metadata"]["labels"] = labels
            await self._patch(service, last)

    async def _whole(self, cached: Object, key: Key) -> Object | None:
        """With the records that the watch leaves out. None if it is no longer ours to write."""
        service = await self._api.send(SERVICES.get(key_of(cached)))
        return service if rollout_behind(service) == key.name and not is_declared(service) else None

    async def _patch(self, service: Object, changes: Object | None) -> Object:
        if not changes:
            return service
        return await self._index.informer.write(SERVICES.patch(key_of(service), changes))
