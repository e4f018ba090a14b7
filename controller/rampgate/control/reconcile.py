"""One look at one rollout: gather, decide, apply. It is blind to what woke it."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rampgate.control.extension import Extension
from rampgate.control.history import HistoryWriter
from rampgate.control.source import RolloutSource
from rampgate.lifecycle import steps
from rampgate.lifecycle.admission import refusals
from rampgate.lifecycle.phases import StatusUpdate
from rampgate.lifecycle.scaling import replicas_to_set
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.messages.lifecycle import store_unavailable
from rampgate.routing import routing_of
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry, Run
from rampgate.spec.status import Status
from rampgate.store.database import StoreUnavailable
from rampgate.store.store import Store

log = logging.getLogger(__name__)

NUMBERS_EVERY = 2.0
"""The least seconds between two writes of one status in which only numbers have changed."""
NUMBERS_PER_SECOND = 20
"""The most such writes for all rollouts together."""


@dataclass(slots=True)
class _LookCache:
    """What saves work between looks. Losing it changes no decision."""

    compared_with_store: bool = False
    recorded: frozenset[str] | None = None
    """The ids of the journal's lines, as they were last handed to the recorder."""
    opened_run: str | None = None
    written_at: float = 0.0
    vetted: tuple[RolloutSpec, PolicySpec, str | None] | None = None


