"""The Kubernetes objects that make up one rollout's routers, as pure functions of its spec.

None has an owner reference. A foreground deletion, which is Argo CD's default, would take the
routers away before their clients had been handed over.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rampgate import egress
from rampgate.cluster.labels import MANAGED_LABEL, ROUTED_LABEL, ROUTER_PORT, selector_of
from rampgate.cluster.rbac import AUDIENCE
from rampgate.kube import calls
from rampgate.kube.apply import Desired
from rampgate.kube.calls import AUTOSCALERS, DEPLOYMENTS, Kind, Object
from rampgate.router.settings import DRAIN
from rampgate.spec.backend import Backend
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RouterSpec

LAST_STATUS_ANNOTATION = f"{GROUP}/parting-status"
"""On router pods: what they serve if their rollout is gone."""
MOUNTED_ANNOTATION = f"{GROUP}/mounted"
"""On the Deployment: the Secrets' keys that all of its pods have."""

_RBAC = "rbac.authorization.k8s.io"
ACCOUNTS = Kind("v1", "ServiceAccount", "serviceaccounts")
ROLES = Kind(f"{_RBAC}/v1", "Role", "roles")
BINDINGS = Kind(f"{_RBAC}/v1", "RoleBinding", "rolebindings")
BUDGETS = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
ROUTER_KINDS = (ACCOUNTS, ROLES, BINDINGS, BUDGETS, AUTOSCALERS, DEPLOYMENTS)

_METRICS_PORT = 9090
LINGER = 5  # Seconds for kube-proxy to forget a stopping pod.
_RESOURCES = {"requests": {"cpu": "250m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}}
_EGRESS_SECRET = "rampgate-egress"
_HOME = "/var/run/rampgate"


@dataclass(frozen=True, slots=True)
class RouterPodSettings:
    """What all routers of one controller share."""

    image: str
    controller: str
    """The admin API's URL, as pods reach it."""
    pull_policy: str | None = None
    pull_secrets: tuple[str, ...] = ()
    egress: Mapping[str, str] = field(default_factory=dict)
    """The variables that name an egress proxy, where a namespace has no Secret for that."""


def routers_key(key: Key) -> Key:
    """The name that all of the objects have, but for the Service."""
    return Key(key.namespace, f"{key.name}-rampgate")


def secrets_of(backends: Iterable[Backend | None]) -> frozenset[str]:
    """As NAME/KEY, which is also each one's path in the pod."""
    secrets = (source.secret for backend in backends if backend for source in backend.sources)
    return frozenset(f"{secret.name}/{secret.key}" for secret in secrets if secret)


def _labels(key: Key) -> Object:
    return {"labels": selector_of(key) | {MANAGED_LABEL: "rampgate"}}


def _new(kind: Kind, key: Key, **fields: object) -> Object:
    return kind.new(routers_key(key), _labels(key), **fields)


def service(key: Key, router: RouterSpec, has_route: bool) -> Object:
    port = {"name": "http", "port": router.port, "targetPort": ROUTER_PORT}
    labels = _labels(key)["labels"] | ({ROUTED_LABEL: "true"} if has_route else {})
    spec = {"selector": selector_of(key), "ports": [port]}
    return calls.SERVICES.new(key, {"labels": labels}, spec=spec)


def supporting_objects(key: Key, router: RouterSpec) -> Desired:
    """Everything but the Deployment and the Service."""
    name = routers_key(key).name
    own = {"apiGroups": [GROUP], "resourceNames": [key.name]}
    rules = [
        own | {"resources": [calls.ROLLOUTS.plural], "verbs": ["list", "watch"]},
        own | {"resources": [f"{calls.ROLLOUTS.plural}/evidence"], "verbs": ["create"]},
    ]
    budget = {
        "selector": {"matchLabels": selector_of(key)},
        "maxUnavailable": router.disruption_budget.max_unavailable,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return {
        ACCOUNTS: _new(ACCOUNTS, key),
        ROLES: _new(ROLES, key, rules=rules),
        BINDINGS: _new(
            BINDINGS,
            key,
            roleRef={"apiGroup": _RBAC, "kind": ROLES.name, "name": name},
            subjects=[{"kind": ACCOUNTS.name, "name": name, "namespace": key.namespace}],
        ),
        BUDGETS: _new(BUDGETS, key, spec=budget),
        AUTOSCALERS: _autoscaler(key, router),
    }


def _autoscaler(key: Key, router: RouterSpec) -> Object | None:
    if not (scaling := router.autoscaling):
        return None
    target = {"apiVersion": DEPLOYMENTS.api_version, "kind": DEPLOYMENTS.name}
    aim = {"type": "Utilization", "averageUtilization": scaling.cpu_percent}
    spec = {
        "scaleTargetRef": target | {"name": routers_key(key).name},
        "minReplicas": router.replicas,
        "maxReplicas": scaling.max_replicas,
        "metrics": [{"type": "Resource", "resource": {"name": "cpu", "target": aim}}],
    }
    return _new(AUTOSCALERS, key, spec=spec)


def deployment(
    key: Key,
    router: RouterSpec,
    settings: RouterPodSettings,
    secrets: Mapping[str, bool],
    replicas: int,
) -> Object:
    """`secrets` says of each NAME/KEY whether no pod may start without it."""
    annotations = {LAST_STATUS_ANNOTATION: "", "prometheus.io/scrape": "true"}
    annotations["prometheus.io/port"] = str(_METRICS_PORT)
    spec = {
        "replicas": replicas,
        "revisionHistoryLimit": 2,
        "selector": {"matchLabels": selector_of(key)},
        "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": "50%"}},
        "template": {
            "metadata": _labels(key) | {"annotations": annotations},
            "spec": _pod(key, router, settings, secrets),
        },
    }
    return _new(DEPLOYMENTS, key, spec=spec)


def _pod(
    key: Key, router: RouterSpec, settings: RouterPodSettings, secrets: Mapping[str, bool]
) -> Object:
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector_of(key)},
    }
    return {
        "serviceAccountName": routers_key(key).name,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": LINGER + DRAIN + 20,
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "topologySpreadConstraints": [spread],
        "containers": [_container(key, router.resources or _RESOURCES, settings)],
        "volumes": [
            {"name": "tmp", "emptyDir": {}},
            {"name": "rampgate", "projected": {"sources": _files(secrets)}},
        ],
    }


