"""`adopt` and `eject`, done with the caller's own rights. `eject` needs no controller."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from rampgate.cluster import services
from rampgate.cluster.routers.manifests import routers_key
from rampgate.cluster.services import EJECTED_LABEL
from rampgate.errors import UserError
from rampgate.kube.calls import (
    DEPLOYMENTS,
    ROLLOUT_LABEL,
    SERVICES,
    ApiRefused,
    Object,
    dig,
    key_of,
    label,
)
from rampgate.kube.rollouts import KubeRollouts, status_of
from rampgate.routing import routing_of
from rampgate.spec.load import parse
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec

_TRIES = 8
_PROPAGATION = 2
"""Seconds for a new Service's endpoints to reach the nodes."""


def adopt(cluster: KubeRollouts, name: str, service: str, timeout: float) -> Iterator[str]:
    """Moves the Service's clients onto the routers, and says what it does."""
    key = Key(cluster.namespace, name)
    target = Key(cluster.namespace, service)
    rollout = cluster.get(name)
    found = _adoptable(cluster, key, target)
    if label(found, ROLLOUT_LABEL) == name and not services.to_routers(found, key):
        yield f"The clients of {service} already go through the routers."
        return
    _check_no_loop(cluster, rollout, target)
    for other in _labelled(cluster, EJECTED_LABEL, name):  # This starts the routers again.
        changes = {"metadata": {"labels": {EJECTED_LABEL: None}}}
        cluster.api.send(SERVICES.patch(key_of(other), changes))
    yield "Waiting for the routers."
    deadline = time.monotonic() + timeout
    while cause := _awaited(cluster, key):
        if time.monotonic() > deadline:
            raise UserError(f"gave up waiting, and moved no client: {cause}")
        time.sleep(0.5)
    rollout = cluster.get(name)
    _check_no_loop(cluster, rollout, target)
    yield from _provide_backend(cluster, rollout, found)
    _repoint(cluster, target, lambda: services.to_routers(_adoptable(cluster, key, target), key))
    yield f"The clients of {service} now go through the routers, to {status_of(rollout).serving}."


def eject(cluster: KubeRollouts, name: str) -> Iterator[str]:
    """Hands the clients to the serving version, and says what it does."""
    status = status_of(cluster.get(name))
    adopted = _labelled(cluster, ROLLOUT_LABEL, name)
    if not adopted:
        yield f"No Service sends its clients through the routers of {name}; nothing to do."
        return

    def handed_back(target: Key) -> Object | None:
        found = _service(cluster, target)
        if label(found, ROLLOUT_LABEL) != name:
            return None
        return services.to_serving(found, status, partial(_service, cluster), eject=True)

    try:
        for service in adopted:
            handed_back(key_of(service))
    except UserError as error:
        raise UserError(f"cannot eject: {error}. Nothing was changed") from None
    routing = routing_of(status)
    for service in adopted:
        _repoint(cluster, key_of(service), partial(handed_back, key_of(service)))
        serving = routing and routing.stable.name
        yield f"The clients of {key_of(service).name} now go straight to {serving}."
    yield f"The routers will drain and stop. `rampgate adopt {name}` brings them back."


def _repoint(cluster: KubeRollouts, target: Key, patch: Callable[[], Object | None]) -> None:
    """`patch` reads the Service anew. It gives None if another writer has done the work."""
    for _ in range(_TRIES):
        if not (changes := patch()):
            return
        try:
            cluster.api.send(SERVICES.patch(target, changes))
            return
        except ApiRefused as error:
            if error.code != 409:
                raise
    raise UserError(f"the Service {target.name} keeps changing, so its clients were not moved")


def _service(cluster: KubeRollouts, key: Key) -> Object:
    return cluster.api.send(SERVICES.get(key))


def _labelled(cluster: KubeRollouts, name: str, value: str) -> list[Object]:
    call = SERVICES.list(cluster.namespace, labelSelector=f"{name}={value}")
    return list(cluster.api.send(call)["items"])


def _adoptable(cluster: KubeRollouts, key: Key, target: Key) -> Object:
    if not (found := _service(cluster, target)):
        raise UserError(f"there is no Service {target.name} in {target.namespace}; give --service")
    if (owner := label(found, ROLLOUT_LABEL)) not in (None, key.name):
        raise UserError(
            f"the Service {target.name} belongs to the rollout {owner}; eject that first"
        )
    spec = found["spec"]
    if not spec.get("selector") or spec.get("clusterIP") == "None":
        raise UserError(
            f"the Service {target.name} is headless or has no selector, so it cannot be moved"
        )
    if len(spec["ports"]) != 1 or spec["ports"][0].get("protocol", "TCP") != "TCP":
        raise UserError(
            f"the Service {target.name} must have just one TCP port, since all of its ports would "
            "go to the routers; move the others to a Service of their own"
        )
    return found


def _check_no_loop(cluster: KubeRollouts, rollout: Object, target: Key) -> None:
    service = _service(cluster, target)
    spec = parse(RolloutSpec, rollout["spec"], "spec")

    def by_address(address: Key) -> Object | None:
        return service if address.name == dig(service, "spec", "clusterIP") else None

    for backend in services.backends_of(spec, status_of(rollout).state):
        if services.destination(backend, target.namespace, by_address) == target:
            raise UserError(
                f"the version {backend.name} is called through the Service {target.name}, which "
                f"would lead back to the routers. Give it another, such as {target.name}-stable; "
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


def _provide_backend(cluster: KubeRollouts, rollout: Object, adopted: Object) -> Iterator[str]:
    """The pods behind an adopted Service need another one, by which the routers call them."""
    status = status_of(rollout)
    routing = routing_of(status)
    if not (routing and (wanted := routing.stable.backend.service)):
        return
    target = Key(cluster.namespace, wanted.name)
    if found := _service(cluster, target):
        if services.lacks_port(found, wanted.port):
            raise UserError(f"the Service {wanted.name} has no port {wanted.port}; moved no client")
        return
    if routing.state.earlier and status.phase == "Promoted":
        raise UserError(f"the Service {wanted.name} does not exist; moved no client")
    port = {"port": wanted.port, "targetPort": adopted["spec"]["ports"][0]["targetPort"]}
    spec = {"selector": adopted["spec"]["selector"], "ports": [port]}
    try:
        cluster.api.send(SERVICES.create(SERVICES.new(target, spec=spec)))
    except ApiRefused as error:
        if error.code != 409:  # Another try, or another `adopt`, has just made it.
            raise
    yield f"Created the Service {wanted.name}, for the pods that {key_of(adopted).name} selected."
    time.sleep(_PROPAGATION)