class Reconciler:
    def __init__(
        self,
        source: RolloutSource,
        store: Store,
        recorder: HistoryWriter,
        extensions: Sequence[Extension],
        clock: Callable[[], float],
    ) -> None:
        self._source, self._store, self._recorder = source, store, recorder
        self._extensions, self._clock = extensions, clock
        self._memories: dict[Key, _LookCache] = {}

    def forget(self, key: Key) -> None:
        self._memories.pop(key, None)
        self._recorder.forget(key)

    async def reconcile(self, key: Key) -> float | None:
        """The seconds until the next look is due, or None if the rollout is gone."""
        found = await self._source.read(key)
        if found is None:
            return None
        memory = self._memories.setdefault(key, _LookCache())
        snapshot, outage = self._vetted(found, memory), None
        try:
            snapshot = await self._restored(snapshot, memory)
        except StoreUnavailable as error:
            outage = error
        now = self._clock()  # Only now, since the database's first answer sets the clock.
        if outage and not snapshot.status.state:
            # Starting afresh could put a rolled-back version, or an old one, back in service.
            status = steps.unusable(snapshot, now, Reason.STORE_UNAVAILABLE, f"{outage}.")
        else:
            status = await self._decide(snapshot, memory, now, outage)
        current = await self._publish(found, status, memory, now)
        for extension in self._extensions:
            extension.observe(snapshot, status)
        if current.state:
            await self._source.arrange(snapshot, current)
            await self._scale(snapshot, current)
        return _next_look(status, held_back=current is not status and current != status)

    def _vetted(self, snapshot: Snapshot, memory: _LookCache) -> Snapshot:
        rollout, policy = snapshot.rollout, snapshot.policy
        if snapshot.problem or not (rollout and policy):
            return snapshot
        if not memory.vetted or memory.vetted[:2] != (rollout, policy):
            own = (e.refusal(snapshot.key, rollout, policy) for e in self._extensions)
            found = [*refusals(rollout, policy), *filter(None, own)]
            memory.vetted = (rollout, policy, "\n".join(found) or None)
        return replace(snapshot, problem=memory.vetted[2])

    async def _restored(self, snapshot: Snapshot, memory: _LookCache) -> Snapshot:
        """With the database's copy of the status, if a restore has lost it or set it back."""
        status, key = snapshot.status, snapshot.key
        if status.state and (memory.compared_with_store or status.pending.rollback):
            return snapshot
        if self._recorder.forgetting(key):
            raise StoreUnavailable("The database still holds an earlier rollout of this name")
        stored = await asyncio.to_thread(self._store.statuses.load, key)
        if not (stored and stored.is_later_than(status)):
            memory.compared_with_store = True
            return snapshot
        log.info("Took the status from the database", extra={"rollout": str(key)})
        return replace(snapshot, status=stored.replace(commands=status.commands or stored.commands))

    async def _decide(
        self, snapshot: Snapshot, memory: _LookCache, now: float, outage: StoreUnavailable | None
    ) -> Status:
        if not (snapshot.status.state or snapshot.rollout):
            return steps.unusable(snapshot, now, Reason.INVALID_SPEC, snapshot.problem or "")
        draft = steps.prepare(snapshot, now, secrets.token_hex(32))
        if run := draft.state.run:
            try:
                if not outage:
                    await self._weigh(draft, run, memory)
            except StoreUnavailable as error:
                outage = error
            if outage:
                steps.hold(draft, Reason.STORE_UNAVAILABLE, store_unavailable(outage))
        return steps.finish(draft)

    async def _weigh(self, draft: StatusUpdate, run: Run, memory: _LookCache) -> None:
        key = draft.snapshot.key
        if run.entered_at is None and memory.opened_run != run.id:
            await asyncio.to_thread(self._store.runs.open, key, draft.status.run, run)
            memory.opened_run = run.id
        evidence = await asyncio.to_thread(self._store.evidence.gather, key, run, draft.now)
        for extension in self._extensions:
            evidence = await extension.gather(key, run, evidence, draft.now)
        steps.take_look(draft, run, evidence)

    async def _publish(
        self, found: Snapshot, status: Status, memory: _LookCache, now: float
    ) -> Status:
        """Write the status if it is worth a write, and return the one that is then in force."""
        changed = _essence(status) != _essence(found.status)
        spacing = max(NUMBERS_EVERY, len(self._memories) / NUMBERS_PER_SECOND)
        due = changed or (abs(now - memory.written_at) >= spacing and status != found.status)
        if due:
            await self._source.write(found, status)
            memory.written_at = now
        # Lines also come from another leader, and from a write whose answer was lost.
        journal = status.state.journal if status.state else ()
        ids = frozenset(entry.id for entry in journal)
        if status.state and (due or ids != memory.recorded):
            lines = [
                (entry, [n for e in self._extensions for n in e.notices(found, status, entry)])
                for entry in journal
                if entry.id not in (memory.recorded or ())
            ]
            self._recorder.record(found.key, status, now, changed or ids != memory.recorded, lines)
            memory.recorded = ids
            for entry in _new_entries(found.status, status):
                facts = {"rollout": str(found.key), "run": entry.run, "reason": entry.reason}
                log.info("%s", entry.message, extra=facts)
                await self._source.announce(found.key, entry)
        return status if due else found.status

    async def _scale(self, snapshot: Snapshot, status: Status) -> None:
        routing, drained = routing_of(status), False
        if routing and snapshot.carried is not None:
            drained = snapshot.carried == routing.revision
        elif routing and routing.state.dismissed:
            drained = await asyncio.to_thread(self._drained, snapshot.key, routing.revision)
        for workload, replicas in replicas_to_set(snapshot, status, drained).items():
            await self._source.scale(snapshot.key, workload, replicas)

    def _drained(self, key: Key, revision: str) -> bool:
        try:
            return self._store.evidence.confirmed(key, revision, self._clock())
        except StoreUnavailable:
            return False


def _essence(status: Status) -> object:
    """What must be written at once when it changes."""
    conditions = [(c.type, c.status, c.reason) for c in status.conditions]
    stage = status.stage and (status.stage.index, status.stage.percent)
    words = status.phase, status.reason, status.observed_generation, len(status.warnings)
    return words, conditions, stage, status.commands, status.state


def _new_entries(before: Status, after: Status) -> list[HistoryEntry]:
    known = {entry.id for entry in before.state.journal} if before.state else set()
    return [e for e in after.state.journal if e.id not in known] if after.state else []


def _next_look(status: Status, held_back: bool) -> float:
    state = status.state
    if state is None or state.returning or state.dismissed:
        return 1.0
    if state.run:
        return state.run.plan.interval
    return NUMBERS_EVERY if held_back else 10.0
