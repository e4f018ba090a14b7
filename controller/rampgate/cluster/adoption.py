"""`adopt` and `eject`, done with the caller's own rights. `eject` needs no controller."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from rampgate.cluster import leaving, repointing, services
from rampgate.cluster.labels import BYPASSED_LABEL, EJECTED_LABEL, declared_selector
from rampgate.cluster.routers import problems
from rampgate.cluster.routers.manifests import routers_key
from rampgate.cluster.routers.ports import RouterPorts, Target, next_target, ports_for, ports_in
from rampgate.cluster.workloads import is_rolled_out
from rampgate.errors import UserError
from rampgate.kube.calls import DEPLOYMENTS, SERVICES, ApiRefused, Object, dig, key_of
from rampgate.kube.rollouts import KubeRollouts, status_of
from rampgate.messages import adoption as messages
from rampgate.routing import routing_of
from rampgate.spec.load import parse
from rampgate.spec.resources import Key
from rampgate.spec.rollout import DeclaredRollout

_TRIES = 8
_PROPAGATION = 2
"""Seconds for a new Service's endpoints to reach the nodes."""
_NOT_HTTP1 = ("grpc", "h2c", "http2", "https", "tls")
"""In a port's name or its `appProtocol`."""


def adopt(cluster: KubeRollouts, name: str, service: str, timeout: float) -> Iterator[str]:
    """Moves the Service's clients onto the routers, and says what it does."""
    key = Key(cluster.namespace, name)
    target = Key(cluster.namespace, service)
    rollout = cluster.get(name)
    found = _adoptable(cluster, key, target)
    if services.rollout_behind(found) and _selects_routers(found, key, _spec(rollout)):
        yield f"The clients of {service} already go through the routers."
        if not (services.is_declared(found) or services.is_managed(found)):
            yield _commit(found, key)
        return
    _check_no_loop(cluster, rollout, target)
    if not _spec(rollout).workload_ref:
        _check_ports(found, _spec(rollout), ports_for(_spec(rollout)))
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
    spec = _spec(rollout)
    ports = _router_ports(cluster, key)
    _check_no_loop(cluster, rollout, target)
    _check_ports(found, spec, ports)
    yield from _provide_backend(cluster, rollout, found, ports)
    _repoint(cluster, target, lambda now: _to_routers(now, key, spec, ports))
    yield f"The clients of {service} now go through the routers, to {status_of(rollout).serving}."
    adopted = _service(cluster, target)
    for port in adopted["spec"]["ports"]:
        hints = f"{port.get('name')} {port.get('appProtocol')}".lower()
        if ports.proxies(port["targetPort"]) and any(word in hints for word in _NOT_HTTP1):
            yield messages.not_measured(service, port)
    yield _commit(adopted, key)


def eject(cluster: KubeRollouts, name: str, force: bool = False) -> Iterator[str]:
    """Hands the clients to the serving version, and says what it does. Where Git leads them to the
    routers, it says what to commit instead, unless it is forced."""
    key = Key(cluster.namespace, name)
    rollout = cluster.get(name)
    status = status_of(rollout)
    everyone = cluster.api.send(SERVICES.list(cluster.namespace))["items"]
    leading = [each for each in everyone if services.rollout_behind(each) == name]
    bypassed = [each for each in _labelled(cluster, BYPASSED_LABEL, name) if each not in leading]
    declared = [each for each in leading if services.is_declared(each)]
    if not (leading or bypassed):
        yield f"No Service sends its clients through the routers of {name}; nothing to do."
        return
    try:
        theirs = repointing.serving_service(key.namespace, status, partial(_service, cluster))
    except UserError as error:
        raise UserError(f"cannot eject: {error}. Nothing was changed") from None
    ports = _router_ports(cluster, key)
    if (declared and not force) or not leading:
        in_git = [*declared, *bypassed]
        commits = leaving.commits(cluster, key, _spec(rollout), in_git, ports, theirs)
        yield from messages.commits_to_leave([key_of(each).name for each in in_git], commits)
        return

    def handed_back(service: Object) -> Object | None:
        if services.rollout_behind(service) != name:
            return None
        mark = BYPASSED_LABEL if services.is_declared(service) else EJECTED_LABEL
        return repointing.to_serving(service, key, ports, theirs, mark)

    routing = routing_of(status)
    for service in leading:
        _repoint(cluster, key_of(service), handed_back)
        serving = routing and routing.stable.name
        yield f"The clients of {key_of(service).name} now go straight to {serving}."
    yield messages.forced(name) if declared or bypassed else messages.routers_stop(name)


def _spec(rollout: Object) -> DeclaredRollout:
    return parse(DeclaredRollout, rollout["spec"], "spec")


def _router_ports(cluster: KubeRollouts, key: Key) -> RouterPorts:
    found = cluster.api.send(DEPLOYMENTS.get(routers_key(key)))
    return ports_in(found) if found else RouterPorts()


def _selects_routers(service: Object, key: Key, spec: DeclaredRollout) -> bool:
    names_them = declared_selector(key).items() <= services.selector_in(service).items()
    return names_them and not any(problems.selector_problems(service, key, spec))


def _to_routers(
    service: Object, key: Key, spec: DeclaredRollout, ports: RouterPorts
) -> Object | None:
    """Routers that know none of the model's ports take the Service's one port on their own."""
    steered = services.steered_port(service)
    if not (steered or spec.workload_ref or spec.router.ports):
        steered = service["spec"]["ports"][0]

    def target(port: Object) -> Target:
        return next_target(port["targetPort"], ports, ports, rolled_out=True)

    return repointing.adopted_to_routers(service, key, steered, target)


