"""One rollout as its source shows it, and its spec's backends as the versions that status keeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from rampgate.evidence.client_counts import RecentCounts
from rampgate.lifecycle.rejections import is_rejected
from rampgate.lifecycle.revision_names import is_revision_name
from rampgate.spec.backend import Backend, Service, Workload
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import State, Version
from rampgate.spec.status import Status, TemplateStatus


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
    """Why it could not be read, as a clause. Nothing else here then holds."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Those of its pod template."""
    surplus: int | None = 0
    """A revision's pods beyond `desired` that have yet to stop. None if they cannot be counted."""
    trouble: str | None = None
    """Why a pod is not ready, in the cluster's own words, as a clause."""
    former_template: str | None = None
    """The hash that release 0.1.0 gave it, where that differs."""
    rolling: int = 0
    """The ready pods, of either template, while a change of template is rolling out."""
    missing: bool = False
    """The workload does not exist. `problem` says so."""

    @property
    def answering(self) -> int:
        return self.ready + self.rolling

    @property
    def existing(self) -> int | None:
        """The pods that it has or is about to have, those that are stopping included."""
        return None if self.surplus is None else self.desired + self.surplus


@dataclass(frozen=True, slots=True)
class ServicePort:
    """Where the port of a Service that a backend calls leads now."""

    service: str
    selector: Mapping[str, str]
    target_port: int | str
    endpoints: frozenset[tuple[str, int]]
    """Each pod's name and port, whether it is ready or not."""
    ready: bool | None = None
    """Whether any endpoint is ready. None if the Service has no EndpointSlice."""
    trouble: str | None = None
    """Why a pod behind a candidate that names no workload is not ready, as a clause."""


class Standing(StrEnum):
    """What a revision's own Deployment says of it, in case the status is lost."""

    ROLLED_BACK = "rolled-back"
    SERVING = "serving"
    RETIRED = "retired"


@dataclass(frozen=True, slots=True)
class Revision:
    backend: Backend
    replicas: int = 0
    standing: Standing | None = None
    since: float = 0.0
    """When it got that standing."""
    exposed_by: tuple[str, ...] = ()
    """The Services that would send clients straight to its pods."""
    pinned_by: str | None = None
    """A Service of the team's that leads to its pods alone, so that they must stay."""


@dataclass(frozen=True, slots=True)
class Revisions:
    """What a rollout's `workloadRef` leads to now."""

    rollout: Key
    declared_replicas: int | None = None
    existing: dict[str, Revision] = field(default_factory=dict)
    """By name, oldest first."""
    template: TemplateStatus | None = None
    template_replicas: int = 0
    wanted: Backend | None = None
    """The template's revision. Without it there is a `problem`, or a reason for `waiting`."""
    problem: str | None = None
    waiting: str | None = None
    """Why the template does not count yet, as a clause."""

    def owns(self, backend: Backend) -> bool:
        return backend.name in self.existing or is_revision_name(self.rollout, backend.name)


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
    """Why the rollout cannot take traffic yet, as a clause: "no router pod is ready yet"."""
    carried: str | None = None
    """Where a route leads straight to the backends: the routing revision that it has carried for
    long enough to drain, or "" if there is none yet. None where routers carry the traffic."""
    service_ports: Mapping[str, ServicePort] = field(default_factory=dict)
    """By `Backend.address`, for the backends that call a Service of the rollout's namespace."""
    warnings: tuple[str, ...] = ()
    """What the source has found wrong with itself, as sentences."""
    settling: bool = False
    """A later edit has been seen, and does not count yet."""
    missing_services: frozenset[str] = frozenset()
    missing_ports: frozenset[Service] = frozenset()
    """The Services, and the ports of Services, that backends name and that do not exist."""
    no_router: str | None = None
    """Why the clients of a Service that should lead to the routers reach none, as a clause."""
    clients: Mapping[str, RecentCounts] = field(default_factory=dict)
    """How the latest requests ended, by the keys of `CountsByVersion`."""
    unreachable: frozenset[str] = frozenset()
    """The identities of earlier versions to which no router can connect."""
    revisions: Revisions | None = None
    """With `workloadRef`. `rollout` then has two of them as its backends."""
    unstored_lines: int = 0
    """How many of the journal's latest lines the database is not known to have."""

    @property
    def awaits_first_template(self) -> bool:
        """Nothing can be decided yet. A restore may also have more revisions to bring back."""
        return bool(self.revisions and self.revisions.waiting and not self.status.state)

    def service_port(self, backend: Backend) -> ServicePort | None:
        return self.service_ports.get(backend.address(self.key.namespace))

    def pods(self, backend: Backend) -> Pods | None:
        return self.workloads.get(backend.workload) if backend.workload else None


