"""A YAML file as the source of one rollout. With no API server, its status lives in the store."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from rampgate.control.reconcile import Conflict
from rampgate.errors import UserError
from rampgate.lifecycle.admission import refusals
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.backend import Workload
from rampgate.spec.load import resources_in
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Commands, Status
from rampgate.spec.yaml_files import parse_documents, read_bytes
from rampgate.store.database import StoreUnavailable
from rampgate.store.status_backup import StatusBackupFile
from rampgate.store.store import Store

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
SETTLE_SECONDS = 0.1
"""How long an edit must stand before it counts. Half a file can be a valid one."""


class FileSource:
    leading = True

    def __init__(self, path: Path, store: Store) -> None:
        self._path = path
        self._store = store
        self._content = read_bytes(path)
        self.key, self._rollout, self._policy = _parse(self._content, path)
        self._problem: str | None = None
        self._backup = StatusBackupFile(store.database.file)
        self._status = self._backup.load(self.key) or store.statuses.load(self.key) or Status()
        self._generation = max(self._status.observed_generation, 0) + 1
        self._version = 0
        self._lock = asyncio.Lock()
        self._changed: Callable[[Key], None] = lambda key: None
        self._publish: Callable[[Status], None] = lambda status: None

    def follow(self, publish: Callable[[Status], None]) -> None:
        """Be told of the status, now and at each change, as a router is by its watch."""
        self._publish = publish
        publish(self._status)

    @contextlib.asynccontextmanager
    async def watching(
        self, changed: Callable[[Key], None], deleted: Callable[[Key], None]
    ) -> AsyncIterator[None]:
        self._changed = changed
        poller = asyncio.create_task(self._poll())
        try:
            yield
        finally:
            poller.cancel()

    def keys(self) -> list[Key]:
        return [self.key]

    def status(self, key: Key) -> Status | None:
        return self._status if key == self.key else None

    async def read(self, key: Key) -> Snapshot | None:
        if key != self.key:
            return None
        await self._reload()
        version = str(self._version)
        return Snapshot(
            key, self._status, self._generation, version, self._rollout, self._policy, self._problem
        )

    async def write(self, snapshot: Snapshot, status: Status) -> None:
        async with self._lock:
            if snapshot.version != str(self._version):
                raise Conflict
            # A share that users have seen must not be lower after a crash, so it is saved first.
            await self._save(status)
            if snapshot.version != str(self._version):
                raise Conflict
            self._set(status)

    async def command(self, key: Key, commands: Commands) -> None:
        merged = Commands.model_validate(self._status.pending.dump() | commands.dump())
        self._set(self._status.replace(commands=merged))
        async with self._lock:
            self._changed(key)
            await self._save(self._status)

    def emit_event(self, key: Key, entry: HistoryEntry) -> None:
        """The log and the history already have it."""

    async def scale(self, key: Key, workload: Workload, replicas: int) -> None:
        """A file's snapshots show no workloads, so none is ever to be scaled."""

    async def sync_traffic(self, snapshot: Snapshot, status: Status) -> None:
        """The router follows the status itself."""

    def _set(self, status: Status) -> None:
        self._status = status
        self._version += 1
        self._publish(status)

    async def _save(self, status: Status) -> None:
        """A full disk must neither stop a rollback nor let a restart undo it."""
        try:
            await asyncio.to_thread(self._store.statuses.save, self.key, status)
        except StoreUnavailable:
            await asyncio.to_thread(self._backup.save, self.key, status)
        else:
            await asyncio.to_thread(self._backup.clear)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._reload()

    async def _reload(self) -> None:
        if (content := self._read()) == self._content:
            return
        await asyncio.sleep(SETTLE_SECONDS)
        if content != self._read() or content == self._content:
            return
        self._content = content
        try:
            key, rollout, policy = _parse(content or read_bytes(self._path), self._path)
            if key != self.key:
                raise UserError(f"{self._path}: now names {key.name}; restart to serve that")
        except UserError as error:
            log.warning("Keeping the file as it last was valid. %s", error)
            self._problem = str(error)
        else:
            self._rollout = rollout
            self._policy = policy
            self._problem = None
        self._generation += 1
        self._version += 1
        self._changed(self.key)

    def _read(self) -> bytes:
        try:
            return read_bytes(self._path)
        except UserError:
            return b""


def _parse(content: bytes, path: Path) -> tuple[Key, RolloutSpec, PolicySpec]:
    resources = resources_in(parse_documents(content, str(path)), str(path))
    if len(resources.rollouts) != 1:
        count = len(resources.rollouts)
        raise UserError(f"{path}: holds {count} ModelRollouts, and one address serves exactly one")
    [(key, rollout)] = resources.rollouts.items()
    policy = resources.policy_of(key)
    if policy is None:
        raise UserError(f"{path}: spec.policy: there is no RolloutPolicy {rollout.policy}; add it")
    if rollout.traffic:
        raise UserError(f"{path}: spec.traffic: routes exist only in a cluster; remove it")
    if found := refusals(rollout, policy):
        raise UserError("\n".join(f"{path}: {line}" for line in found))
    return Key("default", key.name), rollout, policy
