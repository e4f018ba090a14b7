"""A live copy of the objects of one kind: list, then watch, and list again after any doubt."""

import asyncio
import logging
import random
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from rampgate.errors import Unreachable, UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import LAST_APPLIED, ApiCall, ApiRefused, Kind, Object, key_of
from rampgate.spec.resources import Key

log = logging.getLogger(__name__)
_PAGE = 500
_GRACE = 3
"""Seconds by which a watch may overrun its time before it counts as silent."""
_PROBE_SECONDS = 10
KEPT_METADATA = ("namespace", "name", "resourceVersion", "generation", "labels")


@dataclass(eq=False)
class Informer:
    api: AsyncKubeClient
    kind: Kind
    listener: Callable[[Key, Object | None, Object | None], None]
    """Takes the key, the object before and the object now. None is absence."""
    namespace: str = ""
    fields: str = ""
    labels: str = ""
    trim: Callable[[Object], Object] | None = None
    """What to keep beside the basic metadata, for kinds that a cluster has many of."""
    index: Callable[[Key, Object], Iterable[Hashable]] = lambda key, item: ()
    """The values by which `keys_with` finds an object."""
    watch_seconds: int = 30
    """Each watch is asked to end after this long, which bounds how long silence goes unseen."""
    longest_pause: float = 5

    items: dict[Key, Object] = field(default_factory=dict, init=False)
    listed: bool = field(default=False, init=False)
    problem: UserError | None = field(default=None, init=False)
    """Why the copy is not current."""
    tried: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    """Set once the first list has succeeded or failed."""
    _position: int = field(default=0, init=False)
    _indexed: dict[Hashable, set[Key]] = field(default_factory=dict, init=False)
    _task: asyncio.Task[None] | None = field(default=None, init=False)

    def start(self) -> None:
        """Does nothing if it has been started."""
        self._task = self._task or asyncio.create_task(self._follow())

    async def stop(self) -> None:
        await cancel(self._task)

    def get(self, key: Key) -> Object | None:
        return self.items.get(key)

    def keys_with(self, value: Hashable) -> list[Key]:
        return sorted(self._indexed.get(value, ()))

    async def write(self, call: ApiCall) -> Object:
        """Send a write and take in its answer, so that the next read need not await the watch."""
        written = await self.api.send(call)
        self._offer(written)
        return written

    async def _follow(self) -> None:
        pause = 0.1
        while True:
            try:
                await self._list()
                while True:
                    await self._watch()
                    pause = 0.1
            except UserError as error:
                if self.problem is None:
                    log.warning("watching %s: %s", self.kind.plural, error)
                self.problem = error
                self.tried.set()
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, self.longest_pause)

    async def _list(self) -> None:
        found: dict[Key, Object | None] = {}
        query: Object = {"limit": _PAGE, "fieldSelector": self.fields, "labelSelector": self.labels}
        while True:
            page = await self.api.send(self.kind.list(self.namespace, **query), self.watch_seconds)
            found |= {key_of(item): self._trimmed(item) for item in page["items"]}
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                break
        # A list is taken whole, even if older than the copy: etcd may have been restored.
        for key in self.items.keys() | found.keys():
            self._set(key, found.get(key))
        self.listed = True
        self.problem = None
        self._position = _version(page)
        self.tried.set()

    async def _watch(self) -> None:
        call = self.kind.list(
            self.namespace,
            watch="true",
            allowWatchBookmarks="true",
            resourceVersion=self._position,
            timeoutSeconds=self.watch_seconds,
            fieldSelector=self.fields,
            labelSelector=self.labels,
        )
        async for event in self.api.stream(call, self.watch_seconds + _GRACE):
            item = event["object"]
            if event["type"] == "ERROR":  # An expired version comes this way, inside a 200.
                raise ApiRefused(item.get("code", 500), item.get("message", "the watch failed"))
            if event["type"] == "DELETED":
                self._set(key_of(item), None)
            elif event["type"] != "BOOKMARK":
                self._offer(item)
            self._position = _version(item)

    def _offer(self, item: Object) -> None:
        """Take an object, unless a later version of it is known."""
        key = key_of(item)
        # An absent object that is older than the watch's position has been deleted since.
        if _version(item) > (_version(self.items[key]) if key in self.items else self._position):
            self._set(key, self._trimmed(item))

    def _trimmed(self, item: Object) -> Object | None:
        metadata = dict(item["metadata"])
        metadata.pop("managedFields", None)
        if annotations := metadata.get("annotations"):
            metadata["annotations"] = {n: v for n, v in annotations.items() if n != LAST_APPLIED}
        item = item | {"metadata": metadata}
        if not self.trim:
            return item
        try:
            return {"metadata": {f: metadata.get(f) for f in KEPT_METADATA}} | self.trim(item)
        except (AttributeError, LookupError, TypeError):  # A custom kind may hold anything.
            log.warning("passing over %s %s, which has an odd form", self.kind.name, key_of(item))
            return None

    def _set(self, key: Key, item: Object | None) -> None:
        before = self.items.get(key)
        if item == before:
            return
        if item is None:
            del self.items[key]
        else:
            self.items[key] = item
        try:
            self._reindex(key, before, item)
            self.listener(key, before, item)
        except Exception:  # One odd object must not end the watch of all the others.
            log.exception("taking in %s %s", self.kind.name, key)

    def _reindex(self, key: Key, before: Object | None, item: Object | None) -> None:
        for value in self.index(key, before) if before else ():
            if others := self._indexed.pop(value, set()) - {key}:
                self._indexed[value] = others
        for value in self.index(key, item) if item else ():
            self._indexed.setdefault(value, set()).add(key)


class OptionalInformer(Informer):
    """Empty, and no cause for alarm, until the kind is installed and may be listed."""

    refusal: ApiRefused | None = None

    async def _follow(self) -> None:
        while True:
            try:
                await self.api.send(self.kind.list(limit=1))
                break
            except ApiRefused as error:
                self.refusal = error
                self.listed = True
                await asyncio.sleep(_PROBE_SECONDS)
            except Unreachable:
                await asyncio.sleep(1)
        self.refusal = None
        await super()._follow()


async def cancel(*tasks: asyncio.Task[None] | None) -> None:
    """Returns once they have ended."""
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)


def _version(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])
