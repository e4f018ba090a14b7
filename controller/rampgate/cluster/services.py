"""The cluster's Services: whose they are, where they lead, and the patches that repoint them.

Clients move when the selector and the target port change in one write. The Service keeps its
address and its ports' names, so new connections go to the new pods and open ones are not cut.
"""

from collections.abc import Callable, Iterable, Iterator
from urllib.parse import urlsplit

from rampgate.cluster.labels import MANAGED_LABEL, ROUTED_LABEL, ROUTER_PORT, selector_of
from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUT_LABEL, SERVICES, Object, dig, key_of, label, version_guard
from rampgate.kube.informer import Informer
from rampgate.routing import routing_of
from rampgate.spec.backend import Backend
from rampgate.spec.base import GROUP, REVISION_LABEL
from rampgate.spec.compatibility import router_work
from rampgate.spec.resources import Key
from rampgate.spec.rollout import DeclaredRollout
from rampgate.spec.state import State
from rampgate.spec.status import Status

EJECTED_LABEL = f"{GROUP}/ejected"
"""On a Service that `rampgate eject` has handed back. Its rollout's routers are stopped."""

Lookup = Callable[[Key], Object | None]


class NothingServes(UserError):
    """There is no version to hand clients to."""


class ServiceIndex:
    """Services by name, by address and by the rollout that they belong to."""

    def __init__(self, api: AsyncKubeClient, changed: Callable[[Key], None]) -> None:
        """`changed` is given each rollout that a Service's change may concern."""
        self.informer = Informer(api, SERVICES, self._service_changed, trim=_trim, index=_index)
        self._changed = changed

    def get(self, key: Key) -> Object | None:
        """With an empty namespace, the name is a cluster IP."""
        if key.namespace:
            return self.informer.get(key)
        return next(iter(self._find("address", key)), None)

    def of_routers(self, rollout: Key) -> list[Object]:
        """The Services whose clients the rollout's routers serve."""
        return self._find(ROLLOUT_LABEL, rollout)

    def in_namespace(self, namespace: str) -> list[Object]:
        return self._find("namespace", Key(namespace, ""))

    def is_ejected(self, rollout: Key) -> bool:
        return bool(self._find(EJECTED_LABEL, rollout)) and not self.of_routers(rollout)

    def leads_back(
        self, rollout: Key, start: Key, backends_of: Callable[[Key], Iterable[Backend]]
    ) -> bool:
        """Whether a request to `start` can reach the rollout's routers, through another rollout's
        too. A rollout's routers go by its name."""
        seen = set()
        waiting = [start]
        while waiting:
            key = waiting.pop()
            if key == rollout:
                return True
            if key not in seen:
                seen.add(key)
                waiting += filter(None, self._next_hops(key, backends_of(key)))
        return False

    def _next_hops(self, key: Key, backends: Iterable[Backend]) -> Iterator[Key | None]:
        service = self.get(key)
        if alias := dig(service, "spec", "externalName"):
            yield _service_at(alias, key.namespace, self.get)
        if label(service, REVISION_LABEL):
            return
        owner = label(service, ROLLOUT_LABEL) or dig(service, "spec", "selector", ROLLOUT_LABEL)
        if owner:
            yield Key(key.namespace, owner)
        if self.of_routers(key):
            yield from (destination(backend, key.namespace, self.get) for backend in backends)

    def _find(self, index: str, value: Key) -> list[Object]:
        return [self.informer.items[key] for key in self.informer.keys_with((index, value))]

    def _service_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        entries = (*_index(key, before), *_index(key, item))
        for rollout in {key, *(value for index, value in entries if index != "address")}:
            self._changed(rollout)


def _trim(service: Object) -> Object:
    kept = ("selector", "ports", "clusterIP", "externalName")
    return {"spec": {field: value for field, value in service["spec"].items() if field in kept}}


def _index(key: Key, service: Object | None) -> Iterator[tuple[str, Key]]:
    if address := dig(service, "spec", "clusterIP"):
        yield "address", Key("", address)
    yield "namespace", Key(key.namespace, "")
    for name in (ROLLOUT_LABEL, EJECTED_LABEL):
        if owner := label(service, name):
            index = REVISION_LABEL if label(service, REVISION_LABEL) else name
            yield index, Key(key.namespace, owner)


