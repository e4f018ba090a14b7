"""The rollouts and policies of a cluster, kept in memory by watches."""

import logging
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from rampgate.cluster.services import backends_of
from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import (
    CLUSTER_POLICIES,
    POLICIES,
    ROLLOUTS,
    Object,
    dig,
)
from rampgate.kube.informer import Informer
from rampgate.kube.rollouts import (
    read_status,
)
from rampgate.spec.backend import Backend
from rampgate.spec.base import Model
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key, policy_title
from rampgate.spec.rollout import DeclaredRollout
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

AnyModel = TypeVar("AnyModel", bound=Model)


@dataclass(slots=True)
class CachedRollout:
    item: Object
    spec: DeclaredRollout | str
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

    @property
    def finalizers(self) -> list[str]:
        return list(self.item["metadata"].get("finalizers", ()))

    @property
    def policy_key(self) -> Key:
        """Read from the object, since a spec that is not valid still names a policy."""
        spec = self.item["spec"]
        if "clusterPolicy" in spec:
            return Key("", spec["clusterPolicy"])
        return Key(self.item["metadata"]["namespace"], spec["policy"])

    @property
    def backends(self) -> list[Backend]:
        return backends_of(None if isinstance(self.spec, str) else self.spec, self.status.state)


class ResourceCache:
    """Rollouts and policies as the watch delivers them, each parsed once for each change."""

    def __init__(
        self, api: AsyncKubeClient, changed: Callable[[Key], None], deleted: Callable[[Key], None]
    ) -> None:
        self._changed = changed
        self._deleted = deleted
        self.rollouts: dict[Key, CachedRollout] = {}
        self._policies: dict[Key, PolicySpec | str] = {}
        self._writing: set[Key] = set()
        self.rollout_informer = Informer(api, ROLLOUTS, self._rollout_changed)
        self.policy_informers = [
            Informer(api, kind, self._policy_changed) for kind in (POLICIES, CLUSTER_POLICIES)
        ]

    def backends(self, key: Key) -> list[Backend]:
        return self.rollouts[key].backends if key in self.rollouts else []

    def policy(self, key: Key) -> PolicySpec | str:
        """Or why there is none."""
        if key in self._policies:
            return self._policies[key]
        if key.namespace:
            return f"spec.policy: there is no {policy_title(key)} in {key.namespace}; apply it"
        return f"spec.clusterPolicy: there is no {policy_title(key)}; apply it"

    async def write_status(self, key: Key, version: str, status: Status) -> None:
        """The write's echo, which may come before its answer, is neither parsed nor reported."""
        body = ROLLOUTS.new(key, {"resourceVersion": version}, status=status.in_resource())
        self._writing.add(key)
        try:
            written = await self.rollout_informer.write(ROLLOUTS.replace(body, "status"))
            if (rollout := self.rollouts.get(key)) and _uid(rollout.item) == _uid(written):
                self.rollouts[key] = CachedRollout(written, rollout.spec, status)
        finally:
            self._writing.discard(key)
            if item := self.rollout_informer.get(key):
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
        spec = known.spec if known and same_spec else _parsed(DeclaredRollout, item)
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
                policy = textwrap.indent(policy, f"{policy_title(key)}: ")
            self._policies[key] = policy
        for name, rollout in self.rollouts.items():
            if key == rollout.policy_key:
                self._changed(name)


def _parsed(model: type[AnyModel], item: Object) -> AnyModel | str:
    try:
        return parse(model, item.get("spec"), "spec")
    except UserError as error:
        return str(error)
    except Exception as error:  # Whatever a tenant writes, it is only that tenant's problem.
        log.exception("Parsing %s", item["metadata"]["name"])
        return f"spec: cannot be read ({type(error).__name__})"


def _uid(item: Object) -> str:
    return str(item["metadata"]["uid"])
