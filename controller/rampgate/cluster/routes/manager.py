"""Keeps each rollout's route following its status, and its routers running only when needed.

Entering:  routers start, their Service has endpoints, the route leads there, a gateway accepts
           the route, and only then may a stage begin.
Leaving:   the run and its bake are over, the route leads straight to the serving version, a
           gateway accepts it, open requests get time to end, and only then do routers and retired
           versions stop.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace

from rampgate.cluster.endpoints import EndpointWatch
from rampgate.cluster.labels import ROUTED_LABEL
from rampgate.cluster.routers.manager import RouterManager
from rampgate.cluster.routes import split as splits
from rampgate.cluster.routes.adapter import RouteKey, Unroutable
from rampgate.cluster.routes.ownership import OwnedRules, named_route, owners_of
from rampgate.cluster.routes.split import TrafficSplit, all_to
from rampgate.cluster.routes.watches import RouteWatch
from rampgate.cluster.services import ServiceIndex, backends_of, lacks_port, ports_of
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ApiCall, ApiRefused, dig, label
from rampgate.routing import Routing, routing_of
from rampgate.spec.backend import Service
from rampgate.spec.compatibility import unroutable
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

DRAIN = 10.0
"""Seconds from a gateway's acceptance of a route until what the route has left may be stopped.
Its proxies follow within that, and pods then have their own grace period for open requests."""


@dataclass(slots=True)
class _RouteState:
    routes: set[RouteKey] = field(default_factory=set)
    services: set[str] = field(default_factory=set)
    """Those whose endpoints matter."""
    failure: str | None = None
    """Why the API server refused the last write."""
    direct: bool = True
    revision: str | None = None
    """The routing revision that the route carries with no router."""
    revision_since: float = 0.0
    run: str | None = None

    @property
    def drained_revision(self) -> str | None:
        return self.revision if time.monotonic() - self.revision_since >= DRAIN else None


@dataclass(frozen=True, slots=True)
class RoutePlan:
    route: RouteKey
    split: TrafficSplit | None = None
    patch: ApiCall | None = None
    problem: str | None = None
    """Why the route cannot be written, or is not followed."""
    awaited: str | None = None
    """Why `split` is less than the status asks for."""
    through_routers: bool = False
    """The route leads to the routers now, or is about to."""

    @property
    def in_force(self) -> bool:
        return self.split is not None and not (self.patch or self.problem)


class RouteManager:
    """It leaves a rollout that names no route to `routers`, which are None where somebody else
    runs them. RouterManager says what `refusal`, `unready` and the rest are for."""

    def __init__(
        self,
        api: AsyncKubeClient,
        services: ServiceIndex,
        routers: RouterManager | None,
        wake: Callable[[Key], None],
    ) -> None:
        self._api = api
        self._services = services
        self._routers = routers
        self._wake = wake
        self.watch = RouteWatch(api, self._route_changed)
        self.endpoints = EndpointWatch(api, self._service_changed)
        self._planner = RoutePlanner(self.watch, services, self.endpoints, routers)
        self._states: dict[Key, _RouteState] = {}

    def refusal(self, key: Key, rollout: RolloutSpec) -> str | None:
        own = "\n".join(unroutable(rollout))
        return own or (self._routers.refusal(key, rollout) if self._routers else None)

    def unready(self, key: Key, rollout: RolloutSpec, status: Status) -> str | None:
        if not rollout.traffic:
            return self._routers.unready(key, rollout, status) if self._routers else None
        failure = self._states.get(key, _RouteState()).failure
        return failure or self._planner.unready(key, rollout, status)

    def warnings(self, key: Key, rollout: RolloutSpec) -> tuple[str, ...]:
        return tuple(self._routers.warnings(key, rollout)) if self._routers else ()

    def carried(self, key: Key) -> str | None:
        """See `Snapshot.carried`."""
        if state := self._states.get(key):
            return (state.drained_revision or "") if state.direct else None
        return "" if self.watch.owned_by(key) else None

    async def sync(self, key: Key, rollout: RolloutSpec | None, status: Status) -> None:
        """With no valid spec, the routes that the rollout owns still follow the status."""
        routes = self.watch.owned_by(key)
        if rollout:
            named = {named_route(key, rollout.traffic)} if rollout.traffic else set()
            for route in routes - named:
                await self._give_up(key, route, status, keep_routers=not named)
            routes = named
        await self._follow(key, routes, rollout, status)
        if rollout and self._routers and (wanted := self._router_spec(key, rollout, status)):
            self._routers.sync(key, wanted, status, self.endpoints.has_pods)

    async def release(self, key: Key, status: Status) -> str | None:
        self._states.pop(key, None)
        owned = [rules async for rules in self._read_owned_rules(key, status)]
        left = [await self._hand_over(rules, status) for rules in owned]
        if self._routers:
            left.append(await self._routers.release(key, status))
        return " ".join(filter(None, left)) or None

    async def _follow(
        self, key: Key, routes: set[RouteKey], rollout: RolloutSpec | None, status: Status
    ) -> None:
        if not (routes and (routing := routing_of(status))):
            self._states.pop(key, None)
            return
        state = self._states.setdefault(key, _RouteState())
        backends = backends_of(rollout, routing.state)
        state.routes = routes
        state.services = {key.name, *(each.service.name for each in backends if each.service)}
        await self.endpoints.start()
        plans = [self._planner.plan(key, route, rollout, routing) for route in routes]
        failure = next(filter(None, [await self._write(key, plan) for plan in plans]), None)
        if failure != state.failure:
            state.failure = failure
            self._wake(key)
        state.direct = not any(plan.through_routers for plan in plans)
        if not (state.direct and all(plan.in_force for plan in plans)):
            state.revision = None
        elif state.revision != routing.revision:
            state.revision = routing.revision
            state.revision_since = time.monotonic()
            asyncio.get_running_loop().call_later(DRAIN + 0.1, self._wake, key)
        run = routing.state.run.id if routing.state.run else None
        if run != state.run:  # Its first stage waits for a look that finds the run in status.
            state.run = run
            self._wake(key)

    async def _write(self, key: Key, plan: RoutePlan) -> str | None:
        """Why the API server refuses. A write that fails is tried again at the next look."""
        if plan.patch is None:
            return None
        try:
            await self.watch.informers[plan.route.adapter].write(plan.patch)
        except ApiRefused as error:
            # After a conflict, the watch brings the other's change, and with it a look.
            overtaken = error.code in (404, 409)
            return None if overtaken else f"the {plan.route} cannot be written: {error}"
        log.info("The %s sends %s", plan.route, plan.split, extra={"rollout": str(key)})
        return None

    def _router_spec(self, key: Key, rollout: RolloutSpec, status: Status) -> RolloutSpec | None:
        """The rollout as its routers should see it. None leaves them as they are."""
        if not (rollout.traffic and status.state):
            return rollout
        spec = _in_router_mode(rollout)
        services = self._services.of_routers(key)
        other_clients = not all(label(service, ROUTED_LABEL) for service in services)
        if (
            other_clients
            or splits.needs_routers(status.state, rollout)
            or not self._states[key].direct
        ):
            return spec
        if not (services and self._states[key].drained_revision):
            return None
        return spec.replace(router=rollout.router.replace(replicas=0, autoscaling=None))

    async def _give_up(self, key: Key, route: RouteKey, status: Status, keep_routers: bool) -> None:
        """Routers that have no route to serve run for good, so one may stay with them."""
        if not ((found := self.watch.get(route)) and status.state):
            return
        rules = OwnedRules(route.adapter, found, key.name, status.state)
        stays = keep_routers and rules.through_routers
        if call := rules.release(None if stays else splits.serving_split(status)):
            await self.watch.informers[route.adapter].write(call)

    async def _read_owned_rules(self, key: Key, status: Status) -> AsyncIterator[OwnedRules]:
        """From the API server, as the watch may not show a write of a moment ago."""
        for adapter, informer in self.watch.informers.items():
            if informer.refusal or not status.state:
                continue
            for route in (await self._api.send(adapter.kind.list(key.namespace)))["items"]:
                if key.name in owners_of(route):
                    yield OwnedRules(adapter, route, key.name, status.state)

    async def _hand_over(self, rules: OwnedRules, status: Status) -> str | None:
        split = splits.serving_split(status)
        if call := rules.release(split):
            await self.watch.informers[rules.adapter].write(call)
        if not split:
            return f"The {rules.key} still leads to the routers, which the serving version needs."
        if rules.through_routers:
            with contextlib.suppress(TimeoutError):  # A gateway that is gone accepts nothing.
                await asyncio.wait_for(self._until_accepted(rules.key), DRAIN)
        return None

    async def _until_accepted(self, route: RouteKey) -> None:
        while (found := self.watch.get(route)) and route.adapter.why_unaccepted(found):
            await asyncio.sleep(0.1)
        await asyncio.sleep(DRAIN / 2)  # Its proxies follow a little after it has said so.

    def _route_changed(self, route: RouteKey) -> None:
        for key, state in list(self._states.items()):
            if key.namespace == route.key.namespace and route in state.routes:
                self._wake(key)

    def _service_changed(self, service: Key) -> None:
        for key, state in list(self._states.items()):
            if key.namespace == service.namespace and service.name in state.services:
                self._wake(key)


@dataclass(frozen=True, slots=True)
class RoutePlanner:
    """What a route should be now, and what a run must wait for. It reads only from memory."""

    routes: RouteWatch
    services: ServiceIndex
    endpoints: EndpointWatch
    routers: RouterManager | None

    def plan(
        self, key: Key, route: RouteKey, rollout: RolloutSpec | None, routing: Routing
    ) -> RoutePlan:
        if not (found := self.routes.get(route)):
            return RoutePlan(route, problem=self.routes.why_missing(route))
        rules = OwnedRules(route.adapter, found, key.name, routing.state, rollout)
        routers = self._routers_service(key, rules)
        rules = replace(rules, routers=routers)
        split, awaited = self._split(key, rules, routing)
        through = bool(routers and (rules.leads_to(routers) or split == all_to(routers)))
        plan = RoutePlan(route, split, awaited=awaited, through_routers=through)
        if split is None:
            return plan
        for service in split.shares:
            if missing := self._why_missing(key, service):
                return replace(plan, problem=missing)
        try:
            patch = rules.patch(split)
        except Unroutable as error:
            return replace(plan, problem=str(error))
        unaccepted = None if patch else route.adapter.why_unaccepted(found)
        return replace(plan, patch=patch, problem=unaccepted)

    def unready(self, key: Key, rollout: RolloutSpec, status: Status) -> str | None:
        """See `Snapshot.unready`."""
        assert rollout.traffic
        if not self.endpoints.informer.listed:
            return f"EndpointSlices cannot be read: {self.endpoints.informer.problem}"
        if not (routing := routing_of(status)):
            return "the route has yet to be claimed"
        stable = splits.plain_service(rollout.stable)
        if stable and rollout.stable.identity() != routing.state.declared:
            # Whatever is wrong with the route, this edit may be what mends it.
            return self._why_unready(key, stable)
        plan = self.plan(key, named_route(key, rollout.traffic), rollout, routing)
        if plan.problem:
            return f"the {plan.route} is not ready: {plan.problem}"
        if plan.awaited or plan.patch:
            return plan.awaited or f"the {plan.route} is being set to send {plan.split}"
        if plan.through_routers and self.routers:
            return self.routers.unready(key, rollout, status)
        return None

    def _split(
        self, key: Key, rules: OwnedRules, routing: Routing
    ) -> tuple[TrafficSplit | None, str | None]:
        """The most that can be done now, and what the rest waits for."""
        direct = splits.direct_split(routing, lambda service: not self._why_unready(key, service))
        if splits.needs_routers(routing.state, rules.rollout):
            awaited = self._routers_awaited(key, rules)
            return all_to(rules.routers) if rules.routers and not awaited else direct, awaited
        run = routing.state.run
        arms = filter(None, (version.backend.service for version in run.arms)) if run else ()
        return direct, next(filter(None, (self._why_unready(key, arm) for arm in arms)), None)

    def _routers_awaited(self, key: Key, rules: OwnedRules) -> str | None:
        entering = not (rules.routers and rules.leads_to(rules.routers))
        if entering and self.routers and rules.rollout:
            status = Status(state=rules.state)
            if cause := self.routers.unready(key, _in_router_mode(rules.rollout), status):
                return cause
        if rules.routers is None:
            return f"the routers have no Service {key.name}"
        return self._why_unready(key, rules.routers)

    def _routers_service(self, key: Key, rules: OwnedRules) -> Service | None:
        """It has the rollout's name. But so may a Service of the model's own."""
        found = self.services.get(key)
        noted = rules.noted.routers
        external = not self.routers and rules.rollout and not rules.rollout.by_weights
        if not (found and (external or found in self.services.of_routers(key))):
            return None if self.routers else noted
        port = noted.port if noted else 80
        if rules.rollout:
            port = rules.rollout.router.port
        return Service(name=key.name, port=ports_of(found)[0] if lacks_port(found, port) else port)

    def _why_unready(self, key: Key, service: Service) -> str | None:
        if missing := self._why_missing(key, service):
            return f"traffic cannot move, as {missing}"
        target = Key(key.namespace, service.name)
        if self.endpoints.ready(target) or dig(self.services.get(target), "spec", "externalName"):
            return None
        return f"the Service {service.name} has no ready endpoint"

    def _why_missing(self, key: Key, service: Service) -> str | None:
        if not (found := self.services.get(Key(key.namespace, service.name))):
            return f"the Service {service.name} does not exist"
        if lacks_port(found, service.port):
            return f"the Service {service.name} has no port {service.port}"
        return None


def _in_router_mode(rollout: RolloutSpec) -> RolloutSpec:
    """As its routers must see it. After a change to weights, there may still be some."""
    return rollout.replace(traffic=rollout.traffic and rollout.traffic.replace(mode="router"))
