"""ModelRollout: one served model."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from rampgate.spec.backend import Backend, HeaderValue, Prices, Service
from rampgate.spec.base import Choice, FieldError, HeaderName, Model, Name, ObjectName
from rampgate.spec.pod_template import PodTemplate
from rampgate.spec.quantities import Duration

_PORT_NAME = r"^[a-z0-9]([a-z0-9-]{0,13}[a-z0-9])?$"
_PERCENT_OF_REPLICAS = r"^[1-9][0-9]{0,2}%$"
MAX_PORTS = 32
MAX_REPLICAS = 10_000
DEFAULT_HISTORY_LIMIT = 3
DEFAULT_PROGRESS_DEADLINE = 1800.0
WORKLOAD_REF_FIELDS = ("replicas", "max_surge", "revision_history_limit", "backend")


def _number_or_text(least: int, most: int, pattern: str, form: str) -> PlainValidator:
    def validate(value: object) -> object:
        is_number = type(value) is int and least <= value <= most
        if not (is_number or (isinstance(value, str) and re.fullmatch(pattern, value))):
            raise ValueError(f"must be {form}")
        return value

    return PlainValidator(validate)


PortRef = Annotated[
    int | str,
    _number_or_text(1, 65535, _PORT_NAME, "a port's number or its name, such as 8000 or http"),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": _PORT_NAME}),
]
Surge = Annotated[
    int | str,
    _number_or_text(1, MAX_REPLICAS, _PERCENT_OF_REPLICAS, "at least 1 pod, or a share like 25%"),
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "minimum": 1, "pattern": _PERCENT_OF_REPLICAS}
    ),
]


class ContainerPort(Model):
    name: Annotated[str, Field(max_length=15, pattern=_PORT_NAME)] | None = None
    """Its name, for a Service whose `targetPort` is one."""
    container_port: int = Field(ge=1, le=65535)
    """Its number."""
    protocol: Literal["TCP"] = "TCP"
    """Routers carry only TCP."""


class Autoscaling(Model):
    max_replicas: int = Field(ge=1, le=1000)
    """The most router pods. `replicas` is the least."""
    cpu_percent: int = Field(70, ge=1, le=1000)
    """The CPU use to aim at, in percent of the request."""


class DisruptionBudget(Model):
    max_unavailable: int = Field(1, ge=0, le=1000)
    """How many router pods may be evicted at once."""


class RouterSpec(Model):
    replicas: int = Field(2, ge=1, le=1000)
    """How many router pods run."""
    port: int = Field(80, ge=1, le=65535)
    """The port of the Service that clients call."""
    resources: dict[str, Any] | None = None
    """The router container's requests and limits."""
    autoscaling: Autoscaling | None = None
    """Add router pods under load."""
    disruption_budget: DisruptionBudget = DisruptionBudget()
    """Limits evictions of router pods."""
    ports: tuple[ContainerPort, ...] = Field((), max_length=MAX_PORTS)
    """The model's container ports, on which routers listen too. With `workloadRef` they are the
    template's."""
    pod_template: PodTemplate | None = None
    """Merged over the routers' pod: labels, annotations, tolerations, node selector, env and
    volumes."""

    @model_validator(mode="after")
    def _distinct_ports(self) -> Self:
        names = [each.name for each in self.ports if each.name]
        if len(set(names)) < len(names):
            raise FieldError("ports", "two have one name; rename one")
        return self

    @model_validator(mode="after")
    def _room_to_scale(self) -> Self:
        if self.autoscaling and self.autoscaling.max_replicas < self.replicas:
            raise FieldError(
                "autoscaling.maxReplicas", f"must be at least replicas, {self.replicas}"
            )
        return self


class RouteRef(Model):
    name: ObjectName
    """A route in the rollout's namespace."""
    rule: int | None = Field(None, ge=0, le=15)
    """The index of the rule to manage. Default: every rule that leads to this model."""