def _container(key: Key, resources: Object, settings: RouterPodSettings) -> Object:
    # With no limit a pod sees all of the node's cores, and would start a worker for each.
    cores = "limits.cpu" if "cpu" in (resources.get("limits") or ()) else "requests.cpu"
    container = {
        "name": "router",
        "image": settings.image,
        "args": _arguments(key, settings),
        "env": [
            {"name": "CORES", "valueFrom": {"resourceFieldRef": {"resource": cores}}},
            *_egress_variables(settings),
        ],
        "ports": [
            {"name": "http", "containerPort": ROUTER_PORT},
            {"name": "metrics", "containerPort": _METRICS_PORT},
        ],
        "startupProbe": _probe("/healthz", period=1, failures=180),
        "readinessProbe": _probe("/readyz", period=2, failures=5),
        "livenessProbe": _probe("/healthz", period=10, failures=6),
        "resources": resources,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "rampgate", "mountPath": _HOME, "readOnly": True},
        ],
    }
    return container | ({"imagePullPolicy": settings.pull_policy} if settings.pull_policy else {})


def _egress_variables(settings: RouterPodSettings) -> list[Object]:
    """The Secret's keys become the variables in lower case, which outrank the controller's."""
    variables: list[Object] = [{"name": n, "value": value} for n, value in settings.egress.items()]
    for name in egress.VARIABLES:
        source = {"name": _EGRESS_SECRET, "key": name, "optional": True}
        variables.append({"name": name.lower(), "valueFrom": {"secretKeyRef": source}})
    return variables


def _arguments(key: Key, settings: RouterPodSettings) -> list[str]:
    return [
        "router",
        key.name,
        f"--listen=[::]:{ROUTER_PORT}",
        f"--metrics=[::]:{_METRICS_PORT}",
        f"--controller={settings.controller}",
        "--workers=$(CORES)",
        "--cache=/tmp/routing.json",
        f"--token-file={_HOME}/token",
        f"--secrets={_HOME}/secrets",
        f"--parting-status={_HOME}/parting-status",
        f"--linger={LINGER}",
        f"--drain={DRAIN}",
    ]


def _probe(path: str, period: int, failures: int) -> Object:
    timing = {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
    return {"httpGet": {"path": path, "port": "metrics"}} | timing


def _files(secrets: Mapping[str, bool]) -> list[Object]:
    annotation = {"fieldPath": f"metadata.annotations['{LAST_STATUS_ANNOTATION}']"}
    sources: list[Object] = [
        {"serviceAccountToken": {"audience": AUDIENCE, "path": "token"}},
        {"downwardAPI": {"items": [{"path": "parting-status", "fieldRef": annotation}]}},
    ]
    for path in sorted(secrets):
        name, _, key = path.partition("/")
        items = [{"key": key, "path": f"secrets/{path}"}]
        sources.append({"secret": {"name": name, "optional": not secrets[path], "items": items}})
    return sources


def mounted_in(deployment: Object) -> frozenset[str]:
    """The Secrets' keys in a Deployment's pod template."""
    volumes = deployment["spec"]["template"]["spec"].get("volumes", ())
    sources = (s for volume in volumes for s in volume.get("projected", {}).get("sources", ()))
    secrets = (source["secret"] for source in sources if "secret" in source)
    return frozenset(f"{s['name']}/{item['key']}" for s in secrets for item in s.get("items", ()))
