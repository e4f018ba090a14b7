"""Where a route should send a model's traffic, as a pure function of the status."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rampgate.routing import Routing, routing_of
from rampgate.spec.backend import Backend, Service
from rampgate.spec.compatibility import router_work
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import State
from rampgate.spec.status import Status


@dataclass(frozen=True, slots=True)
class TrafficSplit:
    shares: Mapping[Service, float]
    """Each is above 0, and together they are 1."""
    mirror: tuple[Service, float] | None = None
    """Who gets copies, and of what share of the requests."""

    def __str__(self) -> str:
        return " and ".join(f"{share * 100:g}% to {to.name}" for to, share in self.shares.items())


def all_to(service: Service) -> TrafficSplit:
    return TrafficSplit({service: 1.0})


def plain_service(backend: Backend) -> Service | None:
    """Its Service, if a gateway can call it with no router between them."""
    return None if router_work(backend) else backend.service


def needs_routers(state: State, rollout: RolloutSpec | None) -> bool:
    """The previous version counts, since a rollback to it must not wait for pods to start."""
    if (run := state.measured_run) and not run.by_weights:
        return True
    weighted = rollout is not None and rollout.by_weights
    previous = () if weighted else state.earlier[:1]
    versions = (state.serving, state.returning_to, state.standing_in, *previous)
    backends = [version.backend for version in versions if version]
    if rollout and rollout.stable.identity() != state.declared:
        backends.append(rollout.stable)
    return bool(state.passthrough) or not all(map(plain_service, backends))


def direct_split(routing: Routing, ready: Callable[[Service], bool]) -> TrafficSplit | None:
    """What a route can do of the routing by itself. None if only a router can call stable.

    A gateway fails the share of a Service that has no endpoints, so such an arm gets none.
    """
    stable = plain_service(routing.stable.backend)
    run, allocation = routing.run, routing.allocation
    if stable is None or routing.state.passthrough:
        return None
    if not (
        run and allocation and (run.by_weights or routing.state.returning or routing.state.leaving)
    ):
        return all_to(stable)
    control, candidate = (plain_service(version.backend) for version in run.arms[:2])
    other = candidate if control == stable else control
    if not (control and candidate and other and ready(other)) or control == candidate:
        return all_to(stable)
    if allocation.mode == "shadow":
        return TrafficSplit({stable: 1.0}, (candidate, allocation.slices[0].end))
    shares = {control: 1 - allocation.share, candidate: allocation.share}
    return TrafficSplit({service: share for service, share in shares.items() if share > 0})


def serving_split(status: Status) -> TrafficSplit | None:
    """Straight to the serving version alone, if it needs no router."""
    routing = routing_of(status)
    return direct_split(routing, lambda service: False) if routing else None
