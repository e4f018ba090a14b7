"""The patches that move a Service's clients onto the routers, and off them.

Clients move when the selector and any target port change in one write. The Service keeps its
address and its ports' names, so new connections go to the new pods and open ones are not cut.

Git still has the Service as it was, and it will be applied again. That apply must neither fail nor
mix its selector with Rampgate's, which would match no pod. So each patch also mends the two records
by which an apply decides what to change: kubectl's annotation, and the fields' managers.
"""

import copy
import json
from collections.abc import Callable

from rampgate.cluster.labels import (
    BYPASSED_LABEL,
    EJECTED_LABEL,
    ROUTED_LABEL,
    declared_selector,
    router_labels,
    selector_of,
)
from rampgate.cluster.pods import selector_text
from rampgate.cluster.routers.ports import RouterPorts, Target
from rampgate.cluster.services import (
    ADOPTED_PORT_ANNOTATION,
    Lookup,
    is_managed,
    listed_ports,
    ports_of,
    selector_in,
    steered_port,
)
from rampgate.errors import UserError
from rampgate.kube.calls import (
    LAST_APPLIED,
    MANAGER,
    ROLLOUT_LABEL,
    Object,
    dig,
    label,
    version_guard,
)
from rampgate.routing import routing_of
from rampgate.spec.base import GROUP
from rampgate.spec.compatibility import router_work
from rampgate.spec.resources import Key
from rampgate.spec.status import Status

FORMER_SELECTOR_ANNOTATION = f"{GROUP}/former-selector"
"""On an adopted Service: the selector that Git has, in the form that a list of pods takes."""
FORMER_PODS_ANNOTATION = f"{GROUP}/former-pods"
"""`none` while that selects no ready pod. An admission policy then refuses to have it back."""
_NO_NOTES = dict.fromkeys(
    (ADOPTED_PORT_ANNOTATION, FORMER_SELECTOR_ANNOTATION, FORMER_PODS_ANNOTATION)
)
_CLIENT_SIDE_APPLY = "kubectl-client-side-apply"
_RELAY = "relay-"
"""Begins the name of each port that the controller adds to a Service of its own."""


class NothingServes(UserError):
    """There is no version to hand clients to."""


def own_ports(number: int, target: Target, routers: RouterPorts) -> list[Object]:
    """Those of the Service that the controller creates."""
    relayed = (each for each in routers.relayed if each != number)
    return [
        {"name": "http", "protocol": "TCP", "port": number, "targetPort": target},
        *({"name": f"{_RELAY}{n}", "protocol": "TCP", "port": n, "targetPort": n} for n in relayed),
    ]


def own_to_routers(
    service: Object, key: Key, number: int, target: Target, routers: RouterPorts
) -> Object | None:
    """For a Service that the controller created. Ports that others have added stay as they are."""
    present = listed_ports(service)
    steered = steered_port(service) or present[0]
    added = [
        port
        for port in present
        if port is not steered and not port.get("name", "").startswith(_RELAY)
    ]
    first, *relays = own_ports(number, target, routers)
    free = (port for port in relays if all(port["port"] != other["port"] for other in added))
    kept = (next((each for each in present if port.items() <= each.items()), port) for port in free)
    ports = [steered | {"port": first["port"], "targetPort": target}, *added, *kept]
    if ports == present and selector_in(service) == selector_of(key):
        return None
    return _repointed(service, selector_of(key), ports, {})


def adopted_to_routers(
    service: Object, key: Key, steered: Object | None, target_of: Callable[[Object], Target]
) -> Object | None:
    """For a team's Service, whose port `steered` gets a new target. None if all is so already.

    Once the team has committed the declared selector, the patch takes Rampgate's marks off instead.
    """
    present = listed_ports(service)
    moved = steered and steered | {"targetPort": target_of(steered)}
    ports = [moved if moved and port is steered else port for port in present]
    if ports == present and selector_in(service) == declared_selector(key):
        unmarked = {"labels": {ROLLOUT_LABEL: None}, "annotations": _NO_NOTES}
        return {"metadata": version_guard(service) | unmarked}
    labels = {ROLLOUT_LABEL: key.name, EJECTED_LABEL: None, BYPASSED_LABEL: None}
    changes = _repointed(service, selector_of(key), ports, labels, steered)
    notes = changes["metadata"]["annotations"]
    notes[ADOPTED_PORT_ANNOTATION] = str(steered["port"]) if steered else ""
    if former := _former_selector(service, key):
        notes[FORMER_SELECTOR_ANNOTATION] = selector_text({"matchLabels": former})
    is_noted = notes.items() <= dig(service, "metadata", "annotations", default={}).items()
    is_marked = is_noted and label(service, ROLLOUT_LABEL) == key.name
    is_pointed = ports == present and selector_in(service) == selector_of(key)
    return None if is_marked and is_pointed else changes


def _former_selector(service: Object, key: Key) -> Object:
    """Empty if the Service shows none now. Under release 0.1.0, kubectl's annotation kept it."""
    for selector in (selector_in(service), selector_in(_last_applied(service))):
        if ROLLOUT_LABEL not in selector:
            return dict(sorted(selector.items() - selector_of(key).items()))
    return {}


