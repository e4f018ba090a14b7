"""How a rollout's routers are found: the labels on them and on their Services."""

from rampgate.kube.calls import ROLLOUT_LABEL
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key

MANAGED_LABEL = "app.kubernetes.io/managed-by"
"""On what the controller created, and so not on an adopted Service."""
COMPONENT_LABEL = "app.kubernetes.io/component"
ROUTED_LABEL = f"{GROUP}/route-only"
"""On a routers' Service whose only client is a route, so that the routers may stop at rest."""
EJECTED_LABEL = f"{GROUP}/ejected"
"""On a Service that `rampgate eject` has handed back. Its rollout's routers are stopped."""
BYPASSED_LABEL = f"{GROUP}/bypassed"
"""On a declared Service that `eject --force` has patched. The routers keep running, since the next
apply leads it to them again."""


def declared_selector(key: Key) -> dict[str, str]:
    """What a team writes in a Service of its own, to lead it to the routers."""
    return {COMPONENT_LABEL: "router", ROLLOUT_LABEL: key.name}


def selector_of(key: Key) -> dict[str, str]:
    """What Rampgate writes. Its third label tells it from a selector that was committed."""
    return {"app.kubernetes.io/name": "rampgate"} | declared_selector(key)


def router_labels(key: Key) -> dict[str, str]:
    return selector_of(key) | {MANAGED_LABEL: "rampgate"}
