"""Pointing a Service at the routers or away from them, and finding loops. No I/O.

Clients move when the selector and the target port change in one write. The Service keeps its
address and its ports' names, so new connections go to the new pods and open ones are not cut.
"""

from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from rampgate.cluster.routers.manifests import (
    MANAGED_LABEL,
    ROLLOUT_LABEL,
    ROUTED_LABEL,
    ROUTER_PORT,
    selector_of,
)
from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import SERVICES, Object, dig, version_guard
from rampgate.kube.informer import Informer
from rampgate.routing import routing_of
from rampgate.spec.backend import Backend
from rampgate.spec.base import GROUP
from rampgate.spec.compatibility import router_work
from rampgate.spec.resources import Key
from rampgate.spec.status import Status

EJECTED_LABEL = f"{GROUP}/ejected"
"""On a Service that `rampgate eject` has handed back. Its rollout's routers are stopped."""

Lookup = Callable[[Key], Object | None]


class NothingServes(UserError):
    """There is no version to hand clients to."""


def label(item: Object | None, name: str) -> str | None:
    value: str | None = dig(item, "metadata", "labels", name)
    return value


def to_routers(service: Object, key: Key, port: int | None = None) -> Object | None:
    """The patch that sends a Service's clients to the routers. None if they go there already."""
    spec = service["spec"]
    ports = [item | {"targetPort": ROUTER_PORT} for item in spec["ports"]]
    ports[0]["port"] = port or ports[0]["port"]
    pointed = spec.get("selector") == selector_of(key) and ports == spec["ports"]
    if pointed and label(service, ROLLOUT_LABEL) == key.name:
        return None
    labels = {ROLLOUT_LABEL: key.name, EJECTED_LABEL: None}
    return _pointing(service, selector_of(key), ports, labels)


def to_serving(service: Object, status: Status, lookup: Lookup, eject: bool) -> Object:
    """The patch that sends a Service's clients straight to the serving version's pods."""
    selector, target = _serving_pods(service["metadata"]["namespace"], status, lookup)
    labels: Object = {ROLLOUT_LABEL: None}
    if label(service, MANAGED_LABEL) == "rampgate":
        labels = dict.fromkeys((*selector_of(Key("", "")), MANAGED_LABEL, ROUTED_LABEL))
    labels[EJECTED_LABEL] = label(service, ROLLOUT_LABEL) if eject else None
    ports = [item | {"targetPort": target} for item in service["spec"]["ports"]]
    return _pointing(service, selector, ports, labels)


def _pointing(service: Object, selector: Object, ports: list[Object], labels: Object) -> Object:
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
    selector, ports = dig(found, "spec", "selector"), dig(found, "spec", "ports", default=())
    target = next((item["targetPort"] for item in ports if item["port"] == port), None)
    if not (selector and target):
        raise UserError(f"the Service {name} of {backend.name} selects no pods on port {port}")
    return selector, target


def check_adoptable(service: Object) -> None:
    name, spec = service["metadata"]["name"], service["spec"]
    if not spec.get("selector") or spec.get("clusterIP") == "None":
        raise UserError(f"the Service {name} is headless or has no selector, so it cannot be moved")
    if len(spec["ports"]) != 1 or spec["ports"][0].get("protocol", "TCP") != "TCP":
        raise UserError(
            f"the Service {name} must have just one TCP port, since all of its ports would go to "
            "the routers; move the others to a Service of their own"
        )


def destination(backend: Backend, namespace: str, by_address: Lookup) -> Key | None:
    """The Service that a backend names, outright or in its URL."""
    if backend.service:
        return Key(namespace, backend.service.name)
    return _named_by(urlsplit(str(backend.url)).hostname or "", namespace, by_address)


def _named_by(host: str, namespace: str, by_address: Lookup) -> Key | None:
    if found := by_address(Key("", host)):
        return Key(found["metadata"]["namespace"], found["metadata"]["name"])
    name, *rest = host.rstrip(".").split(".")
    return Key(rest[0] if rest else namespace, name) if rest[1:2] in ([], ["svc"]) else None


def onward(place: Key, lookup: Lookup) -> Iterator[Key]:
    """The Services that get what is sent to this one. A rollout's routers go by its name."""
    service = lookup(place)
    if alias := dig(service, "spec", "externalName"):
        yield from filter(None, [_named_by(alias, place.namespace, lookup)])
    owner = label(service, ROLLOUT_LABEL) or dig(service, "spec", "selector", ROLLOUT_LABEL)
    if owner:
        yield Key(place.namespace, owner)


def leads_back(key: Key, start: Key, following: Callable[[Key], Iterator[Key]]) -> bool:
    seen, waiting = set(), [start]
    while waiting:
        if (place := waiting.pop()) == key:
            return True
        if place not in seen:
            seen.add(place)
            waiting.extend(following(place))
    return False


# The cluster's Services, by name, by address and by the rollout that they belong to.

_METADATA = ("namespace", "name", "resourceVersion", "labels")

_SPEC = ("selector", "ports", "clusterIP", "externalName")


def _summary(item: Object) -> Object:
    return {
        "metadata": {field: item["metadata"].get(field) for field in _METADATA},
        "spec": {field: item["spec"][field] for field in _SPEC if field in item["spec"]},
    }


def _entries(key: Key, item: Object | None) -> Iterator[tuple[str, Key]]:
    if address := dig(item, "spec", "clusterIP"):
        yield "address", Key("", address)
    for name in (ROLLOUT_LABEL, EJECTED_LABEL):
        if owner := label(item, name):
            yield name, Key(key.namespace, owner)


class ServiceIndex:
    def __init__(self, api: AsyncKubeClient, changed: Callable[[Key], None]) -> None:
        """`changed` is given each rollout that a Service's change may concern."""
        self.cache = Informer(api, SERVICES, self._service_changed, trim=_summary)
        self._changed = changed
        self._index: dict[tuple[str, Key], set[Key]] = {}

    def get(self, key: Key) -> Object | None:
        """With an empty namespace, the name is a cluster IP."""
        return self.cache.get(key) if key.namespace else next(self._find("address", key), None)

    def fronts(self, rollout: Key) -> list[Object]:
        """The Services whose clients the rollout's routers serve."""
        return list(self._find(ROLLOUT_LABEL, rollout))

    def is_ejected(self, rollout: Key) -> bool:
        return (EJECTED_LABEL, rollout) in self._index and not self.fronts(rollout)

    def _find(self, index: str, value: Key) -> Iterator[Object]:
        return (self.cache.items[key] for key in sorted(self._index.get((index, value), ())))

    def _service_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        old, new = set(_entries(key, before)), set(_entries(key, item))
        for entry in old - new:
            self._index[entry].discard(key)
            if not self._index[entry]:
                del self._index[entry]
        for entry in new:
            self._index.setdefault(entry, set()).add(key)
        for rollout in {key, *(value for index, value in old | new if index != "address")}:
            self._changed(rollout)
