"""Brings each look what the routers say of their clients, and never waits long for the database."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from rampgate.evidence.client_counts import ClientHistory
from rampgate.evidence.heartbeats import RouterRecord, unreachable_from_all
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.status import Status
from rampgate.store.database import StoreUnavailable

_PATIENCE = 1.0


class ClientWatch:
    """For one rollout. While the database is away, what was last heard stands."""

    def __init__(self) -> None:
        self._history = ClientHistory()
        self._unreachable = frozenset[str]()
        self._reading: asyncio.Task[None] | None = None

    async def added_to(
        self,
        snapshot: Snapshot,
        read: Callable[[], Awaitable[list[RouterRecord]]],
        clock: Callable[[], float],
    ) -> Snapshot:
        is_free = self._reading is None or self._reading.done()
        if is_free and not snapshot.status.pending.rollback:
            self._reading = asyncio.create_task(self._take(read, clock))
            await asyncio.wait([self._reading], timeout=_PATIENCE)
        clients = self._history.recent(clock())
        return replace(snapshot, clients=clients, unreachable=self._unreachable)

    def forget_mended(self, before: Status, after: Status) -> None:
        """A version is not judged by the time before it had its pods again, or a new run."""
        if not (before.state and after.state):
            return
        mended = {*(before.state.unavailable or ())} - {*(after.state.unavailable or ())}
        for identity in (*mended, *(after.state.tried if after.run != before.run else ())):
            self._history.forget(identity)

    async def _take(
        self, read: Callable[[], Awaitable[list[RouterRecord]]], clock: Callable[[], float]
    ) -> None:
        with suppress(StoreUnavailable):
            routers = await read()
            self._history.add({each.boot: each.heartbeat.clients for each in routers}, clock())
            self._unreachable = unreachable_from_all(routers, clock())