class TrafficSpec(Choice):
    choices = ("http_route", "grpc_route")

    http_route: RouteRef | None = None
    """The HTTPRoute that carries the model's traffic."""
    grpc_route: RouteRef | None = None
    """Or its GRPCRoute, with `mode: weights`."""
    mode: Literal["router", "weights"] = "router"
    """Send traffic through routers while a run needs them, or only set the route's weights."""
    request_mirror: bool = False
    """The gateway supports the RequestMirror filter, which a shadow stage by weights needs."""

    @model_validator(mode="after")
    def _routable(self) -> Self:
        if self.grpc_route and self.mode != "weights":
            raise FieldError("mode", "routers do not speak gRPC; write weights")
        return self


class WorkloadRef(Model):
    api_version: Literal["apps/v1"] = "apps/v1"
    """That of a Deployment."""
    kind: Literal["Deployment"] = "Deployment"
    """Only a Deployment can be a template."""
    name: ObjectName
    """Its name, in the rollout's namespace."""


class RevisionBackend(Model):
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict, max_length=64)
    """Headers that replace the client's: text, or read from a `secret` or `env`."""
    include_usage: bool = False
    """Ask an OpenAI stream for its token usage, without the client seeing it."""
    timeout: Duration = 300.0
    """The longest wait for the answer's first byte, and between its bytes."""
    prices: Prices | None = None
    """Token prices, for a `cost` metric."""

    def calling(self, service: Service) -> Backend:
        return Backend.model_construct(name=service.name, service=service, **dict(self))

    @model_validator(mode="after")
    def _callable(self) -> Self:
        self.calling(Service(name="any")).check_settings()
        return self


