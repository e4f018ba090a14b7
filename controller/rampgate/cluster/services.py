"""The cluster's Services: whose they are, and where they lead.

A Service leads to a rollout's routers in one of three ways. The controller created it (managed),
`rampgate adopt` repointed it (adopted), or its own manifest has the routers' selector (declared).
Rampgate keeps the first two pointed at the routers, and never writes to the third.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import urlsplit

from rampgate.cluster.labels import (
    BYPASSED_LABEL,
    COMPONENT_LABEL,
    EJECTED_LABEL,
    MANAGED_LABEL,
    declared_selector,
)
from rampgate.cluster.routers.ports import ROUTER_PORT
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUT_LABEL, SERVICES, Object, dig, key_of, label
from rampgate.kube.informer import KEPT_METADATA, Informer
from rampgate.spec.backend import Backend
from rampgate.spec.base import GROUP, REVISION_LABEL
from rampgate.spec.resources import Key
from rampgate.spec.rollout import DeclaredRollout
from rampgate.spec.state import State

ADOPTED_PORT_ANNOTATION = f"{GROUP}/adopted-port"
"""On an adopted Service: the port whose target Rampgate sets, or nothing if it sets none."""
_RETURN_SECONDS = 60
"""For this long a team's Service that was deleted may be on its way back, as in a restore."""

Lookup = Callable[[Key], Object | None]


class ServiceIndex:
    """Services by name, by address and by the rollout that they belong to."""

    def __init__(self, api: AsyncKubeClient, changed: Callable[[Key], None]) -> None:
        """`changed` is given each rollout that a Service's change may concern."""
        self.informer = Informer(api, SERVICES, self._service_changed, trim=_trim, index=_index)
        self._changed = changed
        self._returning: dict[Key, asyncio.TimerHandle] = {}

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

    def is_bypassed(self, rollout: Key) -> bool:
        """Whether `eject --force` has moved clients that an apply would move back."""
        return any(not rollout_behind(each) for each in self._find(BYPASSED_LABEL, rollout))

    def is_free(self, key: Key) -> bool:
        """Whether the controller may give a Service of its own this name."""
        return not self.get(key) and key not in self._returning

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
        if owner := rollout_behind(service) or selector_in(service).get(ROLLOUT_LABEL):
            yield Key(key.namespace, owner)
        if self.of_routers(key):
            yield from (destination(backend, key.namespace, self.get) for backend in backends)

    def _find(self, index: str, value: Key) -> list[Object]:
        return [self.informer.items[key] for key in self.informer.keys_with((index, value))]

    def _service_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        if before and not (item or is_managed(before)):
            if timer := self._returning.get(key):
                timer.cancel()
            loop = asyncio.get_running_loop()
            self._returning[key] = loop.call_later(_RETURN_SECONDS, self._give_up_on, key)
        entries = (*_index(key, before), *_index(key, item))
        for rollout in {key, *(value for index, value in entries if index != "address")}:
            self._changed(rollout)

    def _give_up_on(self, key: Key) -> None:
        del self._returning[key]
        self._changed(key)


def _trim(service: Object) -> Object:
    kept = ("selector", "ports", "clusterIP", "externalName")
    notes = dig(service, "metadata", "annotations", default={})
    metadata = {field: service["metadata"].get(field) for field in KEPT_METADATA}
    metadata["annotations"] = {n: note for n, note in notes.items() if n.startswith(f"{GROUP}/")}
    spec = {field: value for field, value in service["spec"].items() if field in kept}
    return {"metadata": metadata, "spec": spec}


def _index(key: Key, service: Object | None) -> Iterator[tuple[str, Key]]:
    if address := dig(service, "spec", "clusterIP"):
        yield "address", Key("", address)
    yield "namespace", Key(key.namespace, "")
    if rollout := rollout_behind(service):
        yield ROLLOUT_LABEL, Key(key.namespace, rollout)
    if label(service, REVISION_LABEL) and (owner := label(service, ROLLOUT_LABEL)):
        yield REVISION_LABEL, Key(key.namespace, owner)
    for name in (EJECTED_LABEL, BYPASSED_LABEL):
        if owner := label(service, name):
            yield name, Key(key.namespace, owner)


def selector_in(service: Object | None) -> dict[str, str]:
    selector: dict[str, str] = dig(service, "spec", "selector", default={})
    return selector


def rollout_behind(service: Object | None) -> str | None:
    """The name of the rollout whose routers it leads to, or is kept pointed at."""
    if (owner := label(service, ROLLOUT_LABEL)) and not label(service, REVISION_LABEL):
        return owner
    selector = selector_in(service)
    return selector.get(ROLLOUT_LABEL) if selector.get(COMPONENT_LABEL) == "router" else None


def is_declared(service: Object) -> bool:
    """Of a Service that leads to routers. Its manifest may have the rollout's label too."""
    if not (owner := label(service, ROLLOUT_LABEL)):
        return True
    is_noted = dig(service, "metadata", "annotations", ADOPTED_PORT_ANNOTATION) is not None
    return selector_in(service) == declared_selector(Key("", owner)) and not is_noted


def steered_port(service: Object) -> Object | None:
    """The port whose target Rampgate sets. Release 0.1.0 adopted only one, and made no note."""
    ports = listed_ports(service)
    noted = dig(service, "metadata", "annotations", ADOPTED_PORT_ANNOTATION)
    if is_declared(service) or noted == "" or not ports:
        return None
    if is_managed(service):
        matching = [port for port in ports if port.get("name") == "http"]
    elif noted is None:
        matching = [port for port in ports if port["targetPort"] == ROUTER_PORT]
    else:
        matching = [port for port in ports if str(port["port"]) == noted]
    return (matching or ports)[0]


def listed_ports(service: Object) -> list[Object]:
    """A headless Service or an alias may have none."""
    ports: list[Object] = dig(service, "spec", "ports", default=[])
    return ports


def ports_of(service: Object) -> list[int]:
    return [port["port"] for port in listed_ports(service)]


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
