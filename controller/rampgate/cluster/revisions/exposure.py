"""Services by which clients would reach a revision's pods, and go round the routers."""

import re
from collections.abc import Iterable

from rampgate.kube.calls import Object, dig, key_of, label
from rampgate.lifecycle.shared_pods import selects
from rampgate.messages.revisions import MONITORING_LABEL
from rampgate.spec.base import REVISION_LABEL
from rampgate.spec.rollout import ContainerPort

_MONITORING_PORT = re.compile("metrics|prom|monitor")


def exposing(services: Iterable[Object], revision: Object, under_test: int) -> tuple[str, ...]:
    """The names of those that select the pods, less those that only monitors call."""
    return tuple(
        key_of(service).name
        for service in services
        if selects(dig(service, "spec", "selector", default={}), revision["pod_labels"])
        and not label(service, REVISION_LABEL)
        and not _only_monitors(service, revision["ports"], under_test)
    )


def pinned_to(services: Iterable[Object]) -> dict[str, str]:
    """By a revision's name, a Service that selects it by that name, as `rampgate eject` makes one
    do. Its clients have no other pods."""
    return {
        revision: key_of(service).name
        for service in services
        if (revision := dig(service, "spec", "selector", REVISION_LABEL))
        and not (label(service, REVISION_LABEL) or label(service, MONITORING_LABEL) == "true")
    }


def _only_monitors(service: Object, ports: tuple[ContainerPort, ...], under_test: int) -> bool:
    if label(service, MONITORING_LABEL) == "true":
        return True
    listed = dig(service, "spec", "ports", default=())
    return bool(listed) and all(_is_monitoring(each, ports, under_test) for each in listed)


def _is_monitoring(port: Object, ports: tuple[ContainerPort, ...], under_test: int) -> bool:
    """A port that is named for monitors, unless the model answers on it too."""
    target = port.get("targetPort", port["port"])
    reached = [each for each in ports if target in (each.name, each.container_port)]
    if under_test in (target, *(each.container_port for each in reached)):
        return False
    names = (port.get("name"), *(each.name for each in reached))
    return any(_MONITORING_PORT.search(name) for name in names if name)
