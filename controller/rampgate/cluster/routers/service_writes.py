"""The controller's writes to the Services that it created or that were adopted."""

from rampgate.cluster import repointing
from rampgate.cluster.labels import ROUTED_LABEL, selector_of
from rampgate.cluster.pods import selector_text, summary_of
from rampgate.cluster.routers.ports import RouterPorts, Target, next_target
from rampgate.cluster.services import (
    ServiceIndex,
    is_declared,
    is_managed,
    rollout_behind,
    steered_port,
)
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import (
    PODS,
    ROLLOUT_LABEL,
    SERVICES,
    Object,
    dig,
    key_of,
    label,
    version_guard,
)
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
                    service = await self._patch(service, repointing.disowning(service))
                    await self._patch(service, await self._former_pods_note(service, key))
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

    async def _former_pods_note(self, service: Object, key: Key) -> Object | None:
        """The patch that says whether an apply would take clients from ready pods to none."""
        notes = dig(service, "metadata", "annotations", default={})
        if not (former := notes.get(repointing.FORMER_SELECTOR_ANNOTATION)):
            return None
        routers = selector_text({"matchLabels": selector_of(key)})
        is_harmful = not await self._any_ready(key, former) and await self._any_ready(key, routers)
        note = "none" if is_harmful else None
        if note == notes.get(repointing.FORMER_PODS_ANNOTATION):
            return None
        return {"metadata": {"annotations": {repointing.FORMER_PODS_ANNOTATION: note}}}

    async def _any_ready(self, key: Key, selector: str) -> bool:
        pods = await self._api.send(PODS.list(key.namespace, labelSelector=selector))
        return summary_of(pods["items"]).ready > 0

    async def _whole(self, cached: Object, key: Key) -> Object | None:
        """With the records that the watch leaves out. None if it is no longer ours to write."""
        service = await self._api.send(SERVICES.get(key_of(cached)))
        return service if rollout_behind(service) == key.name and not is_declared(service) else None

    async def _patch(self, service: Object, changes: Object | None) -> Object:
        if not changes:
            return service
        return await self._index.informer.write(SERVICES.patch(key_of(service), changes))
