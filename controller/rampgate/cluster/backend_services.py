"""The Services that a rollout's backends call, as a snapshot shows them."""

from collections.abc import Iterable
from dataclasses import replace

from rampgate.cluster.endpoints import EndpointWatch
from rampgate.cluster.services import ServiceIndex, destination, lacks_port
from rampgate.kube.calls import Object, dig
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.backend import Backend
from rampgate.spec.compatibility import port_of
from rampgate.spec.resources import Key


class BackendServices:
    """Only those of the rollout's namespace, since another's pods are not this tenant's to see."""

    def __init__(self, services: ServiceIndex, endpoints: EndpointWatch) -> None:
        self._services = services
        self._endpoints = endpoints
        self._called: dict[Key, set[Key]] = {}

    def callers(self, service: Key) -> list[Key]:
        return [rollout for rollout, called in self._called.items() if service in called]

    def forget(self, rollout: Key) -> None:
        self._called.pop(rollout, None)

    async def added_to(self, snapshot: Snapshot, backends: Iterable[Backend]) -> Snapshot:
        namespace = snapshot.key.namespace
        places = ((each, destination(each, namespace, self._services.get)) for each in backends)
        called = [(backend, key) for backend, key in places if key and key.namespace == namespace]
        self._called[snapshot.key] = {key for _, key in called}
        if any(self._services.get(key) for _, key in called):
            await self._endpoints.start()
        ports = {}
        missing_services, missing_ports = set(), set()
        for backend, key in called:
            service = self._services.get(key)
            if service and (port := self._endpoints.service_port(service, port_of(backend))):
                ports[backend.address(namespace)] = port
            elif backend.service and not service:
                missing_services.add(backend.service.name)
            elif backend.service and service and _refuses(service, backend.service.port):
                missing_ports.add(backend.service)
        return replace(
            snapshot,
            service_ports=ports,
            missing_services=frozenset(missing_services),
            missing_ports=frozenset(missing_ports),
        )


def _refuses(service: Object, port: int) -> bool:
    """Without an address of its own, a Service is only a name, which is good for any port."""
    has_address = dig(service, "spec", "clusterIP", default="None") != "None"
    return has_address and lacks_port(service, port)
