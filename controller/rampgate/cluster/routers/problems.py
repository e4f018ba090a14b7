"""What keeps a Service's clients from being served through the routers, as clauses."""

from collections.abc import Iterable, Iterator

from rampgate.cluster.labels import declared_selector, router_labels
from rampgate.cluster.routers.ports import RouterPorts, ports_for
from rampgate.cluster.services import (
    Lookup,
    ServiceIndex,
    is_declared,
    lacks_port,
    listed_ports,
    selector_in,
    steered_port,
)
from rampgate.kube.calls import Object, dig, key_of
from rampgate.messages import adoption as messages
from rampgate.spec.backend import Backend
from rampgate.spec.resources import Key
from rampgate.spec.rollout import DeclaredRollout, RolloutSpec
from rampgate.spec.status import Status


def unadopted(index: ServiceIndex, key: Key, rollout: RolloutSpec) -> str | None:
    if index.is_ejected(key) or index.is_bypassed(key):
        return messages.ejected(key.name)
    if index.get(key) and not (index.of_routers(key) or _plans_a_commit(rollout)):
        return messages.not_adopted(key.name, declared_selector(key))
    return None


def before_commit(index: ServiceIndex, key: Key, rollout: RolloutSpec) -> Iterator[str]:
    """For a team's Service that is to get the routers' selector once the rollout is Ready."""
    theirs = index.get(key)
    is_waiting = not (index.of_routers(key) or unadopted(index, key, rollout))
    if theirs and is_waiting:
        yield messages.not_declared(key.name, declared_selector(key))
        yield from port_problems(theirs, ports_for(rollout), rollout)


def _plans_a_commit(rollout: RolloutSpec) -> bool:
    declares_ports = rollout.workload_ref or (rollout.router.ports and not rollout.candidate)
    return bool(declares_ports and not rollout.traffic)


def dead_ends(
    index: ServiceIndex, key: Key, rollout: RolloutSpec, with_ports: bool = True
) -> Iterator[str]:
    """No router sees the requests that fail in these ways."""
    for service in index.of_routers(key):
        if is_declared(service):
            yield from selector_problems(service, key, rollout)
        if with_ports:
            yield from port_problems(service, ports_for(rollout), rollout)


def of_services(
    index: ServiceIndex, key: Key, rollout: RolloutSpec, status: Status
) -> Iterator[str]:
    """Of all those that lead to the routers."""
    yield from dead_ends(index, key, rollout)
    if rollout.workload_ref:  # A revision's Service has every port that its pods have.
        return
    serving = status.state.serving.backend if status.state else rollout.stable
    backends = list(filter(None, (serving, rollout.candidate, *rollout.challengers)))
    for service in index.of_routers(key):
        yield from relay_problems(service, ports_for(rollout), backends, index.get)


def pod_labels(key: Key, rollout: DeclaredRollout) -> dict[str, str]:
    added: dict[str, str] = dig(rollout.router.pod_template, "metadata", "labels", default={})
    return added | router_labels(key)


def selector_problems(service: Object, key: Key, rollout: DeclaredRollout) -> Iterator[str]:
    """kustomize's `commonLabels` adds to every selector, and so does a merge with an old one."""
    if foreign := selector_in(service).items() - pod_labels(key, rollout).items():
        yield messages.selects_nothing(key_of(service).name, dict(sorted(foreign)))


def port_problems(service: Object, ports: RouterPorts, rollout: DeclaredRollout) -> Iterator[str]:
    name = key_of(service).name
    steered = steered_port(service)
    for port in listed_ports(service):
        number = ports.number(port["targetPort"])
        if port["protocol"] != "TCP":
            yield messages.not_tcp(name, port)
        elif number is None and port is not steered:
            yield messages.port_not_carried(name, port, rollout.workload_ref is not None)


def relay_problems(
    service: Object, ports: RouterPorts, backends: Iterable[Backend], lookup: Lookup
) -> Iterator[str]:
    """For the backends that serve or may come to."""
    steered = steered_port(service)
    others = (port for port in listed_ports(service) if port is not steered)
    numbers = {ports.number(port["targetPort"]) for port in others}
    for backend in backends:
        theirs = backend.service and lookup(key_of(service)._replace(name=backend.service.name))
        for number in ports.relayed:
            if theirs and number in numbers and lacks_port(theirs, number):
                yield messages.backend_lacks_port(key_of(theirs).name, backend.name, number)


def label_problems(
    key: Key, rollout: DeclaredRollout, backends: Iterable[Backend], lookup: Lookup
) -> Iterator[str]:
    """Routers that a backend's Service selects would call themselves."""
    labels = pod_labels(key, rollout).items()
    for backend in backends:
        theirs = backend.service and lookup(key._replace(name=backend.service.name))
        if theirs and (selector := selector_in(theirs)) and selector.items() <= labels:
            yield messages.selects_routers(key_of(theirs).name, backend.name)