def _commit(adopted: Object, key: Key) -> str:
    ports = adopted["spec"]["ports"] if services.steered_port(adopted) else ()
    fields = messages.service_fields(declared_selector(key), ports)
    return messages.commit_adoption(key_of(adopted).name, fields)


def _repoint(cluster: KubeRollouts, target: Key, patch: Callable[[Object], Object | None]) -> None:
    """`patch` gives None if another writer has done the work."""
    _write(cluster, target, patch)
    _write(cluster, target, repointing.disowning)


def _write(cluster: KubeRollouts, target: Key, patch: Callable[[Object], Object | None]) -> None:
    for _ in range(_TRIES):
        if not (service := _service(cluster, target)):
            raise UserError(f"the Service {target.name} has been deleted")
        if not (changes := patch(service)):
            return
        try:
            cluster.api.send(SERVICES.patch(target, changes))
            return
        except ApiRefused as error:
            if error.code != 409:
                raise
    raise UserError(f"the Service {target.name} keeps changing; try again")


def _service(cluster: KubeRollouts, key: Key) -> Object:
    return cluster.api.send(SERVICES.get(key))


def _labelled(cluster: KubeRollouts, name: str, value: str) -> list[Object]:
    call = SERVICES.list(cluster.namespace, labelSelector=f"{name}={value}")
    return list(cluster.api.send(call)["items"])


def _adoptable(cluster: KubeRollouts, key: Key, target: Key) -> Object:
    if not (found := _service(cluster, target)):
        raise UserError(f"there is no Service {target.name} in {target.namespace}; give --service")
    if (owner := services.rollout_behind(found)) not in (None, key.name):
        raise UserError(
            f"the Service {target.name} belongs to the rollout {owner}; eject that first"
        )
    spec = found["spec"]
    if not spec.get("selector") or spec.get("clusterIP") == "None":
        raise UserError(
            f"the Service {target.name} is headless or has no selector, so it cannot be moved"
        )
    return found


def _check_ports(service: Object, spec: DeclaredRollout, ports: RouterPorts) -> None:
    """Every port moves with the selector, so the routers must carry them all."""
    name, present = key_of(service).name, service["spec"]["ports"]
    if spec.workload_ref or spec.router.ports or services.steered_port(service):
        problem = next(problems.port_problems(service, ports, spec), None)
    elif len(present) > 1:
        problem = messages.several_ports(name)
    else:
        problem = messages.not_tcp(name, present[0]) if present[0]["protocol"] != "TCP" else None
    if problem:
        raise UserError(f"{problem}. No client was moved")


def _check_no_loop(cluster: KubeRollouts, rollout: Object, target: Key) -> None:
    service = _service(cluster, target)
    spec = _spec(rollout)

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
    spec = _spec(rollout)
    if not status.state or (spec.stable and status.state.declared != spec.stable.identity()):
        return status.message
    names = [routers_key(key).name]
    if spec.workload_ref and (workload := status.state.serving.backend.workload):
        names.append(workload.name)
    deployments = [cluster.api.send(DEPLOYMENTS.get(key._replace(name=name))) for name in names]
    for name, found in zip(names, deployments, strict=True):
        ready = dig(found, "status", "readyReplicas", default=0)
        if not ready or ready < found["spec"]["replicas"]:
            return f"the Deployment {name} has {ready} ready pods"
    listening = ports_in(deployments[0]).numbers if is_rolled_out(deployments[0]) else ()
    if spec.workload_ref or spec.router.ports:
        wanted = ports_for(spec).numbers if spec.router.ports else ()
        if not listening or set(wanted).difference(listening):
            return "the routers are restarting to listen on the model's ports"
    return None


def _provide_backend(
    cluster: KubeRollouts, rollout: Object, adopted: Object, ports: RouterPorts
) -> Iterator[str]:
    """The pods behind an adopted Service need another one, by which the routers call them."""
    status = status_of(rollout)
    routing = routing_of(status)
    if not (routing and (wanted := routing.stable.backend.service)):
        return
    target = Key(cluster.namespace, wanted.name)
    if found := _service(cluster, target):
        if services.lacks_port(found, wanted.port):
            raise UserError(f"the Service {wanted.name} has no port {wanted.port}; moved no client")
        backends = [routing.stable.backend]
        for problem in problems.relay_problems(adopted, ports, backends, lambda _: found):
            raise UserError(f"{problem}. No client was moved")
        return
    has_promoted = routing.state.earlier and status.phase == "Promoted"
    if has_promoted or _spec(rollout).workload_ref or services.rollout_behind(adopted):
        raise UserError(f"the Service {wanted.name} does not exist; moved no client")
    spec = {
        "selector": adopted["spec"]["selector"],
        "ports": _backend_ports(adopted, _spec(rollout), wanted.port),
    }
    try:
        cluster.api.send(SERVICES.create(SERVICES.new(target, spec=spec)))
    except ApiRefused as error:
        if error.code != 409:  # Another try, or another `adopt`, has just made it.
            raise
    yield f"Created the Service {wanted.name}, for the pods that {key_of(adopted).name} selected."
    time.sleep(_PROPAGATION)


def _backend_ports(adopted: Object, spec: DeclaredRollout, number: int) -> list[Object]:
    if not (tested := spec.port_under_test(spec.router.ports)):
        return [{"port": number, "targetPort": adopted["spec"]["ports"][0]["targetPort"]}]
    return repointing.own_ports(number, tested.container_port, ports_for(spec))
