"""From the spec's backends to the versions that status remembers."""

from collections.abc import Callable

from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.backend import Backend
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import State, Version


def version_of(backend: Backend, rollout: RolloutSpec, snapshot: Snapshot) -> Version:
    return Version(
        backend=backend,
        identity=identity_of(backend, snapshot),
        trusted=_trusted(backend, rollout.stable),
    )


def identity_of(backend: Backend, snapshot: Snapshot) -> str:
    """A workload that cannot be read is taken to be unchanged."""
    pods, bare = snapshot.pods(backend), backend.identity()
    if not backend.workload:
        return bare
    if pods and not pods.problem:
        return backend.identity(pods.template)
    known = snapshot.status.state.versions if snapshot.status.state else ()
    return next((v.identity for v in known if v.backend.identity() == bare), bare)


def same_backend(one: Version, other: Version) -> bool:
    """Whether both lead to the same place, whatever pods are behind it."""
    return one.identity == other.identity or one.backend.identity() == other.backend.identity()


def refreshed(state: State, declared: list[Version]) -> State:
    """The state with the spec's latest headers, timeouts and prices, which are no part of a
    backend's identity. Where the spec names a backend twice, the first counts."""

    def refresh(version: Version) -> Version:
        twin = next((v for v in declared if same_backend(v, version)), None)
        if twin is None or (twin.backend, twin.trusted) == (version.backend, version.trusted):
            return version
        return version.replace(backend=twin.backend, trusted=twin.trusted)

    return _map_versions(state, refresh)


def _map_versions(state: State, change: Callable[[Version], Version]) -> State:
    run = state.run and state.run.replace(
        control=change(state.run.control),
        candidate=change(state.run.candidate),
        challengers=tuple(map(change, state.run.challengers)),
    )
    earlier = tuple(map(change, state.earlier))
    return state.replace(serving=change(state.serving), earlier=earlier, run=run)


def _trusted(backend: Backend, stable: Backend) -> bool:
    if backend.service or backend.forward_credentials:
        return True
    encrypted = [str(b.url).lower().startswith("https:") for b in (stable, backend)]
    return backend.host == stable.host and encrypted != [True, False]
