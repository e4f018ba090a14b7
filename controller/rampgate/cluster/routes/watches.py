"""Watches the cluster's routes, and knows which rollout has claimed each."""

from collections.abc import Callable
from functools import partial

from rampgate.cluster.routes.adapter import RouteAdapter, RouteKey
from rampgate.cluster.routes.gateway_api import ROUTE_ADAPTERS
from rampgate.cluster.routes.ownership import owners_of
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import Object
from rampgate.kube.informer import OptionalInformer
from rampgate.spec.resources import Key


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