def to_serving(
    service: Object, key: Key, routers: RouterPorts, theirs: tuple[Object, int], mark: str | None
) -> Object:
    """Sends a Service's clients straight to a version's pods. `theirs` is that version's own
    Service and port, and `mark` the label that says why."""
    ours = router_labels(key) | {ROUTED_LABEL: ""} if is_managed(service) else [ROLLOUT_LABEL]
    labels = dict.fromkeys(ours) | ({mark: key.name} if mark else {})
    ports = ports_to_serving(service, routers, theirs)
    changes = _repointed(service, selector_in(theirs[0]), ports, labels)
    changes["metadata"]["annotations"] |= _NO_NOTES
    return changes


def ports_to_serving(
    service: Object, routers: RouterPorts, theirs: tuple[Object, int]
) -> list[Object]:
    targets = {port["port"]: port["targetPort"] for port in theirs[0]["spec"]["ports"]}
    steered = steered_port(service)

    def moved(port: Object) -> Object:
        if port is steered or routers.proxies(port["targetPort"]):
            return port | {"targetPort": targets[theirs[1]]}
        number = routers.number(port["targetPort"])
        differs = routers.relays(port["targetPort"]) and targets.get(number, number) != number
        return port | {"targetPort": targets[number]} if differs else port

    return [moved(port) for port in listed_ports(service)]


def serves_without_router(status: Status) -> bool:
    """Whether a gateway can call the serving version by itself."""
    if not (routing := routing_of(status)) or routing.state.passthrough:
        return False
    return bool(routing.stable.backend.service) and not router_work(routing.stable.backend)


def serving_service(namespace: str, status: Status, lookup: Lookup) -> tuple[Object, int]:
    """With the port that routers call. Raises UserError where only a router can call it rightly."""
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
    if not (selector_in(found) and port in ports_of(found)):
        raise UserError(f"the Service {name} of {backend.name} selects no pods on port {port}")
    return found, port


def _repointed(
    service: Object,
    selector: Object,
    ports: list[Object],
    labels: Object,
    steered: Object | None = None,
) -> Object:
    changed = [port for port in ports if port not in listed_ports(service)]
    if steered:
        changed += [port for port in ports if port["port"] == steered["port"]]
    notes = _as_last_applied(service, selector, changed)
    return {
        "metadata": version_guard(service) | {"labels": labels, "annotations": notes},
        "spec": {"selector": dict.fromkeys(selector_in(service)) | selector, "ports": ports},
    }


def _as_last_applied(service: Object, selector: Object, ports: list[Object]) -> Object:
    """A client-side apply removes only what its annotation says that it wrote the last time."""
    targets = {port["port"]: port["targetPort"] for port in ports}
    if not (applied := _last_applied(service)):
        return {}
    applied["spec"]["selector"] = selector
    for port in applied["spec"]["ports"]:
        if port["port"] in targets:
            port["targetPort"] = targets[port["port"]]
    return {LAST_APPLIED: json.dumps(applied, sort_keys=True, separators=(",", ":")) + "\n"}


def _last_applied(service: Object) -> Object | None:
    """None unless it has a Service's form, since anyone may write there."""
    try:
        applied: Object = json.loads(service["metadata"]["annotations"][LAST_APPLIED])
        has_form = all(type(port["port"]) is int for port in applied["spec"]["ports"])
        has_form &= all(type(value) is str for value in selector_in(applied).values())
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return None
    return applied if has_form else None


def disowning(service: Object) -> Object | None:
    """Follows each of the patches above, since a write always makes its sender a field's manager.

    A server-side apply conflicts with the manager of any field that it changes, so the selector
    and the target ports get none. But a target that its port's applier leaves out returns to the
    default only if it is that applier's.
    """
    before = dig(service, "metadata", "managedFields", default=[])
    managers = copy.deepcopy(before)
    for manager in managers:
        dig(manager, "fieldsV1", "f:spec", default={}).pop("f:selector", None)
    for port in {port for manager in managers for port in _managed_ports(manager)} - {"."}:
        appliers = [m for m in managers if m["operation"] == "Apply" and port in _managed_ports(m)]
        for manager in managers:
            fields = _managed_ports(manager).get(port)
            if appliers == [manager]:
                _managed_ports(manager)[port] = (fields or {".": {}}) | {"f:targetPort": {}}
            elif fields and fields.pop("f:targetPort", None) is not None and not fields:
                del _managed_ports(manager)[port]
    _return_last_applied(managers)
    if managers == before:
        return None
    return {"metadata": version_guard(service) | {"managedFields": managers}}


def _return_last_applied(managers: list[Object]) -> None:
    """kubectl's first server-side apply takes over every field of whoever manages that annotation.
    It would then remove Rampgate's label, and with it the adoption."""
    field = f"f:{LAST_APPLIED}"
    ours = (manager for manager in managers if manager["manager"] == MANAGER)
    for manager in ours:
        notes = dig(manager, "fieldsV1", "f:metadata", "f:annotations", default={})
        if notes.pop(field, None) is None:
            continue
        for kubectl in (each for each in managers if each["manager"] == _CLIENT_SIDE_APPLY):
            metadata = kubectl["fieldsV1"].setdefault("f:metadata", {})
            metadata["f:annotations"] = (metadata.get("f:annotations") or {".": {}}) | {field: {}}


def _managed_ports(manager: Object) -> Object:
    ports: Object = dig(manager, "fieldsV1", "f:spec", "f:ports", default={})
    return ports
