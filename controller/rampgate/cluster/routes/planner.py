"""What a route should be now, and what a run must still wait for. It reads only from memory."""

from dataclasses import dataclass, replace
from functools import partial

from rampgate.cluster.routers.manager import Carrier
from rampgate.cluster.routes.adapter import Unroutable
from rampgate.cluster.routes.gateway_api import ROUTE_ADAPTERS
from rampgate.cluster.routes.ownership import OwnedRules
from rampgate.cluster.routes.split import (
    TrafficSplit,
    all_to,
    direct_split,
    needs_routers,
    plain_service,
)
from rampgate.cluster.routes.watches import EndpointWatch, Place, RouteWatch
from rampgate.cluster.services import ServiceIndex
from rampgate.kube.calls import ApiCall, dig
from rampgate.routing import Routing, routing_of
from rampgate.spec.backend import Service
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec, TrafficSpec
from rampgate.spec.status import Status


def place_of(key: Key, traffic: TrafficSpec) -> Place:
    return ROUTE_ADAPTERS[traffic.kind], Key(key.namespace, traffic.chosen.name)


def by_routers(rollout: RolloutSpec) -> RolloutSpec:
    """As its routers must see it. After a change to weights, there may still be some."""
    return rollout.replace(traffic=rollout.traffic and rollout.traffic.replace(mode="router"))


@dataclass(frozen=True, slots=True)
class RoutePlan:
    place: Place
    split: TrafficSplit | None = None
    patch: ApiCall | None = None
    problem: str | None = None
    """Why the route cannot be written, or is not followed."""
    awaited: str | None = None
    """Why `split` is less than the status asks for."""
    through_routers: bool = False
    """The route leads to the routers now, or is about to."""

    @property
    def title(self) -> str:
        return f"{self.place[0].kind.name} {self.place[1].name}"

    @property
    def in_force(self) -> bool:
        return self.split is not None and not (self.patch or self.problem)


@dataclass(frozen=True, slots=True)
class RoutePlanner:
    routes: RouteWatch
    services: ServiceIndex
    endpoints: EndpointWatch
    routers: Carrier | None

    def plan(
        self, key: Key, place: Place, rollout: RolloutSpec | None, routing: Routing
    ) -> RoutePlan:
        if not (route := self.routes.get(place)):
            return RoutePlan(place, problem=self.routes.absence(place))
        holding = OwnedRules(place[0], route, key.name, routing.state, rollout)
        holding = replace(holding, routers=self._routers_service(key, holding))
        split, awaited = self._split(key, holding, routing)
        routers = holding.routers
        through = bool(routers and (holding.leads_to(routers) or split == all_to(routers)))
        plan = RoutePlan(place, split, None, None, awaited, through)
        if split is None:
            return plan
        if missing := next(filter(None, (self._missing(key, each) for each in split.shares)), None):
            return replace(plan, problem=missing)
        try:
            patch = holding.patch(split)
        except Unroutable as error:
            return replace(plan, problem=str(error))
        return replace(plan, patch=patch, problem=None if patch else place[0].unheeded(route))

    def unready(self, key: Key, rollout: RolloutSpec, status: Status) -> str | None:
        assert rollout.traffic
        if not self.endpoints.cache.listed:
            return f"EndpointSlices cannot be read: {self.endpoints.cache.problem}."
        if not (routing := routing_of(status)):
            return "The route has yet to be claimed."
        stable = plain_service(rollout.stable)
        if stable and rollout.stable.identity() != routing.state.declared:
            # Whatever is wrong with the route, this edit may be what mends it.
            return self._unfit(key, stable)
        plan = self.plan(key, place_of(key, rollout.traffic), rollout, routing)
        if plan.problem:
            return f"The {plan.title} is not ready: {plan.problem}."
        if plan.awaited or plan.patch:
            return plan.awaited or f"The {plan.title} is being set to send {plan.split}."
        if plan.through_routers and self.routers:
            return self.routers.unready(key, rollout, status)
        return None

    def _split(
        self, key: Key, holding: OwnedRules, routing: Routing
    ) -> tuple[TrafficSplit | None, str | None]:
        """The most that can be done now, and what the rest waits for."""
        direct = direct_split(routing, partial(self._is_fit, key))
        if needs_routers(routing.state, holding.rollout):
            awaited = self._routers_awaited(key, holding, routing)
            return all_to(holding.routers) if holding.routers and not awaited else direct, awaited
        run = routing.state.run
        arms = filter(None, (version.backend.service for version in (run.arms if run else ())))
        return direct, next(filter(None, (self._unfit(key, each) for each in arms)), None)

    def _routers_awaited(self, key: Key, holding: OwnedRules, routing: Routing) -> str | None:
        routers, rollout = holding.routers, holding.rollout
        entering, status = not (routers and holding.leads_to(routers)), Status(state=routing.state)
        pods = self.routers if entering else None
        if pods and rollout and (cause := pods.unready(key, by_routers(rollout), status)):
            return cause
        if routers is None:
            return f"The routers have no Service {key.name}."
        return self._unfit(key, routers)

    def _routers_service(self, key: Key, holding: OwnedRules) -> Service | None:
        """It has the rollout's name. But so may a Service of the model's own."""
        found, rollout = self.services.get(key), holding.rollout
        noted = holding.claim.routers if holding.claim else None
        external = not self.routers and rollout and not rollout.by_weights
        if not (found and (external or found in self.services.fronts(key))):
            return None if self.routers else noted
        ports = [each["port"] for each in dig(found, "spec", "ports", default=())]
        port = rollout.router.port if rollout else noted.port if noted else 80
        return Service(name=key.name, port=port if port in ports or not ports else ports[0])

    def _is_fit(self, key: Key, service: Service) -> bool:
        return self._unfit(key, service) is None

    def _unfit(self, key: Key, service: Service) -> str | None:
        place = Key(key.namespace, service.name)
        if missing := self._missing(key, service):
            return f"Traffic cannot move, as {missing}."
        if self.endpoints.ready(place) or dig(self.services.get(place), "spec", "externalName"):
            return None
        return f"The Service {service.name} has no ready endpoint."

    def _missing(self, key: Key, service: Service) -> str | None:
        if not (found := self.services.get(Key(key.namespace, service.name))):
            return f"the Service {service.name} does not exist"
        ports = [each["port"] for each in dig(found, "spec", "ports", default=())]
        if ports and service.port not in ports:
            return f"the Service {service.name} has no port {service.port}"
        return None
