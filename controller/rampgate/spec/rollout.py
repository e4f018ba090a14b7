"""ModelRollout: one served model."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rampgate.spec.backend import Backend
from rampgate.spec.base import Choice, FieldError, Model, Name, ObjectName
from rampgate.spec.quantities import Duration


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


class RolloutSpec(Model):
    policy: ObjectName
    """A RolloutPolicy in the same namespace."""
    stable: Backend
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
    """Scale the previous stable's workload to zero this long after a promotion."""
    notify: tuple[Name, ...] | None = Field(None, max_length=16)
    """Notifiers named in the controller's configuration. Default: those marked as default."""

    @property
    def by_weights(self) -> bool:
        return self.traffic is not None and self.traffic.mode == "weights"

    def backend_paths(self) -> dict[str, Backend]:
        """Each backend by its place in the rollout, for error messages."""
        named = {"stable": self.stable, "candidate": self.candidate}
        named |= {f"challengers[{i}]": backend for i, backend in enumerate(self.challengers)}
        named["passthrough"] = self.passthrough
        return {path: backend for path, backend in named.items() if backend}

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