class DeclaredRollout(Model):
    """A rollout's spec as it is written: with `stable`, or with `workloadRef`."""

    policy: ObjectName | None = None
    """A RolloutPolicy in the same namespace."""
    cluster_policy: ObjectName | None = None
    """Or a ClusterRolloutPolicy."""
    workload_ref: WorkloadRef | None = None
    """The Deployment that is the template of every version, in place of `stable` and `candidate`.
    A change of its pods, or of a ConfigMap that they use, starts a run."""
    replicas: int | None = Field(None, ge=0, le=MAX_REPLICAS)
    """With `workloadRef`, the pods that serve all traffic. An autoscaler may set it. Default: as
    many as the template had when the rollout was added, and at least one."""
    max_surge: Surge | None = None
    """With `workloadRef`, the most pods beyond `replicas`, as a number or a percentage. Default:
    stable keeps its full size beside the candidate."""
    revision_history_limit: int | None = Field(None, ge=0, le=100)
    """With `workloadRef`, how many old revisions are kept. Default: 3."""
    backend: RevisionBackend | None = None
    """With `workloadRef`, how routers call every revision."""
    port: PortRef | None = None
    """The container port under test, by name or number. Default: the first. Routers relay the
    others to the serving version."""
    suspend: bool = False
    """A freeze: no run starts or advances. Guardrails and rollback still act."""
    progress_deadline: Duration = DEFAULT_PROGRESS_DEADLINE
    """A candidate that is not ready after this long ends its run. Default: 30m."""
    stable: Backend | None = None
    """The version that serves until another is promoted."""
    candidate: Backend | None = None
    """The version to try. A new one starts a run."""
    challengers: tuple[Backend, ...] = Field((), max_length=8)
    """Further candidates, for a bandit stage to pick among."""
    passthrough: Backend | None = None
    """Serves the requests that the policy's `match` leaves out."""
    router: RouterSpec = RouterSpec()
    """The router pods."""
    traffic: TrafficSpec | None = None
    """A Gateway API route that carries the traffic."""
    scale_down_after: Duration | None = None
    """Scale the previous stable's workload to zero this long after a promotion. Default: never,
    and with `workloadRef` at the end of the bake."""
    notify: tuple[Name, ...] | None = Field(None, max_length=16)
    """Notifiers named in the controller's configuration. Default: those marked as default."""

    @property
    def by_weights(self) -> bool:
        return self.traffic is not None and self.traffic.mode == "weights"

    @property
    def policy_name(self) -> str:
        return str(self.policy or self.cluster_policy)

    @property
    def policy_title(self) -> str:
        """Its kind and name, for messages."""
        return f"{'' if self.policy else 'Cluster'}RolloutPolicy {self.policy_name}"

    @property
    def surge(self) -> int | None:
        """`maxSurge` in pods. A percentage is rounded up, as in a Deployment."""
        if isinstance(self.max_surge, str):
            return math.ceil(int(self.max_surge.removesuffix("%")) * (self.replicas or 0) / 100)
        return self.max_surge

    @property
    def history_limit(self) -> int:
        limit = self.revision_history_limit
        return DEFAULT_HISTORY_LIMIT if limit is None else limit

    def port_under_test(self, ports: tuple[ContainerPort, ...]) -> ContainerPort | None:
        named = (each for each in ports if self.port in (None, each.name, each.container_port))
        return next(named, None)

    def with_backends(self, stable: Backend, candidate: Backend | None) -> "RolloutSpec":
        fields = {name: getattr(self, name) for name in DeclaredRollout.model_fields}
        fields.update(stable=stable, candidate=candidate)
        return RolloutSpec.model_construct(**fields)

    def without_cluster(self) -> "RolloutSpec":
        """With its own backends. Under `workloadRef`, two stand for the revisions that only a
        cluster has, so that the rest can be checked and planned."""
        if self.stable:
            return self.with_backends(self.stable, self.candidate)
        settings = self.backend or RevisionBackend()
        stable = settings.calling(Service(name="stable"))
        return self.with_backends(stable, settings.calling(Service(name="candidate")))

    def backend_paths(self) -> dict[str, Backend]:
        """Each backend by its place in the rollout, for error messages."""
        named = {"stable": self.stable, "candidate": self.candidate}
        named |= {f"challengers[{i}]": backend for i, backend in enumerate(self.challengers)}
        named["passthrough"] = self.passthrough
        return {path: backend for path, backend in named.items() if backend}

    @model_validator(mode="after")
    def _one_policy(self) -> Self:
        if self.policy and self.cluster_policy:
            raise FieldError("clusterPolicy", "takes the place of policy; keep only one")
        if not (self.policy or self.cluster_policy):
            raise FieldError("policy", "is needed; add it, or clusterPolicy")
        return self

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.workload_ref:
            taken = {
                "stable": self.stable,
                "candidate": self.candidate,
                "challengers": self.challengers,
                "router.ports": self.router.ports,
            }
            if path := next((path for path, value in taken.items() if value), None):
                raise FieldError(path, "comes from the template in workloadRef; keep only one")
            return self
        if not self.stable:
            raise FieldError("stable", "is needed; add it, or workloadRef")
        for name in WORKLOAD_REF_FIELDS:
            if getattr(self, name) is not None:
                raise FieldError(
                    to_camel(name), "is only for a rollout with workloadRef; remove it"
                )
        if self.port and not self.port_under_test(self.router.ports):
            raise FieldError("port", f"{self.port} is not among router.ports; add it there")
        return self

    @model_validator(mode="after")
    def _has_time(self) -> Self:
        if not self.progress_deadline:
            raise FieldError("progressDeadline", "must be above zero; write one like 30m")
        return self

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.challengers and not self.candidate:
            raise FieldError(
                "candidate", "is needed beside challengers; make one of them candidate"
            )
        seen: dict[str, Backend] = {}
        for path, backend in self.backend_paths().items():
            twin = seen.setdefault(backend.name, backend)
            if path != "passthrough" and twin.identity() != backend.identity():
                raise FieldError(
                    f"{path}.name", f"{backend.name} names another backend; rename one"
                )
        return self


class RolloutSpec(DeclaredRollout):
    """A rollout's spec with its backends, which is the one form that decisions read. Under
    `workloadRef` they are revisions, and `replicas` and `router.ports` are filled in."""

    stable: Backend
