"""The route's part in `rampgate rollback`. No gateway reads a rollout's status, so the command
writes the route itself, with the caller's own rights, and needs no controller."""

import contextlib

from rampgate.cluster.routes.adapter import RouteKey, Unroutable
from rampgate.cluster.routes.ownership import OwnedRules, named_route
from rampgate.cluster.routes.split import direct_split
from rampgate.errors import UserError
from rampgate.kube.calls import ROLLOUTS, ApiRefused, Object, key_of
from rampgate.kube.client import KubeClient
from rampgate.kube.rollouts import status_of
from rampgate.routing import awaiting_pods, routing_of
from rampgate.spec.backend import Service
from rampgate.spec.load import parse
from rampgate.spec.rollout import RolloutSpec, TrafficSpec

_TRIES = 8


def write_rollback(api: KubeClient, item: Object) -> str | None:
    """Make the route follow a ModelRollout in whose status a rollback has been left, and say what
    it now does. None where routers obey the rollback. Raises UserError if no traffic moved."""
    route = named_route(key_of(item), parse(TrafficSpec, item["spec"]["traffic"], "spec.traffic"))
    try:
        for _ in range(_TRIES):
            try:
                return _write(api, item, route)
            except ApiRefused as error:
                if error.code != 409:
                    raise
            item = api.send(ROLLOUTS.get(key_of(item))) or item
        raise Unroutable("it keeps changing")
    except UserError as error:
        raise UserError(
            f"the rollback is in status, but no traffic moves until the controller writes the "
            f"{route}, since this command could not: {error}"
        ) from None


def _write(api: KubeClient, item: Object, route: RouteKey) -> str | None:
    name = key_of(item).name
    status = status_of(item)
    if not (routing := routing_of(status)):
        return None
    try:
        found = api.send(route.adapter.kind.get(route.key))
    except ApiRefused:
        if (run := routing.state.measured_run) and not run.by_weights:
            return None  # Only routers can have sent anything to this run's candidate.
        raise
    if not found:
        raise Unroutable("it does not exist")
    spec = routers = None
    with contextlib.suppress(UserError):
        spec = parse(RolloutSpec, item["spec"], "spec")
    if spec and not spec.by_weights:
        routers = Service.model_construct(name=name, port=spec.router.port)
    rules = OwnedRules(route.adapter, found, name, routing.state, spec, routers)
    if rules.through_routers:
        return None
    if target := awaiting_pods(status):
        raise Unroutable(f"{target.name} must be scaled up first")
    if not (split := direct_split(routing, lambda service: True)):
        raise Unroutable(f"only a router can call {routing.stable.name}")
    if call := rules.patch(split):
        api.send(call)
    return f"The {route} now sends {split}."
