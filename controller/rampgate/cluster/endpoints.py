"""The pods behind the cluster's Services, as their EndpointSlices list them."""

import asyncio
import math
import time
from collections.abc import Callable

from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import Kind, Object, dig, key_of, label
from rampgate.kube.informer import Informer
from rampgate.lifecycle.snapshot import ServicePort
from rampgate.spec.resources import Key

SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices")
SERVICE_LABEL = "kubernetes.io/service-name"
_PROPAGATION = 1.0
"""Seconds for gateways to learn of an endpoint, before a route leads to it."""


class EndpointWatch:
    def __init__(self, api: AsyncKubeClient, changed: Callable[[Key], None]) -> None:
        """`changed`, and each of `listeners`, is given each Service that gains its first ready
        pod or loses its last."""
        self.informer = Informer(
            api, SLICES, self._slice_changed, labels=SERVICE_LABEL, trim=_trim, index=_service_of
        )
        self.listeners = [changed]
        self._ready_at: dict[Key, float] = {}

    async def start(self) -> None:
        """A cluster has many slices, so they are watched only from when a rollout needs them."""
        self.informer.start()
        await self.informer.tried.wait()

    def has_pods(self, service: Key) -> bool:
        """Whether it has a ready one, even if gateways have yet to learn of that."""
        return service in self._ready_at

    def ready(self, service: Key) -> bool:
        """A gateway fails the requests that it gives to a Service with no ready pod."""
        return time.monotonic() >= self._ready_at.get(service, math.inf)

    def service_port(self, service: Object, number: int) -> ServicePort | None:
        """None if the Service has no such port, is an alias, or its endpoints cannot be read."""
        ports = dig(service, "spec", "ports", default=())
        port = next((each for each in ports if each["port"] == number), None)
        if not (port and self.informer.listed) or dig(service, "spec", "externalName"):
            return None
        name = port.get("name", "")
        listed = self._slices(key_of(service))
        slices = [item for item in listed if name in item["ports"]]
        return ServicePort(
            service=key_of(service).name,
            selector=dig(service, "spec", "selector", default={}),
            target_port=port.get("targetPort", number),
            endpoints=frozenset((pod, s["ports"][name]) for s in slices for pod in s["pods"]),
            ready=any(item["ready"] for item in slices) if listed else None,
        )

    def _changed(self, service: Key) -> None:
        for listener in self.listeners:
            listener(service)

    def _slices(self, service: Key) -> list[Object]:
        return [self.informer.items[key] for key in self.informer.keys_with(service)]

    def _slice_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        for service in {*_service_of(key, before), *_service_of(key, item)}:
            ready = any(each["ready"] for each in self._slices(service))
            if not ready and service in self._ready_at:
                del self._ready_at[service]
                self._changed(service)
            elif ready and service not in self._ready_at:
                wait = _PROPAGATION if self.informer.listed else 0.0
                self._ready_at[service] = time.monotonic() + wait
                if wait:
                    asyncio.get_running_loop().call_later(wait + 0.05, self._changed, service)


def _trim(item: Object) -> Object:
    endpoints = item.get("endpoints") or ()
    namespace = key_of(item).namespace
    return {
        "ready": any(map(_is_ready, endpoints)),
        "ports": {port.get("name", ""): port.get("port") for port in item.get("ports") or ()},
        "pods": [each["targetRef"]["name"] for each in endpoints if _is_own_pod(each, namespace)],
    }


def _is_ready(endpoint: Object) -> bool:
    """With `publishNotReadyAddresses` every endpoint is ready, and only `serving` tells."""
    return all(dig(endpoint, "conditions", name, default=True) for name in ("ready", "serving"))


def _is_own_pod(endpoint: Object, namespace: str) -> bool:
    """Any other may be a proxy that tells Services apart by host name, as Knative's are."""
    target = endpoint.get("targetRef") or {}
    is_ours = target.get("kind") == "Pod" and target.get("namespace", namespace) == namespace
    return is_ours and "name" in target and not dig(endpoint, "conditions", "terminating")


def _service_of(key: Key, item: Object | None) -> list[Key]:
    return [Key(key.namespace, str(label(item, SERVICE_LABEL)))] if item else []
