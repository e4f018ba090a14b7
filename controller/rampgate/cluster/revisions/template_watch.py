"""Reads each rollout's template as it changes, and says when a change has settled."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from rampgate.cluster.revisions.template import Template, config_map_names
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import CONFIG_MAPS, DEPLOYMENTS, Object, dig
from rampgate.kube.informer import Informer
from rampgate.messages import revisions as messages
from rampgate.spec.resources import Key

SETTLE_SECONDS = 5.0
"""How long a change must stand before it counts, since Helm applies objects one by one."""
_LONGEST_SETTLING = 12
"""In such waits. What never stops changing counts as it is."""
_READ_SECONDS = 3


@dataclass(slots=True)
class Reading:
    """What a rollout's `workloadRef` last led to."""

    name: str
    template: Template | None = None
    problem: str | None = None
    """Why it makes no revision."""
    versions: object = None
    """Those of the objects, as the watches had them before they were read."""
    unsettled_since: float = 0.0
    settles_at: float = 0.0

    @property
    def revision(self) -> str | None:
        return self.template.revision if self.template and not self.problem else None

    @property
    def settled(self) -> bool:
        return time.monotonic() >= self.settles_at

    @property
    def config_map_names(self) -> list[str]:
        return list(self.template.config_maps) if self.template else []


class TemplateWatch:
    """The watches keep no content, since a cluster's ConfigMaps can be large and many."""

    def __init__(
        self,
        api: AsyncKubeClient,
        deployments: Informer,
        config_maps: Informer,
        wake: Callable[[Key], None],
    ) -> None:
        self._api = api
        self._deployments = deployments
        self._config_maps = config_maps
        self._wake = wake
        self._readings: dict[Key, Reading] = {}

    def last(self, key: Key) -> Reading | None:
        return self._readings.get(key)

    def forget(self, key: Key) -> None:
        self._readings.pop(key, None)

    def readers_of(self, item: Key, is_config_map: bool) -> list[Key]:
        """The rollouts whose template is this object, or uses it."""
        return [
            key
            for key, reading in self._readings.items()
            if key.namespace == item.namespace
            and item.name in (reading.config_map_names if is_config_map else [reading.name])
        ]

    async def read(self, key: Key, name: str) -> Reading:
        """With no call unless something has changed. Raises UserError if one fails."""
        last = self._readings.get(key)
        if last and last.versions == self._versions(key, name, last.config_map_names):
            return last
        reading = await self._read_afresh(key, name)
        if last:
            reading.unsettled_since = last.unsettled_since
            reading.settles_at = last.settles_at
        if not last or (last.revision, last.problem) != (reading.revision, reading.problem):
            self.unsettle(key, reading)
        self._readings[key] = reading
        return reading

    def unsettle(self, key: Key, reading: Reading) -> None:
        now = time.monotonic()
        if reading.settled:
            reading.unsettled_since = now
        latest = reading.unsettled_since + _LONGEST_SETTLING * SETTLE_SECONDS
        reading.settles_at = min(now + SETTLE_SECONDS, latest)
        asyncio.get_running_loop().call_later(reading.settles_at - now + 0.01, self._wake, key)

    async def _read_afresh(self, key: Key, name: str) -> Reading:
        of_template, _ = self._versions(key, name, [])
        deployment = await self._api.send(DEPLOYMENTS.get(key._replace(name=name)), _READ_SECONDS)
        names = config_map_names(deployment) if deployment else []
        versions = of_template, self._versions(key, name, names)[1]
        if not deployment:
            return Reading(name, problem=messages.template_missing(name), versions=versions)
        calls = (CONFIG_MAPS.get(key._replace(name=each)) for each in names)
        found = await asyncio.gather(*(self._api.send(call, _READ_SECONDS) for call in calls))
        template = Template(key, deployment, dict(zip(names, found, strict=True)))
        return Reading(name, template, template.problem, versions)

    def _versions(self, key: Key, name: str, config_maps: list[str]) -> tuple[object, object]:
        template = self._deployments.get(key._replace(name=name))
        used = (self._config_maps.get(key._replace(name=each)) for each in config_maps)
        of_template = name, dig(template, "uid"), dig(template, "metadata", "generation")
        return of_template, [_version(item) for item in used]


def _version(item: Object | None) -> str | None:
    version: str | None = dig(item, "metadata", "resourceVersion")
    return version
