"""What brings clients' traffic to a rollout's backends in a cluster: router pods, or a route."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rampgate.cluster.routers import manifests
from rampgate.cluster.routers.manifests import (
    MANAGED_LABEL,
    MOUNTED_NOTE,
    ROLLOUT_LABEL,
    routers_key,
)
from rampgate.cluster.routers.rollout_watch import status_after_deletion
from rampgate.cluster.routes.split import serving_split
from rampgate.cluster.services import NothingServes, ServiceIndex, label, to_routers, to_serving
from rampgate.cluster.workloads import is_settled
from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import (
    DEPLOYMENTS,
    SERVICES,
    ApiRefused,
    Kind,
    Object,
    dig,
    key_of,
    version_guard,
)
from rampgate.kube.informer import Informer
from rampgate.spec.backend import HeaderSource
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec, RouterSpec
from rampgate.spec.status import Status


class Carrier(Protocol):
    """It is asked about every rollout, and passes over those that are not its own."""

    @property
    def caches(self) -> Sequence[Informer]:
        """Followed while the controller runs, and listed before its first look."""

    def refusal(self, key: Key, rollout: RolloutSpec) -> str | None:
        """Why the spec cannot be carried, with the field's path and the fix. No I/O."""

    def unready(self, key: Key, rollout: RolloutSpec, status: Status) -> str | None:
        """What must happen before traffic can go to a new backend. No I/O."""

    async def arrange(self, key: Key, rollout: RolloutSpec, status: Status) -> None:
        """Follow the status. Called after every look, so it is free when nothing has changed."""

    async def release(self, key: Key, status: Status) -> str | None:
        """The rollout is being deleted: leave its clients with the serving version. Called again
        if it raises. It returns what was left for a person to see to."""

    async def close(self) -> None: ...


# Runs each rollout's router pods, and keeps its Services pointing at them.

log = logging.getLogger(__name__)

_RECHECK = 900
"""Seconds after which the objects that are not watched are put right again."""

_RETRY = 5

_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class _Inputs:
    """All that the routers' objects depend on."""

    router: RouterSpec
    secrets: frozenset[str]
    vital: frozenset[str]
    """Those of `secrets` that spec.stable needs."""
    ejected: bool
    routed: bool
    fronts: tuple[str, ...]
    """The resourceVersion of each Service."""
    seen: tuple[int, bool, bool] | None
    """The Deployment's generation, whether it has rolled out, and whether any pod is ready."""


@dataclass(slots=True)
class _SyncState:
    task: asyncio.Task[None] | None = None
    want: _Inputs | None = None
    companions_for: RouterSpec | None = None
    due: float = 0.0
    problem: str | None = None
    fresh: frozenset[str] = frozenset()
    """Secrets that are mounted, but not yet in the replaced pods that still linger."""


def _summary(item: Object) -> Object:
    """All that is kept of a routers' Deployment."""
    fields = ("namespace", "name", "resourceVersion", "generation", "labels")
    settled, template = is_settled(item), manifests.mounted_in(item)
    noted = frozenset(dig(item, "metadata", "annotations", MOUNTED_NOTE, default="").split())
    conditions = dig(item, "status", "conditions", default=())
    return {
        "metadata": {field: item["metadata"].get(field) for field in fields},
        "replicas": item["spec"]["replicas"],
        "ready": dig(item, "status", "readyReplicas", default=0),
        "settled": settled and "observedGeneration" in item.get("status", ()),
        "mounted": template if settled else template & noted,
        "failure": next(
            (c.get("message") for c in conditions if c["type"] == "ReplicaFailure"), None
        ),
    }


