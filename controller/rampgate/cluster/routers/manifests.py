"""The Kubernetes objects that make up one rollout's routers, as pure functions of its spec.

None has an owner reference. A foreground deletion, which is Argo CD's default, would take the
routers away before their clients had been handed over.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rampgate import egress
from rampgate.cluster.labels import ROUTED_LABEL, router_labels, selector_of
from rampgate.cluster.rbac import AUDIENCE
from rampgate.cluster.repointing import own_ports
from rampgate.cluster.routers.ports import RouterPorts
from rampgate.kube import calls
from rampgate.kube.apply import Desired
from rampgate.kube.calls import AUTOSCALERS, DEPLOYMENTS, Kind, Object, dig
from rampgate.router.settings import DRAIN
from rampgate.spec.backend import Backend
from rampgate.spec.base import GROUP, digest
from rampgate.spec.pod_template import CONTAINER, OWN_MOUNTS
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RouterSpec

LAST_STATUS_ANNOTATION = f"{GROUP}/parting-status"
"""On router pods: what they serve if their rollout is gone."""
RELEASE_ANNOTATION = f"{GROUP}/release"
"""On the Deployment: a hash of the part of its pods that is the controller's to say."""
SETTINGS_ANNOTATION = f"{GROUP}/settings"
"""And one of the rollout's `resources` and `podTemplate`."""

_RBAC = "rbac.authorization.k8s.io"
ACCOUNTS = Kind("v1", "ServiceAccount", "serviceaccounts")
ROLES = Kind(f"{_RBAC}/v1", "Role", "roles")
BINDINGS = Kind(f"{_RBAC}/v1", "RoleBinding", "rolebindings")
BUDGETS = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
ROUTER_KINDS = (ACCOUNTS, ROLES, BINDINGS, BUDGETS, AUTOSCALERS, DEPLOYMENTS)

LINGER = 5  # Seconds for kube-proxy to forget a stopping pod.
_RESOURCES = {"requests": {"cpu": "250m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}}
_EGRESS_SECRET = "rampgate-egress"
_HOME = OWN_MOUNTS["rampgate"]
_LOW_PORTS = {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}
"""Lets a pod with no capability listen below 1024. The restricted Pod Security level allows it."""
_MERGED_BY_NAME = ("containers", "env", "imagePullSecrets", "volumes")
_APPENDED = ("volumeMounts",)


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
    return {"labels": router_labels(key)}


def _new(kind: Kind, key: Key, **fields: object) -> Object:
    return kind.new(routers_key(key), _labels(key), **fields)


def service(key: Key, router: RouterSpec, ports: RouterPorts, has_route: bool) -> Object:
    labels = _labels(key)["labels"] | ({ROUTED_LABEL: "true"} if has_route else {})
    spec = {"selector": selector_of(key), "ports": own_ports(router.port, ports.entry, ports)}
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
    ports: RouterPorts = RouterPorts(),  # noqa: B008  # It is immutable.
) -> Object:
    """`secrets` says of each NAME/KEY whether no pod may start without it."""
    annotations = {LAST_STATUS_ANNOTATION: "", "prometheus.io/scrape": "true"}
    annotations["prometheus.io/port"] = str(ports.metrics)
    annotations[f"{GROUP}/metrics-port"] = ports.name(ports.metrics) or ""
    template = {
        "metadata": _labels(key) | {"annotations": annotations},
        "spec": _pod(key, router, settings, secrets, ports),
    }
    spec = {
        "replicas": replicas,
        "revisionHistoryLimit": 2,
        "selector": {"matchLabels": selector_of(key)},
        "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": "50%"}},
        "template": _merged(template, router.pod_template or {}),
    }
    return _new(DEPLOYMENTS, key, spec=spec)


def release_of(settings: RouterPodSettings) -> str:
    """It changes with whatever would restart the routers of every rollout."""
    return digest(deployment(Key("any", "any"), RouterSpec(), settings, {}, 1)["spec"]["template"])


def settings_of(router: RouterSpec) -> str:
    return digest([router.resources, router.pod_template])


def _merged(ours: Object, theirs: Object) -> Object:
    """As a strategic merge patch would, but for removing anything."""
    merged = dict(ours)
    for name, value in theirs.items():
        if isinstance(value, dict) and name in ours:
            merged[name] = _merged(ours[name], value)
        elif isinstance(value, list) and name in _MERGED_BY_NAME:
            items = {item["name"]: item for item in ours.get(name, ())}
            for item in value:
                is_container = name == "containers"
                items[item["name"]] = _merged(items[item["name"]], item) if is_container else item
            merged[name] = list(items.values())
        elif isinstance(value, list) and name in _APPENDED:
            merged[name] = [*ours[name], *value]
        else:
            merged[name] = value
    return merged


def _pod(
    key: Key,
    router: RouterSpec,
    settings: RouterPodSettings,
    secrets: Mapping[str, bool],
    ports: RouterPorts,
) -> Object:
    security: Object = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    if min(ports.numbers) < 1024:
        security["sysctls"] = [_LOW_PORTS]
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector_of(key)},
    }
    return {
        "serviceAccountName": routers_key(key).name,
        "enableServiceLinks": False,
        # So that the router is not process 1, which would miss a SIGTERM that came as Python
        # started, and run on for the whole grace period.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": LINGER + DRAIN + 20,
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "securityContext": security,
        "topologySpreadConstraints": [spread],
        "containers": [_container(key, router.resources or _RESOURCES, settings, ports)],
        "volumes": [
            {"name": "tmp", "emptyDir": {}},
            {"name": "rampgate", "projected": {"sources": _files(secrets)}},
        ],
    }


def _container(
    key: Key, resources: Object, settings: RouterPodSettings, ports: RouterPorts
) -> Object:
    # With no limit a pod sees all of the node's cores, and would start a worker for each.
    cores = "limits.cpu" if "cpu" in (resources.get("limits") or ()) else "requests.cpu"
    container = {
        "name": CONTAINER,
        "image": settings.image,
        "args": _arguments(key, settings, ports),
        "env": [
            {"name": "CORES", "valueFrom": {"resourceFieldRef": {"resource": cores}}},
            *_egress_variables(settings),
        ],
        "ports": ports.declarations(),
        "startupProbe": _probe("/healthz", ports, period=1, failures=180),
        "readinessProbe": _probe("/readyz", ports, period=2, failures=5),
        "livenessProbe": _probe("/healthz", ports, period=10, failures=6),
        "resources": resources,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": "tmp", "mountPath": OWN_MOUNTS["tmp"]},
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


def _arguments(key: Key, settings: RouterPodSettings, ports: RouterPorts) -> list[str]:
    return [
        "router",
        key.name,
        *ports.arguments(),
        f"--controller={settings.controller}",
        "--workers=$(CORES)",
        "--cache=/tmp/routing.json",
        f"--token-file={_HOME}/token",
        f"--secrets={_HOME}/secrets",
        f"--parting-status={_HOME}/parting-status",
        f"--linger={LINGER}",
        f"--drain={DRAIN}",
    ]


def _probe(path: str, ports: RouterPorts, period: int, failures: int) -> Object:
    timing = {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}
    return {"httpGet": {"path": path, "port": ports.metrics}} | timing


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
    own = next((volume for volume in volumes if volume["name"] == "rampgate"), None)
    sources = dig(own, "projected", "sources", default=())
    secrets = (source["secret"] for source in sources if "secret" in source)
    return frozenset(f"{s['name']}/{item['key']}" for s in secrets for item in s.get("items", ()))
