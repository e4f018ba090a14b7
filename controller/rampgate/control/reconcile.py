"""One look at one rollout: gather, decide, apply.

It is blind to what woke it, and to whether the rollout is declared in a file or in a cluster.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from rampgate.control.client_watch import ClientWatch
from rampgate.control.extension import Extension
from rampgate.control.history import HistoryWriter
from rampgate.evidence.batch import HEARTBEAT
from rampgate.lifecycle import steps
from rampgate.lifecycle.admission import refusals
from rampgate.lifecycle.phases import StatusUpdate
from rampgate.lifecycle.revisions import against_status
from rampgate.lifecycle.scaling import replicas_to_set
from rampgate.lifecycle.sizing import is_resizing
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.messages.lifecycle import store_unavailable
from rampgate.routing import routing_of
from rampgate.spec.backend import Workload
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry, Run
from rampgate.spec.status import Commands, Status
from rampgate.store.database import StoreUnavailable
from rampgate.store.status_backup import mended
from rampgate.store.store import Store

log = logging.getLogger(__name__)

NUMBERS_EVERY = 2.0
"""The least seconds between two writes of one status in which only numbers have changed."""
NUMBERS_PER_SECOND = 20
"""The most such writes for all rollouts together."""
SETTLING_SECONDS = 0.05
"""A look settles a backlog for about this long, since the next batch may call for a rollback."""
CATCHING_UP_INTERVAL = 0.2
RESIZING_INTERVAL = 1.0

Result = TypeVar("Result")
_URGENT_THREADS = ThreadPoolExecutor(thread_name_prefix="urgent")


async def in_urgent_thread(call: Callable[..., Result], *arguments: Any) -> Result:
    """Batches and looks do not queue for a thread behind reports, history or pruning."""
    return await asyncio.get_running_loop().run_in_executor(_URGENT_THREADS, call, *arguments)


class Conflict(Exception):
    """The rollout changed after it was read, or this replica no longer leads. Decide again."""


class RolloutSource(Protocol):
    """Wherever rollouts are declared."""

    @property
    def leading(self) -> bool:
        """Whether this replica decides. Every replica takes evidence."""

    def watching(
        self, changed: Callable[[Key], None], deleted: Callable[[Key], None]
    ) -> AbstractAsyncContextManager[None]:
        """Follow the resources while the context is open. It is entered once they are listed.
        `changed` is not called for this replica's own status writes."""

    def keys(self) -> list[Key]: ...

    def status(self, key: Key) -> Status | None:
        """The last status seen, with no I/O. None for a rollout that does not exist."""

    async def read(self, key: Key) -> Snapshot | None: ...

    async def write(self, snapshot: Snapshot, status: Status) -> None:
        """Replace the status, or raise Conflict if the snapshot is out of date."""

    async def command(self, key: Key, commands: Commands) -> None:
        """Add to the commands that wait in status."""

    def emit_event(self, key: Key, entry: HistoryEntry) -> None:
        """Publish an entry of the history as an Event, if the source has those."""

    async def scale(self, key: Key, workload: Workload, replicas: int) -> None: ...

    async def sync_traffic(self, snapshot: Snapshot, status: Status) -> None:
        """Bring whatever carries the traffic in line with the status. Called after every look,
        so it costs nothing when there is nothing to do."""


@dataclass(slots=True)
class _LookCache:
    """What saves work between looks."""

    latest: Status | None = None
    """As the last look left it, whoever wrote it. Against this, one that was put back from a
    backup is recognised."""
    catching_up: bool = False
    compared_with_store: bool = False
    recorded: frozenset[str] | None = None
    """The ids of the journal's entries, as they were last handed to the HistoryWriter."""
    opened_run: str | None = None
    written_at: float = 0.0
    checked_specs: tuple[RolloutSpec, PolicySpec] | None = None
    refusal: str | None = None
    clients: ClientWatch = field(default_factory=ClientWatch)


