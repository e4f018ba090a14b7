"""How a rollout's routers are found: the labels on them and on their Services, and their port."""

from rampgate.kube.calls import ROLLOUT_LABEL
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key

MANAGED_LABEL = "app.kubernetes.io/managed-by"
"""On what the controller created, and so not on an adopted Service."""
ROUTED_LABEL = f"{GROUP}/route-only"
"""On a routers' Service whose only client is a route, so that the routers may stop at rest."""
ROUTER_PORT = 8080


def selector_of(key: Key) -> dict[str, str]:
    return {
        "app.kubernetes.io/name": "rampgate",
        "app.kubernetes.io/component": "router",
        ROLLOUT_LABEL: key.name,
    }
