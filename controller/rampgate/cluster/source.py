"""A cluster as the source of rollouts. A look reads from memory, which watches keep current."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator

from rampgate.cluster.resource_cache import CachedRollout, ResourceCache
from rampgate.cluster.routers.manager import RouterManager
from rampgate.cluster.routers.manifests import RouterPodSettings
from rampgate.cluster.routes.manager import RouteManager
from rampgate.cluster.services import ServiceIndex, destination, leads_back, onward
from rampgate.cluster.workloads import WorkloadKey, WorkloadWatch
from rampgate.control.source import Conflict
from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUTS, ApiRefused, version_guard
from rampgate.kube.events import EventRecorder
from rampgate.kube.informer import Informer
from rampgate.kube.leader_election import LeaderElection
from rampgate.kube.rollouts import NOT_INSTALLED, command_call
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.backend import Workload
from rampgate.spec.base import GROUP
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Commands, Status

log = logging.getLogger(__name__)

FINALIZER = f"{GROUP}/hand-over"
_SWEEP_SECONDS = 0.5


class ClusterSource:
    def __init__(
        self, api: AsyncKubeClient, election: LeaderElection, routers: RouterPodSettings | None
    ) -> None:
        """With no `routers`, somebody else runs them."""
        self._api, self._election = api, election
        self._on_change: Callable[[Key], None] = lambda key: None
        self._on_delete: Callable[[Key], None] = lambda key: None
        self._resources = ResourceCache(api, self._wake, self._gone)
        self._services = ServiceIndex(api, self._wake)
        self._workloads = WorkloadWatch(api, self._workload_changed)
        self._events = EventRecorder(api)
        self._targets: dict[Key, set[WorkloadKey]] = {}
        self._runs_routers = routers is not None
        pods = RouterManager(api, self._services, routers, self._wake) if routers else None
        self._carrier = RouteManager(api, self._services, pods, self._wake)

    @property
    def leading(self) -> bool:
        return self._election.leading

    @contextlib.asynccontextmanager
    async def watching(
        self, changed: Callable[[Key], None], deleted: Callable[[Key], None]
    ) -> AsyncIterator[None]:
        caches = [self._resources.rollout_cache, self._resources.policy_cache]
        caches += [self._services.cache, self._workloads.autoscalers]
        caches += self._carrier.caches
        tasks = [asyncio.create_task(cache.follow()) for cache in caches]
        try:
            for cache in caches:
                await _listed(cache)
            await self._election.attempt()
            self._on_change, self._on_delete = changed, deleted
            work = (self._election.stand(self._wake_all), self._events.send(), self._sweep())
            tasks += map(asyncio.create_task, work)
            yield
        finally:
            self._on_change = self._on_delete = lambda key: None
            for task in tasks:
                task.cancel()
            closing = (self._workloads.close(), self._carrier.close())
            await asyncio.gather(*tasks, *closing, return_exceptions=True)

    def keys(self) -> list[Key]:
        return list(self._resources.rollouts)

    def status(self, key: Key) -> Status | None:
        rollout = self._resources.rollouts.get(key)
        return rollout.status if rollout else None

    async def read(self, key: Key) -> Snapshot | None:
        rollout = self._resources.rollouts.get(key)
        if rollout is None or not self._is_readable(rollout):
            return None
        named = {backend.workload for backend in rollout.backends() if backend.workload}
        self._targets[key] = {(each.kind, Key(key.namespace, each.name)) for each in named}
        workloads = {each: await self._workloads.pods(key.namespace, each) for each in named}
        if isinstance(rollout.spec, RolloutSpec) and rollout.spec.traffic:
            await self._carrier.informed()
        spec = self._vetted(key, rollout.spec)
        policy = self._resources.policy(Key(key.namespace, rollout.item["spec"]["policy"]))
        return Snapshot(
            key,
            rollout.status,
            rollout.item["metadata"]["generation"],
            rollout.version,
            None if isinstance(spec, str) else spec,
            None if isinstance(policy, str) else policy,
            "\n".join(part for part in (spec, policy) if isinstance(part, str)) or None,
            workloads,
            None if isinstance(spec, str) else self._carrier.unready(key, spec, rollout.status),
            self._carrier.carried(key),
        )

    async def write(self, snapshot: Snapshot, status: Status) -> None:
        with self._as_leader():
            await self._resources.write_status(snapshot.key, snapshot.version, status)

    async def command(self, key: Key, commands: Commands) -> None:
        self._resources.rollout_cache.offer(await self._api.send(command_call(key, commands)))

    async def announce(self, key: Key, entry: HistoryEntry) -> None:
        if rollout := self._resources.rollouts.get(key):
            warning = entry.alert or (entry.kind == "transition" and entry.phase == "RolledBack")
            self._events.add(rollout.item, entry.id, entry.reason, entry.message, warning)

    async def scale(self, key: Key, workload: Workload, replicas: int) -> None:
        with self._as_leader():
            await self._workloads.scale(key.namespace, workload, replicas)

    async def arrange(self, snapshot: Snapshot, status: Status) -> None:
        key, rollout = snapshot.key, self._resources.rollouts.get(snapshot.key)
        if rollout is None or rollout.deleting or not self.leading:
            return
        if rollout.damaged:
            await self.write(snapshot, status)
        in_the_path = snapshot.rollout and (self._runs_routers or snapshot.rollout.traffic)
        if in_the_path and FINALIZER not in _finalizers(rollout):
            with self._as_leader():
                await self._set_finalizers(key, rollout, [*_finalizers(rollout), FINALIZER])
        await self._carrier.arrange(key, snapshot.rollout, status)

    @contextlib.contextmanager
    def _as_leader(self) -> Iterator[None]:
        if not self.leading:
            raise Conflict
        try:
            yield
        except ApiRefused as error:
            raise (Conflict() if error.code in (404, 409) else error) from None

    def _is_readable(self, rollout: CachedRollout) -> bool:
        """To start afresh over a state that a later release wrote could undo a promotion."""
        if rollout.status.state or "state" not in rollout.damaged:
            return True
        message = (
            "status.state cannot be read, so nothing is decided. If a later release wrote it, "
            "run that; otherwise remove it, and it is rebuilt from the database."
        )
        self._events.add(rollout.item, rollout.version, "UnreadableStatus", message, warning=True)
        return False

    def _vetted(self, key: Key, spec: RolloutSpec | str) -> RolloutSpec | str:
        if isinstance(spec, str):
            return spec
        routed = {} if spec.by_weights else spec.backend_paths()
        for path, backend in routed.items():
            start = destination(backend, key.namespace, self._services.get)
            if start and leads_back(key, start, self._following):
                return (
                    f"spec.{path}.{backend.kind}: {start.name} leads back to this rollout's "
                    "routers; name a Service that selects the model's own pods"
                )
        return self._carrier.refusal(key, spec) or spec

    def _following(self, place: Key) -> Iterator[Key]:
        """Where a request to this Service may go next, through another rollout too."""
        yield from onward(place, self._services.get)
        rollout = self._resources.rollouts.get(place)
        if rollout and self._services.fronts(place):
            found = (
                destination(b, place.namespace, self._services.get) for b in rollout.backends()
            )
            yield from filter(None, found)

    async def _sweep(self) -> None:
        """Deletion is apart from the looks, so that it needs no database and no valid spec."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            rollouts = self._resources.rollouts.items() if self.leading else ()
            due = [(k, r) for k, r in rollouts if r.deleting and FINALIZER in _finalizers(r)]
            await asyncio.gather(*(self._release(key, rollout) for key, rollout in due))

    async def _release(self, key: Key, rollout: CachedRollout) -> None:
        if not self._is_readable(rollout):
            return
        try:
            if left := await self._carrier.release(key, rollout.status):
                log.warning("%s", left, extra={"rollout": str(key)})
                self._events.add(rollout.item, "deleted", "LeftRunning", left, warning=True)
            rollout = self._resources.rollouts.get(key, rollout)
            others = [name for name in _finalizers(rollout) if name != FINALIZER]
            await self._set_finalizers(key, rollout, others)
        except Exception as error:  # It is tried again, and holds up no other deletion.
            log.warning("Handing over: %s", error, extra={"rollout": str(key)})

    async def _set_finalizers(
        self, key: Key, rollout: CachedRollout, finalizers: list[str]
    ) -> None:
        changes = {"metadata": version_guard(rollout.item) | {"finalizers": finalizers}}
        changed = await self._api.send(ROLLOUTS.patch(key, changes))
        if not rollout.deleting:
            self._resources.rollout_cache.offer(changed)

    def _wake(self, key: Key) -> None:
        if key in self._resources.rollouts:
            self._on_change(key)

    def _wake_all(self) -> None:
        for key in self.keys():
            self._on_change(key)

    def _gone(self, key: Key) -> None:
        self._targets.pop(key, None)
        self._on_delete(key)

    def _workload_changed(self, target: WorkloadKey) -> None:
        for key, targets in self._targets.items():
            if target in targets:
                self._wake(key)


def _finalizers(rollout: CachedRollout) -> list[str]:
    return list(rollout.item["metadata"].get("finalizers", ()))


async def _listed(cache: Informer) -> None:
    """Waits out an outage. A missing right or resource is the installer's to mend."""
    while not cache.listed:
        if isinstance(cache.problem, ApiRefused) and cache.problem.code in (401, 403, 404):
            raise UserError(NOT_INSTALLED if cache.problem.code == 404 else str(cache.problem))
        await asyncio.sleep(0.02)
