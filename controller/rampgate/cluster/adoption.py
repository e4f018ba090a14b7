"""`adopt` and `eject`, done with the caller's own rights. `eject` needs no controller."""

import time
from collections.abc import Callable, Iterator

from rampgate.cluster.routers.manifests import ROLLOUT_LABEL, routers_key
from rampgate.cluster.services import (
    EJECTED_LABEL,
    check_adoptable,
    destination,
    label,
    to_routers,
    to_serving,
)
from rampgate.errors import UserError
from rampgate.kube.calls import DEPLOYMENTS, SERVICES, Object, dig, key_of, version_guard
from rampgate.kube.rollouts import KubeRollouts, status_of
from rampgate.routing import routing_of
from rampgate.spec.load import parse
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec

_PROPAGATION = 2
"""Seconds for a new Service's endpoints to reach the nodes."""


def adopt(cluster: KubeRollouts, name: str, service: str, timeout: float) -> Iterator[str]:
    """Moves the Service's clients onto the routers, and says what it does."""
    key, place = Key(cluster.namespace, name), Key(cluster.namespace, service)
    rollout = cluster.get(name)
    found = _adoptable(cluster, key, place)
    if label(found, ROLLOUT_LABEL) == name and not to_routers(found, key):
        yield f"The clients of {service} already go through the routers."
        return
    _check_no_loop(cluster, rollout, place)
    for other in _labelled(cluster, EJECTED_LABEL, name):  # This starts the routers again.
        changes = {"metadata": version_guard(other) | {"labels": {EJECTED_LABEL: None}}}
        cluster.api.send(SERVICES.patch(key_of(other), changes))
    yield "Waiting for the routers."
    _wait(lambda: _awaited(cluster, key), timeout)
    rollout = cluster.get(name)
    _check_no_loop(cluster, rollout, place)
    yield from _provide_backend(cluster, rollout, found)
    changes = to_routers(_adoptable(cluster, key, place), key) or {}
    cluster.api.send(SERVICES.patch(place, changes))
    yield f"The clients of {service} now go through the routers, to {status_of(rollout).serving}."


def eject(cluster: KubeRollouts, name: str) -> Iterator[str]:
    """Hands the clients to the serving version, and says what it does."""
    status, fronts = status_of(cluster.get(name)), _labelled(cluster, ROLLOUT_LABEL, name)
    if not fronts:
        yield f"No Service sends its clients through the routers of {name}; nothing to do."
        return
    try:
        changes = [to_serving(front, status, _lookup(cluster), eject=True) for front in fronts]
    except UserError as error:
        raise UserError(f"cannot eject: {error}. Nothing was changed") from None
    routing = routing_of(status)
    for front, change in zip(fronts, changes, strict=True):
        cluster.api.send(SERVICES.patch(key_of(front), change))
        serving = routing and routing.stable.name
        yield f"The clients of {key_of(front).name} now go straight to {serving}."
    yield f"The routers will drain and stop. `rampgate adopt {name}` brings them back."


def _lookup(cluster: KubeRollouts) -> Callable[[Key], Object]:
    return lambda key: cluster.api.send(SERVICES.get(key))


def _labelled(cluster: KubeRollouts, name: str, value: str) -> list[Object]:
    call = SERVICES.list(cluster.namespace, labelSelector=f"{name}={value}")
    return list(cluster.api.send(call)["items"])


def _adoptable(cluster: KubeRollouts, key: Key, place: Key) -> Object:
    if not (found := _lookup(cluster)(place)):
        raise UserError(f"there is no Service {place.name} in {place.namespace}; give --service")
    if (owner := label(found, ROLLOUT_LABEL)) not in (None, key.name):
        raise UserError(
            f"the Service {place.name} belongs to the rollout {owner}; eject that first"
        )
    check_adoptable(found)
    return found


def _check_no_loop(cluster: KubeRollouts, rollout: Object, place: Key) -> None:
    state, service = status_of(rollout).state, _lookup(cluster)(place)
    backends = list(parse(RolloutSpec, rollout["spec"], "spec").backend_paths().values())
    backends += [version.backend for version in state.versions] if state else []

    def by_address(address: Key) -> Object | None:
        return service if address.name == dig(service, "spec", "clusterIP") else None

    for backend in backends:
        if destination(backend, place.namespace, by_address) == place:
            raise UserError(
                f"the version {backend.name} is called through the Service {place.name}, which "
                f"would lead back to the routers. Give it another, such as {place.name}-stable; "
                "if spec.stable names one that does not exist, adopt creates it"
            )


def _awaited(cluster: KubeRollouts, key: Key) -> str | None:
    rollout = cluster.get(key.name)
    status = status_of(rollout)
    if status.observed_generation != rollout["metadata"]["generation"]:
        return "the controller has not seen the rollout"
    stable = parse(RolloutSpec, rollout["spec"], "spec").stable
    if not status.state or status.state.declared != stable.identity():
        return status.message
    found = cluster.api.send(DEPLOYMENTS.get(routers_key(key)))
    ready = dig(found, "status", "readyReplicas", default=0)
    if not ready or ready < found["spec"]["replicas"]:
        return f"the Deployment {routers_key(key).name} has {ready} ready pods"
    return None


def _wait(awaited: Callable[[], str | None], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while cause := awaited():
        if time.monotonic() > deadline:
            raise UserError(f"gave up waiting, and moved no client: {cause}")
        time.sleep(0.5)


def _provide_backend(cluster: KubeRollouts, rollout: Object, adopted: Object) -> Iterator[str]:
    """The pods behind an adopted Service need another one, by which the routers call them."""
    status = status_of(rollout)
    routing = routing_of(status)
    if not (routing and (wanted := routing.stable.backend.service)):
        return
    place = Key(cluster.namespace, wanted.name)
    if found := _lookup(cluster)(place):
        ports = [port["port"] for port in dig(found, "spec", "ports", default=())]
        if ports and wanted.port not in ports:
            raise UserError(f"the Service {wanted.name} has no port {wanted.port}; moved no client")
        return
    if routing.state.earlier and status.phase == "Promoted":
        raise UserError(f"the Service {wanted.name} does not exist; moved no client")
    port = {"port": wanted.port, "targetPort": adopted["spec"]["ports"][0]["targetPort"]}
    spec = {"selector": adopted["spec"]["selector"], "ports": [port]}
    cluster.api.send(SERVICES.create(SERVICES.new(place, spec=spec)))
    yield f"Created the Service {wanted.name}, for the pods that {key_of(adopted).name} selected."
    time.sleep(_PROPAGATION)