@dataclass(frozen=True)
class Reconciler:
    source: RolloutSource
    store: Store
    history: HistoryWriter
    extensions: Sequence[Extension]
    clock: Callable[[], float]
    _caches: dict[Key, _LookCache] = field(default_factory=dict, init=False)

    def reset(self, key: Key) -> None:
        """For a rollout that is gone, or that another replica decides."""
        self._caches.pop(key, None)

    async def reconcile(self, key: Key) -> float | None:
        """The seconds until the next look is due, or None if the rollout is gone."""
        found = await self.source.read(key)
        if found is None:
            return None
        if found.awaits_first_template:
            return 1.0
        self.history.found(found)
        cache = self._caches.setdefault(key, _LookCache())
        snapshot = self._with_refusals(found, cache)
        if snapshot.status.state and mended(snapshot.status, cache.latest) is not snapshot.status:
            snapshot = _with_copy(snapshot, cache.latest)
            cache.compared_with_store = False
        cache.catching_up = False
        outage = None
        try:
            snapshot = await self._restored(snapshot, cache)
        except StoreUnavailable as error:
            outage = error
        routers = partial(in_urgent_thread, self.store.evidence.routers, key)
        snapshot = await cache.clients.added_to(snapshot, routers, self.clock)
        now = self.clock()  # Only now, since the database's first answer sets the clock.
        if outage and not snapshot.status.state:
            # Starting afresh could put a rolled-back version, or an old one, back in service.
            status = steps.unusable(snapshot, now, Reason.STORE_UNAVAILABLE, f"{outage}.")
        else:
            status = await self._decide(snapshot, cache, now, outage)
        current = await self._publish(found, status, cache, now)
        cache.clients.forget_mended(found.status, current)
        for extension in self.extensions:
            extension.observe(snapshot, status)
        if current.state:
            snapshot = against_status(snapshot, current.state)
            await self.source.sync_traffic(snapshot, current)
            await self._scale(snapshot, current)
        interval = _next_look(status, held_back=current is not status and current != status)
        if snapshot.unreachable:  # No batch says that this has ended.
            interval = min(interval, HEARTBEAT)
        if is_resizing(snapshot, current):
            interval = min(interval, RESIZING_INTERVAL)
        return min(interval, CATCHING_UP_INTERVAL) if cache.catching_up else interval

    def _with_refusals(self, snapshot: Snapshot, cache: _LookCache) -> Snapshot:
        rollout, policy = snapshot.rollout, snapshot.policy
        if snapshot.problem or not (rollout and policy):
            return snapshot
        if cache.checked_specs != (rollout, policy):
            own = (e.refusal(snapshot.key, rollout, policy) for e in self.extensions)
            found = [*refusals(rollout, policy), *filter(None, own)]
            cache.checked_specs = (rollout, policy)
            cache.refusal = "\n".join(found) or None
        return replace(snapshot, problem=cache.refusal)

    async def _restored(self, snapshot: Snapshot, cache: _LookCache) -> Snapshot:
        """With the database's copy of the status, if a restore has lost it or set it back."""
        status, key = snapshot.status, snapshot.key
        if status.state and (cache.compared_with_store or status.pending.rollback):
            return snapshot
        if self.history.forgetting(key):
            raise StoreUnavailable("The database still holds an earlier rollout of this name")
        stored = await in_urgent_thread(self.store.statuses.load, key)
        restored = _with_copy(_with_copy(snapshot, stored), cache.latest)
        cache.compared_with_store = restored is snapshot
        return restored

    async def _decide(
        self, snapshot: Snapshot, cache: _LookCache, now: float, outage: StoreUnavailable | None
    ) -> Status:
        if not (snapshot.status.state or snapshot.rollout):
            return steps.unusable(snapshot, now, Reason.INVALID_SPEC, snapshot.problem or "")
        unstored = self.history.unstored_lines(snapshot.key, snapshot.status)
        snapshot = replace(snapshot, unstored_lines=unstored)
        update = steps.prepare(snapshot, now, secrets.token_hex(32))
        update.warnings += snapshot.warnings
        if run := update.state.measured_run:
            try:
                if not outage:
                    await self._take_look(update, run, cache)
            except StoreUnavailable as error:
                outage = error
            if outage and run.is_bake:  # The promotion stands, and so does its message.
                update.warnings.append(store_unavailable(outage))
            elif outage:
                steps.hold(update, Reason.STORE_UNAVAILABLE, store_unavailable(outage))
        return steps.finish(update)

    async def _take_look(self, update: StatusUpdate, run: Run, cache: _LookCache) -> None:
        key = update.snapshot.key
        if run.entered_at is None and cache.opened_run != run.id:
            await in_urgent_thread(self.store.runs.open, key, update.status.run, run)
            cache.opened_run = run.id
        gather = self.store.evidence.gather
        evidence = await in_urgent_thread(gather, key, run, update.now, SETTLING_SECONDS)
        cache.catching_up = evidence.coverage.backlog
        for extension in () if run.is_bake else self.extensions:
            evidence = await extension.gather(key, run, evidence, update.now)
        steps.take_look(update, run, evidence)

    async def _publish(
        self, found: Snapshot, status: Status, cache: _LookCache, now: float
    ) -> Status:
        """Write the status if it is worth a write, and return the one that is then in force."""
        changed = _urgent_part(status) != _urgent_part(found.status)
        spacing = max(NUMBERS_EVERY, len(self._caches) / NUMBERS_PER_SECOND)
        due = changed or (abs(now - cache.written_at) >= spacing and status != found.status)
        if due:
            await self.source.write(found, status)
            cache.written_at = now
        cache.latest = status if due else found.status
        # Entries also come from another leader, and from a write whose answer was lost.
        journal = status.state.journal if status.state else ()
        ids = frozenset(entry.id for entry in journal)
        if status.state and (due or ids != cache.recorded):
            entries = [
                (entry, [n for e in self.extensions for n in e.notices(found, status, entry)])
                for entry in journal
                if entry.id not in (cache.recorded or ())
            ]
            self.history.record(found.key, status, now, changed or ids != cache.recorded, entries)
            cache.recorded = ids
            known = {entry.id for entry in found.status.state.journal} if found.status.state else ()
            for entry in (entry for entry in journal if entry.id not in known):
                facts = {"rollout": str(found.key), "run": entry.run, "reason": entry.reason}
                log.info("%s", entry.message, extra=facts)
                self.source.emit_event(found.key, entry)
        return status if due else found.status

    async def _scale(self, snapshot: Snapshot, status: Status) -> None:
        routing = routing_of(status)
        drained = False
        if routing and snapshot.carried is not None:
            drained = snapshot.carried == routing.revision
        elif routing and (routing.state.dismissed or is_resizing(snapshot, status)):
            confirmed = self.store.evidence.confirmed
            with suppress(StoreUnavailable):
                now = self.clock()
                drained = await asyncio.to_thread(confirmed, snapshot.key, routing.revision, now)
        for workload, replicas in replicas_to_set(snapshot, status, drained).items():
            await self.source.scale(snapshot.key, workload, replicas)


def _with_copy(snapshot: Snapshot, copy: Status | None) -> Snapshot:
    """The same snapshot unless the copy knows more."""
    status = mended(snapshot.status, copy)
    if status is snapshot.status:
        return snapshot
    log.info("The status was lost or set back, and is mended", extra={"rollout": str(snapshot.key)})
    return replace(snapshot, status=status)


def _urgent_part(status: Status) -> object:
    """What must be written at once when it changes."""
    conditions = [(c.type, c.status, c.reason) for c in status.conditions]
    stage = status.stage and (status.stage.index, status.stage.percent)
    words = status.phase, status.reason, len(status.warnings)
    observed = status.observed_generation, status.template
    return words, observed, conditions, stage, status.selector, status.commands, status.state


def _next_look(status: Status, held_back: bool) -> float:
    state = status.state
    if state is None or state.returning or state.dismissed:
        return 1.0
    run = state.measured_run
    if state.outage:
        return min(run.plan.interval, 1.0) if run else 1.0
    if run:
        return run.plan.interval
    return NUMBERS_EVERY if held_back else 10.0
