"""One rollout as its source shows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rampgate.spec.backend import Backend, Workload
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.status import Status


@dataclass(frozen=True, slots=True)
class Pods:
    """What a workload looks like now."""

    template: str | None = None
    """A hash of its pod template, less restart annotations."""
    desired: int = 0
    ready: int = 0
    """Ready pods. Zero while a change of template is still rolling out."""
    autoscaled: bool = False
    """An autoscaler owns its replica count."""
    scalable: bool = True
    problem: str | None = None
    """Why it could not be read. Nothing else here then holds."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    key: Key
    status: Status
    generation: int = 1
    version: str = ""
    """Guards the status write: the resourceVersion."""
    rollout: RolloutSpec | None = None
    """None if it is invalid."""
    policy: PolicySpec | None = None
    """None if it is invalid or missing."""
    problem: str | None = None
    """Why either is None, with the field's path and the fix."""
    workloads: Mapping[Workload, Pods] = field(default_factory=dict)
    """Those of the spec's backends and of the versions in status. Empty with no cluster."""
    unready: str | None = None
    """Why the rollout cannot take traffic yet, such as router pods that are still starting."""
    carried: str | None = None
    """Where a route leads straight to the backends: the routing revision that it has carried for
    long enough to drain, or "" if there is none yet. None where routers carry the traffic."""

    def pods(self, backend: Backend) -> Pods | None:
        return self.workloads.get(backend.workload) if backend.workload else None
