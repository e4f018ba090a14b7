"""Copies what was decided to the database, behind the decision and never in its way."""

import asyncio
import logging
from dataclasses import dataclass, field
from itertools import takewhile
from typing import cast

from rampgate.lifecycle.checkpoints import UNDO_SECONDS, names_any_of
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry, State
from rampgate.spec.status import Phase, Status
from rampgate.store.database import StoreUnavailable
from rampgate.store.outbox import Notice
from rampgate.store.store import Store

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
MAX_WAITING_ENTRIES = 1000

EntryWithNotices = tuple[HistoryEntry, list[Notice]]


@dataclass(slots=True)
class _Write:
    status: Status | None
    """None once the rollout has been deleted."""
    time: float = 0.0
    changed: bool = False
    entries: list[EntryWithNotices] = field(default_factory=list)


class HistoryWriter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[Key, list[_Write]] = {}
        self._writers: dict[Key, asyncio.Task[None]] = {}
        self._states: dict[Key, State | None] = {}
        self._stored: dict[Key, str] = {}
        """The id of the latest line that the database has taken."""
        self._deleted: dict[Key, asyncio.TimerHandle] = {}

    def record(
        self, key: Key, status: Status, now: float, changed: bool, entries: list[EntryWithNotices]
    ) -> None:
        """`changed` says that more than the numbers has."""
        if changed or key not in self._states:
            self._states[key] = status.state
        write = _Write(status, now, changed, entries)
        waiting = self._waiting.setdefault(key, [])
        if len(waiting) > 1 and waiting[-1].status:  # The first is being written.
            older = waiting.pop()
            write.changed |= older.changed
            write.entries = [*older.entries, *entries][-MAX_WAITING_ENTRIES:]
        self._add(key, write)

    def unstored_lines(self, key: Key, status: Status) -> int:
        """How many of the journal's latest lines the database is not known to have."""
        journal = status.state.journal if status.state else ()
        stored = self._stored.get(key)
        return len(list(takewhile(lambda entry: entry.id != stored, reversed(journal))))

    def forget(self, key: Key) -> None:
        """Not at once, since a release may delete a rollout only to create it again."""
        self.keep(key)
        self._deleted[key] = asyncio.get_running_loop().call_later(UNDO_SECONDS, self._forget, key)

    def found(self, snapshot: Snapshot) -> None:
        """One that takes a deleted rollout's name goes on from it, if they have a version in
        common. Otherwise it starts from nothing."""
        state = self._states.get(snapshot.key)
        if snapshot.key in self._deleted and state and not names_any_of(snapshot, state):
            self._forget(snapshot.key)
        self.keep(snapshot.key)

    def forgetting(self, key: Key) -> bool:
        self.keep(key)
        return any(write.status is None for write in self._waiting.get(key, ()))

    async def close(self) -> None:
        for key in list(self._deleted):
            self._forget(key)
        if writers := list(self._writers.values()):
            await asyncio.wait(writers, timeout=5)
        for writer in writers:
            writer.cancel()

    def keep(self, key: Key) -> None:
        """The rollout exists, so it is not to be forgotten."""
        if timer := self._deleted.pop(key, None):
            timer.cancel()

    def _forget(self, key: Key) -> None:
        self.keep(key)
        self._states.pop(key, None)
        self._add(key, _Write(None))

    def _add(self, key: Key, write: _Write) -> None:
        self._waiting.setdefault(key, []).append(write)
        if key not in self._writers:
            self._writers[key] = asyncio.create_task(self._drain(key))

    async def _drain(self, key: Key) -> None:
        waiting = self._waiting[key]
        while waiting:
            try:
                await asyncio.to_thread(self._write, key, waiting[0])
            except StoreUnavailable:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            except Exception:
                log.exception("Could not record a decision", extra={"rollout": str(key)})
            del waiting[0]
        del self._waiting[key], self._writers[key]

    def _write(self, key: Key, write: _Write) -> None:
        status = write.status
        store = self._store
        if status is None:
            store.statuses.forget(key)
            self._stored.pop(key, None)
            return
        if write.changed:
            store.statuses.catch_up(key, status)
            store.runs.end_bakes(key, status, write.time)
        run = status.state and status.state.run
        if run and status.stage and status.metrics:
            store.looks.add(key, run.id, write.time, status.stage.index, status.metrics)
        if write.entries:
            self._write_history(key, status, write.entries)
            self._stored[key] = write.entries[-1][0].id

    def _write_history(self, key: Key, status: Status, entries: list[EntryWithNotices]) -> None:
        # After a restart the whole journal comes again, and must not notify anyone twice.
        known = {entry.id for entry in self._store.history.read(key, limit=len(entries) + 50)}
        new = [(entry, notices) for entry, notices in entries if entry.id not in known]
        resumed = status.state and status.state.measured_run
        if resumed and any(entry.reason == Reason.EDIT_UNDONE for entry, _ in new):
            self._store.runs.reopen(key, resumed.id)
        latest = {entry.run: entry for entry, _ in new if entry.kind == "transition"}
        for number, entry in latest.items():
            self._update_run(key, number, status, entry)
        notices = [notice for _, notices in new for notice in notices]
        self._store.history.record(key, [entry for entry, _ in new], notices)

    def _update_run(self, key: Key, number: int, status: Status, entry: HistoryEntry) -> None:
        store = self._store
        if number == status.run and status.state and status.state.run:
            store.runs.update(key, status.state.run.id, status, None)
            return
        record = store.runs.get(key, number)
        if record is None:
            return
        promoted = record.status is not None and record.status.phase == "Promoted"
        if record.ended_at is not None and not (promoted and entry.phase == "RolledBack"):
            return
        if number != status.run:  # Another run began in the same moment.
            looks = store.looks.series(key, record.id, points=2)
            status = (record.status or Status(run=number)).replace(
                phase=cast(Phase, entry.phase), metrics=looks[-1].metrics if looks else ()
            )
        elif record.ended_at is None and status.stage and status.metrics:
            store.looks.add(key, record.id, entry.time, status.stage.index, status.metrics)
        # What was doubtful about a promotion matters all the more once it is rolled back.
        own = status.state.promotion_warnings if status.state else None
        stored = record.status.warnings if promoted and record.status else ()
        warnings = tuple(dict.fromkeys((*(own or stored), *status.warnings)))
        final = status.replace(reason=entry.reason, message=entry.message, warnings=warnings)
        store.runs.update(key, record.id, final, entry.time)