def version_of(backend: Backend, rollout: RolloutSpec, snapshot: Snapshot) -> Version:
    return as_deployed(backend, snapshot).replace(trusted=_trusted(backend, rollout.stable))


def entrants_of(rollout: RolloutSpec, snapshot: Snapshot) -> list[Version]:
    """The candidate, then the challengers."""
    backends = (rollout.candidate, *rollout.challengers) if rollout.candidate else ()
    return [version_of(backend, rollout, snapshot) for backend in backends]


def as_deployed(backend: Backend, snapshot: Snapshot) -> Version:
    """With its workload's pod template. One that cannot be read is taken to be unchanged."""
    pods = snapshot.pods(backend)
    bare = Version(backend=backend, identity=backend.identity(), skips_embeddings=True)
    if not backend.workload:
        return bare
    if pods and not pods.problem:
        former = bare.replace(
            identity=backend.identity(pods.former_template), template=pods.former_template
        )
        if pods.former_template and _has_had_its_run(snapshot.status.state, former):
            return former
        return bare.replace(identity=backend.identity(pods.template), template=pods.template)
    versions = snapshot.status.state.versions if snapshot.status.state else ()
    known = next((v for v in versions if v.backend.identity() == bare.identity), bare)
    return bare.replace(identity=known.identity, template=known.template)


def _has_had_its_run(state: State | None, version: Version) -> bool:
    """Then a new way to hash its template must not make it a new candidate."""
    if state is None:
        return False
    return version.identity in (state.rest.tried if state.rest else ()) or is_rejected(
        state, version
    )


def same_backend(one: Version, other: Version) -> bool:
    """Whether both lead to the same place, whatever pods are behind it."""
    return one.identity == other.identity or one.backend.identity() == other.backend.identity()


def refreshed(state: State, declared: list[Version]) -> State:
    """The state with the spec's latest headers, timeouts and prices, which are no part of a
    backend's identity. Where the spec names a backend twice, the first counts."""

    def refresh(version: Version) -> Version:
        twin = next((v for v in declared if same_backend(v, version)), None)
        if twin is None:
            return version
        template = twin.template if twin.identity == version.identity else version.template
        return version.replace(backend=twin.backend, trusted=twin.trusted, template=template)

    return _map_versions(state, refresh)


def _map_versions(state: State, change: Callable[[Version], Version]) -> State:
    run = state.run and state.run.replace(
        control=change(state.run.control),
        candidate=change(state.run.candidate),
        challengers=tuple(map(change, state.run.challengers)),
    )
    earlier = tuple(map(change, state.earlier))
    withdrawn = state.withdrawn and tuple(map(change, state.withdrawn))
    return state.replace(
        serving=change(state.serving), earlier=earlier, withdrawn=withdrawn, run=run
    )


def _trusted(backend: Backend, stable: Backend) -> bool:
    if backend.service or backend.forward_credentials:
        return True
    downgrades = _encrypted(stable) and not _encrypted(backend)
    return backend.host == stable.host and not downgrades


def _encrypted(backend: Backend) -> bool:
    return str(backend.url).lower().startswith("https:")
