"""The cluster's routes, of kinds that it may not have."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

from rampgate.cluster.routes.adapter import RouteAdapter
from rampgate.cluster.routes.gateway_api import ROUTE_ADAPTERS
from rampgate.cluster.routes.ownership import owners_of
from rampgate.errors import Unreachable
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ApiRefused, Kind, Object, dig
from rampgate.kube.informer import Informer
from rampgate.spec.resources import Key

Place = tuple[RouteAdapter, Key]

_PROBE_SECONDS = 10


class OptionalInformer(Informer):
    """Empty, and no cause for alarm, until the kind is installed and may be listed."""

    refusal: ApiRefused | None = None

    async def follow(self) -> None:
        while True:
            try:
                await self.api.send(self.kind.list(limit=1))
                break
            except ApiRefused as error:
                self.refusal, self.listed = error, True
                await asyncio.sleep(_PROBE_SECONDS)
            except Unreachable:
                await asyncio.sleep(1)
        self.refusal = None
        await super().follow()


class RouteWatch:
    def __init__(self, api: AsyncKubeClient, changed: Callable[[Place], None]) -> None:
        self._changed = changed
        self._claimed: dict[Key, set[Place]] = {}
        self.caches = {
            provider: OptionalInformer(api, provider.kind, partial(self._route_changed, provider))
            for provider in ROUTE_ADAPTERS.values()
        }

    def get(self, place: Place) -> Object | None:
        return self.caches[place[0]].get(place[1])

    def absence(self, place: Place) -> str:
        """Why there is no such route."""
        refusal = self.caches[place[0]].refusal
        if refusal is None:
            return "it does not exist"
        return "this cluster does not have that kind" if refusal.code == 404 else str(refusal)

    def claimed_by(self, rollout: Key) -> set[Place]:
        return set(self._claimed.get(rollout, ()))

    def _route_changed(
        self, provider: RouteAdapter, key: Key, before: Object | None, item: Object | None
    ) -> None:
        for rollout in _claimants(key, before):
            self._claimed[rollout].discard((provider, key))
            if not self._claimed[rollout]:
                del self._claimed[rollout]
        for rollout in _claimants(key, item):
            self._claimed.setdefault(rollout, set()).add((provider, key))
        self._changed((provider, key))


def _claimants(key: Key, route: Object | None) -> Iterator[Key]:
    return (Key(key.namespace, name) for name in owners_of(route))


# Which Services have a ready pod. A gateway fails the requests that it gives to any other.

SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices")

SERVICE_LABEL = "kubernetes.io/service-name"

_SETTLE = 1.0
"""Seconds for gateways to learn of an endpoint, before a route leads to it."""


def _summary(item: Object) -> Object:
    endpoints = item.get("endpoints") or ()
    return {
        "metadata": {f: item["metadata"][f] for f in ("namespace", "name", "resourceVersion")},
        "service": item["metadata"]["labels"][SERVICE_LABEL],
        "ready": any(dig(each, "conditions", "ready", default=True) for each in endpoints),
    }


class EndpointWatch:
    """A cluster has many, so they are watched only from when a rollout first has a route."""

    def __init__(self, api: AsyncKubeClient, changed: Callable[[Key], None]) -> None:
        """`changed` is given each Service that gains its first ready pod or loses its last."""
        self.cache = Informer(api, SLICES, self._slice_changed, labels=SERVICE_LABEL, trim=_summary)
        self._changed = changed
        self._ready: dict[Key, tuple[float, set[str]]] = {}
        self._task: asyncio.Task[None] | None = None

    async def follow(self) -> None:
        """Returns once the first list has been tried."""
        self._task = self._task or asyncio.create_task(self.cache.follow())
        await self.cache.tried.wait()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    def ready(self, service: Key) -> bool:
        return service in self._ready and time.monotonic() >= self._ready[service][0]

    def _slice_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        was, now = (
            Key(key.namespace, each["service"]) if each and each["ready"] else None
            for each in (before, item)
        )
        if was == now:
            return
        if was:
            self._ready[was][1].discard(key.name)
            if not self._ready[was][1]:
                del self._ready[was]
                self._changed(was)
        if now and now not in self._ready:
            wait = _SETTLE if self.cache.listed else 0.0
            self._ready[now] = (time.monotonic() + wait, set())
            if wait:
                asyncio.get_running_loop().call_later(wait + 0.05, self._changed, now)
        if now:
            self._ready[now][1].add(key.name)
