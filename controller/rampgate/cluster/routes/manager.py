"""Keeps each rollout's route following its status, and its routers running only when needed.

Entering:  routers start, their Service has endpoints, the route leads there, a gateway accepts
           the route, and only then may a stage begin.
Leaving:   the route leads straight to the serving version, a gateway accepts it, open requests
           get time to end, and only then do routers and retired versions stop.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from rampgate.cluster.routers.manager import Carrier
from rampgate.cluster.routers.manifests import ROUTED_LABEL
from rampgate.cluster.routes.ownership import OwnedRules, owners_of
from rampgate.cluster.routes.planner import RoutePlan, RoutePlanner, by_routers, place_of
from rampgate.cluster.routes.split import needs_routers, serving_split
from rampgate.cluster.routes.watches import EndpointWatch, Place, RouteWatch
from rampgate.cluster.services import ServiceIndex, label
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ApiCall, ApiRefused, key_of
from rampgate.kube.informer import Informer
from rampgate.routing import routing_of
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
    places: set[Place] = field(default_factory=set)
    services: set[str] = field(default_factory=set)
    """Those whose endpoints matter."""
    failure: str | None = None
    """Why the API server refused the last write."""
    direct: bool = True
    settled: tuple[str, float] | None = None
    """The routing revision that the route carries with no router, and since when."""
    run: str | None = None

    @property
    def drained(self) -> str | None:
        settled = self.settled
        return settled[0] if settled and time.monotonic() - settled[1] >= DRAIN else None


class RouteManager:
    """A Carrier. It leaves a rollout that names no route to `routers`, which are None where
    somebody else runs them."""

    def __init__(
        self,
        api: AsyncKubeClient,
        services: ServiceIndex,
        routers: Carrier | None,
        wake: Callable[[Key], None],
    ) -> None:
        self._api, self._services, self._routers, self._wake = api, services, routers, wake
        self._watch = RouteWatch(api, self._route_changed)
        self._endpoints = EndpointWatch(api, self._service_changed)
        self._planner = RoutePlanner(self._watch, services, self._endpoints, routers)
        self._memories: dict[Key, _RouteState] = {}

    @property
    def caches(self) -> Sequence[Informer]:
        return [*self._watch.caches.values(), *(self._routers.caches if self._routers else ())]

    async def informed(self) -> None:
        """Wait until what a rollout with a route depends on has been listed."""
        await self._endpoints.follow()

    def refusal(self, key: Key, rollout: RolloutSpec) -> str | None:
        own = "\n".join(unroutable(rollout))
        return own or (self._routers.refusal(key, rollout) if self._routers else None)

    def unready(self, key: Key, rollout: RolloutSpec, status: Status) -> str | None:
        if not rollout.traffic:
            return self._routers.unready(key, rollout, status) if self._routers else None
        memory = self._memories.get(key)
        return (memory and memory.failure) or self._planner.unready(key, rollout, status)

    def carried(self, key: Key) -> str | None:
        """See `Snapshot.carried`."""
        if memory := self._memories.get(key):
            return (memory.drained or "") if memory.direct else None
        return "" if self._watch.claimed_by(key) else None

    async def arrange(self, key: Key, rollout: RolloutSpec | None, status: Status) -> None:
        """With no valid spec, the routes that were claimed still follow the status."""
        places = self._watch.claimed_by(key)
        if rollout:
            named = {place_of(key, rollout.traffic)} if rollout.traffic else set()
            for place in places - named:
                await self._give_up(key, place, status, keep_routers=not named)
            places = named
        await self._follow(key, places, rollout, status)
        if rollout and self._routers and (wanted := self._router_spec(key, rollout, status)):
            await self._routers.arrange(key, wanted, status)

    async def release(self, key: Key, status: Status) -> str | None:
        self._memories.pop(key, None)
        left = []
        for holding in [each async for each in self._holdings_now(key, status)]:
            left.append(await self._hand_over(holding, status))
        if self._routers:
            left.append(await self._routers.release(key, status))
        return " ".join(filter(None, left)) or None

    async def close(self) -> None:
        await self._endpoints.close()
        if self._routers:
            await self._routers.close()

    async def _follow(
        self, key: Key, places: set[Place], rollout: RolloutSpec | None, status: Status
    ) -> None:
        if not (places and (routing := routing_of(status))):
            self._memories.pop(key, None)
            return
        memory = self._memories.setdefault(key, _RouteState())
        versions = (version.backend for version in routing.state.versions)
        backends = (*versions, *(rollout.backend_paths().values() if rollout else ()))
        memory.places = places
        memory.services = {key.name, *(each.service.name for each in backends if each.service)}
        await self.informed()
        plans = [self._planner.plan(key, place, rollout, routing) for place in places]
        failure = next(filter(None, [await self._write(key, plan) for plan in plans]), None)
        if failure != memory.failure:
            memory.failure = failure
            self._wake(key)
        memory.direct = not any(plan.through_routers for plan in plans)
        self._note_settling(key, memory, routing.revision, all(p.in_force for p in plans))
        run = routing.state.run.id if routing.state.run else None
        if run != memory.run:  # Its first stage waits for a look that finds the run in status.
            memory.run = run
            self._wake(key)

    async def _write(self, key: Key, plan: RoutePlan) -> str | None:
        """Why the API server refuses. A write that fails is tried again at the next look."""
        if plan.patch is None:
            return None
        try:
            await self._send(plan.place, plan.patch)
        except ApiRefused as error:
            # After a conflict, the watch brings the other's change, and with it a look.
            overtaken = error.code in (404, 409)
            return None if overtaken else f"The {plan.title} cannot be written: {error}."
        log.info("The %s sends %s", plan.title, plan.split, extra={"rollout": str(key)})
        return None

    def _note_settling(self, key: Key, memory: _RouteState, revision: str, in_force: bool) -> None:
        if not (in_force and memory.direct):
            memory.settled = None
        elif not memory.settled or memory.settled[0] != revision:
            memory.settled = (revision, time.monotonic())
            asyncio.get_running_loop().call_later(DRAIN + 0.1, self._wake, key)

    def _router_spec(self, key: Key, rollout: RolloutSpec, status: Status) -> RolloutSpec | None:
        """The rollout as its routers should see it. None leaves them as they are."""
        if not (rollout.traffic and status.state):
            return rollout
        fronts, spec = self._services.fronts(key), by_routers(rollout)
        shared = not all(label(front, ROUTED_LABEL) for front in fronts)
        if shared or needs_routers(status.state, rollout) or not self._memories[key].direct:
            return spec
        if not (fronts and self._memories[key].drained):
            return None
        return spec.replace(router=rollout.router.replace(replicas=0, autoscaling=None))

    async def _give_up(self, key: Key, place: Place, status: Status, keep_routers: bool) -> None:
        """Routers that have no route to serve run for good, so one may stay with them."""
        if not ((route := self._watch.get(place)) and status.state):
            return
        holding = OwnedRules(place[0], route, key.name, status.state)
        stays = keep_routers and holding.through_routers
        if call := holding.parting(None if stays else serving_split(status)):
            await self._send(place, call)

    async def _holdings_now(self, key: Key, status: Status) -> AsyncIterator[OwnedRules]:
        """From the API server, as the watch may not show a write of a moment ago."""
        for provider, cache in self._watch.caches.items():
            if cache.refusal or not status.state:
                continue
            for route in (await self._api.send(provider.kind.list(key.namespace)))["items"]:
                if key.name in owners_of(route):
                    yield OwnedRules(provider, route, key.name, status.state)

    async def _hand_over(self, holding: OwnedRules, status: Status) -> str | None:
        split, place = serving_split(status), (holding.provider, key_of(holding.route))
        if call := holding.parting(split):
            await self._send(place, call)
        if not split:
            return f"The {holding} still leads to the routers, which the serving version needs."
        if holding.through_routers:
            with contextlib.suppress(TimeoutError):  # A gateway that is gone accepts nothing.
                await asyncio.wait_for(self._heeded(place), DRAIN)
        return None

    async def _heeded(self, place: Place) -> None:
        while (route := self._watch.get(place)) and place[0].unheeded(route):
            await asyncio.sleep(0.1)
        await asyncio.sleep(DRAIN / 2)  # Its proxies follow a little after it has said so.

    async def _send(self, place: Place, call: ApiCall) -> None:
        self._watch.caches[place[0]].offer(await self._api.send(call))

    def _route_changed(self, place: Place) -> None:
        for key in self._concerned(place[1].namespace):
            if place in self._memories[key].places:
                self._wake(key)

    def _service_changed(self, service: Key) -> None:
        for key in self._concerned(service.namespace):
            if service.name in self._memories[key].services:
                self._wake(key)

    def _concerned(self, namespace: str) -> Iterator[Key]:
        return (key for key in list(self._memories) if key.namespace == namespace)
