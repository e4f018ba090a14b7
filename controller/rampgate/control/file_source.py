"""A YAML file as the source of one rollout.

With no API server, the status lives in the status files, and the database has a copy as it does
in a cluster. Either is enough to serve from, and each is mended from the other.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rampgate.control.reconcile import Conflict
from rampgate.control.rollout_file import RolloutFile
from rampgate.errors import Unreachable, UserError
from rampgate.lifecycle.command_queue import with_commands
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.backend import Workload
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Commands, Status
from rampgate.store.database import Claimed, StoreUnavailable
from rampgate.store.status_backup import mended, merged
from rampgate.store.status_files import StatusFiles
from rampgate.store.store import Store

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
MEND_SECONDS = 1.0
COPY_SECONDS = 0.5
"""How long a command that a status file has waits for the database to have it too."""

_ROLLOUT_FILE = "the rollout's file is not valid"
_DATABASE = "the database is unavailable"
_STATUS_FILES = "the status file cannot be written"
_UNSAVED = "A restart would undo what has been decided since, a rollback too."


class FileSource:
    leading = True

    def __init__(self, path: Path, store: Store) -> None:
        self._store = store
        self._files = StatusFiles(path, store.database.file)
        self._faults: dict[str, str] = {}
        """Each sentence, by what is wrong."""
        self._changed: Callable[[Key], None] = lambda key: None
        self._publish: Callable[[Status], None] = lambda status: None
        saved = self._files.load()
        self._file = RolloutFile(path, next((s.key for s in saved if s.of_this_file), None))
        self.key = self._file.key
        self._status = self._last_status([s.status for s in saved if s.key == self.key])
        self._set_fault(_ROLLOUT_FILE, self._file.problem)
        self._generation = max(self._status.observed_generation, 0) + 1
        self._version = 0
        self._lock = asyncio.Lock()
        # One thread keeps saves in order, and none waits behind calls to a frozen database.
        self._saver = ThreadPoolExecutor(1, "status")

    def follow(self, publish: Callable[[Status], None]) -> None:
        """Be told of the status, now and at each change, as a router is by its watch."""
        self._publish = publish
        publish(self._status)

    def faults(self) -> list[str]:
        """In words that name no file or host, and so may be shown to anyone."""
        return list(self._faults)

    @contextlib.asynccontextmanager
    async def watching(
        self, changed: Callable[[Key], None], deleted: Callable[[Key], None]
    ) -> AsyncIterator[None]:
        self._changed = changed
        tasks = [asyncio.create_task(self._poll()), asyncio.create_task(self._keep_copies())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def keys(self) -> list[Key]:
        return [self.key]

    def status(self, key: Key) -> Status | None:
        return self._status if key == self.key else None

    async def read(self, key: Key) -> Snapshot | None:
        if key != self.key:
            return None
        self._reload()
        file = self._file
        warnings = [text for fault, text in self._faults.items() if fault != _ROLLOUT_FILE]
        if self._faults.keys() >= {_DATABASE, _STATUS_FILES}:
            warnings.append(_UNSAVED)
        return Snapshot(
            key,
            self._status,
            self._generation,
            str(self._version),
            file.rollout,
            file.policy,
            file.problem,
            warnings=tuple(warnings),
            settling=file.settling,
        )

    async def write(self, snapshot: Snapshot, status: Status) -> None:
        async with self._lock:
            if snapshot.version != str(self._version):
                raise Conflict
            # A share that users have seen must not be lower after a crash, so it is saved first.
            if _differ(status, self._status) and not await self._save_in_files(status):
                await self._save_in_database(status)
            if snapshot.version != str(self._version):
                raise Conflict
            self._set(status)

    async def command(self, key: Key, commands: Commands) -> None:
        self._reload(saved=True)  # It is meant for the file as its sender has left it.
        self._set(self._status.replace(commands=with_commands(self._status, commands)))
        self._changed(key)
        async with self._lock:
            status = self._status
            in_files = await self._save_in_files(status)
        if not in_files and not await self._save_in_database(status):
            causes = " ".join(self._faults.get(fault, "") for fault in (_STATUS_FILES, _DATABASE))
            raise Unreachable(
                "The command is in force, but could not be saved, so a restart would undo it. "
                f"{causes} Mend either, and it is saved within seconds."
            )
        if in_files and _DATABASE not in self._faults:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._save_in_database(status), COPY_SECONDS)

    def emit_event(self, key: Key, entry: HistoryEntry) -> None:
        """The log and the history already have it."""

    async def scale(self, key: Key, workload: Workload, replicas: int) -> None:
        """A file's snapshots show no workloads, so none is ever to be scaled."""

    async def sync_traffic(self, snapshot: Snapshot, status: Status) -> None:
        """The router follows the status itself."""

    def _last_status(self, copies: list[Status]) -> Status:
        """To start afresh where a copy cannot be read could bring a rolled-back version back."""
        try:
            self._store.database.claim(self.key)
            copies += filter(None, [self._store.statuses.load(self.key)])
        except Claimed as error:
            raise UserError(f"{error}; two could undo each other's rollbacks, so stop it") from None
        except StoreUnavailable as error:
            if not any(copy.state for copy in copies):
                raise UserError(str(error)) from None
            self._set_fault(_DATABASE, f"{error}.")
        if self._files.unreadable and not copies:
            raise UserError(
                f"{self._files.unreadable[0]} cannot be read, and there is no other copy of the "
                "status; restore it, or move it away to start afresh"
            )
        return functools.reduce(merged, sorted(copies, key=_decided_at, reverse=True), Status())

    def _set(self, status: Status) -> None:
        self._status = status
        self._version += 1
        self._publish(status)

    def _set_fault(self, fault: str, text: str | None) -> None:
        if text == self._faults.get(fault):
            return
        if text:
            log.warning("Serving by the last routing, though %s. %s", fault, text)
            self._faults[fault] = text
        else:
            log.info("Mended: %s", self._faults.pop(fault))
        self._changed(self.key)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._reload()

    def _reload(self, saved: bool = False) -> None:
        if self._file.reload(saved):
            self._set_fault(_ROLLOUT_FILE, self._file.problem)
            self._generation += 1
            self._version += 1
            self._changed(self.key)

    async def _save_in_files(self, status: Status) -> bool:
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(self._saver, self._files.save, self.key, status)
        except OSError as error:
            self._set_fault(_STATUS_FILES, f"The status cannot be written to {error}.")
            return False
        self._set_fault(_STATUS_FILES, None)
        return True

    async def _save_in_database(self, status: Status) -> bool:
        try:
            await asyncio.to_thread(self._store.statuses.catch_up, self.key, status)
        except StoreUnavailable as error:
            self._set_fault(_DATABASE, f"{error}.")
            return False
        return True

    async def _keep_copies(self) -> None:
        while True:
            async with self._lock:
                if self._status.state and not self._files.are_in_place():
                    await self._save_in_files(self._status)
            try:
                await self._compare_with_database()
            except StoreUnavailable as error:
                self._set_fault(_DATABASE, f"{error}.")
            except Exception:
                log.exception("Comparing the status with the database's copy failed")
            else:
                self._set_fault(_DATABASE, None)
            await asyncio.sleep(MEND_SECONDS)

    async def _compare_with_database(self) -> None:
        """A process that started in an outage may find that another has the claim. It then writes
        nothing to the database, and follows the other's rollbacks."""
        store = self._store
        claimed = None
        try:
            await asyncio.to_thread(store.database.claim, self.key)
        except Claimed as error:
            claimed = error
        stored = await asyncio.to_thread(store.statuses.load, self.key)
        async with self._lock:
            if (status := mended(self._status, stored)) is not self._status:
                self._set(status)
                self._changed(self.key)
                await self._save_in_files(self._status)
        if claimed:
            raise claimed
        if self._status.state and _differ(self._status, stored or Status()):
            await asyncio.to_thread(store.statuses.catch_up, self.key, self._status)


def _differ(one: Status, other: Status) -> bool:
    """In more than what the next look works out again."""
    return (one.phase, one.commands, one.state) != (other.phase, other.commands, other.state)


def _decided_at(status: Status) -> float:
    return status.state.journal[-1].time if status.state and status.state.journal else 0.0
