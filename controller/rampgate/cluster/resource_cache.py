"""Rollouts and policies as the watch delivers them, each parsed once for each change."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import POLICIES, ROLLOUTS, Object, dig
from rampgate.kube.informer import Informer
from rampgate.kube.rollouts import read_status
from rampgate.spec.backend import Backend
from rampgate.spec.base import Model
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.status import Status

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Model)


@dataclass(slots=True)
class CachedRollout:
    item: Object
    spec: RolloutSpec | str
    """Or why it is not valid."""
    status: Status
    damaged: tuple[str, ...] = ()
    """The fields of the stored status that are not valid. `status` has the last good `state`."""

    @property
    def version(self) -> str:
        return str(self.item["metadata"]["resourceVersion"])

    @property
    def deleting(self) -> bool:
        return "deletionTimestamp" in self.item["metadata"]

    def backends(self) -> Iterator[Backend]:
        if isinstance(self.spec, RolloutSpec):
            yield from self.spec.backend_paths().values()
        if self.status.state:
            yield from (version.backend for version in self.status.state.versions)


def _parsed(model: type[M], item: Object) -> M | str:
    try:
        return parse(model, item.get("spec"), "spec")
    except UserError as error:
        return str(error)
    except Exception as error:  # Whatever a tenant writes, it is only that tenant's problem.
        log.exception("Parsing %s", item["metadata"]["name"])
        return f"spec: cannot be read ({type(error).__name__})"


class ResourceCache:
    def __init__(
        self, api: AsyncKubeClient, changed: Callable[[Key], None], deleted: Callable[[Key], None]
    ) -> None:
        self._api, self._changed, self._deleted = api, changed, deleted
        self.rollouts: dict[Key, CachedRollout] = {}
        self._policies: dict[Key, PolicySpec | str] = {}
        self._writing: set[Key] = set()
        self.rollout_cache = Informer(api, ROLLOUTS, self._rollout_changed)
        self.policy_cache = Informer(api, POLICIES, self._policy_changed)

    def policy(self, key: Key) -> PolicySpec | str:
        """Or why there is none."""
        if key not in self._policies:
            return f"spec.policy: there is no RolloutPolicy {key.name} in {key.namespace}; apply it"
        return self._policies[key]

    async def write_status(self, key: Key, version: str, status: Status) -> None:
        """The write's echo, which may come before its answer, is neither parsed nor reported."""
        body = ROLLOUTS.new(key, {"resourceVersion": version}, status=status.dump())
        self._writing.add(key)
        try:
            written = await self._api.send(ROLLOUTS.replace(body, "status"))
            self.rollout_cache.offer(written)
            if (rollout := self.rollouts.get(key)) and _uid(rollout.item) == _uid(written):
                self.rollouts[key] = CachedRollout(written, rollout.spec, status)
        finally:
            self._writing.discard(key)
            if item := self.rollout_cache.get(key):
                self._rollout_changed(key, None, item)

    def _rollout_changed(self, key: Key, _: Object | None, item: Object | None) -> None:
        known = self.rollouts.get(key)
        if known and (item is None or _uid(item) != _uid(known.item)):
            del self.rollouts[key]
            self._deleted(key)
            known = None
        if item is None or (known and key in self._writing):
            return
        if known and known.version == item["metadata"]["resourceVersion"]:
            known.item = item
            return
        same_spec = known and known.item.get("spec") == item.get("spec")
        spec = known.spec if known and same_spec else _parsed(RolloutSpec, item)
        status, damaged = read_status(item)
        if known and "state" in damaged:
            status = status.replace(state=known.status.state)
        self.rollouts[key] = CachedRollout(item, spec, status, damaged)
        self._changed(key)

    def _policy_changed(self, key: Key, before: Object | None, item: Object | None) -> None:
        if item is None:
            self._policies.pop(key, None)
        elif key not in self._policies or dig(before, "spec") != item.get("spec"):
            policy = _parsed(PolicySpec, item)
            if isinstance(policy, str):
                policy = "\n".join(
                    f"RolloutPolicy {key.name}: {line}" for line in policy.split("\n")
                )
            self._policies[key] = policy
        for name, rollout in self.rollouts.items():
            if key == (name.namespace, dig(rollout.item, "spec", "policy")):
                self._changed(name)


def _uid(item: Object) -> str:
    return str(item["metadata"]["uid"])
