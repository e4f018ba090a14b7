"""A cluster as the source of rollouts. A look reads from memory, which watches keep current."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace

from rampgate.cluster.backend_services import BackendServices
from rampgate.cluster.pods import with_service_troubles
from rampgate.cluster.resource_cache import CachedRollout, ResourceCache
from rampgate.cluster.revisions.manager import RevisionManager
from rampgate.cluster.routers.manager import RouterManager
from rampgate.cluster.routers.manifests import RouterPodSettings
from rampgate.cluster.routes.manager import RouteManager
from rampgate.cluster.services import ServiceIndex, backends_of, destination
from rampgate.cluster.workloads import WorkloadKey, WorkloadWatch
from rampgate.control.reconcile import Conflict
from rampgate.errors import Unreachable, UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import (
    ROLLOUTS,
    ApiRefused,
    dig,
    version_guard,
)
from rampgate.kube.events import EventRecorder
from rampgate.kube.informer import Informer, cancel
from rampgate.kube.leader_election import LeaderElection
from rampgate.kube.rollouts import (
    COMMAND_TRIES,
    KEEPS_CHANGING,
    NOT_INSTALLED,
    command_call,
)
from rampgate.lifecycle.conditions import conditions_of_obstacle
from rampgate.lifecycle.phases import MESSAGE_LENGTH, Cause
from rampgate.lifecycle.revisions import as_watched
from rampgate.lifecycle.snapshot import Pods, Revisions, Snapshot
from rampgate.messages.lifecycle import status_refused
from rampgate.spec.backend import Backend, Workload
from rampgate.spec.base import GROUP
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Commands, Status

log = logging.getLogger(__name__)

FINALIZER = f"{GROUP}/hand-over"
_FINALIZE_SECONDS = 0.5
_FAILED_WRITES_REPORTED = 3
"""In a row. One that fails as an API server restarts must not show as a stalled rollout."""


class ClusterSource:
    def __init__(
        self, api: AsyncKubeClient, election: LeaderElection, pods: RouterPodSettings | None
    ) -> None:
        """With no `pods`, somebody else runs the routers."""
        self._api = api
        self._election = election
        self._on_change: Callable[[Key], None] = lambda key: None
        self._on_delete: Callable[[Key], None] = lambda key: None
        self._resources = ResourceCache(api, self._wake, self._deleted)
        self._services = ServiceIndex(api, self._service_changed)
        self._workloads = WorkloadWatch(api, self._workload_changed)
        self._workloads_of: dict[Key, set[WorkloadKey]] = {}
        self._events = EventRecorder(api)
        self._failed_writes = Counter[Key]()
        self._routers = RouterManager(api, self._services, pods, self._wake) if pods else None
        self._revisions = RevisionManager(api, self._services, lambda: self.leading, self._wake)
        self._routes = RouteManager(api, self._services, self._routers, self._wake)
        self._backend_services = BackendServices(self._services, self._routes.endpoints)
        self._routes.endpoints.listeners.append(self._service_changed)

    @property
    def leading(self) -> bool:
        return self._election.leading

    @contextlib.asynccontextmanager
    async def watching(
        self, changed: Callable[[Key], None], deleted: Callable[[Key], None]
    ) -> AsyncIterator[None]:
        informers = [self._resources.rollout_informer, *self._resources.policy_informers]
        informers += [self._services.informer, self._workloads.autoscalers]
        informers += self._routes.watch.informers.values()
        if self._routers:
            informers.append(self._routers.deployments)
        tasks: list[asyncio.Task[None]] = []
        try:
            await _start_all(informers)
            await self._election.attempt()
            self._on_change, self._on_delete = changed, deleted
            work = (self._election.run(self._wake_all), self._events.send(), self._finalize_all())
            tasks += map(asyncio.create_task, work)
            yield
        finally:
            self._on_change = self._on_delete = lambda key: None
            stops = [each.stop() for each in (*informers, self._routes.endpoints.informer)]
            if self._routers:
                stops.append(self._routers.close())
            await asyncio.gather(
                cancel(*tasks), self._workloads.close(), self._revisions.close(), *stops
            )

    def keys(self) -> list[Key]:
        return list(self._resources.rollouts)

    def status(self, key: Key) -> Status | None:
        rollout = self._resources.rollouts.get(key)
        return rollout.status if rollout else None

    async def read(self, key: Key) -> Snapshot | None:
        rollout = self._resources.rollouts.get(key)
        if rollout is None or not self._is_readable(rollout):
            return None
        spec, revisions = await self._resolved(key, rollout)
        backends = backends_of(None if isinstance(spec, str) else spec, rollout.status.state)
        backends += [each.backend for each in revisions.existing.values()] if revisions else []
        workloads = await self._pods(key, rollout, backends)
        has_route = isinstance(spec, RolloutSpec) and spec.traffic
        if has_route:
            await self._routes.endpoints.start()
        spec = self._admitted(key, spec)
        policy = self._resources.policy(rollout.policy_key)
        problems = [spec, policy, revisions and revisions.problem]
        snapshot = Snapshot(
            key,
            rollout.status,
            rollout.item["metadata"]["generation"],
            rollout.version,
            None if isinstance(spec, str) else spec,
            None if isinstance(policy, str) else policy,
            "\n".join(dict.fromkeys(each for each in problems if isinstance(each, str))) or None,
            workloads,
            None if isinstance(spec, str) else self._routes.unready(key, spec, rollout.status),
            self._routes.carried(key),
            warnings=() if isinstance(spec, str) else self._routes.warnings(key, spec),
            revisions=revisions and as_watched(revisions, workloads),
            no_router=None if has_route else self._why_no_router(key, spec, revisions),
        )
        snapshot = await self._backend_services.added_to(snapshot, backends)
        return await with_service_troubles(self._api, snapshot)

    async def write(self, snapshot: Snapshot, status: Status) -> None:
        try:
            with self._as_leader():
                await self._resources.write_status(snapshot.key, snapshot.version, status)
        except UserError as error:
            self._failed_writes[snapshot.key] += 1
            if self._failed_writes[snapshot.key] >= _FAILED_WRITES_REPORTED:
                await self._report_refusal(snapshot, error)
            raise
        self._failed_writes.pop(snapshot.key, None)

    async def command(self, key: Key, commands: Commands) -> None:
        for _ in range(COMMAND_TRIES):
            if not (rollout := await self._api.send(ROLLOUTS.get(key))):
                raise UserError(f"{key} has been deleted.")
            try:
                await self._resources.rollout_informer.write(command_call(rollout, commands))
                return
            except ApiRefused as error:
                if error.code != 409:
                    raise
        raise Unreachable(KEEPS_CHANGING)

    def emit_event(self, key: Key, entry: HistoryEntry) -> None:
        if rollout := self._resources.rollouts.get(key):
            warning = entry.alert or (entry.kind == "transition" and entry.phase == "RolledBack")
            self._events.add(rollout.item, entry.id, entry.reason, entry.message, warning)

    async def scale(self, key: Key, workload: Workload, replicas: int) -> None:
        if (rollout := self._resources.rollouts.get(key)) and rollout.deleting:
            return  # Routers have left the run, and the serving version needs all of its pods.
        with self._as_leader():
            await self._workloads.scale(key.namespace, workload, replicas)

    async def sync_traffic(self, snapshot: Snapshot, status: Status) -> None:
        rollout = self._resources.rollouts.get(snapshot.key)
        if rollout is None or rollout.deleting or not self.leading:
            return
        if rollout.damaged:
            await self.write(snapshot, status)
        self._revisions.sync(snapshot, status)
        in_the_path = snapshot.rollout and (self._routers or snapshot.rollout.traffic)
        if (in_the_path or snapshot.revisions) and FINALIZER not in rollout.finalizers:
            with self._as_leader():
                await self._set_finalizers(snapshot.key, rollout, [*rollout.finalizers, FINALIZER])
        await self._routes.sync(snapshot.key, snapshot.rollout, status)

    @contextlib.contextmanager
    def _as_leader(self) -> Iterator[None]:
        if not self.leading:
            raise Conflict
        try:
            yield
        except ApiRefused as error:
            raise (Conflict() if error.code in (404, 409) else error) from None

    async def _report_refusal(self, snapshot: Snapshot, error: UserError) -> None:
        """In an Event, and in as small a change of the status as will say it."""
        rollout = self._resources.rollouts.get(snapshot.key)
        if rollout is None or rollout.status.reason == Reason.STATUS_REFUSED:
            return
        cause = Cause(Reason.STATUS_REFUSED, status_refused(error)[:MESSAGE_LENGTH])
        self._events.add(rollout.item, rollout.version, cause.reason, cause.message, warning=True)
        conditions = [each.dump() for each in conditions_of_obstacle(snapshot, time.time(), cause)]
        status = {"reason": cause.reason, "message": cause.message, "conditions": conditions}
        changes = {"metadata": {"resourceVersion": snapshot.version}, "status": status}
        with contextlib.suppress(UserError):
            await self._api.send(ROLLOUTS.patch(snapshot.key, changes, "status"))

    def _is_readable(self, rollout: CachedRollout) -> bool:
        """To start afresh over a state that a later release wrote could undo a promotion."""
        if rollout.status.state or "state" not in rollout.damaged:
            return True
        message = (
            "status.state cannot be read, so nothing is decided. If a later release wrote it, "
            "run that; otherwise remove it, and it is rebuilt from the database."
        )
        reason = Reason.UNREADABLE_STATUS
        self._events.add(rollout.item, rollout.version, reason, message, warning=True)
        return False

    async def _pods(
        self, key: Key, rollout: CachedRollout, backends: list[Backend]
    ) -> dict[Workload, Pods]:
        """The template is never scaled, though a `stable` that served before it may name it."""
        named = {backend.workload for backend in backends if backend.workload}
        self._workloads_of[key] = {(each.kind, Key(key.namespace, each.name)) for each in named}
        template = "Deployment", dig(rollout.item, "spec", "workloadRef", "name")
        found = {}
        for workload in named:
            pods = await self._workloads.pods(key.namespace, workload)
            is_template = (workload.kind, workload.name) == template
            found[workload] = replace(pods, scalable=False) if is_template else pods
        return found

    async def _resolved(
        self, key: Key, rollout: CachedRollout
    ) -> tuple[RolloutSpec | str, Revisions | None]:
        """The spec with its backends, or why it has none."""
        spec, status = rollout.spec, rollout.status
        if isinstance(spec, str):
            return spec, None
        if spec.stable:
            return spec.with_backends(spec.stable, spec.candidate), None
        found = await self._revisions.read(key, spec, status, make=not rollout.deleting)
        return self._revisions.resolved(spec, found, status) or found.problem or "", found

    def _why_no_router(
        self, key: Key, spec: RolloutSpec | str, revisions: Revisions | None
    ) -> str | None:
        """A route that the rollout owns may lead past the routers, whatever the spec says."""
        if self._routers is None or self._routes.carried(key) is not None:
            return None
        settling = bool(revisions and revisions.waiting)
        return self._routers.why_unreached(key, None if isinstance(spec, str) else spec, settling)

    def _admitted(self, key: Key, spec: RolloutSpec | str) -> RolloutSpec | str:
        """The spec, or why this cluster cannot serve it."""
        if isinstance(spec, str):
            return spec
        called_by_routers = {} if spec.by_weights else spec.backend_paths()
        for path, backend in called_by_routers.items():
            start = destination(backend, key.namespace, self._services.get)
            if start and self._services.leads_back(key, start, self._resources.backends):
                return (
                    f"spec.{path}.{backend.kind}: {start.name} leads back to this rollout's "
                    "routers; name a Service that selects the model's own pods"
                )
        return self._routes.refusal(key, spec) or spec

    async def _finalize_all(self) -> None:
        """Deletion is apart from the looks, so that it needs no database and no valid spec."""
        while True:
            await asyncio.sleep(_FINALIZE_SECONDS)
            rollouts = self._resources.rollouts.items() if self.leading else ()
            due = [(key, r) for key, r in rollouts if r.deleting and FINALIZER in r.finalizers]
            await asyncio.gather(*(self._finalize(key, rollout) for key, rollout in due))
            if self._routers and self.leading:
                await self._routers.remove_unused(self._resources.rollouts)

    async def _finalize(self, key: Key, rollout: CachedRollout) -> None:
        if not self._is_readable(rollout):
            return
        try:
            if left := await self._routes.release(key, rollout.status):
                log.warning("%s", left, extra={"rollout": str(key)})
                self._events.add(rollout.item, "deleted", Reason.LEFT_RUNNING, left, warning=True)
            await self._revisions.release(key, rollout.status)
            rollout = self._resources.rollouts.get(key, rollout)
            others = [name for name in rollout.finalizers if name != FINALIZER]
            await self._set_finalizers(key, rollout, others)
        except Exception as error:  # It is tried again, and holds up no other deletion.
            log.warning("Handing over: %s", error, extra={"rollout": str(key)})

    async def _set_finalizers(self, key: Key, rollout: CachedRollout, names: list[str]) -> None:
        changes = {"metadata": version_guard(rollout.item) | {"finalizers": names}}
        write = self._api.send if rollout.deleting else self._resources.rollout_informer.write
        await write(ROLLOUTS.patch(key, changes))

    def _wake(self, key: Key) -> None:
        if key in self._resources.rollouts:
            self._on_change(key)

    def _service_changed(self, key: Key) -> None:
        for rollout in {key, *self._backend_services.callers(key)}:
            self._wake(rollout)

    def _wake_all(self) -> None:
        for key in self.keys():
            self._on_change(key)

    def _deleted(self, key: Key) -> None:
        self._workloads_of.pop(key, None)
        self._backend_services.forget(key)
        self._failed_writes.pop(key, None)
        self._revisions.forget(key)
        self._on_delete(key)

    def _workload_changed(self, workload: WorkloadKey) -> None:
        for key, workloads in self._workloads_of.items():
            if workload in workloads:
                self._wake(key)


async def _start_all(informers: list[Informer]) -> None:
    """Waits out an outage. A missing right or resource is the installer's to mend."""
    for informer in informers:
        informer.start()
    for informer in informers:
        while not informer.listed:
            problem = informer.problem
            if isinstance(problem, ApiRefused) and problem.code in (401, 403, 404):
                raise UserError(NOT_INSTALLED if problem.code == 404 else str(problem))
            await asyncio.sleep(0.02)