def ports_of(service: Object) -> list[int]:
    return [port["port"] for port in dig(service, "spec", "ports", default=())]


def lacks_port(service: Object, port: int) -> bool:
    """One that lists no ports, as an alias may, takes any."""
    return port not in (ports_of(service) or [port])


def is_managed(service: Object) -> bool:
    """Whether the controller created it, and did not adopt it."""
    return label(service, MANAGED_LABEL) == "rampgate"


def backends_of(spec: DeclaredRollout | None, state: State | None) -> list[Backend]:
    """Those that the spec declares, and those that the status remembers."""
    declared = spec.backend_paths().values() if spec else ()
    remembered = state.versions if state else ()
    return [*declared, *(version.backend for version in remembered)]


def destination(backend: Backend, namespace: str, by_address: Lookup) -> Key | None:
    """The Service that a backend names, outright or in its URL."""
    if backend.service:
        return Key(namespace, backend.service.name)
    return _service_at(urlsplit(str(backend.url)).hostname or "", namespace, by_address)


def _service_at(host: str, namespace: str, by_address: Lookup) -> Key | None:
    if found := by_address(Key("", host)):
        return key_of(found)
    match host.rstrip(".").split("."):
        case [name]:
            return Key(namespace, name)
        case [name, its_namespace] | [name, its_namespace, "svc", *_]:
            return Key(its_namespace, name)
    return None


def to_routers(service: Object, key: Key, port: int | None = None) -> Object | None:
    """The patch that sends a Service's clients to the routers. None if they go there already."""
    spec = service["spec"]
    ports = [item | {"targetPort": ROUTER_PORT} for item in spec["ports"]]
    ports[0]["port"] = port or ports[0]["port"]
    pointed = spec.get("selector") == selector_of(key) and ports == spec["ports"]
    if pointed and label(service, ROLLOUT_LABEL) == key.name:
        return None
    labels = {ROLLOUT_LABEL: key.name, EJECTED_LABEL: None}
    return _repointed(service, selector_of(key), ports, labels)


def serves_without_router(status: Status) -> bool:
    """Whether a gateway can call the serving version by itself."""
    if not (routing := routing_of(status)) or routing.state.passthrough:
        return False
    return bool(routing.stable.backend.service) and not router_work(routing.stable.backend)


def to_serving(service: Object, status: Status, lookup: Lookup, eject: bool) -> Object:
    """The patch that sends a Service's clients straight to the serving version's pods."""
    selector, target = _serving_pods(service["metadata"]["namespace"], status, lookup)
    labels: Object = {ROLLOUT_LABEL: None}
    if is_managed(service):
        labels = dict.fromkeys((*selector_of(Key("", "")), MANAGED_LABEL, ROUTED_LABEL))
    labels[EJECTED_LABEL] = label(service, ROLLOUT_LABEL) if eject else None
    ports = [item | {"targetPort": target} for item in service["spec"]["ports"]]
    return _repointed(service, selector, ports, labels)


def _repointed(service: Object, selector: Object, ports: list[Object], labels: Object) -> Object:
    cleared = dict.fromkeys(dig(service, "spec", "selector", default={}))
    return {
        "metadata": version_guard(service) | {"labels": labels},
        "spec": {"selector": cleared | selector, "ports": ports},
    }


def _serving_pods(namespace: str, status: Status, lookup: Lookup) -> tuple[Object, int | str]:
    """Their selector and port. Raises UserError where only a router can call them rightly."""
    if not (routing := routing_of(status)):
        raise NothingServes("no version has served yet")
    backend = routing.stable.backend
    needs = router_work(backend) + (["passthrough"] if routing.state.passthrough else [])
    if needs or not backend.service:
        named = " and ".join(needs)
        raise UserError(f"{backend.name} is called with {named}, which only a router can apply")
    name, port = backend.service.name, backend.service.port
    if not (found := lookup(Key(namespace, name))):
        raise NothingServes(f"the Service {name} of {backend.name} does not exist")
    selector = dig(found, "spec", "selector")
    ports = dig(found, "spec", "ports", default=())
    target = next((item["targetPort"] for item in ports if item["port"] == port), None)
    if not (selector and target):
        raise UserError(f"the Service {name} of {backend.name} selects no pods on port {port}")
    return selector, target
