"""Watches the cluster's routes, and which Services have a ready pod for a route to lead to."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from rampgate.cluster.routes.adapter import RouteAdapter, RouteKey
from rampgate.cluster.routes.gateway_api import ROUTE_ADAPTERS
from rampgate.cluster.routes.ownership import owners_of
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import Kind, Object, dig, label
from rampgate.kube.informer import Informer, OptionalInformer
from rampgate.spec.resources import Key

SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices")
SERVICE_LABEL = "kubernetes.io/service-name"
_PROPAGATION = 1.0
"""Seconds for gateways to learn of an endpoint, before a route leads to it."""


class RouteWatch:
    """The cluster may lack any of the kinds."""

    def __init__(self, api: AsyncKubeClient, changed: Callable[[RouteKey], None]) -> None:
        def listener(adapter: RouteAdapter, key: Key, *_: object) -> None:
            changed(RouteKey(adapter, key))

        self.informers = {
            adapter: OptionalInformer(api, adapter.kind, partial(listener, adapter), index=_owners)
            for adapter in ROUTE_ADAPTERS.values()
        }

    def get(self, route: RouteKey) -> Object | None:
        return self.informers[route.adapter].get(route.key)

    def why_missing(self, route: RouteKey) -> str:
        refusal = self.informers[route.adapter].refusal
        if refusal is None:
            return "it does not exist"
        return "this cluster does not have that kind" if refusal.code == 404 else str(refusal)

    def owned_by(self, rollout: Key) -> set[RouteKey]:
        return {
            RouteKey(adapter, key)
            for adapter, informer in self.informers.items()
            for key in informer.keys_with(rollout)
        }


def _owners(key: Key, route: Object) -> list[Key]:
    return [Key(key.namespace, name) for name in owners_of(route)]


class EndpointWatch:
    """A gateway fails the requests that it gives to a Service with no ready pod."""

    def __init__(self, api: AsyncKubeClient, changed: Callable[[Key], None]) -> None:
        """`changed` is given each Service that gains its first ready pod or loses its last."""
        self.informer = Informer(
            api, SLICES, self._slice_changed, labels=SERVICE_LABEL, trim=_trim, index=_ready_service
        )
        self._changed = changed
        self._ready_at: dict[Key, float] = {}

    def ready(self, service: Key) -> bool:
        return time.monotonic() >= self._ready_at.get(service, math.inf)

    def _slice_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        for service in {*_ready_service(key, before), *_ready_service(key, item)}:
            if not self.informer.keys_with(service):
                del self._ready_at[service]
                self._changed(service)
            elif service not in self._ready_at:
                wait = _PROPAGATION if self.informer.listed else 0.0
                self._ready_at[service] = time.monotonic() + wait
                if wait:
                    asyncio.get_running_loop().call_later(wait + 0.05, self._changed, service)


def _trim(item: Object) -> Object:
    endpoints = item.get("endpoints") or ()
    return {"ready": any(dig(each, "conditions", "ready", default=True) for each in endpoints)}


def _ready_service(key: Key, item: Object | None) -> list[Key]:
    return [Key(key.namespace, str(label(item, SERVICE_LABEL)))] if dig(item, "ready") else []