class RouterManager:
    """A Carrier. Its writes happen in the background, so that no look waits for them."""

    def __init__(
        self,
        api: AsyncKubeClient,
        services: ServiceIndex,
        setup: manifests.RouterPodSettings,
        wake: Callable[[Key], None],
    ) -> None:
        self._api, self._services, self._setup, self._wake = api, services, setup, wake
        self._deployments = Informer(
            api, DEPLOYMENTS, self._deployment_changed, labels=ROLLOUT_LABEL, trim=_summary
        )
        self._memories: dict[Key, _SyncState] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)

    @property
    def caches(self) -> Sequence[Informer]:
        return [self._deployments]

    def refusal(self, key: Key, rollout: RolloutSpec) -> str | None:
        if rollout.by_weights:
            return None
        if not re.fullmatch("[a-z][a-z0-9-]{0,62}", key.name):
            return (
                "metadata.name: also names a Service, so it must start with a letter, "
                "and have no dot and at most 63 characters"
            )
        for path, backend in rollout.backend_paths().items():
            for name, value in backend.headers.items():
                if isinstance(value, HeaderSource) and value.env:
                    return (
                        f"spec.{path}.headers.{name}: router pods have no variable {value.env}; "
                        "write {secret: {name: NAME, key: KEY}}"
                    )
        return None

    def unready(self, key: Key, rollout: RolloutSpec, status: Status) -> str | None:
        if rollout.by_weights:
            return None
        detached = self._detached(key)
        # Before an adoption, a mistake in spec.stable must still be open to correction.
        edited = status.state and status.state.declared != rollout.stable.identity()
        if detached:
            return None if edited else detached
        found, memory = self._deployments.get(routers_key(key)), self._memories.get(key)
        if memory and memory.problem:
            return f"The routers cannot be set up: {memory.problem}."
        if not (found and found["ready"]):
            cause = dig(found, "failure") or f"see the Deployment {routers_key(key).name}"
            return f"No router pod is ready yet; {cause}."
        mounted = found["mounted"] - memory.fresh if memory else found["mounted"]
        if missing := manifests.secrets_of(rollout.backend_paths().values()) - mounted:
            return f"The routers are restarting to mount the Secret {min(missing)}, if it exists."
        return None if self._services.fronts(key) else f"The Service {key.name} is being created."

    async def arrange(self, key: Key, rollout: RolloutSpec, status: Status) -> None:
        if rollout.by_weights:
            return
        memory = self._memories.setdefault(key, _SyncState())
        want, now = self._want(key, rollout, status), time.monotonic()
        if memory.task or (want == memory.want and now < memory.due):
            return
        if now >= memory.due:
            memory.companions_for = None
        memory.task = asyncio.create_task(self._attempt(key, want, memory))

    async def release(self, key: Key, status: Status) -> str | None:
        await _stop(self._memories.pop(key, _SyncState()))
        for front in self._services.fronts(key):
            if label(front, manifests.ROUTED_LABEL) and serving_split(
                status
            ):  # The route has left.
                await self._api.send(SERVICES.delete(key_of(front)))
                continue
            try:
                changes = to_serving(front, status, self._services.get, eject=False)
            except NothingServes:
                if label(front, MANAGED_LABEL) == "rampgate":
                    await self._api.send(SERVICES.delete(key_of(front)))
            except UserError as error:
                if found := self._deployments.get(routers_key(key)):
                    return await self._leave_running(key, found, status, error)
            else:
                await self._patch_service(front, changes)
        for kind in reversed(manifests.ROUTER_KINDS):
            await self._ensure(kind, key, None)
        return None

    async def close(self) -> None:
        for memory in list(self._memories.values()):
            await _stop(memory)

    def _detached(self, key: Key) -> str | None:
        advice = f"`rampgate adopt {key.name}` moves its clients onto the routers."
        if self._services.is_ejected(key):
            return f"The Service was ejected, so no command moves its traffic. {advice}"
        if self._services.get(key) and not self._services.fronts(key):
            return f"The Service {key.name} is not Rampgate's. {advice}"
        return None

    def _want(self, key: Key, rollout: RolloutSpec, status: Status) -> _Inputs:
        remembered = (version.backend for version in status.state.versions) if status.state else ()
        found = self._deployments.get(routers_key(key))
        fronts = filter(None, (self._services.get(key), *self._services.fronts(key)))
        return _Inputs(
            rollout.router,
            manifests.secrets_of((*rollout.backend_paths().values(), *remembered)),
            manifests.secrets_of(filter(None, (rollout.stable, rollout.passthrough))),
            self._services.is_ejected(key),
            rollout.traffic is not None,
            tuple(front["metadata"]["resourceVersion"] for front in fronts),
            (found["metadata"]["generation"], found["settled"], found["ready"] > 0)
            if found
            else None,
        )

    async def _attempt(self, key: Key, want: _Inputs, memory: _SyncState) -> None:
        problem = None
        try:
            async with self._turns:
                await self._set_up(key, want, memory)
        except UserError as error:
            problem = str(error)
            if problem != memory.problem:
                log.warning("Setting up routers: %s", problem, extra={"rollout": str(key)})
            # A conflict or an outage passes, and is nothing for the rollout's author to mend.
            lasting = isinstance(error, ApiRefused) and error.code != 409
            memory.problem = problem if lasting else memory.problem
            asyncio.get_running_loop().call_later(_RETRY + 0.1, self._wake, key)
        else:
            memory.problem = None
        finally:
            memory.task, memory.want = None, want
            memory.due = time.monotonic() + (_RETRY if problem else _RECHECK)
        self._wake(key)

    async def _set_up(self, key: Key, want: _Inputs, memory: _SyncState) -> None:
        if memory.companions_for != want.router:
            for kind, body in manifests.companions(key, want.router).items():
                await self._ensure(kind, key, body)
            memory.companions_for = want.router
        await self._ensure(DEPLOYMENTS, key, self._deployment(key, want))
        if not self._services.get(key):
            body = manifests.service(key, want.router, want.routed)
            self._services.cache.offer(await self._api.send(SERVICES.create(body)))
        for front in self._services.fronts(key):
            own = label(front, MANAGED_LABEL) == "rampgate"
            changes = to_routers(front, key, want.router.port if own else None)
            if changes and (own or (want.seen and want.seen[2])):
                await self._patch_service(front, changes)
            if label(front, manifests.ROUTED_LABEL) and not want.routed:
                labels = {manifests.ROUTED_LABEL: None}
                await self._patch_service(front, {"metadata": {"labels": labels}})

    def _deployment(self, key: Key, want: _Inputs) -> Object:
        found, replicas = self._deployments.get(routers_key(key)), want.router.replicas
        if want.ejected:
            replicas = 0
        elif want.router.autoscaling and found:
            replicas = max(replicas, found["replicas"])
        mounted = found["mounted"] & want.secrets if found else want.secrets
        # A mistyped Secret of stable's stops the new pods, and so the edit, while the old pods
        # serve on. Any other may go missing without keeping a pod from starting.
        secrets = {path: path in want.vital - mounted for path in want.secrets}
        body = manifests.deployment(key, want.router, self._setup, secrets, replicas)
        body["metadata"]["annotations"] = {MOUNTED_NOTE: " ".join(sorted(mounted))}
        if want.router.autoscaling and found:  # The autoscaler may have acted since that count.
            body["metadata"] |= version_guard(found)
        return body

    async def _ensure(self, kind: Kind, key: Key, body: Object | None) -> None:
        """Apply or delete one of the routers' objects, unless it is somebody else's."""
        place = routers_key(key)
        cached = self._deployments.get(place) if kind is DEPLOYMENTS else None
        found = cached or await self._api.send(kind.get(place))
        ours = label(found, ROLLOUT_LABEL) == key.name
        if body and found and not ours:
            raise ApiRefused(403, f"the {kind.name} {place.name} is not Rampgate's; rename it")
        if body:
            applied = await self._api.send(kind.apply(body))
            if kind is DEPLOYMENTS:
                self._deployments.offer(applied)
        elif ours:
            await self._api.send(kind.delete(place))

    async def _patch_service(self, service: Object, changes: Object) -> None:
        self._services.cache.offer(await self._api.send(SERVICES.patch(key_of(service), changes)))

    async def _leave_running(self, key: Key, found: Object, status: Status, why: UserError) -> str:
        note = {manifests.PARTING_NOTE: json.dumps(status_after_deletion(status).dump())}
        changes = {"spec": {"template": {"metadata": {"annotations": note}}}}
        await self._api.send(DEPLOYMENTS.patch(key_of(found), changes))
        kinds = ",".join(kind.plural for kind in (SERVICES, *manifests.ROUTER_KINDS))
        return (
            f"The routers stay, since {why}. Once no client calls them: "
            f"kubectl -n {key.namespace} delete {kinds} -l {ROLLOUT_LABEL}={key.name}"
        )

    def _deployment_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        rollout = Key(key.namespace, str(label(item or before, ROLLOUT_LABEL)))
        memory = self._memories.get(rollout)
        if memory and before and item and (fresh := item["mounted"] - before["mounted"]):
            memory.fresh |= fresh
            asyncio.get_running_loop().call_later(
                manifests.LINGER, self._aged, rollout, memory, fresh
            )
        self._wake(rollout)

    def _aged(self, key: Key, memory: _SyncState, secrets: frozenset[str]) -> None:
        memory.fresh -= secrets
        self._wake(key)


async def _stop(memory: _SyncState) -> None:
    if task := memory.task:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
